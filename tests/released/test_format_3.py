"""What release 0.4.0 stored opens whole. See `write_format_3.py`."""

import json
from datetime import UTC, datetime
from decimal import Decimal

from recall_agent.agent.graph import build_graph
from recall_agent.server.store import MemoryStore, user_namespace
from tests.helpers import dump_memory
from tests.released.helpers import is_superset, send_message
from tests.released.write_format_3 import DAY

ARCHIVE = "format-3.tar.xz"


async def assert_is_complete(memory, released):
    user = memory.user("dana")
    _, *records, _ = map(json.loads, (released / "user.jsonl").read_text().splitlines())
    current = {record.id: record.model_dump(mode="json") async for record in user.export()}
    assert {"fact", "message", "document", "rejection", "item"} <= {r["kind"] for r in records}
    assert [r for r in records if not is_superset(current[r["id"]], r)] == []

    [group] = await user.aggregate_events("expense", group_by="day")
    assert (group.group, group.count, group.total) == (str(DAY), 3, Decimal("16.90"))
    due = await memory.list_due_commitments(before=DAY)
    assert [fact.value for fact in due["dana"]] == ["Send the plan"]
    assert "risks first" in (await user.recall("Write my status update")).text
    assert await user.facts(datetime(2026, 3, 3, tzinfo=UTC), key="boss")
    [item] = await MemoryStore(memory).asearch((*user_namespace("dana"), "notes"), query="rowing")
    assert item.value["title"] == "Oars"


async def test_the_data_directory_opens_whole(released_memory, released):
    await assert_is_complete(released_memory, released)


async def test_the_export_imports_whole(memory, released):
    await memory.user("dana").import_file(released / "user.jsonl")
    await assert_is_complete(memory, released)


async def test_deletion_follows_the_stored_links(released_memory, saver, model):
    user = released_memory.user("dana")
    await user.forget(about="my gym")
    assert "Ironworks" not in await dump_memory(user)

    model.will("reply", "Fine.")
    state = await send_message(build_graph(released_memory, checkpointer=saver), "Go on", "shown")
    assert state["messages"][1].text == "[forgotten], and it opens at six."

    await user.erase()
    assert await released_memory.space("acme").facts() == []
