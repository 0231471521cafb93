"""A reply that the model did not finish runs no tool, and is reported as incomplete."""

import json

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

from recall_agent import Memory, MemoryMiddleware
from recall_agent.agent.graph import build_graph
from recall_agent.errors import ModelOutputError
from tests.models.providers.base import Completion, encode_sse
from tests.models.providers.claude import Anthropic
from tests.models.providers.openai import ChatCompletions

CONFIG = {"configurable": {"thread_id": "1"}}
TRUNCATED_CALL = {
    "index": 0,
    "id": "1",
    "type": "function",
    "function": {"name": "pay", "arguments": '{"amount": 12'},
}


@pytest.fixture
def payments():
    return []


@pytest.fixture(params=["graph", "middleware"])
def run_turn(request, payments):
    @tool
    def pay(amount: int) -> str:
        """Pay."""
        payments.append(amount)
        return "Paid."

    async def run_turn(provider, model=None):
        """Stream one turn, as a server does, and return the state."""
        model, checkpointer = model or provider.chat_model, InMemorySaver()
        async with Memory.open(settings=provider.settings, model=model) as memory:
            agent = build_graph(memory, tools=[pay], checkpointer=checkpointer)
            if request.param == "middleware":
                middleware = [MemoryMiddleware(memory)]
                agent = create_agent(model, [pay], middleware=middleware, checkpointer=checkpointer)
            options = {"context": {"user_id": "dana"}, "stream_mode": "messages"}
            async for _ in agent.astream({"messages": "Pay 1250."}, CONFIG, **options):
                pass
            return (await agent.aget_state(CONFIG)).values

    return run_turn


def stream_deltas(provider, deltas, finish_reason):
    choices = [{"delta": {"role": "assistant", **delta}} for delta in deltas]
    choices += [{"delta": {}, "finish_reason": finish_reason}] * bool(finish_reason)
    chunks = ({"model": "m", "choices": [{"index": 0, **choice}]} for choice in choices)
    provider.encode_response = lambda request, completion, response=encode_sse(*chunks): response  # noqa: B008


@pytest.mark.parametrize(
    ("finish_reason", "refusal", "expected"),
    [
        (None, None, "truncated: its stream ended with no finish reason"),
        ("length", None, "truncated at its output limit"),
        ("content_filter", None, "truncated by the provider's content filter"),
        ("error", None, "truncated by an error"),
        ("stop", "I can't.", "refused"),
    ],
)
async def test_a_stream_that_ends_inside_a_call_runs_no_tool(
    start_provider, run_turn, payments, finish_reason, refusal, expected
):
    provider = start_provider(ChatCompletions)
    stream_deltas(provider, [{"tool_calls": [TRUNCATED_CALL]}, {"refusal": refusal}], finish_reason)
    custom_model = ChatOpenAI(model="m", base_url=f"{provider.url}/v1")

    with pytest.raises(ModelOutputError, match=expected):
        await run_turn(provider, custom_model)

    assert payments == []


@pytest.mark.parametrize(
    ("stop_reason", "expected"),
    [("refusal", "refused"), ("model_context_window_exceeded", "context window")],
)
async def test_a_call_that_claude_did_not_finish_is_not_run(
    start_provider, run_turn, payments, stop_reason, expected
):
    provider = start_provider(Anthropic)
    provider.generate = lambda request: Completion(calls=[("pay", {"amount": 12})])
    provider.get_stop_reason = lambda completion: stop_reason

    with pytest.raises(ModelOutputError, match=expected):
        await run_turn(provider)

    assert payments == []


async def test_a_refusal_with_no_text_is_not_reported_as_empty(start_provider, run_turn):
    provider = start_provider(ChatCompletions)
    stream_deltas(provider, [{"refusal": "I can't."}], "stop")

    with pytest.raises(ModelOutputError, match="refused"):
        await run_turn(provider)


@pytest.mark.parametrize("is_truncated", [True, False])
async def test_truncated_text_is_kept_and_reported(start_provider, run_turn, is_truncated):
    provider = start_provider(ChatCompletions)
    reply, no_facts = (
        Completion("First,", is_truncated=is_truncated),
        Completion(json.dumps({"facts": []})),
    )
    provider.generate = lambda request: no_facts if request.tools == ["Notes"] else reply

    state = await run_turn(provider)

    assert state["messages"][-1].text == "First,"
    expected = "Replying failed: The model's answer was truncated at its output limit."
    assert state.get("memory", state)["memory_errors"] == [expected] * is_truncated
