"""Stores fixed inputs, and lists the ids and indexed fields that were derived from them.

`ids-0.3.0.json` is its output on commit e8c1db4. Tombstones match by id, so a changed id lets
deleted text return.

Usage: python id_snapshot.py > FILE
"""

import asyncio
import json
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver

from recall_agent import Memory, Message
from recall_agent.agent.graph import build_graph
from recall_agent.server.store import MemoryStore, user_namespace
from recall_agent.storage.protocol import scan_points
from recall_agent.testing import ScriptedModel, claim, notes
from recall_agent.text.analyzer import build_document_vector

SAMPLES = next(Path(__file__).parents[1].glob("memory/**/samples"))
IMPORTED_SAMPLES = (
    "chatgpt-download.zip claude-branches.json langchain-messages.json librechat-nested.json "
    "mcp-memory.jsonl open-webui.json store-items.json"
)
UNNAMED_LOG = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "name": "Ava", "content": "Hi", "time": "2024-03-01T09:30:00Z"},
]
ANALYZED_TEXT = "The cafés were running: Zoë 東京に住む 서울에서 привет สวัสดี C++ 42"
INDEXED_FIELDS = (
    "kind",
    "shelf",
    "status",
    "type",
    "thread",
    "place",
    "slot",
    "entities",
    "sources",
)
TIME = datetime(2024, 1, 1, tzinfo=UTC)


async def list_points(owner):
    """Map each point's id to its indexed fields. Only a tombstone has a derived audit id."""
    points = await asyncio.to_thread(lambda: list(scan_points(owner.repository.collection, [])))
    return {
        point.id: {name: point.payload[name] for name in INDEXED_FIELDS if name in point.payload}
        for point in points
        if point.payload.get("shelf") != "log" and point.payload["kind"] != "turn"
        if point.payload.get("ids") != []
    }


async def store_conversation(memory, model):
    model.will("reply", AIMessage("Noted.", id="a1"), AIMessage("Updated.", id="a2"))
    model.will("notes", notes(claim("I live in Porto", "city", "Porto")))
    model.will("notes", notes(claim("My base is Braga", "base", "Braga", replaces=1)))
    graph = build_graph(memory, checkpointer=InMemorySaver())
    for message_id, text in {"u1": "I live in Porto", "u2": "My base is Braga"}.items():
        messages = [HumanMessage(text, id=message_id)]
        config = {"configurable": {"thread_id": "t1"}}
        await graph.ainvoke({"messages": messages}, config, context={"user_id": "conversation"})


async def store_records(memory):
    user = memory.user("records")
    for number in range(3):
        await user.set_fact("Mira", f"key {number}", "Zoë", at=TIME, importance=number / 10)
    await user.consolidate(max_facts=1)
    long_message = Message(id="1", role="user", content="A long message. " * 40, at=TIME)
    await user.add_messages([long_message, Message(id="2", thread="x", role="user", content="Hi")])
    await user.forget(thread="x")
    await MemoryStore(memory).aput((*user_namespace("records"), "notes"), "1", {"text": "oars"})


async def describe_ids(directory):
    model = ScriptedModel()
    (directory / "log.json").write_text(json.dumps(UNNAMED_LOG))
    async with Memory.open(directory / "data", model=model) as memory:
        await store_conversation(memory, model)
        await store_records(memory)
        for path in [directory / "log.json", *(SAMPLES / n for n in IMPORTED_SAMPLES.split())]:
            await memory.user(path.name).import_file(path)
        described = {name: await list_points(memory.user(name)) for name in await memory.users()}
        await memory.space("acme").set_fact("team", "standup", "9:30", at=TIME)
        described["space"] = await list_points(memory.space("acme"))
    described["directories"] = sorted(path.name for path in (directory / "data/users").iterdir())
    described["term ids"] = sorted(build_document_vector(ANALYZED_TEXT))
    return described


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        ids = asyncio.run(describe_ids(Path(temporary_directory)))
    print(json.dumps(ids, indent=1, sort_keys=True, ensure_ascii=False))
