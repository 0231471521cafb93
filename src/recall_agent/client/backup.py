"""Backs up every user and space to a directory of exports, and restores them.

The manifest is written last and has the checksum of each export, so a partial backup is detected.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from recall_agent.client.sync_memory import SyncMemory, SyncUserMemory
from recall_agent.errors import CorruptionError, InputError, StorageError
from recall_agent.memory.records.base import ProgressCallback
from recall_agent.memory.transfer import ImportResult
from recall_agent.settings import derive_space_key, derive_user_key

MANIFEST_NAME = "recall-agent-backup.json"
ACTOR = "backup"


class BackupEntry(BaseModel):
    """One user or space in a backup."""

    kind: Literal["user", "space"]
    id: str
    sha256: str | None = Field(None, description="Null if its memory could not be read.")

    @property
    def file_name(self) -> str:
        """A name from a hash of `id`, which can have any characters and any length."""
        derive_key = derive_user_key if self.kind == "user" else derive_space_key
        return f"{self.kind}-{derive_key(self.id)}.jsonl"

    def get_memory(self, memory: SyncMemory) -> SyncUserMemory:
        return (memory.user if self.kind == "user" else memory.space)(self.id, actor=ACTOR)


class _Manifest(BaseModel):
    entries: list[BackupEntry]


def is_backup(path: Path) -> bool:
    """Return whether `path` is the directory of a backup, complete or not."""
    exports = (path.glob(f"{kind}-{'[0-9a-z]' * 32}.jsonl") for kind in ("user", "space"))
    return (path / MANIFEST_NAME).exists() or any(map(any, exports))


def write_backup(
    memory: SyncMemory, directory: Path, on_progress: ProgressCallback
) -> list[BackupEntry]:
    """Export every space and user to `directory`, which must be new or empty.

    A corrupt memory does not stop the others. It raises `CorruptionError` at the end.
    """
    # Spaces come first, so that the users' contributions are restored to them.
    entries = [BackupEntry(kind="space", id=name) for name in memory.spaces()]
    entries += [BackupEntry(kind="user", id=id) for id in memory.users()]
    if not entries:
        raise InputError("No user or space is stored, so there is nothing to back up.")
    failures = []
    with _convert_os_errors():
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(directory.iterdir()):
            raise InputError(f"{directory} is not empty. Give a new directory for each backup.")
        for done, entry in enumerate(entries, 1):
            lines = (record.model_dump_json() for record in entry.get_memory(memory).export())
            try:
                entry.sha256 = _write_lines(directory / entry.file_name, lines)
            except CorruptionError as error:
                failures.append(f"The {entry.kind} {entry.id!r} is missing from it: {error}")
            on_progress("Exporting", done, len(entries))
        manifest = _Manifest(entries=entries)
        _write_lines(directory / MANIFEST_NAME, [manifest.model_dump_json(indent=1)])
    if failures:
        raise CorruptionError(" ".join(["The backup is incomplete.", *failures]))
    return entries


def restore_backup(
    memory: SyncMemory, directory: Path, on_progress: ProgressCallback, *, skip_broken: bool
) -> tuple[list[BackupEntry], ImportResult]:
    """Verify the backup in `directory`, then import it. Return its entries and the total counts."""
    with _convert_os_errors():
        entries = _load_manifest(directory).entries
        problems = {e.file_name: p for e in entries if (p := _find_problem(directory, e))}
    if problems and not skip_broken:
        raise InputError(
            f"The backup is incomplete in {len(problems):,} of {len(entries):,} files. "
            f"{next(iter(problems.values()))} Nothing was imported. "
            "To import the rest, pass --skip-broken."
        )
    entries = [entry for entry in entries if entry.file_name not in problems]
    total = ImportResult(added=0, skipped=0, broken=list(problems.values()))
    for done, entry in enumerate(entries, 1):
        path = directory / entry.file_name
        if path.stat().st_size:
            result = entry.get_memory(memory).import_file(path)
            total.added += result.added
            total.skipped += result.skipped
            for reason, count in result.left_out.items():
                total.left_out[reason] = total.left_out.get(reason, 0) + count
        on_progress("Importing", done, len(entries))
    return entries, total


def _load_manifest(directory: Path) -> _Manifest:
    try:
        return _Manifest.model_validate_json((directory / MANIFEST_NAME).read_bytes())
    except FileNotFoundError, NotADirectoryError, ValidationError:
        raise InputError(
            f"{directory} is an incomplete backup, or none: it has no valid {MANIFEST_NAME}, "
            "which `export --all` writes last. Nothing was imported."
        ) from None


def _find_problem(directory: Path, entry: BackupEntry) -> str | None:
    path, subject = directory / entry.file_name, f"The export of the {entry.kind} {entry.id!r}"
    if entry.sha256 is None:
        return f"{subject} failed when the backup was made."
    if not path.is_file():
        return f"{subject}, {path.name}, is missing."
    if _compute_checksum(path) != entry.sha256:
        return f"{subject}, {path.name}, is truncated or was changed."
    return None


def _write_lines(path: Path, lines: Iterable[str]) -> str:
    """Write `lines` to disk, for the owner alone to read, and return the file's checksum."""
    path.touch(mode=0o600)
    with path.open("wb") as file:
        file.writelines(f"{line}\n".encode() for line in lines)
        file.flush()
        os.fsync(file.fileno())
    return _compute_checksum(path)


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _convert_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot use the backup directory: {error}.") from None
