import json
from pathlib import Path
from zipfile import ZipFile

import pytest

from recall_agent.errors import InputError
from recall_agent.memory.transfer import json_stream
from recall_agent.server.store import MemoryStore, user_namespace

HELLO = {"role": "user", "content": "I keep bees"}
NOTES = (*user_namespace("dana"), "notes")


async def list_export_lines(owner):
    return [f"{record.model_dump_json()}\n" async for record in owner.export()]


def write_lines(lines):
    Path("export.jsonl").write_text("".join(lines))
    return "export.jsonl"


@pytest.mark.parametrize("skip_broken", [False, True])
async def test_export_truncated_at_any_line_is_rejected(memory, user, skip_broken):
    await user.set_fact("user", "city", "Porto")
    await user.add_document("policy.md", "Take the train.")
    lines, copy = await list_export_lines(user), memory.user("copy")
    for index in range(1, len(lines)):
        gap = lines[:index] + lines[index + 1 :]
        for incomplete in (lines[:index], lines[index:], gap, lines[:index] + lines):
            with pytest.raises(InputError, match=r"export is incomplete.*Nothing was imported"):
                await copy.import_file(write_lines(incomplete), skip_broken=skip_broken)
    assert await memory.users() == [user.id]
    assert (await copy.import_file(write_lines(lines + lines))).added == len(lines) - 2
    assert await list_export_lines(user) == lines


async def test_store_items_are_restored_under_the_importing_user(memory):
    store, copy = MemoryStore(memory), memory.user("a.copy")
    value = {"text": "Buy oars", "content": [10**30, float("inf"), "\ud83d é"]}
    await store.aput(NOTES, "1", value, index=["text"])
    await store.aput(NOTES, "2", {"text": "Buy a boat"}, index=False)
    await store.aput((*user_namespace("kim"), "notes"), "1", {"text": "Sell skis"})
    original = await store.aget(NOTES, "1")
    path = write_lines(await list_export_lines(memory.user("dana")))
    await memory.user("dana").erase()

    assert [(await copy.import_file(path)).added for _ in range(2)] == [2, 0]

    namespace = (*user_namespace("a.copy"), "notes")
    restored = await store.aget(namespace, "1")
    assert restored.dict() == original.dict() | {"namespace": list(namespace)}
    scored, unscored = await store.asearch(namespace, query="rowing equipment")
    assert (scored.key, unscored.score) == ("1", None) and scored.score > 0
    assert await store.asearch(NOTES) == []
    assert (await copy.erase())["item"] == 2


async def test_newer_store_item_wins(memory):
    store, dana, exports = MemoryStore(memory), memory.user("dana"), []
    for count in (1, 2):
        await store.aput(NOTES, "1", {"count": count})
        exports.append(await list_export_lines(dana))
    await dana.erase()
    for index, expected in [(0, 1), (1, 2), (0, 2)]:
        await dana.import_file(write_lines(exports[index]))
        assert (await store.aget(NOTES, "1")).value == {"count": expected}


async def test_space_reports_store_items_as_left_out(memory):
    await MemoryStore(memory).aput(NOTES, "1", {"count": 1})
    path = write_lines(await list_export_lines(memory.user("dana")))
    result = await memory.space("acme").import_file(path)
    assert (result.added, result.left_out) == (0, {"store items, which a space cannot hold": 1})


@pytest.mark.parametrize(
    "changes",
    [
        {"namespace": ["spaces", "acme", "notes"]},
        {"namespace": ["users", "dana", "facts"]},
        {"namespace": ["users", "dana", "a.b"]},
        {"value_json": "[1]"},
        {"value_json": "{"},
    ],
)
async def test_invalid_store_item_is_rejected(memory, changes):
    await MemoryStore(memory).aput(NOTES, "1", {"count": 1})
    start, item, end = await list_export_lines(memory.user("dana"))
    path = write_lines([start, json.dumps(json.loads(item) | changes), end])
    with pytest.raises(InputError, match=r"Line 2: (namespace|value_json)"):
        await memory.user("copy").import_file(path)


LONG_TEXT = 'a "quoted" \\ ]} ' * 2_000


@pytest.mark.parametrize("chunk_length", [7, 65_536])
@pytest.mark.parametrize("layout", ["list", "wrapper", "lines"])
@pytest.mark.parametrize(
    "oversized",
    [
        {"mapping": {"a": LONG_TEXT}, "title": "Wasps"},
        {"messages": [HELLO, HELLO | {"content": LONG_TEXT}], "title": "Wasps"},
        {"conversationId": "c", "recursive": False, "messages": [HELLO] * 999, "title": "Wasps"},
    ],
    ids=["chatgpt", "log", "librechat"],
)
def test_skip_broken_skips_an_oversized_conversation(
    read_entries, monkeypatch, oversized, layout, chunk_length
):
    monkeypatch.setattr(json_stream, "MAX_RECORD_LENGTH", 10_000)
    monkeypatch.setattr(json_stream, "_CHUNK_LENGTH", chunk_length)
    chats = [{"id": "a", "messages": [HELLO]}, oversized, {"id": "b", "messages": [HELLO]}]
    text = json.dumps({"conversations": chats} if layout == "wrapper" else chats)
    with ZipFile("chats.zip", "w") as archive:
        lines = "\n".join(map(json.dumps, chats))
        archive.writestr("conversations.json", lines if layout == "lines" else text)
    content = Path("chats.zip").read_bytes()

    with pytest.raises(InputError, match="10,000 characters"):
        read_entries(content)
    messages = read_entries(content, skip_broken=True)

    assert [message.thread for message in messages] == ["a", "b"]
    [error] = messages.broken
    assert "'Wasps'" in error and "10,000 characters" in error


def test_skip_broken_rejects_an_oversized_row_or_a_truncated_file(read_entries, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_RECORD_LENGTH", 10_000)
    with pytest.raises(InputError, match="10,000 characters"):
        read_entries([HELLO, {"content": LONG_TEXT, "role": "tool"}], skip_broken=True)
    with pytest.raises(InputError, match="end of file"):
        read_entries(json.dumps([{"mapping": LONG_TEXT}])[:-9], skip_broken=True)
