import tarfile
from pathlib import Path

import pytest
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from recall_agent import Memory
from recall_agent.testing import notes


@pytest.fixture
def released(request, tmp_path):
    """The directory into which the test module's `ARCHIVE` was extracted."""
    with tarfile.open(Path(__file__).with_name(request.module.ARCHIVE)) as archive:
        archive.extractall(tmp_path / "released")
    return tmp_path / "released"


@pytest.fixture
async def released_memory(released, model):
    model.always("notes", notes())
    async with Memory.open(released / "data", model=model) as memory:
        yield memory


@pytest.fixture
async def saver(released_memory):
    path = released_memory.get_thread_file_path("dana")
    async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
        yield saver
