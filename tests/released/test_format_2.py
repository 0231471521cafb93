"""What release 0.3.0 (commit e8c1db4) stored opens whole. See `write_format_2.py`."""

from datetime import UTC, datetime

import pytest
from langchain.agents import create_agent
from langgraph.types import Command

from recall_agent import MemoryMiddleware, Message
from recall_agent.agent.graph import build_graph
from recall_agent.agent.tools import TOOLS
from recall_agent.errors import AccessError
from recall_agent.server.store import MemoryStore, user_namespace
from tests.helpers import dump_memory
from tests.released.helpers import assert_has_exported_records, send_message
from tests.released.write_format_2 import book_table

ARCHIVE = "format-2.tar.xz"


async def assert_is_complete(memory, released):
    user, space = memory.user("dana"), memory.space("acme")
    await assert_has_exported_records(user, released / "user.jsonl", 74)
    await assert_has_exported_records(space, released / "space.jsonl", 7)
    assert [fact.value for fact in await user.history("user", "city")] == ["Leeds", "Porto"]
    assert [f.value for f in await user.facts(datetime(2024, 6, 1, tzinfo=UTC))] == ["Leeds"]
    assert "gluten" in (await user.recall("What should I cook for my sister?")).text
    assert "25 minutes" in (await user.recall("How long do lentils simmer?")).text
    assert "140 EUR" in (await user.recall("What is the hotel limit?", spaces=[space])).text
    assert "British English" in (await user.recall("", profile_tokens=300)).profile


async def assert_tombstones_apply(user):
    text = "My locker code word is marzipan."
    assert await user.add_messages([Message(id="1", thread="log", role="user", content=text)]) == 0
    assert "marzipan" not in await dump_memory(user)


async def test_the_data_directory_opens_whole_and_takes_writes(released_memory, released):
    user = released_memory.user("dana")
    assert await released_memory.users() == ["dana", "kim"]
    assert await released_memory.spaces() == ["acme"]
    await assert_is_complete(released_memory, released)
    await assert_tombstones_apply(user)

    await user.set_fact("user", "city", "Oslo")
    assert [f.value for f in await user.history("user", "city")] == ["Leeds", "Porto", "Oslo"]


async def test_the_exports_import_whole(memory, released):
    await memory.space("acme").import_file(released / "space.jsonl")
    await memory.user("dana").import_file(released / "user.jsonl")

    await assert_is_complete(memory, released)
    await assert_tombstones_apply(memory.user("dana"))


async def test_store_items_are_found_by_key_and_by_query(released_memory):
    store, namespace = MemoryStore(released_memory), (*user_namespace("dana"), "notes")

    assert (await store.aget(("settings",), "theme")).value == {"name": "dark"}
    [item] = await store.asearch(namespace, query="rowing equipment")
    assert item.value == {"text": "Buy oars", "count": 2} and item.score > 0


async def test_erasing_a_member_deletes_their_contribution_only(released_memory):
    await released_memory.user("dana").erase()

    assert [fact.value for fact in await released_memory.space("acme").facts()] == ["9:30"]
    assert [fact.value for fact in await released_memory.user("kim").facts()] == ["Oslo"]


async def test_forgetting_reaches_records_and_threads(released_memory):
    user, threads_path = released_memory.user("dana"), released_memory.get_thread_file_path("dana")
    assert b"peanuts" in threads_path.read_bytes()

    await user.forget(about="peanuts")

    assert "peanuts" not in await dump_memory(user) and "gluten" in await dump_memory(user)
    assert b"peanuts" not in threads_path.read_bytes() and b"Vigo" in threads_path.read_bytes()


async def test_a_paused_thread_resumes(released_memory, saver, model):
    model.will("reply", "Booked.")
    graph = build_graph(released_memory, tools=[*TOOLS, book_table], checkpointer=saver)

    state = await graph.ainvoke(Command(resume="yes"), {"configurable": {"thread_id": "paused"}})

    assert [message.text for message in state["messages"][-2:]] == ["Booked Tasca: yes", "Booked."]
    assert state["memory_errors"] == []


async def test_a_summarized_thread_keeps_its_summary_and_plan(released_memory, saver, model):
    model.will("reply", "Fine.")

    graph = build_graph(released_memory, checkpointer=saver)
    state = await send_message(graph, "What next?", "summarized")

    assert state["messages"][0].text == "I am allergic to peanuts"
    assert "Dana is planning a trip" in model.prompts["reply"][-1][0].text
    assert "[ ] book the ferry" in model.last_prompt()


async def test_a_private_turn_stays_in_its_thread_and_out_of_memory(released_memory, saver, model):
    model.will("reply", "You mentioned zanzibar.")

    await send_message(build_graph(released_memory, checkpointer=saver), "And?", "private")

    assert "zanzibar" in model.last_prompt()
    assert "zanzibar" not in await dump_memory(released_memory.user("dana"))


async def test_threads_keep_their_owner_mode_and_labels(released_memory, saver, model):
    model.always("reply", "Fine.")
    graph = build_graph(released_memory, checkpointer=saver)

    assert (await send_message(graph, "Go on", "incognito"))["memory_status"] == "off"
    assert (await send_message(graph, "Go on", "parcel"))["saw_tool_output"]
    purged = (await send_message(graph, "Go on", "purged"))["messages"]
    assert [message.text for message in purged[::2]] == ["[forgotten]", "I swim too.", "Go on"]
    with pytest.raises(AccessError):
        await send_message(graph, "Hello", "parcel", "kim")


async def test_a_thread_of_the_middleware_continues(released_memory, saver, model):
    model.will("reply", "Bees.")
    agent = create_agent(model, middleware=[MemoryMiddleware(released_memory)], checkpointer=saver)

    state = await send_message(agent, "What did I say?", "host")

    assert [message.text for message in state["messages"][:2]] == ["I keep bees", "Lovely."]
