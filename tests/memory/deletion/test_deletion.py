import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from recall_agent import Message
from recall_agent.errors import InputError, NotFoundError, StorageError
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.transfer import SAMPLE
from recall_agent.testing import claim, notes
from tests.helpers import dump_memory, list_fact_values

JOB_CLAIM = claim("I work at Zorblax", "employer", "Zorblax")


async def add_message(user, role, content, thread="other", **fields):
    await user.add_messages([Message(role=role, content=content, thread=thread, **fields)])


async def test_deletion_cascades_to_history_and_source_and_masks_later_replies(
    extract_claims, user
):
    await extract_claims(
        "I work at Quuxly", claim("I work at Quuxly", "employer", "Quuxly"), thread="a"
    )
    [job] = (await extract_claims("I work at Zorblax now", JOB_CLAIM, thread="b")).facts
    await add_message(user, "assistant", "Congratulations on the robot firm!", "b")
    await add_message(user, "assistant", "How are things at ZORBLAX's office?")
    await add_message(user, "user", "I have a dentist's appointment.")

    result = await user.forget(job.id)

    remaining = await dump_memory(user)
    assert result.counts == {"fact": 2, "message": 3}
    assert [reply.text for reply in result.masked] == ["How are things at [forgotten]'s office?"]
    assert not any(word in remaining for word in ("zorblax", "quuxly", "robot"))
    assert "dentist" in remaining
    assert await user.history("user", "employer") == []
    assert (await user.forget(job.id)).records == []
    assert "zorblax" not in (await user.recall("Where do I work? Zorblax?")).text.lower()


async def test_other_facts_of_the_same_message_are_kept_and_exportable(
    extract_claims, user, memory, tmp_path
):
    text = "I work at Zorblax and keep bees. I like tea."
    bees = claim("I work at Zorblax and keep bees", "hobby", "bees")
    await extract_claims(text, JOB_CLAIM, bees, claim("I like tea", "likes", "tea"))

    await user.forget(about="where I work")

    assert {f.value: f.quote for f in await user.facts()} == {"bees": "", "tea": "I like tea"}
    assert "zorblax" not in await dump_memory(user)
    lines = [record.model_dump_json() async for record in user.export()]
    (tmp_path / "export.jsonl").write_text("\n".join(lines))
    await memory.user("copy").import_file(tmp_path / "export.jsonl")
    assert await list_fact_values(memory.user("copy")) == ["bees", "tea"]


async def test_same_term_in_unrelated_records_is_kept(extract_claims, user):
    [city] = (
        await extract_claims("I live in Porto", claim("I live in Porto", "city", "Porto"))
    ).facts
    await extract_claims("Ana lives in Porto", claim("Ana lives in Porto", "city", "Porto", "Ana"))
    age = await user.set_fact("user", "age", "34")
    colour = await user.set_fact("user", "favourite colour", "blue")
    await add_message(user, "user", "Is bus 34 the blue one?")

    for fact in (city, age, colour):
        await user.forget(fact.id)

    remaining = await dump_memory(user)
    assert "ana lives in porto" in remaining and "bus 34" in remaining
    assert "i live in porto" not in remaining


@pytest.mark.parametrize(
    ("key", "value", "matching_text", "unrelated_text"),
    [
        ("employer", "Acme Rockets", "I work at Acme", "Who founded Ajax?"),
        ("locker number", "417", "my locker is 417", "Bus 417 is late"),
        ("dislikes", "納豆", "納豆が嫌いです", "寿司が好きです"),
        ("email", "dana@example.org", "Write to DANA@example.org", "Give an example"),
        ("condition", "lupus", "Does lupus cause fatigue?", "Does coffee cause fatigue?"),
        ("secret", "zorblx", "Write a poem on zorblx", "Write a poem"),
        ("vegan", "yes", "I went vegan", "yes"),
    ],
)
async def test_another_request_with_the_value_is_kept_and_listed(
    user, key, value, matching_text, unrelated_text
):
    fact = await user.set_fact("user", key, value)
    for text in (matching_text, unrelated_text):
        await add_message(user, "user", text)

    result = await user.forget(fact.id)

    assert [passage.text for passage in result.remaining] == [matching_text]
    assert (await user.counts())["message"] == 2


@pytest.mark.parametrize("description", ["that my sister is pregnant", "everything about Ana"])
async def test_description_matches_facts_about_other_entities(extract_claims, user, description):
    await user.set_fact("user", "sister", "Ana", value_type="person")
    await extract_claims(
        "My sister is pregnant", claim("My sister is pregnant", "status", "pregnant", "sister")
    )

    await user.forget(about=description)

    assert "pregnant" not in await dump_memory(user)


async def test_deleting_a_person_keeps_other_uses_of_their_alias(user):
    await user.set_fact("user", "manager", "Tom", value_type="person")
    await user.set_fact("user", "job", "product manager")
    for text in ("My manager is ill", "Our package manager is pnpm"):
        await add_message(user, "user", text)

    await user.forget(entity="Tom")

    assert await list_fact_values(user) == ["product manager"]
    assert [p.text for p in (await user.page("message")).records] == ["Our package manager is pnpm"]


async def test_deleting_a_message_by_description_cascades_to_its_facts(extract_claims, user):
    await extract_claims(
        "Got my diagnosis today. It's bipolar II.", claim("bipolar II", "health", "bipolar II")
    )

    assert (await user.forget(about="diagnosis")).counts == {"fact": 1, "message": 1}
    assert "bipolar" not in await dump_memory(user)


async def test_deleting_the_sample_city_keeps_only_other_entities_records(user):
    await user.import_file(SAMPLE)

    result = await user.forget(about="my city")

    remaining = [
        line
        for line in (await dump_memory(user)).splitlines()
        if "porto" in line or "leeds" in line
    ]
    assert all("mira lives in porto" in line for line in remaining)
    assert {"fact", "message"} <= {record.kind for record in result.remaining}


async def test_interrupted_deletion_resumes_automatically(extract_claims, user, monkeypatch):
    await extract_claims("I work at Zorblax", JOB_CLAIM)

    def raise_storage_error(*arguments):
        raise StorageError("Simulated write failure.")

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(RecordRepository, "write_tombstones", raise_storage_error)
        await user.forget(about="where I work")

    assert (await user.recall("Where do I work?")).items == []
    assert "zorblax" not in await dump_memory(user)


async def test_a_successor_does_not_keep_the_value_that_it_replaced(user):
    leeds = await user.set_fact("user", "city", "Leeds")
    await user.correct(leeds.id, "Porto")

    await user.forget(about="Leeds")

    assert await list_fact_values(user) == ["Porto"]
    assert "leeds" not in await dump_memory(user)


async def test_deleting_one_value_of_a_multi_valued_key_keeps_the_others(user):
    jazz = await user.set_fact("user", "likes", "jazz", many=True)
    await user.set_fact("user", "likes", "jazz", many=True)
    await user.set_fact("user", "likes", "tea", many=True)
    await user.retract("user", "likes", "jazz")

    await user.forget(jazz.id)

    assert await list_fact_values(user) == ["tea"]
    assert "jazz" not in await dump_memory(user)


@pytest.mark.parametrize(
    ("description", "expected_deleted"),
    [
        ("where I work", {"Zorblax"}),
        ("my job", {"nurse"}),
        ("where I live", {"Porto"}),
        ("that I keep bees", {"bees"}),
        ("my allergy", {"peanuts"}),
        ("zorblax", {"Zorblax"}),
        ("my commute", {"bicycle"}),
        ("the user's employer", {"Zorblax"}),
        ("Ana's employer", {"Quuxly"}),
        ("my trip to see the Porto football match", set()),
        ("my passport number", set()),
        ("my car", set()),
        ("my salary", set()),
        ("my favourite film", set()),
    ],
)
async def test_description_deletes_only_matching_facts(user, description, expected_deleted):
    facts = {
        "employer": "Zorblax",
        "job": "nurse",
        "city": "Porto",
        "hobby": "bees",
        "allergy": "peanuts",
        "commute": "bicycle",
        "favourite colour": "green",
        "phone number": "555 0100",
        "work phone": "555 0199",
    }
    await user.set_fact("Ana", "employer", "Quuxly")
    for key, value in facts.items():
        await user.set_fact("user", key, value)

    result = await user.forget(about=description)

    assert {record.value for record in result.records} == expected_deleted
    assert set(await list_fact_values(user)) == {"Quuxly", *facts.values()} - expected_deleted


async def test_semantically_similar_facts_are_reported_but_not_deleted(user):
    await user.set_fact("user", "medication", "sertraline")

    result = await user.forget(about="my pills")

    assert (result.records, result.similar) == ([], await user.facts())


async def test_pending_messages_can_be_deleted(user):
    await add_message(user, "user", "I was in hospital in Ghent last spring.", "a")
    await add_message(user, "assistant", "I hope that you have recovered.", "a")
    await add_message(user, "user", "What is a good pasta recipe?", "b")

    result = await user.forget(about="that I was in hospital")

    assert result.counts == {"message": 2}
    assert "pasta" in await dump_memory(user)


async def test_deletion_by_entity_type_and_thread(extract_claims, user):
    await user.set_fact("user", "sister", "Ana", value_type="person")
    await user.set_fact("Ana", "allergy", "peanuts")
    await add_message(user, "user", "Ana is coming on Sunday")
    await user.set_fact("user", "likes", "tea", type="preference")
    await extract_claims("I keep bees", claim("I keep bees", "hobby", "bees"), thread="a")
    bees = claim("I keep bees", "hobby", "bees")
    await extract_claims("I work at Zorblax. I keep bees.", JOB_CLAIM, bees, thread="b")
    await add_message(user, "assistant", "Busy at Zorblax?", "c")

    await user.forget(entity="my sister")
    assert await list_fact_values(user) == ["Zorblax", "bees", "tea"]
    await user.forget(type="preference")
    assert await list_fact_values(user) == ["Zorblax", "bees"]
    await user.forget(thread="b")
    assert await list_fact_values(user) == ["bees"]
    remaining = await dump_memory(user)
    assert "sunday" not in remaining and "zorblax" not in remaining


async def test_dry_run_reports_the_same_counts_and_changes_nothing(user):
    for number in range(5):
        await user.set_fact("user", f"key {number}", f"value {number}")
    before = await dump_memory(user)

    preview = await user.forget(type="fact", dry_run=True)

    assert preview.broad and await dump_memory(user) == before
    assert (await user.forget(type="fact")).counts == preview.counts == {"fact": 5}


async def test_tombstones_block_replays_but_not_new_messages(extract_claims, user):
    at = datetime(2025, 1, 1, tzinfo=UTC)
    await extract_claims("I work at Zorblax", JOB_CLAIM, id="m1")
    tea = await user.set_fact("user", "likes", "tea", at=at)
    await user.forget(about="Zorblax")
    await user.forget(tea.id)

    await add_message(user, "user", "I work at Zorblax", "default", id="m1")
    with pytest.raises(InputError, match="value and time was deleted"):
        await user.set_fact("user", "likes", "tea", at=at)
    assert "zorblax" not in await dump_memory(user)

    await extract_claims("I work at Zorblax", JOB_CLAIM, id="m2")
    assert await list_fact_values(user) == ["Zorblax"]


@pytest.mark.parametrize("erase", [False, True])
async def test_concurrent_extraction_does_not_restore_deleted_data(user, model, erase):
    loop = asyncio.get_running_loop()

    def delete_during_extraction(prompt):
        deletion = user.erase() if erase else user.forget(about="Zorblax")
        asyncio.run_coroutine_threadsafe(deletion, loop).result()
        return notes(JOB_CLAIM)

    await add_message(user, "user", "I work at Zorblax")
    model.will("notes", delete_during_extraction)

    assert (await user.learn()).facts == []
    assert "zorblax" not in await dump_memory(user)
    assert await user.memory.users() == ([] if erase else [user.id])


async def test_masking_has_no_count_limit(user):
    job = await user.set_fact("user", "employer", "Zorblax")
    await user.add_messages([Message(role="assistant", content=f"Zorblax {n}") for n in range(300)])

    assert len((await user.forget(job.id)).masked) == 300
    assert "zorblax" not in await dump_memory(user)


async def test_audit_log_records_actor_and_reason_but_no_content(memory, user):
    job = await memory.user(user.id, actor="support").set_fact("user", "employer", "Zorblax")
    await user.forget(about="my employer Zorblax")

    entries = (await user.page("audit")).records

    assert {(e.actor, e.action, e.reason) for e in entries if e.ids == [job.id]} == {
        ("support", "add", "set directly"),
        ("api", "forget", "asked to forget by description"),
    }
    assert "employer" not in await dump_memory(user)


async def test_request_requires_exactly_one_selector_and_an_existing_id(user):
    for request in ({}, {"about": " "}, {"about": "x", "type": "fact"}):
        with pytest.raises(InputError, match="Say what to forget"):
            await user.forget(**request)
    with pytest.raises(NotFoundError):
        await user.forget("00000000-0000-0000-0000-000000000000")
    assert (await user.forget(about="anything")).records == []


async def test_deletion_cascades_to_every_reply_to_consecutive_messages(extract_claims, user):
    [job] = (await extract_claims("I work at Zorblax", JOB_CLAIM, thread="a")).facts
    for role, text in [
        ("user", "Is that a good move?"),
        ("assistant", "Let me think. " * 90),
        ("assistant", "Robots are a growing trade."),
        ("user", "Now for lunch."),
        ("assistant", "Try soup."),
    ]:
        await add_message(user, role, text, "a")

    await user.forget(job.id)

    remaining = [record.text async for record in user.export() if record.kind == "message"]
    assert sorted(remaining) == ["Is that a good move?", "Now for lunch.", "Try soup."]


async def test_same_value_is_deleted_only_under_equivalent_keys(user):
    job = await user.set_fact("user", "employer", "Zorblax")
    await user.set_fact("user", "company", "Zorblax")
    await user.set_fact("user", "former_employer", "Zorblax")
    result = await user.forget(job.id)
    assert [fact.key for fact in await user.facts()] == ["former_employer"]
    assert result.remaining == await user.facts()


async def test_unrelated_term_uses_and_later_assistant_messages_are_kept(extract_claims, user):
    text, at = "I'm a doctor", datetime(2025, 1, 1, tzinfo=UTC)
    [job] = (await extract_claims(text, claim(text, "job", "doctor"), thread="a", at=at)).facts
    await add_message(user, "assistant", "A fine calling.", "a", at=at)
    await add_message(user, "assistant", "Your parcel is here.", "a", at=at + timedelta(days=2))
    await add_message(user, "user", "My doctor put me on 20 mg of atorvastatin.")

    await user.forget(job.id)

    remaining = await dump_memory(user)
    assert "calling" not in remaining and "parcel" in remaining and "atorvastatin" in remaining
