"""Deletion purges the threads of `langgraph dev`, with and without authentication."""

import asyncio
import json
import subprocess
import uuid
from contextlib import contextmanager

import pytest
from langgraph_sdk import get_client

from recall_agent.server.store import user_namespace
from recall_agent.threads.sqlite_store import connect_sqlite
from tests.delta_graphs import DELTA_GRAPHS_SOURCE
from tests.server.dev_server import CLI_COMMAND, DevServer, build_environment
from tests.server.endpoint import (
    BLOCKING_MESSAGE,
    WRONG_KEY_MESSAGE,
    ScriptedEndpoint,
    build_response,
    get_requested_schema,
)
from tests.server.helpers import (
    SECRET,
    build_auth_header,
    build_input,
    erase_user,
    serve_http,
    wait_until,
)

GRAPHS_SOURCE = '''
import os
from typing import TypedDict

from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from recall_agent import MemoryMiddleware
from recall_agent.agent.graph import build_graph
from recall_agent.agent.tools import TOOLS


@tool
def book() -> str:
    """Book a table."""
    return interrupt("Book it?")


agent = build_graph(tools=[*TOOLS, book])
chat_model = ChatOpenAI(model="scripted", api_key="none")
host = create_agent(chat_model, middleware=[MemoryMiddleware()])

ends = StateGraph(MessagesState).add_node("a", agent).add_edge(START, "a")
for name in ("left", "right"):
    ends.add_node(name, lambda state: {}).add_edge("a", name)
two_ends = ends.compile()


class Text(TypedDict):
    text: str

def breakable():
    if os.path.exists("broken"):
        raise KeyError("This graph cannot be built.")
    return StateGraph(Text).add_node("a", lambda state: {}).add_edge(START, "a").compile()

@entrypoint()
def echo(given: dict):
    return given["answer"]
'''


class ToolCallingEndpoint(ScriptedEndpoint):
    def __call__(self, request):
        last_message = request["messages"][-1]
        text = json.dumps(last_message) if last_message["role"] == "user" else ""
        if get_requested_schema(request) == "Forget":
            return build_tool_call_response(request, "Forget", items=[1])
        if not get_requested_schema(request) and "Forget Quimper" in text:
            return build_tool_call_response(request, "forget", what="Quimper")
        if not get_requested_schema(request) and "A table" in text:
            return build_tool_call_response(request, "book")
        return super().__call__(request)


def build_tool_call_response(request, name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"index": 0, "id": uuid.uuid4().hex, "type": "function", "function": function}
    return build_response(request, [{"tool_calls": [call]}])


@pytest.fixture(scope="module")
def endpoint():
    return ToolCallingEndpoint()


# Server startup is slow, so only tests of how a user's threads are located run in both modes.
with_both_auth_modes = pytest.mark.parametrize("server", ["open", "authenticated"], indirect=True)
without_auth = pytest.mark.parametrize("server", ["open"], indirect=True)


@pytest.fixture(scope="module")
def server(request, endpoint, tmp_path_factory):
    variables = {"RECALL_JWT_SECRET": SECRET} if request.param == "authenticated" else {}
    with serve_http(endpoint) as url:
        directory = tmp_path_factory.mktemp("dev")
        server = DevServer(directory, "--no-reload", OPENAI_BASE_URL=url, **variables)
        (directory / "graphs.py").write_text(GRAPHS_SOURCE + DELTA_GRAPHS_SOURCE)
        config = json.loads((directory / "langgraph.json").read_text())
        names = ("agent", "host", "deltas", "deep", "two_ends", "echo", "breakable")
        config["graphs"] = {name: f"./graphs.py:{name}" for name in names}
        (directory / "langgraph.json").write_text(json.dumps(config))
        server.start()
        yield server
        endpoint.unblock_event.set()
        server.stop()


class UserSession:
    def __init__(self, server):
        self.id = uuid.uuid4().hex
        self.client = get_client(url=server.url, api_key=None, headers=build_auth_header(self.id))

    async def start_run(self, text, thread=None, graph="agent"):
        thread = thread or (await self.client.threads.create())["thread_id"]
        run = await self.client.runs.create(
            thread, graph, input=build_input(text), context={"user_id": self.id}
        )
        return thread, run["run_id"]

    async def run_turn(self, text, thread=None, graph="agent"):
        thread, run = await self.start_run(text, thread, graph)
        await self.client.runs.join(thread, run)
        return thread

    async def forget(self, about):
        return await self.client.http.post(
            "/memory/forget", json={"about": about}, params={"user_id": self.id}
        )

    async def dump_thread(self, thread):
        """Return the thread, its history and its runs from the API, serialized as JSON."""
        threads = self.client.threads
        history = await threads.get_history(thread, limit=1_000)
        runs = await self.client.runs.list(thread)
        return json.dumps([await threads.get(thread), history, runs], sort_keys=True)

    async def is_marked_purged(self, thread):
        return "memory_purged" in (await self.client.threads.get(thread))["metadata"]

    async def has_deletion_intent(self):
        export = await self.client.http.client.get("/memory/export", params={"user_id": self.id})
        return any(json.loads(line).get("unfinished") is True for line in export.text.splitlines())

    async def wait_until_purged(self, term, thread):
        async def is_term_absent():
            return term not in await self.dump_thread(thread)

        await wait_until(is_term_absent)

    async def list_messages(self, thread):
        state = await self.client.threads.get_state(thread)
        return [message["content"] for message in state["values"]["messages"]]


@pytest.fixture
async def dana(server):
    session = UserSession(server)
    async with session.client:
        yield session


@with_both_auth_modes
@pytest.mark.parametrize("graph", ["agent", "host"])
async def test_forget_route_purges_only_source_and_retrieving_threads(dana, graph):
    earlier_thread = await dana.run_turn("Good morning.", graph=graph)
    source_thread = await dana.run_turn("I live in Quimper.", graph=graph)
    await dana.run_turn("I keep bees.", source_thread, graph)
    retrieving_thread = await dana.run_turn("Which town is my home?", graph=graph)
    original_dump = await dana.dump_thread(earlier_thread)
    assert "Quimper" in await dana.dump_thread(retrieving_thread)

    await dana.forget("Quimper")

    assert "Quimper" not in await dana.dump_thread(source_thread) + await dana.dump_thread(
        retrieving_thread
    )
    assert await dana.dump_thread(earlier_thread) == original_dump
    assert (await dana.client.threads.get_state(source_thread))["next"] == []
    await dana.run_turn("And wasps.", source_thread, graph)
    await dana.run_turn("And ants.", source_thread, graph)
    expected = ["[forgotten]", "I keep bees.", "And wasps.", "And ants."]
    assert (await dana.list_messages(source_thread))[::2] == expected

    await dana.forget("bees")
    assert "bees" not in await dana.dump_thread(
        source_thread
    ) and "And wasps." in await dana.list_messages(source_thread)


@without_auth
async def test_fact_extracted_from_another_thread_is_purged(dana):
    pending = {"messages": [{"role": "user", "content": "I live in Quimper."}], "learn": False}
    await dana.client.http.post("/memory/messages", json=pending, params={"user_id": dana.id})
    context = {"user_id": dana.id, "recall_tokens": 0}
    thread = (await dana.client.threads.create())["thread_id"]
    state = await dana.client.runs.wait(
        thread, "agent", input=build_input("Hello."), context=context
    )
    assert "Quimper" in str(state["learned"]) and not state["shown_ids"]

    await dana.forget("Quimper")

    assert "Quimper" not in await dana.dump_thread(thread)


@without_auth
@pytest.mark.parametrize("graph", ["deltas", "deep"])
async def test_delta_channel_thread_is_purged_and_keeps_its_other_messages(dana, graph):
    thread = await dana.run_turn("I live in Quimper.", graph=graph)
    await dana.run_turn("I keep bees.", thread, graph)

    report = await dana.forget("Quimper")

    assert "Quimper" not in await dana.dump_thread(thread)
    assert thread not in report["skipped_threads"] and await dana.is_marked_purged(thread)
    await dana.run_turn("And wasps.", thread, graph)
    assert (await dana.list_messages(thread))[::2] == ["[forgotten]", "I keep bees.", "And wasps."]
    if graph == "deep":
        state = await dana.client.threads.get_state(thread)
        assert state["values"]["files"] == ["file 0", "file 1", "file 2"]


@without_auth
@pytest.mark.parametrize("graph", ["agent", "host", "deep"])
async def test_thread_whose_last_run_was_rejected_is_purged(dana, graph):
    await dana.run_turn("I live in Quimper.")
    thread = await dana.run_turn("Where do I live?", graph=graph)
    rejected_run = {"input": build_input("Hello."), "context": {"user_id": "another user"}}
    with pytest.raises(Exception, match="another user"):
        await dana.client.runs.wait(thread, graph, **rejected_run)
    assert "Quimper" in await dana.dump_thread(thread)

    report = await dana.forget("Quimper")

    assert "Quimper" not in await dana.dump_thread(thread) and await dana.is_marked_purged(thread)
    assert thread not in report["skipped_threads"]
    await dana.run_turn("Still there?", thread, graph)
    assert (await dana.list_messages(thread))[::3] == ["Where do I live?", "Still there?"]


@contextmanager
def fail_prunes(server):
    """The server answers 200 when this trigger makes its prune fail."""
    trigger = "TRIGGER keep BEFORE DELETE ON checkpoints BEGIN SELECT RAISE(ABORT, 'no'); END"
    with connect_sqlite(server.directory / ".langgraph_api/core.sqlite") as database:
        database.execute(f"CREATE {trigger}")
        try:
            yield
        finally:
            database.execute("DROP TRIGGER keep")


@without_auth
async def test_a_failed_prune_is_reported_and_retried(server, dana):
    thread = await dana.run_turn("I live in Quimper.")
    with fail_prunes(server):
        report = await dana.forget("Quimper")

    assert thread in report["skipped_threads"] and not await dana.is_marked_purged(thread)
    assert await dana.has_deletion_intent()
    await dana.run_turn("Hello.")
    await dana.wait_until_purged("Quimper", thread)

    async def is_intent_deleted():
        return not await dana.has_deletion_intent()

    await wait_until(is_intent_deleted)


@without_auth
async def test_an_unreadable_thread_is_skipped_and_reported(server, dana):
    unreadable = (await dana.client.threads.create())["thread_id"]
    await dana.client.runs.wait(unreadable, "breakable", input={"text": "Hello"})
    thread = await dana.run_turn("I live in Quimper.")
    (marker := server.directory / "broken").touch()
    try:
        report = await dana.forget("Quimper")
        is_purged = "Quimper" not in await dana.dump_thread(thread)
        counts = await erase_user(dana.client, user_id=dana.id, confirm=dana.id)
    finally:
        marker.unlink()

    assert report["skipped_threads"] == [unreadable] and is_purged
    assert (counts["thread"], counts["skipped_thread"]) == (1, 1)
    assert len(await dana.client.threads.search(ids=[unreadable, thread])) == 1


@without_auth
async def test_client_state_update_does_not_prevent_the_purge(dana):
    thread = await dana.run_turn("I live in Quimper.")
    await dana.client.threads.update_state(thread, {"lesson": "Be brief."})

    await dana.forget("Quimper")

    assert await dana.list_messages(thread) == ["[forgotten]", "[forgotten]"]
    assert "Quimper" not in await dana.dump_thread(thread)


@without_auth
async def test_copied_thread_is_purged(dana):
    copy = await dana.client.threads.copy(await dana.run_turn("I live in Quimper."))

    await dana.forget("Quimper")

    assert "Quimper" not in await dana.dump_thread(copy["thread_id"])


@without_auth
async def test_graph_with_two_terminal_nodes_is_purged(dana):
    thread = await dana.run_turn("I live in Quimper.", graph="two_ends")
    await dana.run_turn("I keep bees.", thread, "two_ends")

    await dana.forget("Quimper")

    assert "Quimper" not in await dana.dump_thread(thread)
    assert (await dana.list_messages(thread))[::2] == ["[forgotten]", "I keep bees."]


@without_auth
async def test_cli_erase_purges_every_thread_at_the_next_turn(server, dana, endpoint):
    source_thread, other_thread = (
        await dana.run_turn("I live in Vannes."),
        await dana.run_turn("Is Vannes far?"),
    )
    command = [*CLI_COMMAND, "erase", "--user", dana.id, "--yes"]
    await asyncio.to_thread(
        subprocess.run, command, cwd=server.directory, env=build_environment(), check=True
    )

    await dana.run_turn("Where was I?", source_thread)

    assert "Vannes" not in endpoint.get_prompt("Where was I?")
    for thread in (source_thread, other_thread):
        await dana.wait_until_purged("Vannes", thread)
    assert (await dana.list_messages(source_thread))[::2] == ["[forgotten]", "Where was I?"]
    export = await dana.client.http.client.get("/memory/export", params={"user_id": dana.id})
    assert "Where was I?" in export.text and "Vannes" not in export.text


@without_auth
async def test_a_restart_leaves_no_deleted_text_in_the_files_and_resumes_a_purge(server, dana):
    erased, unfinished = UserSession(server), UserSession(server)
    unpurged_thread = await unfinished.run_turn("I live in Dinan.")
    with fail_prunes(server):
        await unfinished.forget("Dinan")
    async with erased.client:
        thread = await dana.run_turn("I live in Roscoff.")
        deleted = await dana.run_turn("Is Roscoff far?")
        await dana.run_turn("I keep alpacas.", thread)
        for graph in ("two_ends", "deltas", "deep"):
            await dana.run_turn("Roscoff again.", graph=graph)
        await erased.run_turn("I live in Morlaix.")
        await dana.client.threads.delete(deleted)
        await dana.forget("Roscoff")
        await erase_user(erased.client, user_id=erased.id, confirm=erased.id)

    server.stop()
    file_contents = {
        file.name: file.read_bytes() for file in (server.directory / ".langgraph_api").iterdir()
    }
    server.start()

    def find_files_containing(term):
        return [name for name, content in file_contents.items() if term in content]

    assert (
        find_files_containing(b"alpacas")
        and not find_files_containing(b"Morlaix")
        and not find_files_containing(b"Roscoff")
    )
    async with unfinished.client:
        await unfinished.has_deletion_intent()  # Any call resumes it, with no turn.
        await unfinished.wait_until_purged("Dinan", unpurged_thread)
    await dana.run_turn("And llamas.", thread)
    assert (await dana.list_messages(thread))[::2] == [
        "[forgotten]",
        "I keep alpacas.",
        "And llamas.",
    ]


@with_both_auth_modes
async def test_forget_tool_purges_the_thread_after_the_reply_is_fetched(dana):
    source_thread = await dana.run_turn("I live in Quimper.")
    request_thread = await dana.run_turn("Forget Quimper.")
    assert (await dana.list_messages(request_thread))[-1] == "Duly noted."

    for thread in (source_thread, request_thread):
        await dana.wait_until_purged("Quimper", thread)


@with_both_auth_modes
async def test_store_delete_purges_a_thread_whose_last_run_failed(dana):
    thread = await dana.run_turn("I live in Quimper.")
    _, run = await dana.start_run(WRONG_KEY_MESSAGE, thread)
    await dana.client.http.client.get(f"/threads/{thread}/runs/{run}/join")

    await dana.client.store.delete_item([*user_namespace(dana.id), "facts"], "city")

    assert "Quimper" not in await dana.dump_thread(thread)
    assert (await dana.list_messages(thread))[2:] == [WRONG_KEY_MESSAGE]


@without_auth
async def test_purge_waits_for_an_active_run_and_a_pending_interrupt(dana, endpoint):
    endpoint.unblock_event.clear()
    paused_thread = await dana.run_turn("I live in Quimper.")
    await dana.run_turn("A table.", paused_thread)
    running_thread, run = await dana.start_run(BLOCKING_MESSAGE)
    assert await asyncio.to_thread(endpoint.blocked_requests.acquire, timeout=60)

    await dana.forget("Quimper")

    endpoint.unblock_event.set()
    assert (await dana.client.runs.join(running_thread, run))["messages"][-1][
        "content"
    ] == "Duly noted."
    [interrupt] = (await dana.client.threads.get_state(paused_thread))["interrupts"]
    assert interrupt["value"] == "Book it?"
    resume_options = {"command": {"resume": "Go ahead"}, "context": {"user_id": dana.id}}
    assert "Go ahead" in str(await dana.client.runs.wait(paused_thread, "agent", **resume_options))
    for thread, expected in ((running_thread, BLOCKING_MESSAGE), (paused_thread, "A table.")):
        await dana.wait_until_purged("Quimper", thread)
        assert expected in await dana.list_messages(thread)


@with_both_auth_modes
@pytest.mark.parametrize("state", ["Some text", ["a list"], {"messages": 7}])
async def test_another_graphs_thread_blocks_neither_forget_nor_erase(dana, state):
    other_thread = (await dana.client.threads.create())["thread_id"]
    await dana.client.runs.wait(other_thread, "echo", input={"answer": state})
    thread = await dana.run_turn("I live in Quimper.")

    await dana.forget("Quimper")

    assert "Quimper" not in await dana.dump_thread(thread)
    assert (await erase_user(dana.client, user_id=dana.id, confirm=dana.id))["thread"] >= 1
