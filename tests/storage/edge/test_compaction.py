"""A deletion returns before its compaction, which completes however the process ends."""

import secrets
import sys
import time
from types import SimpleNamespace

import pytest

from recall_agent.storage.edge import directory, shard
from tests.storage.files import read_directory_bytes
from tests.storage.points import KIM, LEE, VECTOR_SPACE, build_point, derive_point_id
from tests.storage.processes import start_process, wait_until

DELETED_TEXT, KEPT_TEXT = secrets.token_hex(16), secrets.token_hex(16)


def assert_compacted(root):
    file_bytes = read_directory_bytes(root)
    assert DELETED_TEXT.encode() not in file_bytes
    assert KEPT_TEXT.encode() in file_bytes


def run_deletion(root, final_statement):
    code = f"""
        shard.DELETION_BURST_GAP_SECONDS = shard.MAX_COMPACTION_DELAY_SECONDS = 600
        collection.prepare(VECTOR_SPACE)
        collection.upsert([build_point(1, text={DELETED_TEXT!r})])
        collection.upsert([build_point(2, text={KEPT_TEXT!r})])
        collection.delete([derive_point_id(1)])
        {final_statement}
    """
    return start_process(root, code, has_watchdog=True).wait()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now, sleep=time.sleep)
    monkeypatch.setattr(shard, "time", clock)
    return clock


@pytest.fixture
def collection(edge_backend, clock):
    collection = edge_backend.get_collection(KIM)
    collection.prepare(VECTOR_SPACE)
    collection.upsert([build_point(1, text=DELETED_TEXT), build_point(2, text=KEPT_TEXT)])
    return collection


def test_a_deletion_returns_before_its_compaction(edge_backend, collection, clock):
    collection.delete([derive_point_id(1)])
    assert shard.list_generations(edge_backend.root / "users" / KIM) == [1]
    assert collection.get([derive_point_id(1)]) == []
    clock.now += shard.DELETION_BURST_GAP_SECONDS
    wait_until(lambda: not (edge_backend.root / "unscrubbed" / KIM).exists())
    assert_compacted(edge_backend.root)


def test_continuous_deletions_do_not_postpone_compaction(edge_backend, collection, clock):
    with edge_backend.open_shard(KIM):  # Blocks maintenance, as a busy writer can.
        collection.delete([derive_point_id(1)])
        for number in range(10, 17):
            clock.now += shard.MAX_COMPACTION_DELAY_SECONDS / 6
            collection.delete([derive_point_id(number)])
        assert_compacted(edge_backend.root)


def test_a_shard_is_compacted_before_its_hand_off(edge_backend, collection):
    collection.delete([derive_point_id(1)])
    assert start_process(edge_backend.root, "collection.count([]); os._exit(0)").wait() == 0
    assert_compacted(edge_backend.root)


def test_closing_compacts_an_evicted_shard(edge_backend, collection, monkeypatch):
    monkeypatch.setattr(directory, "MAX_OPEN_SHARDS", 1)
    collection.delete([derive_point_id(1)])
    edge_backend.get_collection(LEE).prepare(VECTOR_SPACE)
    edge_backend.close()
    assert_compacted(edge_backend.root)
    assert edge_backend.watchdog._process.poll() is not None


@pytest.mark.parametrize("executable", ["/missing/python", "/usr/bin/uwsgi", None])
def test_compaction_is_inline_without_a_watchdog(edge_backend, collection, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    collection.delete([derive_point_id(1)])
    assert_compacted(edge_backend.root)


def test_a_normal_exit_compacts(tmp_path):
    assert run_deletion(tmp_path, "backend.watchdog.stop()") == 0
    assert_compacted(tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="Needs POSIX signals.")
@pytest.mark.parametrize(
    "statement",
    ["kill_process()", "os._exit(1)", "os.setpgid(0, 0); os.killpg(os.getpid(), signal.SIGTERM)"],
)
def test_the_watchdog_compacts_after_a_kill(tmp_path, statement):
    assert run_deletion(tmp_path, statement) != 0
    wait_until(lambda: not (tmp_path / "unscrubbed" / KIM).exists())
    assert_compacted(tmp_path)


def test_the_watchdog_does_not_recreate_a_removed_directory(tmp_path):
    directory.compact_data_directory(tmp_path / "removed")
    assert not (tmp_path / "removed").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="Forks a process with threads.")
def test_a_surviving_forked_worker_does_not_delay_the_watchdog(tmp_path):
    # The worker runs until the marker is removed, or for longer than `wait_until` waits.
    marker = f"(backend.root / 'unscrubbed' / {KIM!r})"
    statement = (
        "import time; os.fork() and kill_process(); signal.alarm(90); "
        f"any(time.sleep(0.1) for _ in iter({marker}.exists, False))"
    )
    assert run_deletion(tmp_path, statement) == -9
    wait_until(lambda: not (tmp_path / "unscrubbed" / KIM).exists())
    assert_compacted(tmp_path)
