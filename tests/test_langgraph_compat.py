"""Check each undocumented name in `langgraph_compat` against the library that defines it."""

import asyncio
import json
from datetime import UTC, datetime, timedelta
from typing import Annotated, TypedDict

import httpx
import pytest
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langchain_google_genai import chat_models as gemini
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Send
from langgraph_sdk import get_client

from recall_agent import langgraph_compat as compat
from tests.server.dev_server import DevServer

THREAD = {"configurable": {"thread_id": "1"}}
HTTP_CONFIG = {"app": "./probe.py:app", "cors": {"allow_origins": ["https://app.example"]}}
PROBE_MODULE = """
import asyncio
from fastapi import FastAPI, Request
from langgraph.graph import START, MessagesState, StateGraph
from langgraph_sdk import get_client
from recall_agent import langgraph_compat as compat

app = FastAPI()

@app.get("/probe")
async def get_probe(request: Request):
    return {
        "is_dev_server": compat.is_dev_server(),
        "http_config": compat.get_http_config(),
        "is_loopback": compat.is_loopback_request(request.scope),
    }

@app.get("/probe/loopback")
async def get_loopback_probe():
    return await get_client(api_key=None).http.get("/probe")

async def wait_for_cancellation(state):
    client, key = get_client(api_key=None), state["messages"][0].text
    try:
        await client.store.put_item(["started"], key, {})
        await asyncio.sleep(60)
    except asyncio.CancelledError as error:
        await client.store.put_item(["cancelled"], key, {"is_rollback": compat.is_rollback(error)})
        raise

builder = StateGraph(MessagesState).add_node(wait_for_cancellation)
graph = builder.add_edge(START, "wait_for_cancellation").compile()
"""


def build_graph(node, state=MessagesState, checkpointer=None):
    return StateGraph(state).add_node("node", node).add_edge(START, "node").compile(checkpointer)


def test_a_private_config_key_stays_out_of_checkpoint_metadata():
    graph = build_graph(lambda state: {}, checkpointer=InMemorySaver())
    private_key = f"{compat.PRIVATE_CONFIG_PREFIX}key"
    configurable = {"thread_id": "1", "key": "public", private_key: "private"}

    graph.invoke({"messages": "Hello"}, {"configurable": configurable})

    metadata = graph.get_state(THREAD).metadata
    assert metadata["key"] == "public" and private_key not in metadata


def test_pending_sends_are_in_the_tasks_channel():
    checkpointer = InMemorySaver()
    builder = StateGraph(MessagesState).add_node("node", lambda state: {})
    builder.add_conditional_edges(START, lambda state: [Send("node", "argument")])

    builder.compile(checkpointer, interrupt_before=["node"]).invoke({"messages": "Hello"}, THREAD)

    channels = checkpointer.get(THREAD)["channel_values"]
    assert channels[compat.TASKS_CHANNEL] == [Send("node", "argument")]


def test_gemini_keeps_thought_signatures_under_the_key():
    assert compat.GEMINI_SIGNATURES_KEY == gemini._FUNCTION_CALL_THOUGHT_SIGNATURES_MAP_KEY


def test_only_a_delta_channel_checkpoint_has_the_metadata_key():
    class DeltaState(TypedDict):
        messages: Annotated[list, DeltaChannel(lambda old, writes: sum(writes, old))]

    def has_key(state):
        graph = build_graph(lambda state: {"messages": ["Hi"]}, state, InMemorySaver())
        graph.invoke({"messages": ["Hello"]}, THREAD)
        return compat.DELTA_CHANNEL_METADATA_KEY in graph.get_state(THREAD).metadata

    assert has_key(DeltaState) and not has_key(MessagesState)


def test_only_the_summarization_middlewares_message_is_a_summary():
    model = FakeListChatModel(responses=["A summary."])
    middleware = SummarizationMiddleware(model, trigger=("messages", 2), keep=("messages", 1))
    messages = [HumanMessage("One"), AIMessage("Two"), HumanMessage("Three")]

    _, summary, request = middleware.before_model({"messages": messages}, None)["messages"]

    assert compat.is_summary_message(summary.additional_kwargs)
    assert not compat.is_summary_message(request.additional_kwargs)


def test_only_a_graph_that_a_tool_runs_is_inside_a_tool_call():
    results = []
    inner = build_graph(
        lambda state: results.append(compat.is_inside_tool_call(get_config()["metadata"]))
    )

    @tool
    def delegate() -> str:
        """Run the inner graph."""
        return str(inner.invoke({"messages": "A task"}))

    call = AIMessage("", tool_calls=[{"name": "delegate", "args": {}, "id": "1"}])
    build_graph(ToolNode([delegate])).invoke({"messages": [call]})
    build_graph(inner).invoke({"messages": "Hello"})

    assert results == [True, False]


def test_the_branch_time_is_that_of_the_checkpoint_that_a_run_names():
    times = []
    graph = build_graph(
        lambda state: times.append(compat.get_branch_time(get_config()["metadata"])),
        checkpointer=InMemorySaver(),
    )
    graph.invoke({"messages": "Hello"}, THREAD)
    snapshot = graph.get_state(THREAD)

    graph.invoke({"messages": "Again"}, snapshot.config)

    created_at = datetime.fromisoformat(snapshot.created_at).astimezone(UTC)
    assert times[0] is None and abs(times[1] - created_at) < timedelta(seconds=1)


class TestOnTheDevServer:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        directory = tmp_path_factory.mktemp("probe")
        (directory / "probe.py").write_text(PROBE_MODULE)
        config = {
            "dependencies": ["."],
            "graphs": {"probe": "./probe.py:graph"},
            "http": HTTP_CONFIG,
        }
        (directory / "langgraph.json").write_text(json.dumps(config))
        server = DevServer(directory, "--no-reload")
        server.start()
        yield server
        server.stop()

    def test_the_dev_server_is_detected(self, server):
        assert httpx.get(f"{server.url}/probe").json()["is_dev_server"]
        assert not compat.is_dev_server()

    def test_the_http_config_is_that_of_langgraph_json(self, server):
        assert httpx.get(f"{server.url}/probe").json()["http_config"] == HTTP_CONFIG

    def test_only_the_servers_own_request_is_a_loopback_request(self, server):
        assert httpx.get(f"{server.url}/probe/loopback").json()["is_loopback"]
        assert not httpx.get(f"{server.url}/probe").json()["is_loopback"]

    def test_the_database_is_at_the_path(self, server):
        assert (server.directory / compat.DEV_DATABASE_PATH).read_bytes().startswith(b"SQLite")

    @pytest.mark.parametrize("action", ["rollback", "interrupt"])
    async def test_only_a_rollback_is_detected_as_one(self, server, action):
        async with get_client(url=server.url, api_key=None) as client, asyncio.timeout(30):

            async def wait_for_item(namespace):
                while True:
                    for item in (await client.store.search_items([namespace]))["items"]:
                        if item["key"] == action:
                            return item["value"]
                    await asyncio.sleep(0.1)

            thread_id = (await client.threads.create())["thread_id"]
            run = await client.runs.create(thread_id, "probe", input={"messages": action})
            await wait_for_item("started")

            await client.runs.cancel(thread_id, run["run_id"], action=action)

            assert await wait_for_item("cancelled") == {"is_rollback": action == "rollback"}
