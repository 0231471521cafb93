"""A backup that is copied over a data directory is restored or rejected, and never deleted."""

import shutil
import subprocess
from contextlib import closing

import pytest

from recall_agent import Memory
from recall_agent.errors import CorruptionError
from recall_agent.storage.edge import EdgeBackend
from recall_agent.storage.edge.shard import list_generations
from tests.storage.edge.test_corruption import corrupt_file, read_snapshot
from tests.storage.points import KIM, VECTOR_SPACE, build_point, build_vector, derive_point_id

pytestmark = pytest.mark.skipif(not shutil.which("cp"), reason="Needs `cp`.")


def copy_directory(source, target):
    subprocess.run(["cp", "-r", f"{source}/.", target], check=True)


def write_points(root, numbers):
    with closing(EdgeBackend(root)) as backend:
        backend.get_collection(KIM).prepare(VECTOR_SPACE)
        backend.get_collection(KIM).upsert([build_point(n, build_vector(1, n)) for n in numbers])


def delete_points(root, numbers):
    """Delete each of `numbers` with its own compaction, which starts a new generation."""
    for number in numbers:
        with closing(EdgeBackend(root)) as backend:
            backend.get_collection(KIM).delete([derive_point_id(number)])


def count_points(root):
    with closing(EdgeBackend(root)) as backend:
        return backend.get_collection(KIM).count([])


def assert_rejected_unchanged(root, message):
    before = read_snapshot(root / "users")
    with pytest.raises(CorruptionError, match=message):
        count_points(root)
    assert read_snapshot(root / "users") == before


@pytest.fixture
def root(tmp_path):
    write_points(tmp_path / "data", range(9))
    return tmp_path / "data"


@pytest.fixture
def backup(root, tmp_path):
    copy_directory(root, tmp_path / "backup")
    return tmp_path / "backup"


@pytest.mark.parametrize("is_compaction_pending", [False, True])
@pytest.mark.parametrize("deletion_count", [1, 2])
def test_an_older_generation_is_kept(root, backup, deletion_count, is_compaction_pending):
    delete_points(root, range(deletion_count))
    if is_compaction_pending:
        (root / "unscrubbed" / KIM).touch()
    copy_directory(backup, root)
    assert_rejected_unchanged(root, f"generations 1 and {1 + deletion_count}.*copied over")
    shutil.rmtree(root / "users" / KIM / str(1 + deletion_count))
    assert count_points(root) == 9


def test_a_newer_generation_does_not_delete_the_current_one(root, backup):
    delete_points(backup, [0])
    copy_directory(backup, root)
    assert_rejected_unchanged(root, "generations 1 and 2")


@pytest.mark.parametrize("has_checksums", [False, True])
def test_two_shards_in_one_generation_are_not_merged(root, backup, has_checksums):
    shutil.rmtree(root)
    write_points(root, [20])
    copy_directory(backup, root)
    if not has_checksums:
        corrupt_file(root, KIM, "checksums.json")
    assert_rejected_unchanged(root, "copied over")


def test_index_files_that_are_newer_than_the_backup_are_rejected(root, backup):
    write_points(root, range(100))
    copy_directory(backup, root)
    assert_rejected_unchanged(root, "payload_index.*copied over")


def test_a_backup_that_overwrites_every_file_is_restored(root, backup):
    write_points(root, [20])
    copy_directory(backup, root)
    assert count_points(root) == 9


def test_compaction_deletes_only_the_generation_that_it_replaces(root, backup):
    delete_points(root, [0])
    with closing(EdgeBackend(root)) as backend:
        backend.get_collection(KIM).count([])
        copy_directory(backup, root)
        copy_directory(backup / "users" / KIM, root / "users" / KIM / "backup")
        backend.get_collection(KIM).delete([derive_point_id(1)])
    assert sorted(list_generations(root / "users" / KIM)) == [1, 3]
    assert (root / "users" / KIM / "backup" / "1").exists()


def test_checksums_apply_to_a_recursive_copy(backup):
    corrupt_file(backup, KIM, "payload_storage/page_0.dat", "changed")
    assert_rejected_unchanged(backup, "page_0.dat has changed")


async def test_a_backup_restores_an_erased_user(tmp_path):
    async with Memory.open(tmp_path / "data") as memory:
        await memory.user("kim").set_fact("user", "city", "Porto")
    copy_directory(tmp_path / "data", tmp_path / "backup")
    async with Memory.open(tmp_path / "data") as memory:
        await memory.user("kim").erase()
    copy_directory(tmp_path / "backup", tmp_path / "data")
    async with Memory.open(tmp_path / "data") as memory:
        await memory.user("kim").set_fact("user", "pet", "cat")
        assert {fact.value for fact in await memory.user("kim").facts()} == {"Porto", "cat"}
