"""A deleted value is masked in the replies that descend from it, and nowhere else."""

import asyncio
import json

import pytest

from recall_agent import Message
from recall_agent.client.access import SpaceMember
from recall_agent.client.session import MemorySession, run_in_session
from recall_agent.errors import StorageError
from recall_agent.memory.records import derive_passage_id
from recall_agent.testing import call, calls, claim, notes, picks
from tests.helpers import dump_memory


@pytest.fixture(autouse=True)
def default_to_empty_extraction(model):
    model.always("notes", notes())


async def list_replies(user):
    passages = (await user.page("message")).records
    return sorted(passage.text for passage in passages if passage.role == "assistant")


async def test_a_name_is_masked_in_memory_and_threads_and_the_rest_is_kept(agent, model, user):
    model.will("notes", notes(claim("I am Dana Whit", "name", "Dana Whit")))
    model.will("reply", "Hello.", "Sure, Dana. The parcel is at depot 12", "Bye.")
    await agent.send("I am Dana Whit", "t1")
    await agent.send("Where is my parcel?", "t2")

    result = await user.forget(about="my name")
    state = await agent.send("Thanks", "t2")

    masked_text = "Sure, [forgotten]. The parcel is at depot 12"
    assert masked_text in await list_replies(user) and result.remaining == []
    assert state["messages"][1].text == masked_text and masked_text in model.last_prompt()
    assert "dana" not in await dump_memory(user) and "Dana" not in str(state) + model.last_prompt()


async def test_a_reply_that_was_not_shown_the_value_is_kept_and_listed(agent, model, user):
    model.will("notes", notes(claim("I use Rust", "language", "Rust", importance=1)))
    model.will("reply", "Good.", "In Rust: fn main() {}")
    await agent.send("I use Rust", "t1")
    await agent.send("Show me a program", "t2", recall_tokens=0)

    result = await user.forget(thread="t1")

    assert await list_replies(user) == ["In Rust: fn main() {}"]
    assert [record.text for record in result.remaining] == ["In Rust: fn main() {}"]


async def test_a_code_that_gave_no_fact_is_masked_along_a_chain_of_replies(agent, model, user):
    model.will("reply", "Noted.", "The gate code is heron-77.", "Still heron-77, at the gate.")
    request = (await agent.send("The gate code is heron-77", "t1"))["messages"][0]
    await agent.send("What is the gate code?", "t2")
    await agent.send("Once more?", "t2", recall_tokens=0)

    await user.forget(derive_passage_id("t1", request.id))

    expected = ["Still [forgotten], at the gate.", "The gate code is [forgotten]."]
    assert await list_replies(user) == expected
    assert "heron" not in await dump_memory(user)


async def test_a_value_from_a_search_is_masked_in_tool_calls_and_the_episode(agent, model, user):
    fact = await user.set_fact("user", "account", "4471923", importance=0)
    model.will("reply", calls(call("search_memory", query="account")))
    model.will("reply", calls(call("calculate", expression="4471923 * 0")), "It is zero.", "Bye.")
    await agent.send("Run the check", recall_tokens=1_000)

    await user.forget(fact.id)
    state = await agent.send("Thanks")

    [episode] = await user.episodes()
    assert "[forgotten] * 0" in episode.steps[0].arguments
    assert "4471923" not in await dump_memory(user) + str(state)
    assert "It is zero." in [message.text for message in state["messages"]]


async def test_a_value_that_spans_two_passages_is_masked(user):
    fact = await user.set_fact("user", "motto", "slow and steady")
    text = "word " * 78 + "slow and steady" + " word" * 40
    await user.add_messages([Message(role="assistant", content=text)])

    result = await user.forget(fact.id)

    parts = sorted((await user.page("message")).records, key=lambda part: part.part)
    assert len(result.masked) == 2
    assert "".join(part.text for part in parts) == text.replace("slow and steady", "[forgotten]")


async def test_an_earlier_reply_is_kept_and_a_replay_does_not_unmask(user):
    earlier = Message(id="1", role="assistant", content="Leeds is in England.")
    await user.add_messages([earlier])
    fact = await user.set_fact("user", "city", "Leeds")
    later = Message(id="2", role="assistant", content="You live in Leeds.")
    await user.add_messages([later])

    preview = await user.forget(fact.id, dry_run=True)
    assert "You live in Leeds." in await list_replies(user)
    result = await user.forget(fact.id)
    await user.add_messages([earlier, later])

    assert await list_replies(user) == ["Leeds is in England.", "You live in [forgotten]."]
    assert (preview.masked, preview.remaining) == (result.masked, result.remaining)
    assert not any(entry.values for entry in user.repository.find_tombstones())  # No thread.


async def test_the_model_can_select_another_request_with_the_value(agent, model, user):
    await user.set_fact("user", "condition", "lupus")
    filler = [Message(role="user", content=f"Forget my condition number {n}") for n in range(20)]
    await user.add_messages([Message(role="user", content="Is lupus rare?"), *filler])
    model.will("reply", calls(call("forget", what="my condition")), "Done.")
    model.will("forget", picks("lupus"))

    await agent.send("Forget my condition")

    assert "lupus" not in await dump_memory(user)


async def test_no_memory_is_shown_if_the_turn_record_cannot_be_written(
    agent, model, user, monkeypatch
):
    def raise_storage_error(*arguments):
        raise StorageError("The disk is full.")

    await user.set_fact("user", "name", "Dana")
    monkeypatch.setattr(MemorySession, "record_shown", raise_storage_error)
    model.will("reply", "Hello.")

    state = await agent.send("Who am I?")

    assert "Dana" not in model.last_prompt()
    assert (state["memory_status"], state["failed_stages"]) == ("unavailable", ["Recall"])


@pytest.mark.parametrize("deleter", ["erasure", "operator", "member", "space erasure", "edit"])
async def test_a_members_value_is_masked_in_the_replies_to_other_members(
    agent, model, memory, user, deleter
):
    space, outsider = memory.space("acme"), memory.user("outsider")
    author, text = memory.user("ann"), "My phone is 555 0142"
    if deleter == "edit":
        await author.add_messages([Message(id="1", thread="t", role="user", content=text)])
        model.will("notes", notes(claim(text, "phone", "555 0142")))
        await author.learn()
    fact = await space.contribute("ann", "user", "phone", "555 0142")
    await outsider.add_messages([Message(role="assistant", content="Dial 555 0142.")])
    model.will("reply", "Ann is at 555-0142, after nine.", "Bye.")
    await agent.send("What is Ann's phone?", spaces=["acme"])

    if "erasure" in deleter:
        await (author if deleter == "erasure" else space).erase()
    elif deleter == "edit":
        await run_in_session(author, "t", MemorySession.hide_messages, ["1"])
    else:
        await (space if deleter == "operator" else SpaceMember(space, "ann")).forget(fact.id)
    state = await agent.send("Thanks")

    assert await list_replies(user) == ["Ann is at [forgotten], after nine.", "Bye."]
    assert "555-0142" not in await dump_memory(user) + str(state)
    assert await list_replies(outsider) == ["Dial 555 0142."]


async def test_a_value_from_before_turn_records_is_masked_in_the_replies_built_on_memory(memory):
    space, text = memory.space("acme"), "Ann is at 555 0142."
    fact = await space.contribute("ann", "user", "phone", "555 0142")
    space.repository.collection.patch({fact.id: {"format": 2}})
    await memory.user("told").set_fact("Ann", "phone", "555 0142")
    origins_by_user = {"reader": ["memory"], "told": ["memory"], "outsider": ["web_search"]}
    for user_id, origins in origins_by_user.items():
        reply = Message(role="assistant", content=text, from_tool=True, origins=origins)
        await memory.user(user_id).add_messages([reply])

    await memory.user("ann").erase()

    replies = [await list_replies(memory.user(user_id)) for user_id in origins_by_user]
    assert replies == [["Ann is at [forgotten]."], [text], [text]]


async def test_an_events_quantity_is_masked_and_the_other_events_are_kept(agent, model, user):
    event = await user.add_event("weight", "weigh-in", quantity="84.2", unit="kg")
    await user.add_event("weight", "weigh-in", quantity="80", unit="kg")
    model.will(
        "reply", calls(call("aggregate_events", key="weight")), "From 84.2 kg to 80 kg.", "Ok."
    )
    await agent.send("How is my weight?")

    await user.forget(event.id)
    state = await agent.send("Thanks")

    assert "From [forgotten] to 80 kg." in await list_replies(user)
    assert "84.2" not in "".join(message.text for message in state["messages"])
    assert [group.total for group in await user.aggregate_events("weight")] == [80]


async def test_an_attachments_name_is_deleted_and_masked_in_a_later_tool_call(agent, model, user):
    file = {"type": "file", "url": "file:lease", "mime_type": "text/plain"}
    content = [
        {"type": "text", "text": "Read it"},
        file | {"extras": {"filename": "lease-4471.txt"}},
    ]
    model.will(
        "reply", "Done.", calls(call("calculate", expression="lease-4471.txt")), "No.", "Bye."
    )
    request = (await agent.send(content))["messages"][0]
    await agent.send("Sum it up")
    assert "lease-4471" in (await user.get(derive_passage_id("t1", request.id))).text

    await user.forget(derive_passage_id("t1", request.id))
    state = await agent.send("Thanks")

    assert "lease-4471" not in await dump_memory(user) + str(state)


async def test_a_lesson_is_masked_even_if_its_turn_was_not_shown_the_value(agent, model, user):
    fact = await user.set_fact("user", "bank", "Zorblax", importance=0)
    model.will("reply", calls(call("calculate", expression="2 * 3")), "6.")
    model.will("notes", notes(lesson="Round as Zorblax does."))
    await agent.send("What is two times three?", recall_tokens=0)

    await user.forget(fact.id)

    assert [episode.lesson for episode in await user.episodes()] == ["Round as [forgotten] does."]


async def test_a_reply_is_not_stored_if_a_spaces_fact_is_deleted_during_it(
    agent, model, memory, user
):
    await memory.space("acme").contribute("ann", "user", "phone", "555 0142")
    loop = asyncio.get_running_loop()

    def reply(prompt):
        asyncio.run_coroutine_threadsafe(memory.user("ann").erase(), loop).result()
        return "Ann is at 555 0142."

    model.will("reply", reply)
    await agent.send("What is Ann's phone?", spaces=["acme"])

    assert "555 0142" not in await dump_memory(user)


async def test_concurrent_deletions_keep_each_others_masks(user):
    facts = [await user.set_fact("user", f"code {n}", f"heron{n}") for n in range(4)]
    await user.add_messages([Message(role="assistant", content="heron0, heron1, heron2, heron3")])

    await asyncio.gather(*(user.forget(fact.id) for fact in facts))

    assert await list_replies(user) == [", ".join(["[forgotten]"] * 4)]


async def test_a_figure_that_a_deleted_reply_only_repeated_is_neither_masked_nor_listed(
    agent, model, user
):
    await user.set_fact("user", "condition", "migraine")
    model.will("reply", "You spent 63.40.", "You have migraine, and spent 63.40.", "Still 63.40.")
    for text in ("What did I spend?", "Give me an overview", "And now?"):
        await agent.send(text)
    model.will("reply", calls(call("forget", what="migraine")), "Done.")
    model.will("forget", picks("migraine"))

    await agent.send("Forget my migraine")

    assert await list_replies(user) == ["Still 63.40.", "You spent 63.40."]
    assert "Forgotten" in model.last_prompt() and "migraine" not in await dump_memory(user)


async def test_the_next_turns_reply_is_kept_if_the_deleted_requests_reply_was_not_stored(
    agent, model, user
):
    model.will("reply", "I see.", "With lupus, rest.", "Try soup.")
    await agent.send("Off the record: I have lupus")
    request = (await agent.send("Any advice?"))["messages"][-2]
    await agent.send("And dinner?")

    await user.forget(derive_passage_id("t1", request.id))

    assert await list_replies(user) == ["Try soup."]


async def test_an_export_keeps_a_masked_reply_and_an_import_does_not_unmask_it(
    memory, user, tmp_path
):
    fact = await user.set_fact("user", "city", "Leeds")
    text = "You live in Leeds, near the station."
    await user.add_messages([Message(role="assistant", content=text)])
    await user.forget(fact.id)
    lines = [record.model_dump_json() async for record in user.export()]
    (tmp_path / "export.jsonl").write_text("\n".join(lines))
    (tmp_path / "log.json").write_text(json.dumps([{"role": "assistant", "content": text}]))

    await memory.user("copy").import_file(tmp_path / "export.jsonl")
    await user.import_file(tmp_path / "log.json")

    for owner in (user, memory.user("copy")):
        assert await list_replies(owner) == ["You live in [forgotten], near the station."]
