from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from recall_agent import Message
from recall_agent.errors import InputError
from recall_agent.memory.facts.normalization import build_fact
from recall_agent.memory.facts.versions import add_facts

LOS_ANGELES = ZoneInfo("America/Los_Angeles")


def get_figures(groups):
    return [(group.group, group.unit, group.count, group.total) for group in groups]


def add_expenses(user, amounts, key="expense_food_lunch"):
    fields = {"type": "event", "unit": "EUR", "occurred_at": date(2026, 3, 2)}
    events = [
        build_fact(user.repository, "user", key, "soup", quantity=a, **fields) for a in amounts
    ]
    return add_facts(user.repository, events, "test")


# Past 64 points a shard has payload indexes, and aggregation reads those instead of payloads.
@pytest.mark.parametrize("count", [5, 90])
async def test_total_is_exact_after_each_correction_and_deletion(user, count):
    events = add_expenses(user, [0.1] * count)
    await user.add_event("expense_food_coffee", "espresso", quantity=3, unit="USD")
    await user.add_event("expense_travel", "tram", quantity=2, unit="EUR")
    expected = Decimal("0.1") * count
    dollars = (None, "USD", 1, 3)
    groups = await user.aggregate_events("expense_food")
    assert get_figures(groups) == [(None, "EUR", count, expected), dollars]
    assert set(groups[0].fact_ids) == {event.id for event in events}

    await user.correct(events[0].id, quantity="10.10")
    groups = await user.aggregate_events("expense_food")
    assert get_figures(groups) == [(None, "EUR", count, expected + 10), dollars]
    assert (groups[0].minimum, groups[0].maximum) == (Decimal("0.1"), Decimal("10.1"))

    await user.forget(events[1].id)
    await user.retract("user", "expense_food_coffee", "espresso")
    await user.consolidate(max_facts=1)
    groups = await user.aggregate_events("expense_food")
    assert get_figures(groups) == [(None, "EUR", count - 1, expected + Decimal("9.9"))]


async def test_key_matches_whole_words_and_no_key_lists_the_series(user):
    for key in ("expense_food", "expenses_food_coffee", "expense_footwear", "run"):
        await user.add_event(key, "one", quantity=1)
    assert [group.count for group in await user.aggregate_events("Expense food")] == [2]
    assert await user.aggregate_events("expense_foo") == []
    keys = ["expense_food", "expense_footwear", "expenses_food_coffee", "run"]
    assert [group.group for group in await user.aggregate_events()] == keys
    assert sorted(user.repository.list_series_keys(10)) == keys
    assert [fact.key for fact in await user.facts(key="expense_food")] == ["expense_food"]
    assert await user.profile() == []


async def test_different_units_and_entities_are_never_added(user):
    for unit in ("eur", "EUR", "mW", "MW"):
        await user.add_event("reading", "meter", quantity=1, unit=unit)
    await user.add_event("reading", "meter", quantity=5, unit="EUR", entity="Ivo")
    await user.add_event("reading", "unreadable meter", unit="EUR")
    groups = await user.aggregate_events("reading")
    assert {(group.entity, group.unit): group.total for group in groups} == {
        ("Ivo", "EUR"): 5,
        ("user", ""): None,
        ("user", "eur"): 2,
        ("user", "mW"): 1,
        ("user", "MW"): 1,
    }
    assert [group.total for group in await user.aggregate_events("reading", entity="ivo")] == [5]


async def test_groups_follow_the_time_zone_but_a_date_stays_a_date(user):
    await user.add_event(
        "walk", "late", quantity=1, occurred_at=datetime(2026, 6, 1, 3, tzinfo=UTC)
    )
    await user.add_event("walk", "dated", quantity=10, occurred_at="2026-06-01")

    async def get_totals(**arguments):
        return {g.group: g.total for g in await user.aggregate_events("walk", **arguments)}

    assert await get_totals(group_by="day") == {"2026-06-01": 11}
    local = {"time_zone": "America/Los_Angeles"}
    assert await get_totals(group_by="day", **local) == {"2026-05-31": 1, "2026-06-01": 10}
    assert await get_totals(group_by="week", **local) == {"2026-05-25": 1, "2026-06-01": 10}
    assert await get_totals(group_by="month", **local) == {"2026-05": 1, "2026-06": 10}
    assert await get_totals(until=date(2026, 5, 31), **local) == {None: 1}
    assert await get_totals(since=datetime(2026, 6, 1, tzinfo=LOS_ANGELES)) == {None: 10}


async def test_result_counts_pending_messages_and_undated_events(user):
    await user.add_event("swim", "lake")
    await user.add_messages([Message(role="user", content="I swam again.")])
    groups = await user.aggregate_events("swim")
    assert (groups.pending_count, groups[0].undated_count, groups[0].total) == (1, 1, None)


async def test_correction_leaves_an_undated_event_on_its_day(user):
    event = await user.set_fact("user", "swim", "lake", type="event", at="2026-03-02T10:00:00Z")
    await user.correct(event.id, quantity=2)
    groups = await user.aggregate_events("swim", group_by="day")
    assert get_figures(groups) == [("2026-03-02", "", 1, 2)]


async def test_export_keeps_equal_events_and_a_second_import_adds_none(memory, user, tmp_path):
    add_expenses(user, [4.2, 4.2])
    path = tmp_path / "export.jsonl"
    path.write_text("\n".join([record.model_dump_json() async for record in user.export()]))
    other = memory.user("other")
    for _ in range(2):
        await other.import_file(path)
    assert get_figures(await other.aggregate_events("expense")) == [
        (None, "EUR", 2, Decimal("8.4"))
    ]


async def test_invalid_arguments_are_refused_by_name(user):
    fact = await user.set_fact("user", "city", "Ghent")
    today = date(2026, 6, 1)
    calls = {
        "quantity": user.add_event("run", "far", quantity=float("nan")),
        "group_by": user.aggregate_events(group_by="day"),
        "since": user.aggregate_events("run", since=today, until=today - timedelta(1)),
        "key": user.aggregate_events("?"),
        "has no quantity": user.correct(fact.id, quantity=1),
    }
    for name, call in calls.items():
        with pytest.raises(InputError, match=name):
            await call
