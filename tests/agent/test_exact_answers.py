"""Events, commitments and procedures, from the user's words to a later prompt."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from recall_agent import Message
from recall_agent.testing import call, calls, claim, notes, picks
from tests.helpers import dump_memory


@pytest.fixture(autouse=True)
def use_default_answers(model):
    model.always("notes", notes())
    model.always("reply", "Noted.")


def build_expense(quote, value, quantity):
    return claim(quote, "expense_food", value, type="event", quantity=quantity, unit="EUR")


def replace_known_fact(word, **fields):
    def build_notes(prompt):
        [number] = re.findall(rf"Known fact (\d+):.*{word}", prompt[-1].text)
        return notes(fields | {"entity": "user", "replaces": int(number)})

    return build_notes


async def test_total_follows_a_deletion_that_spares_the_other_event_of_its_message(
    agent, model, user
):
    text = "Oysters were 31.50 and soup was 9"
    expenses = build_expense(text, "oysters", 31.5), build_expense(text, "soup", 9)
    model.will("notes", notes(*expenses), notes(build_expense("Bread, 2.25", "bread", 2.25)))
    await agent.send(text)
    await agent.send("Bread, 2.25")

    model.will("reply", calls(call("aggregate_events", key="expense", group_by="")), "42.75")
    state = await agent.send("What did I spend on food?", thread="t2")
    assert "3 events, total 42.75 EUR" in state["recalled"]
    assert "3 events, total 42.75 EUR" in state["messages"][-2].text
    assert "pending" not in model.last_prompt()

    model.will("reply", calls(call("forget", what="the oysters")))
    model.will("forget", picks("oysters (31.5"))
    await agent.send("Forget the oysters", thread="t3")
    await agent.send("What did I spend on food?", thread="t4")
    assert "2 events, total 11.25 EUR" in model.last_prompt()
    memory_text = (await dump_memory(user)).lower()
    assert "oysters" not in memory_text and "31.5 eur" not in memory_text


async def test_one_of_two_equal_events_is_forgotten_and_then_the_whole_series(agent, model, user):
    text = "Two soups, 9 each"
    model.will("notes", notes(*[build_expense(text, "soup", 9)] * 2))
    await agent.send(text)
    await user.forget((await user.facts(type="event"))[0].id)
    assert [group.count for group in await user.aggregate_events("expense")] == [1]

    for number in range(60):
        await user.add_event("expense_food", f"snack {number}", quantity=1, unit="EUR")
    await user.add_event("expense_travel", "tram", quantity=2, unit="EUR")
    model.will("reply", calls(call("forget", what="food expenses")))
    model.will("forget", *[picks("series expense_food, all 61")] * 2)
    await agent.send("Forget all my food expenses", thread="t2")
    assert len(await user.facts(type="event")) == 62
    await agent.send("Yes", thread="t2")
    assert [fact.value for fact in await user.facts(type="event")] == ["tram"]


@pytest.mark.parametrize("wrong_value", ["lunch", "14 EUR"])
async def test_correct_tool_changes_the_quantity_of_an_event(agent, model, user, wrong_value):
    model.will("notes", notes(build_expense("Lunch was 14 EUR", "lunch", 14)))
    await agent.send("Lunch was 14 EUR")
    text = "Sorry, lunch was 16.40 EUR"
    arguments = {"key": "expense_food", "wrong_value": wrong_value, "value": "lunch 16.40 EUR"}
    model.will("reply", calls(call("correct", quote=text, **arguments)))
    model.will("notes", replace_known_fact("lunch", **build_expense(text, "lunch", 16.4)))
    await agent.send(text)
    [group] = await user.aggregate_events("expense")
    assert (group.count, str(group.total)) == (1, "16.4")


async def test_promise_is_due_in_a_new_thread_and_an_edit_reopens_it(memory, agent, model, user):
    due_at = str(datetime.now(UTC).date() + timedelta(1))
    promise = claim("promised Iker a review", "task", "review for Iker", type="commitment")
    model.will("notes", notes(promise | {"due_at": due_at}))
    await agent.send("I promised Iker a review by tomorrow.")

    async def is_due(thread):
        return "review for Iker: due" in (await agent.send("Good morning", thread))["recalled"]

    assert await is_due("t2")
    closure = {"quote": "I sent Iker the review", "key": "task", "value": "", "status": "done"}
    model.will("notes", replace_known_fact("Iker", **closure))
    message = Message(id="1", thread="api", role="user", content="I sent Iker the review")
    await user.add_messages([message])
    await user.learn()
    assert not await is_due("t3")

    await user.add_messages([message.model_copy(update={"content": "I sent Mira the photos"})])
    assert await is_due("t4")
    assert list(await memory.list_due_commitments(before=due_at)) == [user.id]


async def test_correction_changes_the_next_such_task_and_no_other_turn(agent, model):
    await agent.send("Write my status update")
    procedure = claim("put risks first", "order", "put risks first", type="instruction")
    model.will("notes", notes(procedure | {"applies_to": "status update"}))
    await agent.send("Next time put risks first")

    await agent.send("Draft this week's status update", thread="t2")
    assert "particular tasks\n- The user's order: put risks first" in model.last_prompt()
    await agent.send("Convert 5 miles to kilometres", thread="t3")
    assert "risks first" not in model.last_prompt()
