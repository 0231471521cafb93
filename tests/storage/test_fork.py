"""A worker that is forked after its parent used memory can use the same objects."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Forks a process with threads.")

PREAMBLE = """
    import asyncio, os, pathlib, signal, sys, threading, traceback
    from recall_agent import Memory, Message
    from recall_agent.settings import Settings
    from recall_agent.testing import ScriptedModel, notes

    signal.alarm(100)
    settings = Settings.model_validate_json(sys.argv[1])
    model = ScriptedModel()
    model.always("notes", notes())
    model.always("reply", "Noted.")
    memory = Memory.open(settings=settings, model=model)
    user = memory.user("kim")

    def start_worker(function):
        if pid := os.fork():
            return pid
        signal.alarm(60)
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def join_workers(*pids):
        assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * len(pids)

    async def use_memory(name):
        await user.add_messages([Message(role="user", content=f"{name} {n}") for n in range(9)])
        await user.set_fact("user", name, "Porto")
        assert "Porto" in (await user.recall(name, spaces=[memory.space("team")])).text

    def list_fact_keys():
        return {fact.key for fact in asyncio.run(user.facts())}
"""


@pytest.fixture
def run_script(settings):
    def run_script(code):
        script = textwrap.dedent(PREAMBLE) + textwrap.dedent(code)
        fields = settings.model_dump_json(exclude_unset=True)
        environment = os.environ | {"PYTHONWARNINGS": "ignore"}
        subprocess.run(
            [sys.executable, "-c", script, fields],
            cwd=Path(__file__).parents[2],
            env=environment,
            check=True,
        )

    return run_script


def test_workers_and_their_parent_share_a_memory(run_script):
    run_script("""
        asyncio.run(use_memory("parent"))
        user.repository.collection.count([])

        def run_worker(name):
            asyncio.run(use_memory(name))
            assert user.repository.collection.count([])
            join_workers(start_worker(lambda: asyncio.run(use_memory(f"nested_{name}"))))
            asyncio.run(memory.close())

        pids = [start_worker(lambda: run_worker(name)) for name in ("first", "second")]
        asyncio.run(use_memory("concurrent"))
        join_workers(*pids)
        expected = {"parent", "first", "second", "nested_first", "nested_second", "concurrent"}
        assert list_fact_keys() == expected
    """)


def test_an_idle_worker_holds_no_lock(run_script):
    run_script("""
        asyncio.run(use_memory("parent"))
        reader, writer = os.pipe()
        pid = start_worker(lambda: os.read(reader, 1))
        asyncio.run(memory.close())
        user = Memory.open(settings=settings).user("kim")
        assert list_fact_keys() == {"parent"}
        os.write(writer, b"x")
        join_workers(pid)
    """)


def test_a_fork_during_writes_loses_none(run_script):
    run_script("""
        asyncio.run(use_memory("parent"))
        is_done, keys = threading.Event(), {"parent"}

        def write_facts():
            while not is_done.is_set():
                keys.add(asyncio.run(user.set_fact("user", f"key_{len(keys)}", "value")).key)

        writer = threading.Thread(target=write_facts)
        writer.start()
        names = {f"worker_{n}" for n in range(5)}
        try:
            for name in names:
                join_workers(start_worker(lambda: asyncio.run(user.set_fact("user", name, "x"))))
        finally:
            is_done.set()
            writer.join()
        assert list_fact_keys() == keys | names
    """)


def test_the_sync_middleware_runs_in_a_worker(run_script):
    run_script("""
        from langchain.agents import create_agent
        from recall_agent import MemoryMiddleware

        agent = create_agent(model, middleware=[MemoryMiddleware(memory, user_id="kim")])
        agent.invoke({"messages": "I live in Porto"})

        def run_worker():
            agent.invoke({"messages": "Which city do I live in?"})
            assert "Porto" in model.last_prompt()

        join_workers(start_worker(run_worker))
    """)


def test_a_worker_does_not_share_connections_with_its_parent(run_script):
    run_script("""
        from recall_agent.storage.remote import RemoteBackend

        # No request is sent.
        settings = Settings(qdrant_url="http://127.0.0.1:1", openai_base_url="http://127.0.0.1:1")
        backend, memory = RemoteBackend(settings), Memory.open(settings=settings)
        client, chat_model = backend.client, asyncio.run(memory.chat_model())

        def run_worker():
            assert backend.client is not client
            assert asyncio.run(memory.chat_model()) is not chat_model

        join_workers(start_worker(run_worker))
        assert backend.client is client and asyncio.run(memory.chat_model()) is chat_model
    """)
