"""The data directory, its open shards, and the maintenance and heartbeat threads."""

import atexit
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from weakref import WeakSet, WeakValueDictionary

from recall_agent.errors import StorageError
from recall_agent.storage.edge.files import require_free_space, write_json
from recall_agent.storage.edge.shard import Shard, load_owner
from recall_agent.storage.edge.shard_lock import (
    COMPACTION_MARKERS_DIR,
    HEARTBEAT_INTERVAL_SECONDS,
    LOCK_REQUESTS_DIR,
    LOCKS_DIR,
    SHARDS_DIR,
    ShardLock,
    wrap_storage_errors,
)
from recall_agent.storage.edge.watchdog import CompactionWatchdog
from recall_agent.storage.process_local import ProcessLocal
from recall_agent.storage.protocol import Owner

logger = logging.getLogger(__name__)

# Each open shard costs a thread and about a hundred memory maps.
MAX_OPEN_SHARDS = 64
MAINTENANCE_INTERVAL_SECONDS = 0.05
COMPACTION_INTERVAL_SECONDS = 0.001
RETRY_DELAY_SECONDS = 5.0

# Stored names: other releases use the same subdirectories.
TRASH_DIR = "trash"
ERASURE_TIMES_DIR = "erased"
_SUBDIRECTORIES = (
    SHARDS_DIR,
    LOCKS_DIR,
    LOCK_REQUESTS_DIR,
    COMPACTION_MARKERS_DIR,
    TRASH_DIR,
    ERASURE_TIMES_DIR,
)


class DataDirectory:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        with self._wrap_errors():
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name in _SUBDIRECTORIES:
                (self.root / name).mkdir(exist_ok=True)
            self._empty_trash()
        self._is_closed = False
        self._reset_process_state()
        self._threads = ProcessLocal(self._start_threads)
        self._threads.get()
        with _fork_lock:
            _directories.add(self)

    @contextmanager
    def open_shard(self, key: str, *, create: bool = False) -> Iterator[Shard | None]:
        lock = self._get_lock(key)
        with lock.thread_lock, self._wrap_errors():
            if self._is_closed:
                raise StorageError("This memory is closed.")
            if shard := lock.acquire_shard(create=create):
                self._mark_recently_used(lock)
            yield shard

    def erase(self, key: str) -> None:
        lock = self._get_lock(key)
        with lock.thread_lock, self._wrap_errors():
            lock.erase(self.root / TRASH_DIR)
            self._empty_trash()

    def record_erasure_time(self, key: str, time: float) -> None:
        with self._wrap_errors():
            write_json(self.root / ERASURE_TIMES_DIR / key, time)

    def get_erasure_time(self, key: str) -> float | None:
        with self._wrap_errors(), suppress(FileNotFoundError):
            return float((self.root / ERASURE_TIMES_DIR / key).read_text())
        return None

    def list_keys(self, prefix: str = "") -> list[str]:
        return sorted(path.name for path in (self.root / SHARDS_DIR).glob(f"{prefix}*/"))

    def list_owners(self, key_prefix: str = "") -> list[Owner]:
        return [owner for key in self.list_keys(key_prefix) if (owner := self._load_owner(key))]

    def check(self) -> str:
        with self._wrap_errors():
            require_free_space(self.root)
            (self.root / LOCKS_DIR / "check").touch()
        return f"embedded, in {self.root}"

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._is_closed:
            return
        self._is_closed = True
        self._stop_maintenance.set()
        self._threads.get().join()
        # A failure to close one shard must not leave the others open.
        with ExitStack() as stack:
            stack.callback(self._stop_heartbeats.set)
            stack.callback(self.watchdog.stop)
            stack.callback(self._compact_closed_shards)
            for lock in list(self._recent_locks.values()):
                stack.callback(self._close_shard, lock)

    def suspend(self, stack: ExitStack) -> None:
        """Close every shard, and block all operations until `stack` is closed."""
        held_locks: set[ShardLock] = set()
        while True:
            self._registry_lock.acquire()
            if not (remaining_locks := set(self._locks.values()) - held_locks):
                stack.callback(self._registry_lock.release)
                return
            self._registry_lock.release()
            for lock in remaining_locks:
                stack.enter_context(lock.thread_lock)
                held_locks.add(lock)
                with self._log_failure(lock.key):
                    lock.release()

    def _reset_process_state(self) -> None:
        self._registry_lock = threading.Lock()
        self._locks: WeakValueDictionary[str, ShardLock] = WeakValueDictionary()
        self._recent_locks: dict[str, ShardLock] = {}
        self._retry_at: dict[str, float] = {}
        self._stop_maintenance, self._stop_heartbeats = threading.Event(), threading.Event()
        self.watchdog = CompactionWatchdog(self.root)
        if self._is_closed:
            self._stop_maintenance.set()
            self._stop_heartbeats.set()

    def _start_threads(self) -> threading.Thread:
        """Start this process's background threads, and return the maintenance thread."""
        threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()
        thread = threading.Thread(target=self._run_maintenance, name="maintenance", daemon=True)
        thread.start()
        atexit.register(self.close)
        return thread

    def _close_shard(self, lock: ShardLock) -> None:
        with lock.thread_lock, self._wrap_errors():
            try:
                if lock.shard:
                    lock.shard.compact()
            finally:
                lock.release()

    def _compact_closed_shards(self) -> None:
        """Complete the pending compactions of shards that no process has open."""
        for marker in list((self.root / COMPACTION_MARKERS_DIR).glob("*")):
            lock = self._get_lock(marker.name)
            with lock.thread_lock, self._log_failure(lock.key):
                lock.acquire_shard(wait=False)
                self._close_shard(lock)

    def _load_owner(self, key: str) -> Owner | None:
        path = self.root / SHARDS_DIR / key
        if not load_owner(path):
            # A shard from release 0.2.0 has no owner file until it is opened.
            with self._log_failure(key), self.open_shard(key):
                pass
        return load_owner(path)

    def _get_lock(self, key: str) -> ShardLock:
        self._threads.get()  # A forked process starts them on first use.
        with self._registry_lock:
            return self._locks.get(key) or self._locks.setdefault(key, ShardLock(self.root, key))

    def _mark_recently_used(self, lock: ShardLock) -> None:
        """Mark `lock` as most recently used, and evict idle shards beyond `MAX_OPEN_SHARDS`."""
        with self._registry_lock:
            self._recent_locks.pop(lock.key, None)
            self._recent_locks[lock.key] = lock
            excess = list(self._recent_locks.values())[:-MAX_OPEN_SHARDS]
        for oldest in excess:
            self._run_if_idle(oldest, self._evict_shard)

    def _evict_shard(self, lock: ShardLock) -> None:
        self._recent_locks.pop(lock.key, None)
        lock.release()

    def _send_heartbeats(self) -> None:
        """Run in a separate thread, as maintenance and `close` can hold a lock for seconds."""
        while not self._stop_heartbeats.wait(HEARTBEAT_INTERVAL_SECONDS):
            with self._registry_lock:
                for lock in self._locks.values():
                    lock.send_heartbeat()

    def _run_maintenance(self) -> None:
        interval = MAINTENANCE_INTERVAL_SECONDS
        while not self._stop_maintenance.wait(interval):
            interval = RETRY_DELAY_SECONDS
            with self._log_failure("data directory"):
                # Faster than `Path.iterdir`, and this runs 20 times per second.
                requested_keys = os.listdir(self.root / LOCK_REQUESTS_DIR)  # noqa: PTH208
                for lock in list(self._recent_locks.values()):
                    if lock.key in requested_keys:
                        # The timeout avoids a deadlock: the thread that holds `thread_lock` may
                        # be waiting for a process that is waiting for this thread.
                        self._run_if_idle(lock, ShardLock.hand_off, MAINTENANCE_INTERVAL_SECONDS)
                    else:
                        self._run_if_idle(lock, self._maintain_shard)
                markers = (self.root / COMPACTION_MARKERS_DIR).iterdir()
                pending = (self._get_lock(marker.name) for marker in markers)
                is_busy = any(
                    self._run_if_idle(lock, self._run_compaction_step, MAINTENANCE_INTERVAL_SECONDS)
                    for lock in pending
                )
                interval = COMPACTION_INTERVAL_SECONDS if is_busy else MAINTENANCE_INTERVAL_SECONDS

    def _maintain_shard(self, lock: ShardLock) -> None:
        if lock.shard and not self._is_backing_off(lock.key):
            lock.shard.flush_if_due()
            lock.shard.add_next_index()
        elif lock.is_handed_off:
            lock.acquire_shard(wait=False)

    def _run_compaction_step(self, lock: ShardLock) -> bool:
        shard = None if self._is_backing_off(lock.key) else lock.acquire_shard(wait=False)
        if shard:
            self._mark_recently_used(lock)
        if not shard or not shard.is_compaction_due:
            return False
        if not shard.compact_if_small():
            shard.compact_next_page()
        return True

    def _run_if_idle[T](
        self, lock: ShardLock, action: Callable[[ShardLock], T], timeout: float = 0
    ) -> T | None:
        """Return `action(lock)`, or None if `thread_lock` is busy. Log a failure, don't raise."""
        if lock.thread_lock.acquire(timeout=timeout):
            try:
                with self._log_failure(lock.key):
                    return action(lock)
            finally:
                lock.thread_lock.release()
        return None

    def _empty_trash(self) -> None:
        for path in (self.root / TRASH_DIR).iterdir():
            shutil.rmtree(path, ignore_errors=True)

    def _is_backing_off(self, key: str) -> bool:
        return time.monotonic() < self._retry_at.get(key, 0)

    @contextmanager
    def _log_failure(self, key: str) -> Iterator[None]:
        """Log a `StorageError` and back off from `key`, so that other shards are unaffected."""
        try:
            with self._wrap_errors():
                yield
        except StorageError as error:
            logger.warning("%s", error)
            self._retry_at[key] = time.monotonic() + RETRY_DELAY_SECONDS

    def _wrap_errors(self) -> AbstractContextManager[None]:
        return wrap_storage_errors(
            lambda cause: f"Cannot use the data directory {self.root}: {cause}"
        )


def compact_data_directory(root: Path) -> None:
    """Complete the pending compactions in `root`. Creates nothing if `root` was removed."""
    if any((root / COMPACTION_MARKERS_DIR).glob("*")):
        DataDirectory(root).close()


_directories: WeakSet[DataDirectory] = WeakSet()
_fork_lock = threading.Lock()
_suspensions = ExitStack()


def _suspend_before_fork() -> None:
    """Close all shards: a child would inherit Edge's file locks, but not its threads."""
    _fork_lock.acquire()
    for directory in list(_directories):
        directory.suspend(_suspensions)


def _resume_in_parent() -> None:
    _suspensions.close()
    _fork_lock.release()


def _resume_in_child() -> None:
    _suspensions.pop_all()
    for directory in _directories:
        atexit.unregister(directory.close)
        directory.watchdog.close_pipe()
        directory._reset_process_state()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_suspend_before_fork,
        after_in_parent=_resume_in_parent,
        after_in_child=_resume_in_child,
    )
