import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from recall_agent.errors import InputError, NotFoundError
from recall_agent.memory.facts.normalization import build_fact


def build_date(day):
    return datetime(2025, 3, day, tzinfo=UTC)


def list_values(facts):
    return [fact.value for fact in facts]


async def test_a_changed_fact_keeps_its_history(user):
    porto = await user.set_fact("user", "city", "Porto", at=build_date(1))
    oslo = await user.set_fact("me", "LivesIn", "Oslo", at=build_date(10))

    assert list_values(await user.facts()) == ["Oslo"]
    assert list_values(await user.facts(as_of=build_date(5))) == ["Porto"]
    assert await user.facts(as_of=build_date(1) - timedelta(microseconds=1)) == []
    assert [f.valid_until for f in await user.history("user", "city")] == [build_date(10), None]
    assert [fact.id for fact in (await user.why(oslo.id)).replaced] == [porto.id]


async def test_older_version_written_later_does_not_change_the_valid_fact(user):
    await user.set_fact("user", "city", "Oslo", at=build_date(10))
    await user.set_fact("user", "city", "Porto", at=build_date(1))

    assert list_values(await user.facts()) == ["Oslo"]


async def test_previous_value_can_become_valid_again(user):
    for day, city in enumerate(["Porto", "Oslo", "Porto"], 1):
        await user.set_fact("user", "city", city, at=build_date(day))

    assert list_values(await user.history("user", "city")) == ["Porto", "Oslo", "Porto"]
    assert list_values(await user.facts()) == ["Porto"]


async def test_repeated_value_updates_mentions_and_importance_of_first_version(user):
    first = await user.set_fact("user", "city", "Porto", at=build_date(1))
    repeated = await user.set_fact("user", "city", "porto", at=build_date(2), importance=0.9)

    assert (repeated.id, repeated.mentions, repeated.importance) == (first.id, 2, 0.9)
    assert list_values(await user.profile()) == ["Porto"]


async def test_value_of_a_multi_valued_key_can_be_corrected_or_retracted(user):
    cello = await user.set_fact("user", "instrument", "cello", many=True)
    await user.set_fact("user", "instrument", "piano", many=True)
    await user.set_fact("user", "instrument", "drums", many=True)

    await user.correct(cello.id, "viola")
    await user.retract("user", "instrument", "drums")

    assert list_values(await user.facts()) == ["piano", "viola", "no longer drums"]


async def test_allergies_and_likes_are_multi_valued_by_default(user):
    for key, value in [
        ("allergy", "nuts"),
        ("allergy", "milk"),
        ("likes", "jazz"),
        ("dislikes", "olives"),
    ]:
        await user.set_fact("user", key, value)

    assert list_values(await user.facts()) == ["nuts", "milk", "jazz", "olives"]


async def test_temporary_fact_expires_and_invalidates_nothing(user):
    await user.set_fact("user", "city", "Porto", at=build_date(1))
    await user.set_fact("user", "city", "Berlin", at=build_date(3), expires_at=build_date(10))

    assert list_values(await user.facts(as_of=build_date(5))) == ["Porto", "Berlin"]
    assert list_values(await user.facts()) == ["Porto"]


async def test_facts_filter_by_entity_type_and_tag(user):
    await user.set_fact("user", "likes", "tea", type="preference", tags=["food"])
    await user.set_fact("Ana", "city", "Faro")

    assert list_values(await user.facts(entity="ana")) == ["Faro"]
    assert list_values(await user.facts(type="preference")) == ["tea"]
    assert list_values(await user.facts(tag="food")) == ["tea"]


async def test_twenty_concurrent_writers_leave_one_fact(memory, user):
    handles = [memory.user(user.id) for _ in range(20)]

    await asyncio.gather(*(handle.set_fact("user", "city", "Porto") for handle in handles))

    assert [(fact.value, fact.mentions) for fact in await user.facts()] == [("Porto", 20)]
    assert await memory.users() == [user.id]


async def test_concurrent_updates_leave_only_the_latest_value(user):
    await asyncio.gather(*(user.set_fact("user", "age", n, at=build_date(n)) for n in range(1, 21)))

    assert list_values(await user.facts()) == ["20"]


async def test_fact_left_unreconciled_by_a_crash_is_reconciled_on_read(user):
    await user.set_fact("user", "city", "Porto", at=build_date(1))
    user.repository.add([build_fact(user.repository, "user", "city", "Oslo")], "test")

    assert list_values(await user.facts()) == ["Oslo"]


async def test_invalid_input_error_names_its_cause(user):
    with pytest.raises(InputError, match="needs an entity, a key and a value"):
        await user.set_fact("user", "?!", "x")
    with pytest.raises(InputError, match="importance"):
        await user.set_fact("user", "city", "Porto", importance=7)
    with pytest.raises(InputError, match="importnace"):
        await user.set_fact("user", "city", "Porto", importnace=1)
    with pytest.raises(InputError, match=r"^value: .* string"):
        await user.set_fact("user", "city", None)
    with pytest.raises(InputError, match=r"item 0.*role"):
        await user.add_messages([{"role": "usr", "content": "x"}])
    with pytest.raises(InputError, match="year 1 "):
        await user.set_fact("user", "city", "Porto", at="0001-01-01")
    with pytest.raises(NotFoundError):
        await user.correct("not an id", "Porto")
    assert await user.memory.users() == []


async def test_a_value_under_a_password_key_is_never_stored(user):
    assert (await user.set_fact("user", "wifi password", "correct horse")).value.startswith("[red")


async def test_graph_traversal_respects_depth(user):
    await user.set_fact("user", "sister", "Ana", value_type="person", at=build_date(1))
    await user.set_fact("user", "sister", "Ana", value_type="person", at=build_date(2))
    await user.set_fact("my sister", "employer", "Tram Works", value_type="organisation")
    await user.set_fact("Tram Works", "founded", "1901")

    user_graph, sister_graph = (
        await user.neighbourhood(depth=1),
        await user.neighbourhood("my sister", 1),
    )

    assert [(e.name, e.type, e.aliases) for e in user_graph.entities] == [
        ("user", "person", []),
        ("Ana", "person", ["my sister"]),
    ]
    assert [(r.source, r.key, r.target, r.strength) for r in user_graph.relations] == [
        ("user", "sister", "Ana", 2)
    ]
    assert {entity.name: list_values(entity.facts) for entity in sister_graph.entities} == {
        "Ana": [],
        "user": [],
        "Tram Works": ["1901"],
    }


async def test_facts_under_an_alias_move_to_the_resolved_entity(user):
    await user.set_fact("my sister", "city", "Faro", at=build_date(1))
    await user.set_fact("Ana", "city", "Braga", at=build_date(2))

    await user.set_fact("user", "sister", "Ana", value_type="person")

    assert [f.text for f in await user.history("my sister", "city")] == [
        "Ana's city: Faro",
        "Ana's city: Braga",
    ]


async def test_alias_resolves_as_of_the_fact_timestamp(user):
    await user.set_fact("user", "boss", "Tom", value_type="person", at=build_date(5))
    await user.set_fact("user", "boss", "Anna", value_type="person", at=build_date(20))
    for day, name in ((1, "Tom"), (10, "Tom"), (25, "Anna")):
        assert (
            await user.set_fact("my boss", f"note {day}", "x", at=build_date(day))
        ).entity == name


async def test_facts_filter_by_key(user):
    await user.set_fact("user", "city", "Porto")
    await user.set_fact("user", "job", "nurse")
    await user.set_fact("Ana", "city", "Oslo")
    assert list_values(await user.facts(key="lives in")) == ["Porto"]
    assert list_values(await user.facts(entity="Ana", key="city")) == ["Oslo"]


async def test_value_of_maximum_length_is_accepted(user):
    assert len((await user.set_fact("user", "motto", "ab " * 3_333 + "c")).value) == 10_000
