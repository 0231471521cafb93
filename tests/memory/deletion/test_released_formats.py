"""Memories of formats 1 and 2 have no turn records, and still forget completely."""

import tarfile
from pathlib import Path

import pytest

from recall_agent import Memory
from tests.helpers import dump_memory
from tests.storage.files import read_directory_bytes


@pytest.mark.parametrize(("format_version", "code"), [(1, "ZX-4471"), (2, "ZX48")])
async def test_deleted_values_leave_every_record_thread_and_file(tmp_path, format_version, code):
    with tarfile.open(
        Path(__file__).parents[2] / f"released/format-{format_version}.tar.xz"
    ) as tar:
        tar.extractall(tmp_path)
    values = ("peanuts", "bees", code)
    assert all(value.encode() in read_directory_bytes(tmp_path / "data") for value in values)

    async with Memory.open(tmp_path / "data") as memory:
        user = memory.user("dana")
        for selector in ({"about": "peanuts"}, {"entity": "bees"}, {"thread": "parcel"}):
            await user.forget(**selector)
        stored, threads = await dump_memory(user), memory.get_thread_file_path("dana").read_bytes()

    file_bytes = read_directory_bytes(tmp_path / "data")
    assert [
        value for value in values if value.lower() in stored or value.encode() in file_bytes
    ] == []
    assert "porto" in stored and b"[forgotten]" in threads
