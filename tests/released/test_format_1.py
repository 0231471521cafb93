"""Data stored by release 0.2.0 (commit f125921) loads without loss.

`format-1.tar.xz` was written by that commit, with a scripted model. It contains a data directory
with the user dana and four of her chat threads, and an export of the same memory.
"""

from datetime import UTC, datetime

import pytest
from langchain.agents import create_agent

from recall_agent import MemoryMiddleware
from recall_agent.agent.graph import build_graph
from recall_agent.errors import AccessError
from tests.released.helpers import assert_has_exported_records, send_message

ARCHIVE = "format-1.tar.xz"


async def assert_records_intact(user, released):
    await assert_has_exported_records(user, released / "export.jsonl", 39)
    assert [fact.value for fact in await user.facts(key="city")] == ["Porto"]
    assert [f.value for f in await user.facts(datetime(2024, 6, 1, tzinfo=UTC))] == ["Leeds"]
    assert "I keep bees" in (await user.recall("What do I keep? Bees?")).text
    replies = [
        item for item in (await user.recall("Where is my parcel?")).items if item.from_outside
    ]
    assert any(item.text.startswith("assistant (outside text): ") for item in replies)


async def test_the_data_directory_opens_intact_and_accepts_writes(released_memory, released):
    user = released_memory.user("dana")
    await assert_records_intact(user, released)

    await user.set_fact("user", "city", "Oslo")
    assert [f.value for f in await user.history("user", "city")] == ["Leeds", "Porto", "Oslo"]


async def test_the_export_imports_without_loss(user, released):
    await user.import_file(released / "export.jsonl")
    await assert_records_intact(user, released)


async def test_a_thread_keeps_its_history_summary_and_plan(released_memory, saver, model):
    model.always("reply", "Fine.")
    graph = build_graph(released_memory, checkpointer=saver)

    for text in ("What next?", "And then?"):
        state = await send_message(graph, text, "trip")

        assert state["messages"][0].text == "I am allergic to peanuts"
        assert "Dana is planning a trip" in model.prompts["reply"][-1][0].text
        assert "[ ] book the ferry" in model.last_prompt()


async def test_a_thread_keeps_its_owner_and_stays_incognito(released_memory, saver, model):
    model.will("reply", "Fine.")
    graph, counts_before = (
        build_graph(released_memory, checkpointer=saver),
        await released_memory.user("dana").counts(),
    )

    assert (await send_message(graph, "Go on", "hidden"))["memory_status"] == "off"
    assert await released_memory.user("dana").counts() == counts_before
    with pytest.raises(AccessError):
        await send_message(graph, "Hello", "parcel", "kim")


async def test_a_middleware_thread_resumes(released_memory, saver, model):
    model.will("reply", "Bees.")
    agent = create_agent(model, middleware=[MemoryMiddleware(released_memory)], checkpointer=saver)

    state = await send_message(agent, "What did I say?", "host")

    assert [m.text for m in state["messages"][:2]] == ["I keep bees", "Lovely."]
    with pytest.raises(AccessError):
        await send_message(agent, "Hello", "host", "kim")
