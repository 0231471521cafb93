"""The lock of one shard, and its hand-off between processes.

A waiting process creates a request file. The holder releases the lock when its operation ends, and
until then updates the file's modification time as a heartbeat. So every waiter can distinguish a
busy holder from a stopped one, and only the first waits for `HEARTBEAT_TIMEOUT_SECONDS`.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from recall_agent.errors import CorruptionError, RecallError, StorageError
from recall_agent.storage.edge.files import require_free_space
from recall_agent.storage.edge.shard import Shard, load_owner

LOCK_POLL_SECONDS = 0.01
LOCK_TIMEOUT_SECONDS = 60.0
HEARTBEAT_INTERVAL_SECONDS = 0.5
HEARTBEAT_TIMEOUT_SECONDS = 3.0
# Enough for a holder that has just resumed to send a heartbeat.
MIN_LOCK_WAIT_SECONDS = 0.1

# Stored names: other releases use the same subdirectories.
SHARDS_DIR = "users"
LOCKS_DIR = "locks"
LOCK_REQUESTS_DIR = "wanted"
COMPACTION_MARKERS_DIR = "unscrubbed"


class ShardLock:
    """The file lock of one shard, and the shard while it is open.

    The caller must hold `thread_lock` to call any method but `send_heartbeat`.
    """

    def __init__(self, root: Path, key: str) -> None:
        self.key = key
        self.thread_lock = threading.RLock()
        self.shard: Shard | None = None
        self.is_handed_off = False
        self.path = root / SHARDS_DIR / key
        self.compaction_marker = root / COMPACTION_MARKERS_DIR / key
        self._request_file = root / LOCK_REQUESTS_DIR / key
        self._file_lock = FileLock(root / LOCKS_DIR / key, thread_local=False)

    def acquire_shard(self, *, create: bool = False, wait: bool = True) -> Shard | None:
        """Lock and open the shard. Return None if it is missing, or locked and not `wait`."""
        if self.shard or not (create or self.path.exists()) or not self._acquire_file_lock(wait):
            return self.shard
        self.is_handed_off = False
        try:
            if create:
                require_free_space(self.path.parent)
                self.path.mkdir(exist_ok=True)
            # Another process may have erased the user while this one waited.
            with wrap_storage_errors(self._format_open_error, CorruptionError):
                if self.path.exists():
                    self.shard = Shard(self.path, self.compaction_marker)
        finally:
            if not self.shard:
                self._file_lock.release()
        return self.shard

    def hand_off(self) -> None:
        """Release the file lock to the process that requested it."""
        if self.shard:
            try:
                # Otherwise processes that alternate quickly could postpone it indefinitely.
                self.shard.compact_if_small()
            finally:
                self._request_file.unlink(missing_ok=True)
                self.release()
            self.is_handed_off = True
            # Without this delay, a busy local thread would reacquire the lock before the requesting
            # process polls it.
            time.sleep(3 * LOCK_POLL_SECONDS)

    def release(self) -> None:
        shard, self.shard = self.shard, None
        if shard:
            try:
                shard.close()
            finally:
                self._file_lock.release()

    def erase(self, trash: Path) -> None:
        """Move the shard to `trash` without opening it: it may be corrupt, or the disk full."""
        with suppress(StorageError), wrap_storage_errors(str):
            self.release()
        if self.path.exists() and self._acquire_file_lock(wait=True):
            try:
                with suppress(FileNotFoundError):
                    self.path.rename(trash / f"{self.key}-{time.time_ns()}")
                self.compaction_marker.unlink(missing_ok=True)
            finally:
                self._file_lock.release()

    def send_heartbeat(self) -> None:
        if self._file_lock.is_locked:
            with suppress(OSError):
                os.utime(self._request_file)

    def _acquire_file_lock(self, wait: bool) -> bool:
        started_at = active_at = time.monotonic()
        while time.monotonic() < started_at + LOCK_TIMEOUT_SECONDS:
            with suppress(Timeout):
                self._file_lock.acquire(blocking=False)
                self._request_file.unlink(missing_ok=True)
                return True
            if not wait:
                return False
            if self._request_lock() < HEARTBEAT_TIMEOUT_SECONDS or _is_holder_running(
                self._file_lock.lock_file
            ):
                active_at = time.monotonic()
            elif time.monotonic() > active_at + MIN_LOCK_WAIT_SECONDS:
                raise StorageError(
                    f"Another process holds the file lock on shard {self.path}, and has not "
                    f"responded for {HEARTBEAT_TIMEOUT_SECONDS:g} s. It may be stopped."
                )
            time.sleep(LOCK_POLL_SECONDS)
        raise StorageError(
            f"Timed out after {LOCK_TIMEOUT_SECONDS:g} s waiting for the file lock on shard "
            f"{self.path}. Another process holds it."
        )

    def _request_lock(self) -> float:
        """Ensure that the request file exists. Return the seconds since it was last updated."""
        try:
            return time.time() - self._request_file.stat().st_mtime
        except FileNotFoundError:
            self._request_file.touch()
            return 0

    def _format_open_error(self, cause: BaseException) -> str:
        owner = load_owner(self.path)
        subject = f"the {owner.kind} {owner.name!r}" if owner else "this user"
        return (
            f"The memory of {subject} cannot be opened: {cause}. Its files are kept in "
            f"{self.path}. If they are corrupt, restore that directory from a backup, or copy it "
            "elsewhere, erase the memory and import an export. See docs/transfer.md."
        )


@contextmanager
def wrap_storage_errors(
    format_message: Callable[[BaseException], str], error_class: type[StorageError] = StorageError
) -> Iterator[None]:
    """Re-raise Edge and OS errors as `error_class`, with the text from `format_message`.

    Edge raises plain `Exception`, and its Rust panics derive only from `BaseException`.
    """
    try:
        yield
    except RecallError, KeyboardInterrupt, SystemExit, GeneratorExit:
        raise
    except BaseException as error:
        raise error_class(format_message(error)) from error


def _is_holder_running(lock_path: str) -> bool:
    """Return whether Linux reports a thread of the holder as runnable or in disk I/O.

    Edge holds the GIL, so one long call in it suspends the holder's heartbeat.
    """
    with suppress(OSError):
        inode = Path(lock_path).stat().st_ino
        for pid in re.findall(rf"WRITE (\d+) \w+:\w+:{inode} ", Path("/proc/locks").read_text()):
            for stat_file in Path("/proc", pid).glob("task/*/stat"):
                if stat_file.read_bytes().rpartition(b")")[2].split()[0] in (b"R", b"D"):
                    return True
    return False
