import inspect
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from recall_agent import Memory, Message, SyncMemory, SyncUserMemory, UserMemory
from recall_agent.errors import InputError, StorageError
from recall_agent.testing import claim, notes
from tests.client.helpers import list_public_methods


@pytest.fixture
def sync_memory(settings, model):
    with SyncMemory.open(settings=settings, model=model) as memory:
        yield memory


@pytest.mark.parametrize(
    ("async_class", "sync_class"), [(Memory, SyncMemory), (UserMemory, SyncUserMemory)]
)
def test_both_apis_have_the_same_methods(async_class, sync_class):
    def describe_methods(cls, names):
        methods = {name: getattr(cls, name) for name in names}
        return {
            name: (inspect.signature(method).parameters, method.__doc__)
            for name, method in methods.items()
        }

    sync_names = [
        name
        for name in vars(sync_class)
        if not name.startswith("_") and callable(getattr(sync_class, name))
    ]

    assert sorted(sync_names) == sorted(list_public_methods(async_class))
    assert describe_methods(sync_class, sync_names) == describe_methods(async_class, sync_names)
    assert not any(inspect.iscoroutinefunction(getattr(sync_class, name)) for name in sync_names)


def test_messages_extraction_spaces_and_export(sync_memory, model):
    dana, team, progress = sync_memory.user("dana"), sync_memory.space("team"), []
    model.will("notes", notes(claim("I live in Porto", "city", "Porto")))

    dana.add_messages([Message(role="user", content="I live in Porto")])
    dana.learn(lambda *counts: progress.append(counts))
    team.add_document("office", "The Porto office opens at nine.", on_progress=None)

    assert progress == [(1, 1)]
    assert [fact.value for fact in dana.facts()] == ["Porto"]
    assert "opens at nine" in dana.recall("When does the office open?", spaces=[team]).text
    assert "opens at nine" in dana.search("office", spaces=[team.aio]).text
    assert {"message", "fact"} <= {record.kind for record in dana.export()}
    assert (sync_memory.users(), sync_memory.spaces()) == (["dana"], ["team"])
    assert (dana.id, team.space) == ("dana", "team")


def test_errors_reach_the_caller(sync_memory):
    dana = sync_memory.user("dana")

    with pytest.raises(InputError, match="max_tokens"):
        dana.recall("tea", max_tokens=-1)
    with pytest.raises(InputError, match="on_progress"):
        dana.add_document("notes", "Tea.", on_progress=7)
    sync_memory.close()
    with pytest.raises(StorageError, match="closed"):
        dana.counts()


async def test_concurrent_writes_from_threads_and_an_event_loop(sync_memory):
    dana = sync_memory.user("dana")

    def add_message(number):
        return dana.add_messages([Message(role="user", content=f"Note {number}", thread="t")])

    with ThreadPoolExecutor(8) as executor:
        added_count = sum(executor.map(add_message, range(16))) + add_message(16)

    assert added_count == (await dana.aio.counts())["message"] == 17


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_worker_uses_its_parents_memory(sync_memory):
    dana = sync_memory.user("dana")
    dana.set_fact("user", "city", "Porto")

    if (pid := os.fork()) == 0:
        signal.alarm(60)
        try:
            dana.set_fact("user", "pet", "a cat")
        finally:
            os._exit(0)
    os.waitpid(pid, 0)

    assert [fact.value for fact in dana.facts()] == ["Porto", "a cat"]


def test_ctrl_c_stops_a_long_job_at_its_next_progress_report(settings, tmp_path):
    (directory := tmp_path / "documents").mkdir()
    for number in range(5):
        (directory / f"{number}.md").write_text(f"Chapter {number} is about bees.")
    has_returned, stages = threading.Event(), []

    def press_ctrl_c(stage, completed, total):
        stages.append(stage)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        has_returned.wait(60)

    with SyncMemory.open(settings=settings) as memory:
        with pytest.raises(KeyboardInterrupt):
            memory.user("dana").import_file(directory, on_progress=press_ctrl_c)
        has_returned.set()

    with SyncMemory.open(settings=settings) as memory:
        assert len(stages) == 1 and len(memory.user("dana").documents()) < 5
