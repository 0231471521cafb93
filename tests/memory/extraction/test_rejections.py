"""Rejected claims are kept for `why`, and are deleted like any other content."""

import pytest

from recall_agent import Message
from recall_agent.testing import claim, notes
from tests.helpers import dump_memory

INVENTED = claim("I have a parrot", "pet", "parrot")


async def list_rejections(user, message_id="m1"):
    return [(r.claim, r.reason) for r in (await user.why(message_id, thread="default")).rejections]


async def test_why_lists_the_rejections_of_its_own_message(user, model):
    texts = {"m1": "I have 3 kids", "m2": "Good morning"}
    await user.add_messages(Message(id=id, role="user", content=t) for id, t in texts.items())
    model.will("notes", notes(claim("I have four kids", "children", "4"), INVENTED | {"quote": ""}))

    await user.learn()

    reason = "Its quote is not in a user message."
    assert await list_rejections(user) == [("user, children: 4", reason)]
    assert await list_rejections(user, "m2") == [("user, pet: parrot", reason)]
    for result in (
        await user.recall("pet parrot"),
        await user.search("parrot"),
        await user.search(),
    ):
        assert "parrot" not in result.text


async def test_a_rejection_is_redacted(user, extract_claims):
    claims = claim("x", "wifi_password", "too sunny"), claim("x", "card", "4111" + "1111" * 3)

    await extract_claims("Hello", *claims, id="m1")

    text = str(await list_rejections(user))
    assert "[redacted card number]" in text and "sunny" not in text


async def test_no_rejection_is_kept_from_a_batch_with_a_private_message(user, model):
    await user.add_messages(Message(role="user", content=t) for t in ("Hi", "Secret: I have lupus"))
    claims = claim("Hi", "illness", "lupus"), claim("I suffer from lupus", "illness", "lupus")
    model.will("notes", notes(*claims, private=["I have lupus"]))

    await user.learn()

    assert "lupus" not in await dump_memory(user)


@pytest.mark.parametrize("action", ["forget message", "forget thread", "forget value", "edit"])
async def test_deletion_and_editing_reach_a_rejection(user, extract_claims, action):
    await extract_claims("Good evening", claim("I ski", "hobby", "skiing"), thread="other")
    await extract_claims("Good morning", INVENTED, id="m1")
    fact = await user.set_fact("user", "pet", "parrot")
    message = (await user.why("m1", thread="default")).record

    if action == "edit":
        await extract_claims("Hello", id="m1", thread="default")
    else:
        selectors = {"message": {"id": message.id}, "thread": {"thread": "default"}}
        await user.forget(**selectors.get(action.split()[1], {"id": fact.id}))

    assert [r.claim for r in (await user.page("rejection")).records] == ["user, hobby: skiing"]


async def test_a_rejection_survives_export_and_import(user, memory, extract_claims, tmp_path):
    await extract_claims("Good morning", INVENTED, id="m1")
    path, other = tmp_path / "export.jsonl", memory.user("other")
    path.write_text("".join([f"{record.model_dump_json()}\n" async for record in user.export()]))

    await other.import_file(path)

    assert await list_rejections(other) == await list_rejections(user) != []
