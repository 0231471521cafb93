"""With a model for each user, a user's text reaches that user's model only."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_model_call
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from recall_agent import Memory, MemoryMiddleware
from recall_agent.testing import ScriptedModel, call, calls, claim, notes, picks
from tests.helpers import list_fact_values


@pytest.fixture
def models():
    models = {user_id: ScriptedModel() for user_id in ("default", "dana", "kim")}
    for user_id in ("dana", "kim"):
        models[user_id].always("notes", notes())
    yield models
    for model in models.values():
        model.verify()


@pytest.fixture
async def memory(settings):
    async with Memory.open(settings=settings) as memory:
        yield memory


def build_agent(memory, models, *inner_middleware):
    @wrap_model_call
    async def select_model(request, handler):
        return await handler(request.override(model=models[request.runtime.context["user_id"]]))

    middleware = [select_model, MemoryMiddleware(memory), *inner_middleware]
    agent = create_agent(models["default"], middleware=middleware, checkpointer=InMemorySaver())

    async def send(user_id, message):
        graph_input = message if isinstance(message, Command) else {"messages": message}
        config = {"configurable": {"thread_id": user_id}}
        return await agent.ainvoke(graph_input, config, context={"user_id": user_id})

    return send


async def test_concurrent_runs_extract_with_their_own_models(memory, models):
    reply_barrier = asyncio.Barrier(2)

    @wrap_model_call
    async def wait_for_other_run(request, handler):
        await reply_barrier.wait()
        return await handler(request)

    send, cities = build_agent(memory, models, wait_for_other_run), {"dana": "Porto", "kim": "Oslo"}
    for user_id, city in cities.items():
        models[user_id].will("reply", "Noted.")
        models[user_id].will("notes", notes(claim(f"I live in {city}", "city", city)))

    states = await asyncio.gather(*(send(id, f"I live in {city}") for id, city in cities.items()))

    assert [state.keys() for state in states] == [{"messages", "memory"}] * 2
    assert "Oslo" not in str(models["dana"].prompts) and "Porto" not in str(models["kim"].prompts)
    assert [await list_fact_values(memory.user(user_id)) for user_id in cities] == [
        ["Porto"],
        ["Oslo"],
    ]


async def test_a_confirmation_is_classified_by_the_model_of_its_own_run(memory, models):
    send, dana = build_agent(memory, models), memory.user("dana")
    for number in range(3):
        await dana.set_fact("user", f"key {number}", f"value{number}", importance=1)
    models["dana"].will("reply", calls(call("forget", what="all facts")), "Shall I?", "Done.")
    models["dana"].will("forget", picks("value"), picks("value"))
    models["kim"].will("reply", "Hi.")

    await send("dana", "Forget all facts")
    await send("kim", "Hello")
    state = await send("dana", "yes")

    assert await list_fact_values(dana) == [] and state["memory"]["memory_errors"] == []
    prompt = models["dana"].last_prompt()
    assert "this message agrees" in prompt and "value1" not in prompt
    assert "value1" not in str(state)


async def test_a_forget_call_that_is_approved_later_uses_the_resumed_runs_model(memory, models):
    send = build_agent(memory, models, HumanInTheLoopMiddleware({"forget": True}))
    await memory.user("dana").set_fact("user", "hobby", "bees", importance=1)
    await memory.user("dana").set_fact("user", "city", "Porto")
    models["dana"].will("reply", calls(call("forget", what="my hobby")), "Done.")
    models["dana"].will("forget", picks("| bees"))
    models["kim"].will("reply", "Hi.")

    await send("dana", "Forget my hobby")
    await send("kim", "Hello")
    await send("dana", Command(resume={"decisions": [{"type": "approve"}]}))

    assert await list_fact_values(memory.user("dana")) == ["Porto"]
    prompt = models["dana"].last_prompt()
    assert "Forgotten: 1 fact" in prompt and "bees" not in prompt
