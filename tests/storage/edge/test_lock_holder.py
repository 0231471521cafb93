"""A process waits for a busy holder of a shard lock, and times out early on a stopped one."""

import signal
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from recall_agent import Memory
from recall_agent.errors import StorageError
from recall_agent.storage.edge import shard_lock
from recall_agent.testing import notes
from tests.agent.conftest import Agent
from tests.storage.points import KIM, LEE, VECTOR_SPACE
from tests.storage.processes import start_process, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Needs SIGSTOP.")


@pytest.fixture
def start_holder(tmp_path):
    """Return a function that starts a process, which locks shard `key` and runs `statement`."""

    def start_holder(key, statement="pass"):
        code = f"""
            import ctypes, time
            with backend.open_shard({key!r}, create=True):
                pathlib.Path({str(tmp_path / "locked")!r}).touch()
                {statement}
            time.sleep(600)
        """
        process = stack.enter_context(start_process(tmp_path / "data", code))
        stack.callback(process.kill)
        wait_until((tmp_path / "locked").exists)
        return process

    with ExitStack() as stack:
        yield start_holder


async def test_a_stopped_holder_costs_a_turn_one_timeout(
    tmp_path, model, start_holder, monkeypatch
):
    async with Memory.open(tmp_path / "data") as memory:
        await memory.user("kim").set_fact("user", "city", "Porto")
    holder = start_holder(memory.user("kim").repository.key)
    holder.send_signal(signal.SIGSTOP)
    sleeps = []
    clock = SimpleNamespace(**vars(time))
    clock.sleep = lambda seconds: (sleeps.append(seconds), time.sleep(seconds))
    monkeypatch.setattr(shard_lock, "time", clock)
    model.always("notes", notes())
    model.will("reply", "I do not know.", "Porto.")

    async with Memory.open(tmp_path / "data", model=model) as memory:
        agent = Agent(memory, memory.user("kim"))
        state = await agent.send("Which city do I live in?")
        assert state["messages"][-1].text == "I do not know."
        assert "Porto" not in model.last_prompt()
        assert sum(sleeps) < 2 * shard_lock.HEARTBEAT_TIMEOUT_SECONDS

        holder.send_signal(signal.SIGCONT)
        wait_until(lambda: not any((tmp_path / "data" / "wanted").iterdir()))
        await agent.send("And now, which city?")
        assert "Porto" in model.last_prompt()
        assert await memory.user("kim").search("Which city do I live in?")


def test_a_stopped_holder_blocks_only_its_shard_until_it_exits(edge_backend, start_holder):
    holder = start_holder(KIM)
    holder.send_signal(signal.SIGSTOP)
    with pytest.raises(StorageError, match="may be stopped"):
        edge_backend.get_collection(KIM).count([])
    edge_backend.get_collection(LEE).prepare(VECTOR_SPACE)
    holder.kill()
    holder.wait()
    assert edge_backend.get_collection(KIM).count([]) == 0


def test_a_busy_holder_is_waited_for(edge_backend, start_holder, monkeypatch):
    monkeypatch.setattr(shard_lock, "_is_holder_running", lambda path: False)
    start_holder(KIM, f"time.sleep({shard_lock.HEARTBEAT_TIMEOUT_SECONDS + 1})")
    assert edge_backend.get_collection(KIM).count([]) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="Needs /proc.")
def test_a_busy_holder_that_never_releases_the_gil_is_waited_for(edge_backend, start_holder):
    seconds = shard_lock.HEARTBEAT_TIMEOUT_SECONDS + 1
    start_holder(
        KIM,
        "import sys; sys.setswitchinterval(600); "
        f"end = time.monotonic() + {seconds}; any(iter(lambda: time.monotonic() > end, True))",
    )
    assert edge_backend.get_collection(KIM).count([]) == 0
