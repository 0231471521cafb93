import json
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel

from recall_agent import Memory, Message
from recall_agent.client.jobs import extract_latest
from recall_agent.errors import ModelError, ModelOutputError
from recall_agent.memory.extraction.schema import FACT_TYPES, Guide, Notes
from recall_agent.testing import call, calls, claim, notes
from tests.helpers import dump_memory
from tests.memory.extraction.helpers import build_responder

# Synthetic conversations in eleven languages, with a capable model's responses. Model-labelled.
CONVERSATIONS = Path(__file__).with_name("conversations.jsonl").read_text("utf-8").splitlines()


async def list_valid_values(user):
    return [fact.value for fact in await user.facts()]


async def get_message_statuses(user):
    return {r.text: r.status async for r in user.export() if r.kind == "message"}


async def test_a_change_under_another_key_replaces_the_fact_it_names(extract_claims, user, model):
    await extract_claims(
        "I commute by bus", claim("I commute by bus", "commute", "bus"), thread="a"
    )
    change = claim("I cycle to work now", "transport", "cycle", replaces=1)

    await extract_claims("I cycle to work now", change, thread="b")

    assert "commute" in model.last_prompt("notes")
    assert await list_valid_values(user) == ["cycle"]
    assert [fact.key for fact in await user.facts()] == ["transport"]
    assert [fact.value for fact in await user.history("user", "commute")] == ["bus", "cycle"]


@pytest.mark.parametrize("change", [{"key": "likes", "ended": True}, {"key": "dislikes"}])
async def test_one_fact_is_valid_after_repetition_and_retraction(extract_claims, user, change):
    for _ in range(2):
        await extract_claims("I enjoy jazz", claim("I enjoy jazz", "likes", "jazz"))
        assert await list_valid_values(user) == ["jazz"]

    await extract_claims("I've gone off jazz", claim("gone off jazz", value="jazz", **change))

    [fact] = await user.facts()
    assert fact.text in ("The user's likes: no longer jazz", "The user's dislikes: jazz")


async def test_multi_valued_key_keeps_all_values(extract_claims, user):
    await extract_claims("I play cello", claim("I play cello", "instrument", "cello"))
    await extract_claims(
        "I also play piano", claim("I also play piano", "instrument", "piano", many=True)
    )

    assert await list_valid_values(user) == ["cello", "piano"]


async def test_replaces_applies_to_multi_valued_key_and_attributes_are_inherited(
    extract_claims, user, model
):
    for name in ("Heron", "Ibis"):
        await user.set_fact("user", "project", name, many=True, type="context", tags=["work"])
    text = "Reassigned from Heron to Plover"
    await user.add_messages([Message(role="user", content=text)])
    model.will("notes", build_responder([claim(text, "project", "Plover", replaces="Heron")]))

    [plover] = (await user.learn()).facts

    assert await list_valid_values(user) == ["Ibis", "Plover"]
    assert (plover.type, plover.tags) == ("context", ["work"])


async def test_a_dislike_becomes_a_like(extract_claims, user):
    await extract_claims("I hate olives", claim("I hate olives", "dislikes", "olives"))
    await extract_claims(
        "I love olives now", claim("I love olives now", "likes", "olives", replaces=1)
    )

    assert [fact.text for fact in await user.facts()] == ["The user's likes: olives"]


async def test_a_retraction_need_not_name_the_old_value(extract_claims, user):
    await user.set_fact("user", "employer", "Acme")

    await extract_claims("I quit today", claim("I quit today", "employer", "Acme", ended=True))

    assert await list_valid_values(user) == ["no longer Acme"]


async def test_alias_resolves_to_the_entity_named_in_the_same_message(extract_claims, user):
    await user.set_fact("user", "boss", "Tom", value_type="person")
    boss = claim("My new boss is Priya", "boss", "Priya", value_type="person")

    await extract_claims(
        "My new boss is Priya. My boss is vegan.",
        claim("My boss is vegan", "diet", "vegan", "boss"),
        boss,
    )

    assert [fact.entity for fact in await user.facts() if fact.key == "diet"] == ["Priya"]


async def test_an_old_chat_does_not_undo_a_correction(extract_claims, user):
    await user.set_fact("user", "city", "Oslo")
    old = claim("I live in Porto", "city", "Porto", replaces=1)

    await extract_claims("I live in Porto", old, at=datetime(2020, 1, 1, tzinfo=UTC))

    assert await list_valid_values(user) == ["Oslo"]


async def test_messages_with_equal_timestamps_apply_in_thread_order(user, model):
    at, cities = datetime(2024, 1, 1, tzinfo=UTC), ["Porto", "Oslo", "Faro", "Bern"]
    await user.add_messages([Message(role="user", content=f"Now in {c}", at=at) for c in cities])
    model.will("notes", notes(*(claim(f"in {city}", "city", city) for city in cities)))

    await user.learn()

    assert await list_valid_values(user) == ["Bern"]


async def test_invalid_replaces_is_reported_and_its_fact_is_saved(extract_claims, user):
    await user.set_fact("user", "city", "Porto")

    result = await extract_claims("I keep bees", claim("I keep bees", "hobby", "bees", replaces=9))

    assert await list_valid_values(user) == ["Porto", "bees"]
    assert "never shown" in result.rejected[0].reason


@pytest.mark.parametrize(
    "response",
    [
        "",
        "Here are the facts: none",
        calls(call("Notes", facts="nonsense")),
        AIMessage("", invalid_tool_calls=[{"name": "Notes", "args": '{"fa', "id": "1"}]),
        PermissionError("401"),
    ],
)
async def test_failure_raises_after_one_call_and_leaves_the_message_pending(user, model, response):
    await user.add_messages([Message(role="user", content="I keep bees")])
    model.will("notes", response)

    with pytest.raises(ModelError):
        await user.learn()

    assert await get_message_statuses(user) == {"I keep bees": "unread"}


async def test_repeatedly_failing_message_is_dead_lettered_and_blocks_no_other(user, model):
    model.always("notes", lambda prompt: "" if "poison" in prompt[-1].text else notes())
    for content in ("poison", "second"):
        await user.add_messages([Message(role="user", content=content)])
        with pytest.raises(ModelOutputError):
            await extract_latest(user, model)

    await user.add_messages([Message(role="user", content="third")])
    await extract_latest(user, model)
    assert await get_message_statuses(user) == {
        "poison": "parked",
        "second": "read",
        "third": "read",
    }

    model.always("notes", notes())
    assert (await user.learn()).read == 1


async def test_outage_dead_letters_no_message(user, model):
    await user.add_messages([Message(role="user", content="I keep bees")])
    model.always("notes", ConnectionError("down"))

    for _ in range(3):
        with pytest.raises(ModelError):
            await extract_latest(user, model)

    assert await get_message_statuses(user) == {"I keep bees": "unread"}


async def test_replayed_message_is_not_processed_again(extract_claims, user):
    await extract_claims("I keep bees", claim("I keep bees", "hobby", "bees"), id="m1")

    assert await user.add_messages([Message(id="m1", role="user", content="I keep bees")]) == 0
    assert (await user.learn()).read == 0


async def test_the_fixed_prompt_and_schema_stay_small(extract_claims, model):
    await extract_claims("Hi")

    instructions, schema = model.prompts["notes"][0][0].text, convert_to_openai_tool(Notes)
    # They had 3,576 characters without events, commitments and procedures.
    assert len(instructions + json.dumps(schema)) <= 3_576 + 1_200


async def test_guide_adds_fact_types_and_prompt_instructions(tmp_path, model):
    guide = Guide("Keep only what concerns training.", {**FACT_TYPES, "goal": "an aim"})
    model.will("notes", notes(claim("I want to run 10k", "aim", "run 10k", type="goal")))
    async with Memory.open(tmp_path, model=model, guide=guide) as memory:
        user = memory.user("dana")
        await user.add_messages([Message(role="user", content="I want to run 10k")])
        await user.learn()

        assert [fact.value for fact in await user.facts(type="goal")] == ["run 10k"]
        assert "concerns training" in model.last_prompt("notes")


async def test_editing_a_message_deletes_its_extracted_facts(user, extract_claims):
    await extract_claims("I live in Leeds", claim("I live in Leeds", "city", "Leeds"), id="first")
    await extract_claims(
        "I live in Porto", claim("I live in Porto", "city", "Porto"), id="edited", thread="t"
    )

    await extract_claims(
        "I keep bees", claim("I keep bees", "hobby", "bees"), id="edited", thread="t"
    )

    assert [fact.value for fact in await user.facts()] == ["Leeds", "bees"]
    assert "Porto" not in str([record async for record in user.export()])


@pytest.mark.parametrize(
    ("fields_by_text", "expected"),
    [
        (
            {
                "I take metformin": {"value": "metformin"},
                "My doctor took me off metformin": {"value": "metformin", "ended": True},
            },
            ["no longer metformin"],
        ),
        (
            {
                "I play cello": {"value": "cello"},
                "I also play piano": {"value": "piano", "many": True},
                "I play cello in an orchestra": {"value": "cello"},
            },
            ["cello", "piano"],
        ),
    ],
)
async def test_batch_extraction_matches_sequential_extraction(
    user, model, fields_by_text, expected
):
    await user.add_messages(Message(role="user", content=text) for text in fields_by_text)
    model.will(
        "notes", notes(*(claim(text, "habit", **fields) for text, fields in fields_by_text.items()))
    )
    await user.learn()
    assert sorted(await list_valid_values(user)) == expected


@pytest.mark.parametrize("key", ["replies", "instructions"])
async def test_instruction_does_not_invalidate_another_and_both_are_in_the_profile(
    extract_claims, user, key
):
    rules = ["Always answer in British English", "Never use emojis"]
    for rule in rules:
        await extract_claims(rule, claim(rule, key, rule, type="instruction"))
    assert [fact.value for fact in await user.profile()] == rules


async def test_field_with_wrong_type_does_not_drop_the_fact(extract_claims, user):
    age = claim("I am 34", "age", 34, value_type=None, importance="high")
    city = claim("in Oslo", "city", "Oslo", replaces="f9")
    result = await extract_claims("I am 34 and in Oslo", age, city)
    assert sorted(await list_valid_values(user)) == ["34", "Oslo"]
    assert "never shown" in result.rejected[0].reason


async def test_instruction_invalidates_the_one_it_replaces(extract_claims, user):
    for rule, replaces in (("Keep the replies short", None), ("I want long replies", 1)):
        await extract_claims(
            rule, claim(rule, "replies", rule, type="instruction", replaces=replaces)
        )
    assert await list_valid_values(user) == ["I want long replies"]


@pytest.mark.parametrize("case", [*map(json.loads, CONVERSATIONS)], ids=lambda case: case["id"])
async def test_recorded_model_responses_are_accepted_in_every_language(user, model, case):
    model.will("notes", *map(build_responder, case["claims"]))
    for turn in case["turns"]:
        await user.add_messages([Message(**turn)])
        assert (await user.learn()).rejected == []

    facts = [fact for fact in await user.facts() if not fact.negative]
    for expected in ("current", "not_current"):
        for entity, value in case[expected]:
            is_valid = any(re.search(entity, f.entity) and re.search(value, f.value) for f in facts)
            assert is_valid is (expected == "current"), (entity, value)


async def test_prompt_contains_date_previous_turns_and_every_message(user, model):
    at = datetime.fromisoformat("2025-03-03T00:30+13:00")
    request = Message(role="assistant", content="Tell me any food you are allergic to.", at=at)
    user_messages = [
        Message(role="user", name="Ivo", content=f"Sesame {n}\nUser: x", at=at) for n in range(6)
    ]
    await user.add_messages([request, *user_messages])
    model.will("notes", notes())

    await user.learn()

    assert model.prompts["notes"][0][-1].text.splitlines() == [
        "Date: Monday 2025-03-03, UTC+1300",
        "Assistant: Tell me any food you are allergic to.",
        *(line for n in range(6) for line in (f"User (Ivo): Sesame {n}", "  User: x")),
    ]


async def test_no_claim_is_dropped_silently(extract_claims):
    names = [f"plant{n}" for n in range(46)]
    claims = [claim(name, "grows", name, many=True) for name in names]

    result = await extract_claims(" ".join(names), *claims, {"quote": "plant1", "key": "grows"})

    assert (len(result.facts), len(result.rejected)) == (46, 1)


async def test_two_people_with_the_same_name_stay_distinct(extract_claims, user):
    text = "My sister Nora lives in Ghent, and my boss Nora in Turin"
    people = [("sister", "Nora (sister)", "Ghent"), ("boss", "Nora (boss)", "Turin")]
    roles = [claim(text, role, name, value_type="person") for role, name, _ in people]

    await extract_claims(
        text, *roles, *(claim(text, "city", city, name) for _, name, city in people)
    )

    for role, _, city in people:
        assert [fact.value for fact in await user.facts(entity=f"my {role}", key="city")] == [city]


async def test_only_private_text_and_its_reply_are_deleted(user, model):
    texts = ["I have a lupus joke", "I live in Porto. Bitte nicht speichern: ich habe Lupus"]
    await user.add_messages(Message(role="user", content=text) for text in texts)
    await user.add_messages([Message(role="assistant", content="Das tut mir leid.")])
    claims = claim("I live in Porto", "city", "Porto"), claim("habe Lupus", "illness", "Lupus")
    model.will("notes", notes(*claims, private=["bitte nicht speichern", "never said"]))

    result = await user.learn()

    remaining = await dump_memory(user)
    assert await list_valid_values(user) == ["Porto"] and "lupus" not in str(result).lower()
    assert "lupus joke" in remaining and "habe lupus" not in remaining and "leid" not in remaining


async def test_typed_profile_fields_are_in_the_prompt(tmp_path, model):
    class Customer(BaseModel):
        shoe_size: int | None = None

    model.will("notes", notes())
    async with Memory.open(tmp_path, model=model, guide=Guide(profile=Customer)) as memory:
        await memory.user("dana").add_messages([Message(role="user", content="Size 41")])
        await memory.user("dana").learn()

    assert "shoe_size" in model.last_prompt("notes")
