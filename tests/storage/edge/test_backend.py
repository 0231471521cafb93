"""Edge backend guarantees: physical deletion, crash recovery, a full disk and shard locks."""

import secrets
import shutil
import struct
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from recall_agent.errors import StorageError
from recall_agent.storage.edge import EdgeBackend, directory, payload_cache, shard, shard_lock
from recall_agent.storage.protocol import (
    PAGE_SIZE,
    DenseVector,
    Query,
    VectorSpace,
    match_any,
    scan_points,
)
from tests.storage.files import read_directory_bytes
from tests.storage.points import (
    KIM,
    LEE,
    VECTOR_SPACE,
    build_point,
    build_vector,
    derive_point_id,
    list_point_numbers,
)
from tests.storage.processes import start_process, wait_until


def wait_for_compaction(root):
    wait_until(lambda: not (root / "unscrubbed" / KIM).exists())


@pytest.fixture
def collection(edge_backend):
    collection = edge_backend.get_collection(KIM)
    collection.prepare(VECTOR_SPACE)
    return collection


@pytest.mark.parametrize("other_point_count", [1, 100])
def test_a_deleted_point_leaves_no_bytes_on_disk(edge_backend, collection, other_point_count):
    # Random text is incompressible, so a byte search finds any remaining copy.
    text, tag = secrets.token_hex(16), secrets.token_hex(16)
    unit_vector = [0.36, 0.48, 0.8]
    collection.prepare(VectorSpace("cube", 3))
    collection.upsert(
        [build_point(n, build_vector(1, n), kind="fact") for n in range(other_point_count)]
    )
    collection.upsert(
        [build_point("secret", DenseVector("cube", unit_vector), text=text, tags=[tag])]
    )
    byte_patterns = [text.encode(), tag.encode(), struct.pack("3f", *unit_vector)]
    with edge_backend.open_shard(KIM) as open_shard:
        open_shard.live.flush()
    assert all(pattern in read_directory_bytes(edge_backend.root) for pattern in byte_patterns)
    old_files = {path for path in (edge_backend.root / "users").rglob("*") if path.is_file()}

    collection.query([Query([], 1, DenseVector("cube", unit_vector))])
    assert payload_cache._cache

    collection.delete([derive_point_id("secret")])
    wait_for_compaction(edge_backend.root)
    assert not payload_cache._cache
    assert not any(pattern in read_directory_bytes(edge_backend.root) for pattern in byte_patterns)
    assert not any(path.exists() for path in old_files)
    assert collection.count([]) == other_point_count


def test_an_erased_user_leaves_no_files(edge_backend, collection):
    collection.upsert([build_point(1, text="private")])
    collection.drop()
    assert read_directory_bytes(edge_backend.root) == b""


def test_writes_during_background_compaction_are_kept(edge_backend, collection, monkeypatch):
    monkeypatch.setattr(shard, "MAX_SINGLE_STEP_COMPACTION_POINTS", 1)
    point_count, text = 3 * PAGE_SIZE, secrets.token_hex(16)
    collection.upsert(
        [build_point(n, status="old") for n in range(point_count)] + [build_point("x", text=text)]
    )
    with edge_backend.open_shard(KIM) as open_shard:  # Blocks the maintenance thread.
        collection.delete([derive_point_id("x")])
        open_shard.compact_next_page()
        collection.patch({derive_point_id(n): {"status": "new"} for n in range(point_count)})
        collection.upsert([build_point(-n, status="new") for n in range(1, 21)])
        assert (edge_backend.root / "unscrubbed" / KIM).exists()
    wait_until(lambda: not (edge_backend.root / "unscrubbed" / KIM).exists())
    assert (
        collection.count([match_any("status", "new")]) == collection.count([]) == point_count + 20
    )
    assert text.encode() not in read_directory_bytes(edge_backend.root)


def test_a_small_shard_is_reindexed_after_compaction_with_the_same_results(
    edge_backend, collection, monkeypatch
):
    def get_indexed_fields():
        with edge_backend.open_shard(KIM) as open_shard:
            return set(open_shard.live.info().payload_schema)

    monkeypatch.setattr(shard, "INDEXING_DELAY_SECONDS", 0)
    collection.upsert([build_point(n, time=n, kind="odd" if n % 2 else "even") for n in range(100)])
    assert get_indexed_fields() == set(shard.INDEXES)
    newest_queries = [Query([match_any("kind", "odd")], 2, order_by="time")]
    with edge_backend.open_shard(KIM) as open_shard:  # Blocks the maintenance thread.
        collection.delete([derive_point_id(99)])
        open_shard.compact()
        assert (get_indexed_fields(), list_point_numbers(collection.query(newest_queries)[0])) == (
            set(),
            [97, 95],
        )
    wait_until(lambda: get_indexed_fields() == set(shard.INDEXES))
    assert list_point_numbers(collection.query(newest_queries)[0]) == [97, 95]


def test_deleted_points_do_not_affect_idf_after_compaction(edge_backend, collection):
    collection.upsert([build_point(n, keywords={n: 1.0}) for n in (1, 2)])
    query = Query([], 1, {1: 1.0})
    before = collection.query([query])
    collection.upsert([build_point(n, keywords={1: 0.5}) for n in (3, 4)])
    collection.delete([derive_point_id(3), derive_point_id(4)])
    wait_for_compaction(edge_backend.root)
    assert collection.query([query]) == before


@pytest.mark.parametrize("step", ["shard.Shard._promote_staging", "shard.Shard._load_generation"])
def test_a_kill_during_shard_creation_leaves_a_usable_directory(tmp_path, step):
    assert (
        start_process(tmp_path, f"{step} = kill_process; collection.prepare(VECTOR_SPACE)").wait()
        == -9
    )
    with closing(EdgeBackend(tmp_path)) as backend:
        collection = backend.get_collection(KIM)
        collection.prepare(VECTOR_SPACE)
        collection.upsert([build_point(1, build_vector(1, 0))])
        assert collection.count([]) == 1


@pytest.mark.parametrize("step", ["compact_next_page", "_promote_staging", "_load_generation"])
def test_an_interrupted_compaction_is_finished_by_the_next_process(tmp_path, step):
    text = secrets.token_hex(16)
    code = f"""
        collection.prepare(VECTOR_SPACE)
        collection.upsert([build_point(1, build_vector(1, 0)), build_point(2, text={text!r})])
        shard.Shard.{step} = kill_process
        collection.delete([derive_point_id(2)])
        backend.close()
    """
    assert start_process(tmp_path, code).wait() == -9
    assert text.encode() in read_directory_bytes(tmp_path)
    with closing(EdgeBackend(tmp_path)) as backend:
        wait_until(lambda: not (tmp_path / "unscrubbed" / KIM).exists())
        [points] = backend.get_collection(KIM).query([Query([], 5, build_vector(1, 0))])
        assert (list_point_numbers(points), backend.get_collection(KIM).count([])) == ([1], 1)
    assert text.encode() not in read_directory_bytes(tmp_path)


def test_two_processes_hand_off_the_shard_lock_between_writes(edge_backend, collection):
    process = start_process(
        edge_backend.root,
        """
        for n in range(20):
            collection.upsert([build_point(n, build_vector(1, n), kind="theirs")])
        collection.delete([derive_point_id(0)])
        backend.close()
        """,
    )
    write_count = 0
    while process.poll() is None:
        collection.upsert([build_point(f"ours {write_count % 30}", kind="ours")])
        write_count += 1
        time.sleep(0.005)
    assert process.returncode == 0
    assert sorted(
        list_point_numbers(scan_points(collection, [match_any("kind", "theirs")]))
    ) == list(range(1, 20))
    assert collection.count([match_any("kind", "ours")]) == min(write_count, 30)


def test_another_process_can_erase_an_open_shard(edge_backend, collection):
    collection.upsert([build_point(1)])
    assert start_process(edge_backend.root, "collection.drop()").wait() == 0
    assert collection.count([]) == 0
    with pytest.raises(StorageError, match="erased"):
        collection.upsert([build_point(2)])


def test_a_shard_lock_timeout_reports_the_other_process(edge_backend, collection, monkeypatch):
    monkeypatch.setattr(shard_lock, "LOCK_TIMEOUT_SECONDS", 0.1)
    with closing(EdgeBackend(edge_backend.root)) as second_backend, edge_backend.open_shard(KIM):  # noqa: SIM117
        with pytest.raises(StorageError, match=r"after 0\.1 s.*Another process holds"):
            second_backend.get_collection(KIM).count([])
    collection.upsert([build_point(1)])
    assert collection.count([]) == 1


def test_a_full_disk_stops_writes_but_not_reads_or_erasing(edge_backend, collection, monkeypatch):
    collection.upsert([build_point(1)])
    edge_backend.close()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100 * 2**20))
    with closing(EdgeBackend(edge_backend.root)) as backend:
        collection = backend.get_collection(KIM)
        for write in (
            lambda: collection.upsert([build_point(2)]),
            lambda: backend.get_collection(LEE).prepare(VECTOR_SPACE),
            backend.check,
        ):
            with pytest.raises(StorageError, match="Free disk space"):
                write()
        assert backend.list_keys() == [KIM]
        assert list_point_numbers(scan_points(collection, [])) == [1]
        collection.drop()
        assert backend.list_keys() == []


def test_the_number_of_open_shards_is_bounded(edge_backend, monkeypatch):
    monkeypatch.setattr(directory, "MAX_OPEN_SHARDS", 2)
    keys = [f"{n:032}" for n in range(5)]
    for key in keys:
        edge_backend.get_collection(key).prepare(VECTOR_SPACE)
        edge_backend.get_collection(key).upsert([build_point(key)])
    assert [
        list_point_numbers(scan_points(edge_backend.get_collection(key), [])) for key in keys
    ] == [[k] for k in keys]
    assert sum(bool(lock.shard) for lock in edge_backend._locks.values()) <= 3


def test_a_deletion_burst_shares_one_compaction(edge_backend, collection, monkeypatch):
    monkeypatch.setattr(shard, "DELETION_BURST_GAP_SECONDS", 600)
    monkeypatch.setattr(shard, "MAX_COMPACTION_DELAY_SECONDS", 600)
    texts = [secrets.token_hex(16) for _ in range(30)]
    collection.upsert([build_point(n, text=text) for n, text in enumerate(texts)])
    for n in range(29):
        collection.delete([derive_point_id(n)])
    edge_backend.close()

    [generation] = shard.list_generations(edge_backend.root / "users" / KIM)
    assert generation == 2
    file_bytes = read_directory_bytes(edge_backend.root)
    assert [text for text in texts if text.encode() in file_bytes] == texts[-1:]


def test_indexing_is_deferred_during_a_deletion_burst(edge_backend, collection, monkeypatch):
    current_time = time.monotonic()
    monkeypatch.setattr(
        shard, "time", SimpleNamespace(monotonic=lambda: current_time, sleep=time.sleep)
    )
    collection.upsert([build_point(n) for n in range(60)])
    for n in range(30):
        collection.delete([derive_point_id(n)])
        collection.upsert([build_point(f"added {n} {index}") for index in range(5)])
        current_time += shard.DELETION_BURST_GAP_SECONDS / 2
        collection.upsert([build_point(f"tombstone {n}")])
        with edge_backend.open_shard(KIM) as open_shard:
            assert not open_shard.live.info().payload_schema
    current_time += shard.INDEXING_DELAY_SECONDS
    wait_until(lambda: open_shard.indexed_fields == set(shard.INDEXES))


def test_compaction_starts_when_a_deletion_burst_ends(edge_backend, collection, monkeypatch):
    monkeypatch.setattr(shard, "DELETION_BURST_GAP_SECONDS", 0.1)
    text = secrets.token_hex(16)
    collection.upsert([build_point(1, text=text)])
    collection.delete([derive_point_id(1)])
    wait_until(lambda: not (edge_backend.root / "unscrubbed" / KIM).exists())
    assert text.encode() not in read_directory_bytes(edge_backend.root)


@pytest.mark.parametrize("keeps_writing", [True, False])
def test_a_write_is_flushed_within_the_flush_interval(
    edge_backend, collection, monkeypatch, keeps_writing
):
    def count_flushed_points():
        versions = edge_backend.root.rglob("mutable_id_tracker.versions")
        return sum(path.stat().st_size // 8 for path in versions)

    clock = SimpleNamespace(monotonic=lambda: current_time, sleep=time.sleep)
    current_time = time.monotonic()
    monkeypatch.setattr(shard, "time", clock)
    with edge_backend.open_shard(KIM):  # Blocks maintenance, as a busy writer can.
        for n in range(7 if keeps_writing else 1):
            collection.upsert([build_point(n)])
            current_time += 1
        assert (count_flushed_points() > 0) == keeps_writing
    current_time += shard.FLUSH_INTERVAL_SECONDS
    wait_until(lambda: count_flushed_points() == (7 if keeps_writing else 1))


def test_a_closed_backend_rejects_operations(edge_backend, collection):
    edge_backend.close()
    with pytest.raises(StorageError, match="closed"):
        collection.count([])
