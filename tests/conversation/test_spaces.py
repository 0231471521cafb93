import pytest

from recall_agent.client.access import SpaceMember
from recall_agent.client.session import MemorySession, run_in_session
from recall_agent.errors import InputError, StorageError
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.spaces import withdraw_shared_facts
from recall_agent.testing import call, calls, claim, notes, picks
from tests.helpers import dump_memory, list_fact_values

USER_TEXT = "Remember this for the team: my city is Porto, and I like tea"
SHARED_CLAIM = claim("my city is Porto", "city", "Porto", space="acme")


async def test_a_run_retrieves_from_its_spaces_only(agent, model, memory, user):
    await memory.space("acme").add_document("policy.md", "# Refunds\nRefunds take 14 days.")
    await memory.space("other").set_fact("refunds", "days", "ninety")
    model.will("reply", calls(call("search_memory", query="refunds")), "14 days.")
    model.will("notes", notes())

    state = await agent.send("How long do refunds take?", spaces=["acme"])

    for context_text in (state["recalled"], state["messages"][-2].text):
        assert "14 days" in context_text and "acme" in context_text and "ninety" not in context_text
    assert state["saw_tool_output"] and "14 days." in await dump_memory(user)


async def test_only_shared_claims_reach_a_space_and_deletion_cascades_to_it(
    agent, model, memory, user
):
    model.will("reply", "Noted.", calls(call("forget", what="city")), "Done.")
    model.will("notes", notes(SHARED_CLAIM, claim("I like tea", "likes", "tea")), notes())
    model.will("forget", picks("| city"))

    await agent.send(USER_TEXT, spaces=["acme"], write_spaces=["acme"])
    [fact] = await memory.space("acme").facts()
    assert (fact.value, fact.author) == ("Porto", user.id)
    assert "tea" not in await dump_memory(memory.space("acme"))

    await agent.send("Forget my city", "t2")
    assert await list_fact_values(memory.space("acme")) == []


@pytest.mark.parametrize(
    ("spaces", "shared_claim", "reason"),
    [
        ([], SHARED_CLAIM, "no such space"),
        (["acme"], SHARED_CLAIM | {"type": "instruction"}, "no instruction"),
    ],
)
async def test_a_claim_that_cannot_be_shared_is_reported(
    agent, model, memory, spaces, shared_claim, reason
):
    model.will("reply", "Noted.")
    model.will("notes", notes(shared_claim))

    state = await agent.send(USER_TEXT, spaces=spaces, write_spaces=spaces)

    assert reason in state["rejected"][0] and await memory.spaces() == []


async def test_a_space_outside_write_spaces_is_read_only(agent, model, memory):
    model.will("reply", "I can't.")
    model.will("notes", notes(SHARED_CLAIM))

    state = await agent.send(USER_TEXT, spaces=["acme", "club"], write_spaces=["club", "other"])

    assert "these groups only: club." in model.last_prompt()
    assert "may only read" in state["rejected"][0] and await memory.spaces() == []


async def test_a_shared_fact_keeps_its_expiry_and_multiple_values(agent, model, memory):
    user_text = "Tell the team: we stock tents and stoves until 2099-03-01"
    claim_fields = {"entity": "shop", "space": "acme", "many": True, "until": "2099-03-01"}
    model.will(
        "reply", calls(call("remember", quote=user_text, key="stock", value="tents")), "Done."
    )
    model.will(
        "notes", notes(*(claim(user_text, "stock", v, **claim_fields) for v in ("tents", "stoves")))
    )

    await agent.send(user_text, spaces=["acme"], write_spaces=["acme"])

    assert "(shared with acme)" in model.last_prompt()
    facts = await memory.space("acme").facts()
    assert sorted((f.value, f.expires_at.year) for f in facts) == [
        ("stoves", 2099),
        ("tents", 2099),
    ]


async def test_a_space_is_read_only_by_default(agent, model, memory):
    model.will("reply", "Noted.")
    model.will("notes", notes(SHARED_CLAIM))

    state = await agent.send(USER_TEXT, spaces=["acme"])

    assert state["rejected"] and await memory.spaces() == []


async def test_hiding_a_message_retracts_its_shared_facts(agent, model, memory, user):
    model.will("reply", "Noted.")
    model.will("notes", notes(SHARED_CLAIM))
    state = await agent.send(USER_TEXT, spaces=["acme"], write_spaces=["acme"])
    assert await list_fact_values(memory.space("acme")) == ["Porto"]

    await run_in_session(user, "t1", MemorySession.hide_messages, [state["messages"][0].id])

    assert await list_fact_values(memory.space("acme")) == []


async def test_an_interrupted_deletion_still_cascades_to_the_space(
    agent, model, memory, user, monkeypatch
):
    def raise_storage_error(*arguments):
        raise StorageError("The power went.")

    model.will("reply", "Noted.")
    model.will("notes", notes(SHARED_CLAIM))
    await agent.send(USER_TEXT, spaces=["acme"], write_spaces=["acme"])
    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(RecordRepository, "write_tombstones", raise_storage_error)
        await user.forget(about="my city")

    assert await list_fact_values(user) == [] and await list_fact_values(memory.space("acme")) == []


async def share_city(agent, model, thread="t1"):
    model.will("reply", "Noted.")
    model.will("notes", notes(SHARED_CLAIM))
    await agent.send(USER_TEXT, thread, spaces=["acme"], write_spaces=["acme"])


async def test_a_shared_fact_and_its_authors_correction_are_deleted_with_the_source(
    agent, model, memory, user
):
    space = memory.space("acme")
    await share_city(agent, model)
    [source], [contribution] = await user.facts(), await space.facts()
    assert contribution.shared_from == source.id
    await SpaceMember(space, user.id).correct(contribution.id, "Lisbon")
    await space.contribute(user.id, "depot", "city", "Porto")

    await user.forget(source.id)

    assert [(fact.entity, fact.value) for fact in await space.facts()] == [("depot", "Porto")]


async def test_a_contribution_stays_while_its_own_source_does(agent, model, memory, user):
    await share_city(agent, model, "t1")
    await share_city(agent, model, "t2")

    await user.forget(thread="t1")
    assert await list_fact_values(memory.space("acme")) == ["Porto"]

    await user.forget(thread="t2")
    assert await list_fact_values(memory.space("acme")) == []


async def test_a_kept_claim_withdraws_only_the_linked_contribution(agent, model, memory, user):
    await share_city(agent, model)
    await memory.space("acme").contribute(user.id, "user", "city", "Porto")
    [source] = await user.facts()

    withdraw_shared_facts(user.repository, [source], kept_claims={source.claim_key})

    assert [fact.shared_from for fact in await memory.space("acme").facts()] == [None]


async def test_an_unlinked_contribution_is_withdrawn_after_its_entity_was_renamed(
    memory, user, extract_claims
):
    text = "Myra lives in Ghent"
    [source] = (await extract_claims(text, claim(text, "city", "Ghent", entity="Myra"))).facts
    await memory.space("acme").contribute(user.id, "Myra", "city", "Ghent")

    withdraw_shared_facts(user.repository, [source.model_copy(update={"entity": "Mira"})])

    assert await list_fact_values(memory.space("acme")) == []


async def test_a_fact_that_is_deleted_before_it_is_shared_does_not_reach_the_space(memory, user):
    source = await user.set_fact("user", "city", "Porto")
    await user.forget(source.id)

    with pytest.raises(InputError, match="was deleted"):
        await run_in_session(user, "t1", MemorySession.share_fact, "acme", source)

    assert "porto" not in await dump_memory(memory.space("acme"))
