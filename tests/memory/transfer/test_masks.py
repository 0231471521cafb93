from pathlib import Path

import pytest

from recall_agent import Message
from recall_agent.memory.records import Episode, derive_episode_id, get_current_time
from recall_agent.memory.transfer.masks import _merge_texts
from tests.helpers import dump_memory


async def write_export(user, name):
    Path(name).write_text("\n".join([record.model_dump_json() async for record in user.export()]))
    return name


async def test_newer_export_masks_a_stored_reply_and_an_older_one_restores_nothing(memory, user):
    texts = ["My code word is marzipan", "Noted.", "Remind me?", "It is marzipan, for the locker."]
    roles = ["user", "assistant"] * 2
    await user.add_messages(Message(id=n, role=roles[n], content=texts[n]) for n in range(4))
    fields = {"thread": "default", "message_id": "2", "reply_id": "3", "outcome": texts[3]}
    episode = Episode(
        id=derive_episode_id("default", "2"), at=get_current_time(), task=texts[2], **fields
    )
    user.repository.add([episode], "a turn")
    older = await write_export(user, "older.jsonl")
    await user.forget(next(p.id for p in (await user.page("message")).records if p.position == 0))
    newer, copy = await write_export(user, "newer.jsonl"), memory.user("copy")
    for path in (older, newer, older):
        await copy.import_file(path)
    assert "marzipan" not in await dump_memory(copy)
    replies = [p.text for p in (await copy.page("message")).records if p.role == "assistant"]
    assert replies == ["It is [forgotten], for the locker."]


@pytest.mark.parametrize(
    ("stored", "exported", "expected"),
    [
        ("From New York to Oslo.", "From [forgotten] to Oslo.", "From [forgotten] to Oslo."),
        ("[forgotten] met Kim.", "Ann Lee met [forgotten].", "[forgotten] met [forgotten]."),
        ("你住在东京。", "你住在[forgotten]。", "你住在[forgotten]。"),
        ("York is far.", " is far.", " is far."),
        ("An edited reply.", "It is [forgotten] today.", "An edited reply."),
    ],
)
def test_masks_of_both_texts_are_kept(stored, exported, expected):
    assert _merge_texts(stored, exported) == expected
