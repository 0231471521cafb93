from datetime import UTC, datetime, timedelta

import pytest

from recall_agent.memory import consolidation
from recall_agent.memory.facts import operations, versions

START = datetime(2025, 3, 1, tzinfo=UTC)


async def set_daily_facts(user, *pairs, **fields):
    for day, (key, value) in enumerate(pairs):
        await user.set_fact("user", key, value, at=START + timedelta(day), **fields)


async def export_records(user):
    return [record async for record in user.export()]


async def test_near_duplicates_merge_and_consolidation_is_idempotent(user):
    await set_daily_facts(user, ("likes", "long walks"), ("likes", "a long walk"), many=True)
    await set_daily_facts(
        user, ("favorite color", "red"), ("favorite color", "teal"), ("favourite colour", "teal")
    )
    before = await export_records(user)

    preview = await user.consolidate(dry_run=True)
    assert await export_records(user) == before
    result = await user.consolidate()
    after = await export_records(user)

    assert preview.merged == result.merged
    assert [(f.value, f.mentions) for f in await user.facts()] == [("long walks", 2), ("teal", 2)]
    assert [fact.value for fact in await user.history("user", "favorite color")] == ["red", "teal"]
    assert (await user.consolidate()).merged == []
    assert await export_records(user) == after


@pytest.mark.parametrize(
    ("first_value", "second_value"),
    [
        ("3 cats", "4 cats"),
        ("meeting Daniel", "meeting Daniels"),
        ("eats meat", "never eats meat"),
        ("can swim", "can not swim"),
        ("C++", "C#"),
        ("animals", "animation"),
        ("plan A", "plan"),
        ("tea over coffee", "coffee over tea"),
    ],
)
async def test_facts_that_differ_never_merge(user, first_value, second_value):
    await set_daily_facts(user, ("note", first_value), ("note", second_value), many=True)

    assert (await user.consolidate()).merged == []


async def test_by_default_nothing_is_deleted(user, monkeypatch):
    await set_daily_facts(user, ("city", "Porto"), ("birthplace", "Porto"))
    await set_daily_facts(user, ("stay", "Berlin"), expires_at=datetime.now(UTC) + timedelta(7))
    for module in (consolidation, versions, operations):
        monkeypatch.setattr(module, "get_current_time", lambda: datetime.now(UTC) + timedelta(8))

    result = await user.consolidate()

    assert ([fact.value for fact in result.expired], result.merged, result.dropped) == (
        ["Berlin"],
        [],
        [],
    )
    assert (await user.counts())["fact"] == 3
    assert (await user.consolidate()).expired == []


@pytest.mark.settings(max_facts=2)
async def test_lowest_value_facts_over_max_facts_are_summarized(user):
    await set_daily_facts(user, ("allergy", "peanuts"), importance=1)
    await set_daily_facts(user, ("likes", "tea"), ("likes", "tea"), many=True)
    await set_daily_facts(user, ("umbrella", "black"), ("umbrella", "purple"), ("pen", "fountain"))

    result = await user.consolidate()

    assert [fact.value for fact in result.dropped] == ["purple", "fountain"]
    assert sorted(fact.value for fact in await user.facts()) == ["peanuts", "tea"]
    assert "umbrella: purple" in (await user.recall("What colour is my umbrella?")).text
    assert (await user.consolidate()).dropped == []


async def test_important_facts_are_kept_over_max_facts(user):
    await set_daily_facts(user, ("allergy", "peanuts"), ("name", "Dana"), importance=0.9)

    assert (await user.consolidate(max_facts=1)).dropped == []


async def test_single_valued_key_is_not_merged_into_multi_valued_key(user):
    await set_daily_facts(user, ("languages", "Polish"), ("languages", "Czech"), many=True)
    await user.set_fact("user", "language", "Polish")
    await user.consolidate()
    assert [fact.value for fact in await user.facts()] == ["Polish", "Czech", "Polish"]
