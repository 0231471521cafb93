"""The parts of the context that are computed or always shown, instead of ranked."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

from recall_agent import Message
from recall_agent.memory.facts.normalization import build_fact
from recall_agent.memory.facts.versions import add_facts
from recall_agent.text.token_count import count_tokens

NOW = datetime.now(UTC)


def get_time(month, day):
    return datetime(2026, month, day, tzinfo=UTC)


def add_many(user, rows):
    facts = [build_fact(user.repository, "user", k, value, **fields) for k, value, fields in rows]
    return add_facts(user.repository, facts, "test")


def build_expense(key, value, quantity, day, unit="EUR"):
    fields = {"quantity": quantity, "unit": unit, "occurred_at": date(2026, 3, day)}
    return key, value, {"type": "event", "importance": 1.0, **fields}


def list_section(text, heading):
    return text.partition(f"{heading}\n")[2].split("\n#")[0].split("\n</")[0].splitlines()


async def test_long_series_is_one_computed_line_for_each_unit_and_crowds_out_no_fact(user):
    add_many(
        user,
        [
            *(build_expense("expense_food_coffee", "flat white", 4.2, d) for d in range(1, 31)),
            *(build_expense("expense_food_lunch", "soup", 9, d) for d in range(1, 31)),
            build_expense("expense_food_lunch", "bagel", 7, 9, unit="USD"),
            build_expense("expense_travel", "night train to Vienna", 80, 5),
        ],
    )
    await user.set_fact("user", "food budget", "400 EUR a month")

    result = await user.recall("What did I spend on food?", max_tokens=300, profile_tokens=300)
    totals = [item for item in result.items if item.fact_ids]
    assert sorted(item.text for item in totals) == [
        "expense_food: 1 event, total 7 USD, 2026-03-09",
        "expense_food: 60 events, total 396.0 EUR, each 4.2 to 9, 2026-03-01 to 2026-03-30",
    ]
    assert sorted(len(item.fact_ids) for item in totals) == [1, 60]
    assert "400 EUR a month" in result.text and not result.profile
    assert result.text.count("soup") + result.text.count("flat white") <= 5

    at = datetime(2026, 3, 12, 9, tzinfo=ZoneInfo("Asia/Tokyo"))
    result = await user.recall("What did I spend on lunch last week?", at=at)
    assert "lunch from 2026-03-02 until 2026-03-08: 7 events, total 63 EUR" in result.text
    both = await user.recall("What did I spend on food, and how much of it on coffee?")
    assert "expense_food: 60 events" in both.text and "coffee: 30 events" in both.text
    assert "Vienna (80 EUR" in (await user.recall("How much was the train to Vienna?")).text
    assert (await user.recall("Good morning")).text == ""


async def test_total_says_how_many_unseen_messages_are_pending(user):
    add_many(user, [build_expense("expense_food", "soup", 9, day) for day in (1, 2)])
    request = Message(id="now", thread="t", role="user", content="What did I spend on food?")
    await user.add_messages([request])
    assert "pending" not in (await user.recall(request.content, thread="t", skip=["now"])).text
    await user.add_messages([Message(role="user", content="Another bowl today.")])
    result = await user.recall(request.content, thread="t", skip=["now"])
    assert "1 message still pending" in result.text


async def test_commitment_is_shown_as_due_then_as_overdue_until_it_is_closed(user):
    due_day = NOW.date() + timedelta(10)
    review = await user.add_commitment("Send Iker the review", due_at=due_day)
    await user.add_commitment("Dentist", due_at=due_day, is_appointment=True)

    async def list_due(days):
        result = await user.recall("Good morning", at=NOW + timedelta(days))
        return sorted(list_section(result.text, "# Due"))

    suffix = f": due {due_day:%a %Y-%m-%d}"
    assert await list_due(0) == []
    assert await list_due(9) == [
        f"- Dentist{suffix}, tomorrow",
        f"- Send Iker the review{suffix}, tomorrow",
    ]
    assert await list_due(13) == [f"- Send Iker the review{suffix}, overdue by 3 days"]
    await user.close_commitment(review.id)
    assert await list_due(13) == []


async def test_due_section_keeps_the_nearest_and_counts_the_rest(user):
    due_dates = {f"Chore {n}": NOW.date() - timedelta(n) for n in range(40)}
    add_many(user, [("task", v, {"type": "commitment", "due_at": d}) for v, d in due_dates.items()])
    *lines, footer = list_section((await user.recall("Hello")).text, "# Due")
    assert lines[0].startswith("- Chore 0:") and count_tokens("\n".join(lines)) <= 200
    assert footer == f"({40 - len(lines)} more due commitments did not fit)"


async def test_question_about_the_to_do_list_gets_every_open_commitment(user):
    tasks = ["Renew the passport", "Call the plumber", "Sort the photos", "Return the drill"]
    done, *_ = [await user.add_commitment(task) for task in tasks]
    await user.close_commitment(done.id)
    result = await user.recall("What tasks are still on my to-do list?")
    assert list_section(result.text, "# Open commitments") == [f"- {task}" for task in tasks[1:]]


async def test_instructions_have_their_own_budget_and_the_newest_is_kept(user):
    rules = [f"Follow house rule number {n} in every reply" for n in range(20)]
    for rule in rules:
        await user.set_fact("user", "instruction", rule, type="instruction", many=True)
    await user.set_fact("user", "name", "Dana")

    profile = (await user.recall("", profile_tokens=40)).profile
    assert "Dana" in profile and len(list_section(profile, "# Instructions")) == 20

    profile = (await user.recall("", profile_tokens=40, instruction_tokens=100)).profile
    *lines, footer = list_section(profile, "# Instructions")
    assert rules[-1] in lines[0]
    assert footer == f"({20 - len(lines)} more instructions did not fit)"

    await user.retract("user", "instruction", rules[-1])
    assert rules[-1] not in (await user.recall("", profile_tokens=40)).profile


async def test_one_of_a_hundred_procedures_is_shown_for_its_task_alone(user):
    kinds = ["invoice", "press release", "contract", "newsletter", "tender"]
    clients = [
        *["Acme", "Borealis", "Cobalt", "Dunmore", "Elbtal", "Fenwick", "Garnet", "Halden"],
        *["Ionia", "Juniper", "Kestrel", "Lumen", "Marlow", "Norvik", "Orchard", "Pelham"],
        *["Quarry", "Rowan", "Sable", "Tarn"],
    ]
    tasks = ["status update", *(f"{kind} for {client}" for kind in kinds for client in clients)]
    fields = {"type": "instruction", "many": True}
    add_many(user, [("format", f"use layout {t}", fields | {"applies_to": t}) for t in tasks])

    async def list_procedures(request):
        result = await user.recall(request, profile_tokens=300)
        assert not result.profile
        return list_section(result.text, "# Instructions for particular tasks")

    [line] = await list_procedures("Write my status update")
    assert "use layout status update" in line
    lines = await list_procedures("Please draft the contract for Norvik")
    assert "use layout contract for Norvik" in lines[0] and len(lines) <= 3
    for request in ("Thanks, that's all.", "What is the capital of Peru?", "Find a soup recipe"):
        assert await list_procedures(request) == []


async def test_overview_has_facts_series_and_open_commitments_within_its_budget(user):
    add_many(user, [build_expense("expense_food", "soup", 9, day) for day in range(1, 11)])
    add_many(user, [(f"trivia {n}", "something minor", {"importance": 0.1}) for n in range(80)])
    await user.set_fact("user", "city", "Leeds", at=NOW - timedelta(9))
    await user.set_fact("user", "city", "Porto")
    await user.add_commitment("Sort the photos")

    asked = await user.recall("What do you know about me?", max_tokens=300)
    for result in (await user.overview(max_tokens=300), asked):
        assert count_tokens(result.text) <= 300
        for expected in ("Porto", "10 events, total 90 EUR", "Sort the photos"):
            assert expected in result.text
        assert "Leeds" not in result.text
        *lines, footer = list_section(result.text, "# Current facts")
        assert footer == f"({81 - len(lines)} more facts did not fit)"


async def test_search_finds_events_earlier_values_and_the_facts_of_a_past_date(user):
    add_many(user, [build_expense("expense_food", "soup", 9, 1)] * 2)
    await user.set_fact("user", "boss", "Helen", at=get_time(1, 5))
    await user.set_fact("user", "boss", "Raj", at=get_time(10, 6), since=date(2026, 10, 1))

    async def find_bosses(query, **arguments):
        text = (await user.search(query, **arguments)).text
        return [name for name in ("Helen", "Raj") if name in text]

    for query in ("", "Who is my boss?"):
        assert await find_bosses(query) == ["Raj"]
        assert await find_bosses(query, history=True) == ["Helen", "Raj"]
        assert await find_bosses(query, as_of=get_time(9, 30)) == ["Helen"]
        assert await find_bosses(query, as_of=get_time(10, 3)) == ["Raj"]
    assert "ended 2026-10-01" in (await user.search("boss", history=True)).text
    assert len((await user.search("soup")).items) == 2
    in_march = {"since": get_time(3, 1), "until": get_time(3, 2)}
    assert len((await user.search(type="event", **in_march)).items) == 2


async def test_prompt_has_the_rules_the_profile_and_the_context(user):
    assert (await user.recall("Where are my hives?", profile_tokens=100)).prompt == ""
    await user.set_fact("user", "name", "Dana")
    await user.add_messages([Message(role="user", content="My hives are in the orchard.")])
    result = await user.recall("Where are my hives?", profile_tokens=100)
    rules, *blocks = result.prompt.split("\n\n")
    assert "Never invent" in rules and blocks == [result.profile, result.text]


async def test_long_series_displaces_no_fact_from_a_search_or_from_deletion_candidates(user):
    add_many(user, [build_expense("coffee", "coffee", n, 1 + n % 28) for n in range(60)])
    await user.set_fact("user", "favourite drink", "a strong black coffee from Ethiopia")
    assert "Ethiopia" in (await user.search("coffee")).text
    assert "Ethiopia" in str(user.repository.search_by_kind(["coffee"], {"fact": 5}))
