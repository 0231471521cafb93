from datetime import UTC, datetime, timedelta

import pytest

from recall_agent.errors import InputError

TODAY = datetime.now(UTC).date()


def get_values(facts):
    return [fact.value for fact in facts]


async def test_commitment_is_listed_until_closed_and_can_be_rescheduled(user):
    await user.add_commitment("Sort the photos")
    review = await user.add_commitment("Send the review", due_at=TODAY + timedelta(3))
    await user.add_commitment("Pay the rent", due_at=TODAY - timedelta(40))
    assert get_values(await user.list_commitments()) == [
        "Pay the rent",
        "Send the review",
        "Sort the photos",
    ]
    assert get_values(await user.list_commitments(due_before=TODAY)) == ["Pay the rent"]

    await user.correct(review.id, due_at=TODAY)
    assert len(await user.list_commitments(due_before=TODAY)) == 2

    closed = await user.close_commitment(review.id)
    assert (closed.commitment_status, closed.due_at.date()) == ("done", TODAY)
    assert get_values(await user.list_commitments()) == ["Pay the rent", "Sort the photos"]
    assert await user.list_commitments("done") == [closed]
    assert await user.list_commitments("cancelled") == []
    assert len(await user.list_commitments(None)) == 3
    assert len(await user.history("user", "task")) == 5

    await user.forget(closed.id)
    assert get_values(await user.history("user", "task")) == ["Sort the photos", "Pay the rent"]


async def test_past_appointment_is_not_overdue_unless_moved(user):
    visit = await user.add_commitment("Dentist", due_at=TODAY - timedelta(2), is_appointment=True)
    assert await user.list_commitments() == []
    await user.correct(visit.id, due_at=TODAY + timedelta(2))
    assert get_values(await user.list_commitments()) == ["Dentist"]


async def test_only_a_commitment_can_be_closed(user):
    fact = await user.set_fact("user", "city", "Ghent")
    with pytest.raises(InputError, match="must name a commitment"):
        await user.close_commitment(fact.id)


async def test_due_commitments_of_all_users_open_only_users_who_have_any(memory, monkeypatch):
    due, later, done, none = map(memory.user, ("due", "later", "done", "none"))
    await due.add_commitment("Send the plan", due_at=TODAY)
    await later.add_commitment("Book the hall", due_at=TODAY + timedelta(9))
    closed = await done.close_commitment((await done.add_commitment("Call", due_at=TODAY)).id)
    await none.set_fact("user", "city", "Ghent")
    await memory.space("team").add_commitment("Ship it", due_at=TODAY)
    assert list(await memory.list_due_commitments(before=TODAY)) == ["due"]

    opened, get_collection = set(), memory.backend.get_collection
    monkeypatch.setattr(
        memory.backend, "get_collection", lambda key: opened.add(key) or get_collection(key)
    )
    result = await memory.list_due_commitments(before=TODAY + timedelta(9))
    assert {id: get_values(facts) for id, facts in result.items()} == {
        "due": ["Send the plan"],
        "later": ["Book the hall"],
    }
    assert opened.isdisjoint({done.repository.key, none.repository.key})

    await done.close_commitment(closed.id, status="open")
    await due.erase()
    assert list(await memory.list_due_commitments(before=TODAY)) == ["done"]


async def test_extraction_is_shown_a_past_appointment_but_no_replaced_version(user):
    await user.add_commitment("Dentist", due_at=TODAY - timedelta(2), is_appointment=True)
    closed = await user.close_commitment((await user.add_commitment("Call")).id)
    latest = user.repository.find_latest_items("commitment", 5)
    assert get_values(latest) == ["Call", "Dentist"] and latest[0] == closed
