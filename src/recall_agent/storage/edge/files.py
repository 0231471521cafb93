"""File-level safeguards: free-space checks, atomic writes and corruption detection.

Edge treats a missing or truncated file as an incomplete write from a crash: it opens without that
file's records, and may delete the rest. So each flush writes a manifest of file sizes, which is
verified before Edge opens the shard again. Edge does not detect modified bytes either, so a closed
shard also has checksums.
"""

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from recall_agent.errors import StorageError

# Edge writes through memory maps, so a full disk would kill the process with SIGBUS.
MIN_FREE_BYTES = 128 * 2**20
MANIFEST_FILE, CHECKSUMS_FILE = "inventory.json", "checksums.json"
EDGE_CONFIG_FILE = "edge_config.json"
# Edge rewrites these files, so they may shrink. Its other files only grow.
_REWRITTEN_SUFFIXES = (".json", "_journal.dat")
_ZERO_BLOCK = bytes(2**18)


def require_free_space(path: Path, required_bytes: int = MIN_FREE_BYTES) -> None:
    if shutil.disk_usage(path).free < required_bytes:
        raise StorageError(
            f"The disk that holds {path} has under {required_bytes >> 20} MB free. Free disk space."
        )


def write_json(path: Path, value: object) -> None:
    """Write `value` atomically: after a power loss, `path` has the old or the new content."""
    temporary_path = path.with_name(f"{uuid.uuid4()}.draft")
    try:
        with temporary_path.open("w") as file:
            json.dump(value, file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    """Parse a file that can be regenerated. Return None if it is missing or invalid."""
    with suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_bytes())
    return None


def write_manifest(generation: Path) -> None:
    """Record the file sizes of `generation`. Call right after a flush, so that all are durable."""
    sizes = {
        name: (generation / name).stat().st_size
        for name in _list_segment_files(generation)
        if not name.endswith(_REWRITTEN_SUFFIXES)
    }
    # Without the newest WAL entries, Edge reuses operation numbers and ignores writes as stale.
    open_logs = generation.glob("wal/open-*")
    active_logs = sorted(open_logs, key=lambda log: int(log.name.removeprefix("open-")))[:1]
    for log in (*active_logs, *generation.glob("wal/closed-*")):
        sizes[f"wal/{log.name}"] = log.stat().st_size
    if sizes != read_json(generation / MANIFEST_FILE):
        write_json(generation / MANIFEST_FILE, sizes)


def write_checksums(generation: Path) -> None:
    """Record segment checksums. Call right after closing, which flushes. The WAL has its own."""
    checksums = {
        name: _compute_checksum(generation / name) for name in _list_segment_files(generation)
    }
    write_json(generation / CHECKSUMS_FILE, {"files": checksums})


def load_checksums(generation: Path) -> dict[str, int]:
    """Return the checksums by file name. Empty unless `generation` was closed cleanly."""
    return dict((read_json(generation / CHECKSUMS_FILE) or {}).get("files", {}))


def clear_checksums(generation: Path) -> None:
    """Empty the checksums file. Call before opening the shard.

    The file is synced, because stale checksums after a power loss would report intact files as
    corrupt.
    """
    with (generation / CHECKSUMS_FILE).open("w") as file:
        os.fsync(file.fileno())


def find_corruption(generation: Path) -> Iterator[str]:
    """Yield a description of each corrupt file in `generation`, without modifying any."""
    segments = [path for path in generation.glob("segments/[!.]*") if path.is_dir()]
    if not segments:
        yield "the segments directory is missing or empty"
    # Release 0.2.0 wrote no manifest.
    sizes = {f"segments/{segment.name}/version.info": 1 for segment in segments}
    manifest = read_json(generation / MANIFEST_FILE)
    sizes |= manifest or {}
    # On WAL rotation, Edge renames the full file and deletes the earlier ones.
    has_rotated = any(f"wal/{log.name}" not in sizes for log in generation.glob("wal/closed-*"))
    for name, size in sizes.items():
        if name.startswith("wal/closed-") or (has_rotated and name.startswith("wal/")):
            continue
        try:
            if (generation / name).stat().st_size < size:
                yield f"{name} is truncated"
        except FileNotFoundError:
            yield f"{name} is missing"
    configs = (EDGE_CONFIG_FILE, *(f"segments/{s.name}/segment.json" for s in segments))
    yield from (f"{name} is unreadable" for name in configs if not read_json(generation / name))
    # An operator deletes the manifest to skip these checks and recover what Edge can open.
    if not manifest:
        return
    checksums = load_checksums(generation)
    for name, checksum in checksums.items():
        if _compute_checksum(generation / name) != checksum:
            yield f"{name} has changed since it was closed"
    # Edge would merge files of two shards. An open shard gains files, but never a segment.
    names = [f"segments/{segment.name}/version.info" for segment in segments]
    if checksums:
        closed_logs = (f"wal/{log.name}" for log in generation.glob("wal/closed-*"))
        names = [*_list_segment_files(generation), *closed_logs]
    for name in names:
        if name not in manifest and name not in checksums:
            yield f"{name} is unexpected, as when a backup is copied over existing files"


def _list_segment_files(generation: Path) -> list[str]:
    files = []
    for directory, _, names in os.walk(generation / "segments"):
        prefix = os.path.relpath(directory, generation).replace(os.sep, "/")
        files += [f"{prefix}/{name}" for name in names if not name.startswith(".")]
    return files


def _compute_checksum(path: Path) -> int:
    """Return the CRC-32 of `path`, up to the zero padding that follows Edge's data."""
    checksum = 0
    with path.open("rb") as file:
        while (block := file.read(len(_ZERO_BLOCK))) and block != _ZERO_BLOCK:
            checksum = zlib.crc32(block, checksum)
    return checksum
