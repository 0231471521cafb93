"""A corrupt shard is rejected before Edge can modify it, and does not affect other users."""

import os
import shutil
from contextlib import closing
from itertools import product

import pytest

from recall_agent import Memory
from recall_agent.errors import StorageError
from recall_agent.storage.edge import EdgeBackend
from recall_agent.storage.protocol import HEADER_ID, Owner, Point, check_collections
from tests.storage.files import read_directory_bytes
from tests.storage.points import KIM, LEE, VECTOR_SPACE, build_point, build_vector, derive_point_id
from tests.storage.processes import start_process, wait_until


def flip_first_bit(path):
    with path.open("r+b") as file:
        first_byte = os.pread(file.fileno(), 1, 0)
        file.write(bytes([first_byte[0] ^ 1]))


CORRUPTIONS = {
    "missing": lambda path: path.unlink(),
    "emptied": lambda path: os.truncate(path, 0),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "changed": flip_first_bit,
}


def read_snapshot(directory):
    # A file system may turn a page of zeros into a hole at any time.
    data = read_directory_bytes(directory).replace(b"\0", b"")
    return {path: path.stat().st_size for path in directory.rglob("*")}, data


def corrupt_file(root, key, name, corruption="missing"):
    CORRUPTIONS[corruption](next((root / "users" / key).rglob(name)))


@pytest.fixture
def root(edge_backend):
    """A closed data directory with two users."""
    for key, name in ((KIM, "kim"), (LEE, "lee")):
        collection = edge_backend.get_collection(key)
        collection.prepare(VECTOR_SPACE)
        collection.upsert([Point(HEADER_ID, {"user": name})])
        collection.upsert([build_point(n, build_vector(1, n), {n: 1.0}) for n in range(9)])
    edge_backend.close()
    return edge_backend.root


SEGMENT_FILES = [
    "version.info",
    "mutable_id_tracker.mappings",
    "mutable_id_tracker.versions",
    "vectors/status.dat",
    "vectors/chunk_0.mmap",
    "payload_storage/page_0.dat",
    "payload_storage/tracker.dat",
    "segment.json",
]


@pytest.mark.parametrize(
    ("name", "corruption"),
    [
        *product(SEGMENT_FILES, CORRUPTIONS),
        *product(["wal/open-1"], ["missing", "emptied", "halved"]),
    ],
)
def test_corruption_is_reported_and_the_files_are_unchanged(root, name, corruption):
    corrupt_file(root, KIM, name, corruption)
    before = read_snapshot(root / "users" / KIM)
    with closing(EdgeBackend(root)) as backend:
        for operation in (lambda c: c.count([]), lambda c: c.prepare(VECTOR_SPACE)):
            with pytest.raises(StorageError, match=f"'kim'.*{name}.*backup"):
                operation(backend.get_collection(KIM))
    assert read_snapshot(root / "users" / KIM) == before


def test_a_shard_with_a_missing_generation_is_not_treated_as_new(root):
    shutil.rmtree(root / "users" / KIM / "1")
    with closing(EdgeBackend(root)) as backend, pytest.raises(StorageError, match="'kim'"):
        backend.get_collection(KIM).count([])


def test_restoring_a_file_from_backup_recovers_the_shard(root, tmp_path):
    mappings = next((root / "users" / KIM).rglob("*.mappings"))
    shutil.move(mappings, tmp_path / "backup")
    with closing(EdgeBackend(root)) as backend:
        with pytest.raises(StorageError):
            backend.get_collection(KIM).count([])
        shutil.move(tmp_path / "backup", mappings)
        assert backend.get_collection(KIM).count([]) == 10


def test_a_modified_shard_without_a_manifest_opens_unverified(root):
    corrupt_file(root, KIM, "vectors/chunk_0.mmap", "changed")
    corrupt_file(root, KIM, "inventory.json")
    with closing(EdgeBackend(root)) as backend:
        assert backend.get_collection(KIM).count([]) == 10


def test_a_shard_with_the_checksum_file_of_release_0_3_opens(root):
    (root / "users" / KIM / "1" / "checksums.json").write_text('{"1767225600": {"gone": 1}}')
    with closing(EdgeBackend(root)) as backend:
        assert backend.get_collection(KIM).count([]) == 10


def test_a_non_sparse_copy_is_not_corruption(root, tmp_path):
    shutil.copytree(root / "users" / KIM, tmp_path / "copy" / "users" / KIM)
    with closing(EdgeBackend(tmp_path / "copy")) as backend:
        assert backend.get_collection(KIM).count([]) == 10


def test_a_panic_is_raised_as_a_storage_error(root):
    corrupt_file(root, KIM, "inventory.json")
    corrupt_file(root, KIM, "vectors/status.dat", "emptied")
    with closing(EdgeBackend(root)) as backend, pytest.raises(StorageError, match="'kim'"):
        backend.get_collection(KIM).count([])


def test_a_shard_without_metadata_files_is_checked_and_listed(root):
    for key in (KIM, LEE):
        corrupt_file(root, key, "inventory.json")
        corrupt_file(root, key, "owner.json")
    corrupt_file(root, KIM, "version.info")
    with closing(EdgeBackend(root)) as backend:
        assert backend.list_owners() == [Owner("user", "lee")]
        with pytest.raises(StorageError, match=rf"version\.info is missing.*{KIM}"):
            check_collections(backend)


def test_a_corrupt_shard_does_not_block_compaction_of_another(root):
    corrupt_file(root, KIM, "version.info")
    for key in (KIM, LEE):
        (root / "unscrubbed" / key).touch()
    with closing(EdgeBackend(root)):
        wait_until(lambda: not (root / "unscrubbed" / LEE).exists())


def test_intentionally_deleted_files_are_not_corruption(root):
    code = f"""
        collection.delete([derive_point_id(1)], compact=False)
        collection.prepare(VectorSpace("cube", 3))
        collection.drop_vectors({VECTOR_SPACE.name!r})
        kill_process()
    """
    assert start_process(root, code).wait() == -9
    for _ in range(2):
        with closing(EdgeBackend(root)) as backend:
            assert backend.get_collection(KIM).count([]) == 9


@pytest.mark.parametrize("exit_statement", ["kill_process()", "backend.close()"])
def test_wal_rotation_is_not_corruption(root, exit_statement):
    code = f"""
        for n in range(70):
            collection.upsert([build_point(0, text="a" * 2**20)])
        {exit_statement}
    """
    assert start_process(root, code).wait() in (0, -9)
    assert not list((root / "users" / KIM).rglob("wal/open-1"))
    for n in range(2):
        with closing(EdgeBackend(root)) as backend:
            backend.get_collection(KIM).patch({derive_point_id(0): {"text": n}})
            assert backend.get_collection(KIM).get([derive_point_id(0)])[0].payload["text"] == n


async def test_a_corrupt_user_is_isolated_and_can_be_listed_and_erased(tmp_path):
    async with Memory.open(tmp_path) as memory:
        for name in ("kim", "lee"):
            await memory.user(name).set_fact("user", "city", "Porto")
    corrupt_file(tmp_path, memory.user("kim").repository.key, "version.info")
    async with Memory.open(tmp_path) as memory:
        with pytest.raises(StorageError, match="'kim'"):
            await memory.user("kim").recall("city")
        assert "Porto" in (await memory.user("lee").recall("city")).text
        assert await memory.users() == ["kim", "lee"]
        await memory.user("kim").erase()
        assert await memory.users() == ["lee"]
        assert check_collections(memory.backend) == "every memory opens (1)"
