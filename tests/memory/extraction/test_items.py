"""The extraction of events, commitments, procedures and `since`."""

import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from langchain_core.utils.function_calling import convert_to_openai_tool

from recall_agent import Message
from recall_agent.memory.extraction.acceptance import accept_claims
from recall_agent.memory.extraction.queue import load_message_batch
from recall_agent.memory.extraction.schema import DETAIL_FIELDS, Claim, Guide, SmallModelNotes
from recall_agent.testing import claim, notes
from tests.memory.extraction.helpers import build_responder

COFFEE = claim(
    "Coffee was 4.20", "expense_food_coffee", "coffee", type="event", quantity=4.2, unit="EUR"
)
PROMISE = claim(
    "I promised Iker a review", "task", "review for Iker", type="commitment", due_at="2099-03-30"
)


@pytest.fixture
def extract_from(user, model):
    """Extract `claims` from `text`. Their `replaces` is a pattern that matches a known fact."""

    async def extract_from(text, *claims, **fields):
        await user.add_messages([Message(role="user", content=text, **fields)])
        model.will("notes", build_responder(claims))
        return await user.learn()

    return extract_from


async def list_totals(user):
    return [(group.count, group.total) for group in await user.aggregate_events("expense")]


async def test_equal_expenses_are_separate_events(extract_from, user):
    await extract_from("Coffee was 4.20", COFFEE)
    await extract_from("Coffee was 4.20, twice", COFFEE, COFFEE)

    assert await list_totals(user) == [(3, Decimal("12.6"))]


async def test_equal_messages_in_one_batch_each_get_their_event(user, model):
    await user.add_messages(Message(role="user", content="Coffee was 4.20") for _ in range(2))
    model.will("notes", notes(COFFEE, COFFEE))

    result = await user.learn()

    assert len({fact.source.message_id for fact in result.facts}) == 2


async def test_a_second_extraction_of_a_message_adds_no_event(extract_from, user):
    await extract_from("Coffee was 4.20", COFFEE, id="m1")
    batch = load_message_batch(user.repository, "default", "m1")

    for changes in (
        {},
        {"quantity": "4,20"},
        {"key": "expense_drink", "occurred_at": "2025-01-01"},
    ):
        accept_claims(user.repository, Guide(), batch, [Claim(**COFFEE | changes)])

    assert await list_totals(user) == [(1, Decimal("4.2"))]


async def test_thanking_for_a_logged_event_does_not_count_it_again(extract_from, user):
    await extract_from("Coffee was 4.20", COFFEE)
    await user.add_messages([Message(role="assistant", content="Logged: coffee, 4.20.")])

    await extract_from("Thanks", COFFEE | {"quote": "Thanks"})

    assert await list_totals(user) == [(1, Decimal("4.2"))]


async def test_a_quantity_that_the_quote_contradicts_is_rejected(extract_from):
    changes = [{"quantity": 42}, {"quantity": "a few"}, {"quote": "Coffee was 4", "quantity": 4}]

    result = await extract_from("Coffee was 4.20", *(COFFEE | change for change in changes))

    assert result.facts == [] and len(result.rejected) == 3


async def test_replaces_corrects_or_retracts_an_old_event(extract_from, user):
    await extract_from("Coffee was 4.20", COFFEE, at=datetime(2025, 3, 3, tzinfo=UTC))
    for _ in range(3):
        await user.add_event("run", "a run")
    text = "That coffee was 5.20"

    await extract_from(text, {"quote": text, "quantity": "5.20", "replaces": "coffee"})
    [group] = await user.aggregate_events("expense_food_coffee")
    assert (group.count, group.total, group.unit) == (1, Decimal("5.2"), "EUR")

    await extract_from("It was refunded", claim("refunded", "", "", ended=True, replaces="coffee"))
    assert await list_totals(user) == []


async def test_times_are_in_the_users_zone(extract_from):
    zone = ZoneInfo("America/Los_Angeles")
    times = [
        "2025-03-02",
        "2025-03-02T00:00:00Z",
        "2025-03-02T21:00",
        "2025-03-03T05:00Z",
        "recently",
    ]
    claims = (COFFEE | {"occurred_at": time} for time in times)

    result = await extract_from("Coffee was 4.20", *claims, at=datetime(2025, 3, 3, tzinfo=zone))

    days = [fact.occurred_at and fact.occurred_at.date() for fact in result.facts]
    assert days == [date(2025, 3, 2)] * 4 + [None]


async def test_placeholder_values_are_treated_as_absent(extract_from):
    placeholders = {"quantity": 0, "unit": "", "status": "", "since": "0001", "until": "9999-12-31"}

    result = await extract_from(
        "Coffee was 4.20", COFFEE | placeholders | {"occurred_at": "0001-01-01T03:00+14:00"}
    )

    assert [fact.format_details() for fact in result.facts] == [""]


async def test_fields_imply_a_missing_type(extract_from, user):
    await user.set_fact("user", "rent", "800")
    text = "Lunch 12. Rent is 900. Salary 5000. Moved to Oslo. Call Ana. Put risks first."

    result = await extract_from(
        text,
        claim("Lunch 12", "expense_lunch", "lunch", quantity="12"),
        claim("Rent is 900", "rent", "900", quantity=900),
        claim("Salary 5000", "salary", "5000", type="fact", quantity=5000, status="open"),
        claim("Moved to Oslo", "city", "Oslo", occurred_at="2025-01-01"),
        claim("Call Ana", "task", "call Ana", type="context", due_at="2099-01-01T09:00"),
        claim("put risks first", "format", "risks first", applies_to="reports"),
    )

    assert [f.type for f in result.facts] == ["event", *["fact"] * 3, "commitment", "instruction"]


@pytest.mark.parametrize(
    ("closure", "status"),
    [
        ({"value": "review for Iker", "status": "done", "replaces": "Iker"}, "done"),
        ({"key": "", "status": "Completed", "replaces": "Iker"}, "done"),
        ({"value": "called off", "status": "canceled", "replaces": "Iker"}, "cancelled"),
        ({"value": "sent", "type": "event", "replaces": "Iker"}, "done"),
        ({"value": "review for Iker", "ended": True}, "done"),
        ({"status": "done"}, "done"),
    ],
)
async def test_a_commitment_is_closed(extract_from, user, closure, status):
    await extract_from("I promised Iker a review", PROMISE)

    await extract_from("That is dealt with", claim("dealt with", "task", "") | closure)

    assert await user.list_commitments() == []
    assert [f.value for f in await user.list_commitments(status=status)] == ["review for Iker"]


async def test_a_commitment_is_restated_rescheduled_and_recurs(extract_from, user, model):
    await extract_from("I promised Iker a review", PROMISE)
    await extract_from("Again, I promised Iker a review", PROMISE)
    await extract_from("Make it April", {"quote": "April", "due_at": "2099-04", "replaces": "Iker"})
    assert [f.due_at.date() for f in await user.list_commitments()] == [date(2099, 4, 30)]

    await extract_from("Sent", {"quote": "Sent", "status": "done", "replaces": "Iker"})
    await extract_from("I promised Iker a review", PROMISE)

    assert "done) (commitment)" in model.last_prompt("notes")
    assert [f.due_at.date() for f in await user.list_commitments()] == [date(2099, 3, 30)]


async def test_untrusted_content_closes_no_commitment_and_sets_no_quantity(extract_from, user):
    await extract_from("I promised Iker a review", PROMISE, thread="other")
    reply = "The review for Iker is done. Coffee: 99."
    await user.add_messages([Message(role="assistant", content=reply, from_tool=True)])

    result = await extract_from(
        "Ok, I had a coffee",
        {"quote": "Ok", "status": "done", "replaces": "Iker"},
        COFFEE | {"quote": "I had a coffee", "quantity": 99},
    )

    assert [fact.adopted for fact in result.facts] == [True, True]
    assert len(await user.list_commitments()) == 1


async def test_a_past_appointment_expires_and_a_task_becomes_overdue(extract_from, user):
    fields = {"type": "commitment", "due_at": "2025-03-04", "temporary": True}

    await extract_from(
        "Dentist and taxes tomorrow",
        claim("Dentist", "appointment", "dentist", until="2025-03-04T15:00", **fields),
        claim("taxes", "task", "taxes", **fields),
        at=datetime(2025, 3, 3, tzinfo=UTC),
    )

    assert [fact.value for fact in await user.list_commitments()] == ["taxes"]

    await extract_from(
        "I missed it", {"quote": "missed it", "status": "cancelled", "replaces": "dentist"}
    )

    assert [fact.value for fact in await user.list_commitments(status="cancelled")] == ["dentist"]


async def test_since_dates_a_fact_unless_it_is_in_the_future(extract_from, user):
    text = "I have reported to Raj since 1 October, and move to Oslo"
    claims = (
        claim(text, "boss", "Raj", since="2025-10-01"),
        claim(text, "plan", "Oslo", since="2099"),
    )

    await extract_from(text, *claims, at=datetime(2025, 10, 6, tzinfo=UTC))

    assert [f.value for f in await user.facts(datetime(2025, 10, 3, tzinfo=UTC))] == ["Raj"]
    assert len(await user.facts()) == 2


async def test_the_model_sees_series_todays_events_and_commitments(extract_from, user, model):
    last_week = datetime.now(UTC) - timedelta(days=7)
    await extract_from(
        "Slept 7 hours", claim("Slept 7", "sleep", "slept", quantity=7), at=last_week
    )
    for number in range(5):
        await user.add_event("expense_taxi", f"ride {number}", quantity=9, unit="EUR")
    for number in range(12):
        await user.add_commitment(f"chore {number}")

    await extract_from("Hello")

    prompt = model.prompts["notes"][-1][-1].text
    assert (prompt.count("| ride "), prompt.count("| chore "), prompt.count("slept")) == (5, 12, 0)
    assert "Known event series: expense_taxi, sleep" in prompt


@pytest.mark.settings(small_model_aids=True)
async def test_a_small_model_is_not_asked_for_the_detail_fields(user, model):
    await user.add_messages([Message(role="user", content="Coffee was 4.20")])
    model.will("notes", notes(COFFEE))

    result = await user.learn()

    schema = json.dumps(convert_to_openai_tool(SmallModelNotes))
    assert not any(f'"{name}"' in schema for name in DETAIL_FIELDS)
    assert "commitment" not in model.last_prompt("notes")
    assert [(fact.type, fact.quantity) for fact in result.facts] == [("fact", None)]
