from datetime import UTC, date, datetime

import pytest

from recall_agent.errors import InputError


def get_time(month, day):
    return datetime(2026, month, day, 12, tzinfo=UTC)


async def get_values(user, month, day):
    return [fact.value for fact in await user.facts(get_time(month, day), key="boss")]


async def test_since_dates_a_fact_from_when_it_became_true(user):
    await user.set_fact("user", "boss", "Helen", at=get_time(1, 1))
    await user.set_fact("user", "boss", "Mira", at=get_time(10, 2))
    await user.set_fact("user", "boss", "Raj", at=get_time(10, 6), since=date(2026, 10, 1))
    assert await get_values(user, 9, 30) == ["Helen"]
    for day in (1, 3, 7):
        assert await get_values(user, 10, day) == ["Raj"]


async def test_since_backdates_a_value_that_was_known(user):
    await user.set_fact("user", "boss", "Helen", at=get_time(1, 1))
    await user.set_fact("user", "boss", "Raj", at=get_time(10, 6))
    await user.set_fact("user", "boss", "Raj", at=get_time(10, 7), since=date(2026, 10, 1))
    assert await get_values(user, 10, 3) == await get_values(user, 10, 8) == ["Raj"]


async def test_since_after_the_statement_is_refused(user):
    with pytest.raises(InputError, match="since"):
        await user.set_fact("user", "boss", "Raj", at=get_time(10, 6), since=date(2026, 11, 1))


async def test_instructions_for_different_tasks_do_not_replace_each_other(user):
    for value, task in [
        ("short", ""),
        ("risks first", "status update"),
        ("formal", "cover letter"),
    ]:
        await user.set_fact("user", "style", value, type="instruction", applies_to=task)
    await user.set_fact("user", "style", "wins first", applies_to="Status update")
    assert [fact.value for fact in await user.facts()] == ["short", "formal", "wins first"]
    assert [fact.value for fact in await user.profile()] == ["short"]
