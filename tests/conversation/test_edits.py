"""An edit also undoes the indirect effects of the old message: later replies and renames."""

import pytest

from recall_agent import Message
from recall_agent.memory.records import Passage
from recall_agent.testing import claim, notes
from tests.conversation.test_branches import get_latest_checkpoint, invoke_graph


def list_hidden_texts(user):
    passages = sorted(user.repository.scan(Passage), key=lambda passage: passage.position)
    return [passage.text for passage in passages if passage.hidden]


@pytest.fixture
async def branch_point(agent, model):
    model.always("notes", notes())
    model.will("reply", "Hello. Peanuts are on sale.")
    await agent.send("Hi")
    return await get_latest_checkpoint(agent)


@pytest.mark.parametrize("claims", [[], [claim("allergic to peanuts", "allergy", "peanuts")]])
async def test_later_reply_with_the_old_words_is_hidden_until_its_branch_is_resumed(
    agent, model, user, branch_point, claims
):
    model.will("notes", notes(*claims))
    model.will("reply", "Noted.", "Salad, without peanuts.", "Allergic to bees?", "Peanuts!")
    await agent.send("I am allergic to peanuts")
    await agent.send("What is for lunch?")
    await agent.send("I keep bees")
    await agent.send("Name a snack", thread="t2")
    first_branch = await get_latest_checkpoint(agent)
    model.will("reply", "Avoid pesto.", "Yes.")

    await invoke_graph(agent, {"messages": "I am allergic to pine nuts"}, branch_point)

    expected = ["I am allergic to peanuts", "Noted.", "Salad, without peanuts."]
    assert list_hidden_texts(user) == expected
    assert "Salad" not in (await user.recall("What is for lunch? Salad?")).text

    await invoke_graph(agent, {"messages": "Still there?"}, first_branch)

    assert list_hidden_texts(user) == ["I am allergic to pine nuts", "Avoid pesto."]


async def test_edit_under_the_same_id_hides_only_replies_that_took_the_old_words_from_it(user):
    texts = ["I live in Porto.", "Noted.", "Any tips?", "See Porto.", "And Porto FC?", "Porto won."]
    await user.add_messages(
        Message(thread="t", id=index, role=("user", "assistant")[index % 2], content=text)
        for index, text in enumerate(texts)
    )
    await user.add_messages([Message(thread="t", id=0, role="user", content="I live in Braga.")])
    assert list_hidden_texts(user) == ["See Porto."]


RENAME_TEXT = "My sister is Myra, not Mira"


async def store_sister(user):
    await user.set_fact("user", "sister", "Mira", value_type="person")
    await user.set_fact("Mira", "job", "vet")
    await user.set_fact("Myra", "city", "Oslo")


def build_rename_notes(prompt):
    text = prompt[-1].text
    [line] = [line for line in text.splitlines() if line.startswith("Known") and "sister" in line]
    number = int(line.split()[2].rstrip(":"))
    return notes(claim("My sister is Myra", "sister", "Myra", replaces=number, renames=True))


async def get_entities_by_key(user):
    return {fact.key: fact.entity for fact in await user.facts() if fact.entity != "user"}


async def test_rename_follows_the_branch_of_its_message(agent, model, user, branch_point):
    await store_sister(user)
    model.always("reply", "Noted.")
    model.will("notes", build_rename_notes)
    await agent.send(RENAME_TEXT)
    first_branch = await get_latest_checkpoint(agent)
    assert await get_entities_by_key(user) == {"job": "Myra", "city": "Myra"}

    await invoke_graph(agent, {"messages": "Never mind"}, branch_point)

    assert await get_entities_by_key(user) == {"job": "Mira", "city": "Myra"}
    assert "Mira's job: vet" in [fact.text for fact in await user.facts(entity="my sister")]

    await invoke_graph(agent, {"messages": "Still there?"}, first_branch)

    assert await get_entities_by_key(user) == {"job": "Myra", "city": "Myra"}


async def test_forgetting_a_message_undoes_its_rename(user, model):
    await store_sister(user)
    model.will("notes", build_rename_notes)
    await user.add_messages([Message(thread="t", id="1", role="user", content=RENAME_TEXT)])
    await user.learn()
    assert (await get_entities_by_key(user))["job"] == "Myra"

    await user.forget(thread="t")

    assert await get_entities_by_key(user) == {"job": "Mira", "city": "Myra"}


async def test_edit_under_the_same_id_undoes_a_rename(user, model):
    await store_sister(user)
    model.will("notes", build_rename_notes)
    await user.add_messages([Message(thread="t", id="1", role="user", content=RENAME_TEXT)])
    await user.learn()
    assert await get_entities_by_key(user) == {"job": "Myra", "city": "Myra"}
    await user.add_messages([Message(thread="t", id="1", role="user", content="Never mind")])
    assert await get_entities_by_key(user) == {"job": "Mira", "city": "Myra"}
