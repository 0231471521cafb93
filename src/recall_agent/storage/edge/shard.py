"""One user's Qdrant Edge shard: crash-safe creation, flushing, indexing and compaction.

Deleted text stays in Edge's write-ahead log (WAL) and payload files, so a deletion is followed by a
compaction: the live points are copied to new files, and the old files are removed. The shard
directory therefore holds a numbered generation. Each is built in a staging directory and then
renamed, so a kill at any time leaves a complete one.
"""

import json
import math
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import qdrant_edge as edge

from recall_agent.errors import StorageError
from recall_agent.storage.edge import payload_cache
from recall_agent.storage.edge.files import (
    EDGE_CONFIG_FILE,
    MANIFEST_FILE,
    clear_checksums,
    find_corruption,
    load_checksums,
    read_json,
    require_free_space,
    write_checksums,
    write_json,
    write_manifest,
)
from recall_agent.storage.protocol import (
    HEADER_ID,
    KEYWORD_FIELDS,
    NUMBER_FIELDS,
    PAGE_SIZE,
    SPARSE_VECTOR_NAME,
    DenseVector,
    Owner,
    VectorSpace,
    parse_owner,
)

# Opening needs 90 MB on tmpfs. This is below `MIN_FREE_BYTES`, so reads outlast writes.
MIN_FREE_BYTES_TO_OPEN = 96 * 2**20
# A power loss can discard the writes of this interval.
FLUSH_INTERVAL_SECONDS = 5.0
# A larger shard is compacted one page at a time, so that its operations can run between pages.
MAX_SINGLE_STEP_COMPACTION_POINTS = 2_000
# Deletions share one background compaction, which starts when they pause or at the maximum delay.
DELETION_BURST_GAP_SECONDS = 1.0
MAX_COMPACTION_DELAY_SECONDS = 3.0
# Payload indexes cost 800 fsyncs to create, and save a smaller shard under 1 ms per query.
IDLE_INDEXING_THRESHOLD = 64
# A smaller shard is indexed only after deletions stop, as each compaction discards its indexes.
INDEXING_THRESHOLD = 1_000
INDEXING_DELAY_SECONDS = 5.0
INDEXES = {
    **dict.fromkeys(KEYWORD_FIELDS, edge.PayloadSchemaType.Keyword),
    **dict.fromkeys(NUMBER_FIELDS, edge.PayloadSchemaType.Float),
}
# Edge holds the GIL during disk I/O. These sleeps let other users' threads run.
POST_INDEXING_SLEEP_SECONDS, POST_CLOSE_SLEEP_SECONDS = 0.005, 0.025
# Stored outside the generations, so that listing users opens no shard, and the owner of a corrupt
# shard is known.
OWNER_FILE = "owner.json"
STAGING_DIR = "building"


class Shard:
    """An open shard. Not thread-safe: the caller holds its file lock and its thread lock."""

    def __init__(self, path: Path, compaction_marker: Path) -> None:
        """Open or create the shard. `compaction_marker` exists while a compaction is pending."""
        self._path = path
        self._compaction_marker = compaction_marker
        self._staging_path = path / STAGING_DIR
        self._staging: edge.EdgeShard | None = None
        self._copy_offset: edge.PointId | None = None
        self._flush_at: float | None = None
        self._deleted_at = -math.inf
        self._compaction_deadline = math.inf
        require_free_space(path, MIN_FREE_BYTES_TO_OPEN)
        generations = sorted(list_generations(path))
        if len(generations) > 1 and not self._is_interrupted_promotion(generations):
            raise OSError(
                f"it has generations {' and '.join(map(str, generations))}, as when a backup is "
                "copied over existing files. Keep one of these numbered directories, and move the "
                "others elsewhere"
            )
        self._generation = max(generations, default=0)
        if self._generation:
            if corruption := next(find_corruption(self._live_path), None):
                raise OSError(corruption)
            clear_checksums(self._live_path)
            self._load_generation()
        elif load_owner(path):
            raise OSError("the numbered generation directory that holds its records is missing")
        else:
            self._promote_staging(self._create_staging({}))
        self.vector_sizes = self._read_vector_sizes()
        self.write_owner()

    @property
    def is_compaction_due(self) -> bool:
        due_at = min(self._deleted_at + DELETION_BURST_GAP_SECONDS, self._compaction_deadline)
        return time.monotonic() >= due_at and self._compaction_marker.exists()

    @property
    def point_count(self) -> int:
        return self.live.count(edge.CountRequest())

    def update(self, operation: edge.UpdateOperation) -> None:
        require_free_space(self._path)
        self.live.update(operation)
        if self._staging:
            self._staging.update(operation)
        self._flush_at = self._flush_at or time.monotonic() + FLUSH_INTERVAL_SECONDS
        # The maintenance thread also flushes, but a busy writer can starve it.
        self.flush_if_due()

    def write_owner(self) -> None:
        if not load_owner(self._path):
            for header in self.live.retrieve([HEADER_ID], True, False):
                write_json(self._path / OWNER_FILE, parse_owner(header.payload or {}))

    def add_vector_space(self, space: VectorSpace) -> None:
        if space.name not in self.vector_sizes:
            self.update(edge.UpdateOperation.create_dense_vector(*space, edge.Distance.Cosine))
            self.vector_sizes[space.name] = space.size

    def drop_vector_space(self, name: str) -> None:
        if self.vector_sizes.pop(name, None):
            # The vector's files are removed, which is not corruption. The next flush writes a new
            # manifest.
            (self._live_path / MANIFEST_FILE).unlink(missing_ok=True)
            self.update(edge.UpdateOperation.delete_vector_name(name))

    def add_next_index(self) -> bool:
        """Create one missing payload index if indexing is due. Return whether one was created."""
        missing = [name for name in INDEXES if name not in self.indexed_fields]
        is_idle = time.monotonic() >= self._deleted_at + INDEXING_DELAY_SECONDS
        threshold = IDLE_INDEXING_THRESHOLD if is_idle else INDEXING_THRESHOLD
        if not missing or self.point_count <= threshold:
            return False
        self.update(edge.UpdateOperation.create_field_index(missing[0], INDEXES[missing[0]]))
        self.indexed_fields.add(missing[0])
        time.sleep(POST_INDEXING_SLEEP_SECONDS)
        return True

    def validate_vectors(self, vectors: Sequence[DenseVector]) -> None:
        """Check `vectors` first, as Edge accepts NaN and partly applies an invalid batch."""
        for name, values in vectors:
            if len(values) != self.vector_sizes.get(name) or not math.isfinite(sum(values)):
                raise StorageError(
                    f"The embedder returned an invalid vector of size {len(values)}: "
                    f"expected {self.vector_sizes.get(name)} finite values."
                )

    def delete_points(self, ids: Sequence[str]) -> None:
        """Delete the points `ids`, and schedule the compaction that removes their bytes."""
        # Write the marker first, so that the compaction survives a kill.
        self._write_compaction_marker()
        self.abort_compaction()
        self.update(edge.UpdateOperation.delete_points(list(ids)))
        now = self._deleted_at = time.monotonic()
        deadline = min(self._compaction_deadline, now + MAX_COMPACTION_DELAY_SECONDS)
        self._compaction_deadline = deadline
        # The maintenance thread also compacts, but a busy writer can starve it.
        if now >= deadline:
            self.compact_if_small()

    def compact_if_small(self) -> bool:
        """Complete any pending compaction if the shard is small. Return whether it is small."""
        if is_small := self.point_count <= MAX_SINGLE_STEP_COMPACTION_POINTS:
            self.compact()
        return is_small

    def compact(self) -> None:
        while self._compaction_marker.exists():
            self.compact_next_page()

    def compact_next_page(self) -> None:
        """Copy one page of points to the staging shard, and promote it after the last page.

        `update` applies writes between two pages to both generations.
        """
        if not self._staging:
            self._staging = self._create_staging(self.vector_sizes)
            for name, schema in INDEXES.items() if self.point_count > INDEXING_THRESHOLD else ():
                self._staging.update(edge.UpdateOperation.create_field_index(name, schema))
                time.sleep(POST_INDEXING_SLEEP_SECONDS)
        require_free_space(self._path)
        records, next_id = self.live.scroll(
            edge.ScrollRequest(self._copy_offset, PAGE_SIZE, with_payload=True, with_vector=True)
        )
        points = [edge.Point(r.id, r.vector or {}, r.payload) for r in records]
        self._staging.update(edge.UpdateOperation.upsert_points(points))
        self._copy_offset = next_id
        if next_id is None:
            staging, self._staging = self._staging, None
            self._write_compaction_marker()
            self._promote_staging(staging, previous=self.live)
            self._compaction_marker.unlink()
            self._compaction_deadline = math.inf

    def abort_compaction(self) -> None:
        if self._staging:
            self._staging.close()
            self._staging = self._copy_offset = None
            shutil.rmtree(self._staging_path)

    def flush_if_due(self) -> None:
        """Flush after `FLUSH_INTERVAL_SECONDS`. The WAL survives a kill, but not a power loss."""
        if self._flush_at and time.monotonic() >= self._flush_at:
            require_free_space(self._path)
            self.live.flush()
            write_manifest(self._live_path)
            self._flush_at = None

    def close(self) -> None:
        self.abort_compaction()
        self.live.close()
        payload_cache.clear()
        # If the disk is full, the previous manifest remains valid.
        with suppress(OSError):
            write_manifest(self._live_path)
            write_checksums(self._live_path)

    @property
    def _live_path(self) -> Path:
        return self._path / str(self._generation)

    def _write_compaction_marker(self) -> None:
        self._compaction_marker.write_text(str(self._generation))

    def _is_interrupted_promotion(self, generations: Sequence[int]) -> bool:
        """Return whether the sorted `generations` are the source and result of a compaction."""
        source = generations[0]
        return (
            list(generations) == [source, source + 1]
            and self._compaction_marker.exists()
            # Releases up to 0.3.0 wrote an empty marker.
            and self._compaction_marker.read_text() in ("", str(source))
            and not any(load_checksums(self._path / str(number)) for number in generations)
        )

    def _create_staging(self, vector_sizes: Mapping[str, int]) -> edge.EdgeShard:
        shutil.rmtree(self._staging_path, ignore_errors=True)
        self._staging_path.mkdir()
        config = edge.EdgeConfig(
            vectors={
                name: edge.EdgeVectorParams(size, edge.Distance.Cosine, memory=edge.Memory.Cold)
                for name, size in vector_sizes.items()
            },
            sparse_vectors={
                SPARSE_VECTOR_NAME: edge.EdgeSparseVectorParams(modifier=edge.Modifier.Idf)
            },
            payload_memory=edge.Memory.Cold,
            max_search_threads=1,
        )
        return edge.EdgeShard.create(str(self._staging_path), config)

    def _promote_staging(
        self, staging: edge.EdgeShard, previous: edge.EdgeShard | None = None
    ) -> None:
        is_slow_to_close = bool(staging.info().payload_schema)
        staging.close()
        write_manifest(self._staging_path)
        self._staging_path.rename(self._path / str(self._generation + 1))
        self._generation += 1
        self._flush_at = None
        if previous:
            previous.close()
            payload_cache.clear()
        if is_slow_to_close:
            time.sleep(POST_CLOSE_SLEEP_SECONDS)
        self._load_generation()

    def _load_generation(self) -> None:
        self.live = edge.EdgeShard.load(str(self._live_path))
        self.indexed_fields = set(self.live.info().payload_schema)
        # Any other directory was put there by an operator, and may be a backup.
        for obsolete_path in (self._path / str(self._generation - 1), self._staging_path):
            if obsolete_path.exists():
                shutil.rmtree(obsolete_path)

    def _read_vector_sizes(self) -> dict[str, int]:
        config = (self._live_path / EDGE_CONFIG_FILE).read_text()
        vectors: Mapping[str, Mapping[str, int]] = json.loads(config).get("vectors", {})
        return {name: params["size"] for name, params in vectors.items()}


def list_generations(path: Path) -> list[int]:
    return [int(entry.name) for entry in path.iterdir() if entry.name.isdigit()]


def load_owner(path: Path) -> Owner | None:
    return Owner(*fields) if (fields := read_json(path / OWNER_FILE)) else None
