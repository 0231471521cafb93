"""Retrieval of extracted facts, episodes and thread summaries."""

from datetime import timedelta
from functools import partial
from itertools import product

import pytest

from recall_agent import Message
from recall_agent.memory.episodes import record_episode
from recall_agent.memory.facts.normalization import build_fact
from recall_agent.memory.facts.versions import add_facts
from recall_agent.memory.records import (
    Bookmark,
    Episode,
    Source,
    Step,
    derive_bookmark_id,
    derive_episode_id,
    derive_passage_id,
    get_current_time,
)
from recall_agent.memory.retrieval.outdated import MAX_INVALIDATED_FACTS
from recall_agent.storage.edge.shard import IDLE_INDEXING_THRESHOLD
from recall_agent.text.token_count import count_tokens
from tests.memory.retrieval.test_pipeline import build_messages


def get_time_days_ago(days):
    return get_current_time() - timedelta(days=days)


async def add_message(user, text, *, days, role="user", thread=None):
    thread = thread or f"day-{days}"
    await user.add_messages(
        [Message(id=role, thread=thread, role=role, content=text, at=get_time_days_ago(days))]
    )
    return Source(thread=thread, message_id=role, passage_id=derive_passage_id(thread, role))


async def recall_texts(user, query, **options):
    return [item.text for item in (await user.recall(query, **options)).items]


async def test_old_important_fact_outranks_newer_unimportant_facts(user):
    await user.set_fact("user", "allergy", "peanuts", at=get_time_days_ago(365), importance=0.9)
    objects = ["lamp", "sofa", "scarf", "car", "door", "tent", "desk", "phone", "rug", "kite"]
    rooms = ["attic", "garage", "office", "cellar", "studio", "cabin"]
    details = {"colour": "grey", "maker": "Acme", "age": "old", "state": "worn", "owner": "Lee"}
    distractors = [
        build_fact(user.repository, "user", f"{room} {object_name} {key}", value, importance=0.2)
        for object_name, room, (key, value) in product(objects, rooms, details.items())
    ]
    add_facts(user.repository, distractors, "test")
    for query in ("Give me a recipe for dinner tonight.", "Suggest a cookie recipe"):
        assert "peanuts" in (await user.recall(query)).text
    conversion = await user.recall("Convert 5 miles to kilometres.", profile_tokens=100)
    assert "peanuts" in conversion.profile
    assert len(conversion.items) <= 2


async def test_importance_confidence_and_recency_break_ties(user):
    for key, better, worse in [
        ("sport", {"importance": 0.7}, {"importance": 0.1}),
        ("language", {"confidence": 1.0}, {"confidence": 0.3}),
        ("instrument", {"at": get_time_days_ago(1)}, {"at": get_time_days_ago(900)}),
    ]:
        first = await user.set_fact("Ann", key, "one", text=f"Her {key}: A", **better)
        await user.set_fact("Bea", key, "one", text=f"Her {key}: a", **worse)
        assert (await user.recall(key)).items[0].id == first.id


async def test_profile_is_query_independent_and_overflow_facts_are_retrievable(user):
    await user.set_fact("user", "name", "Dana", importance=1)
    await user.set_fact("user", "allergy", "shellfish of every kind", importance=0.8)
    first_result, second_result = [
        await user.recall(query, profile_tokens=100) for query in ("allergy", "name")
    ]
    assert first_result.profile == second_result.profile
    assert (len(first_result.profile_items), first_result.items) == (2, [])
    truncated_result = await user.recall("allergy", profile_tokens=20)
    assert "Dana" in truncated_result.profile
    assert "shellfish" in truncated_result.text


async def test_unconfirmed_and_temporary_facts_are_labelled_and_expired_ones_excluded(user):
    await user.set_fact("user", "city", "Porto", at=get_time_days_ago(9))
    await user.set_fact(
        "user", "city", "Berlin", at=get_time_days_ago(1), expires_at=get_time_days_ago(-3)
    )
    await user.set_fact("user", "next_city", "Oslo", confirmed=False)
    await user.set_fact(
        "user", "holiday_city", "Rome", at=get_time_days_ago(9), expires_at=get_time_days_ago(2)
    )
    text = (await user.recall("Which city am I in?")).text
    assert "Porto" in text
    assert f"until {get_time_days_ago(-3):%Y-%m-%d}" in text
    assert f"Oslo ({get_current_time():%Y-%m-%d}, unconfirmed)" in text
    assert "Rome" not in text


async def test_filters_narrow_the_search(user):
    await add_message(user, "I like green tea.", days=1)
    await user.set_fact("user", "drink", "green tea", type="preference", tags=["food"])
    await user.set_fact("user", "tea_shop", "Leaf", tags=["places"])
    assert await recall_texts(user, "tea", kinds=["message"]) == ["user: I like green tea."]
    assert len(await recall_texts(user, "tea", kinds=["fact"])) == 2
    assert ["green" in text for text in await recall_texts(user, "tea", type="preference")] == [
        True
    ]
    assert ["Leaf" in text for text in await recall_texts(user, "tea", tag="places")] == [True]


async def test_two_hops_take_two_round_trips(user, monkeypatch):
    await user.set_fact("user", "sister", "Ana", value_type="person")
    await user.set_fact("Ana", "employer", "Brindle", value_type="organisation")
    await user.set_fact("Brindle", "closed_on", "Mondays")
    await user.set_fact("Kwik", "closed_on", "Fridays")
    collection, query_calls = type(user.repository.collection), []
    query = collection.query
    monkeypatch.setattr(collection, "query", lambda *a: query_calls.append(a) or query(*a))
    text = (await user.recall("Tell me about my sister")).text
    assert "Mondays" in text
    assert "Fridays" not in text
    assert len(query_calls) == 2


async def test_query_about_the_user_returns_facts_of_any_topic(user):
    await user.set_fact("user", "shoe_size", "41")
    await add_message(user, "Do you know much about me and my life?", days=1)
    assert "41" in (await user.recall("What do you know about me?", max_tokens=20)).text


async def test_old_passage_is_labelled_outdated_and_the_valid_fact_ranks_first(user):
    source = await add_message(user, "I take the number 12 to the office.", days=30)
    await add_message(user, "Enjoy the bus ride to the office!", days=30, role="assistant")
    bus = build_fact(
        user.repository, "user", "commute", "bus", at=get_time_days_ago(30), source=source
    )
    add_facts(user.repository, [bus], "test")
    await add_message(user, "I gave up the bus and cycle now.", days=2)
    await user.set_fact("user", "commute", "bicycle", at=get_time_days_ago(3))
    first, *rest = await recall_texts(user, "Do I take the number 12 bus to the office?")
    assert "bicycle" in first
    assert {text[:20]: "outdated" in text for text in rest} == {
        "user: I take the num": True,
        "assistant: Enjoy the": True,
        "user: I gave up the ": False,
    }


async def test_old_passage_is_labelled_outdated_among_many_expired_facts(user):
    source = await add_message(user, "I take the number 12 to the office.", days=30)
    expired_facts = [
        build_fact(
            user.repository,
            "user",
            "x",
            "y",
            at=get_time_days_ago(30),
            source=source,
            expires_at=get_time_days_ago(2),
        )
    ]
    expired_facts += [
        build_fact(
            user.repository,
            "user",
            f"office_number_{n}",
            "z",
            at=get_time_days_ago(9),
            expires_at=get_time_days_ago(2),
        )
        for n in range(MAX_INVALIDATED_FACTS)
    ]
    add_facts(user.repository, expired_facts, "test")
    [line] = await recall_texts(user, "Which number do I take to the office?")
    assert "outdated" in line


@pytest.mark.parametrize("message_count", [0, IDLE_INDEXING_THRESHOLD + 1])
async def test_fact_left_unreconciled_by_a_killed_writer_is_retrieved(user, message_count):
    await user.add_messages(build_messages(*(f"Note {n}" for n in range(message_count))))
    assert "Porto" not in (await user.recall("Where do I live?")).text
    user.repository.add([build_fact(user.repository, "user", "city", "Porto")], "test")
    assert "Porto" in (await user.recall("Where do I live?")).text


async def finish_turn(user, thread, task, *, days, unfinished=(), **fields):
    await add_message(user, task, days=days, thread=thread)
    shared_fields = {"thread": thread, "at": get_time_days_ago(days)}
    await user._run(
        record_episode,
        Episode(
            id=derive_episode_id(thread, "user"),
            message_id="user",
            task=task,
            **shared_fields,
            **fields,
        ),
        Bookmark(
            id=derive_bookmark_id(thread),
            request=task,
            unfinished=list(unfinished),
            **shared_fields,
        ),
    )


async def test_similar_task_retrieves_episode_steps_and_lesson(user):
    steps = [
        Step(tool="calculate", arguments="80 * 15%", ok=False, error="Bad sign"),
        Step(tool="calculate", arguments="80 * 15", result="1200"),
    ]
    fields = {"steps": steps, "success": False, "lesson": "Divide percentages by 100."}
    await finish_turn(
        user, "a", "Work out a 15% tip on 80 euros", days=3, outcome="Tip 1200.", **fields
    )
    text = (await user.recall("What is a 10% tip on 45 euros?")).text
    for part in ("(80 * 15%) failed: Bad sign", "gave: 1200", "Tip 1200. It failed.", "Divide per"):
        assert part in text
    assert "Divide" not in (await user.recall("Write me a poem on autumn")).text


async def test_a_threads_first_turn_shows_the_latest_other_thread(user):
    await finish_turn(user, "old", "Plan a party", days=9)
    await finish_turn(user, "last", "Plan the move", days=2, unfinished=["book a van"])
    await finish_turn(user, "this", "Hello", days=0)
    first = (await user.recall("Wo waren wir stehen geblieben?", thread="this")).items[0]
    assert first.kind == "bookmark"
    assert "book a van" in first.text
    assert "van" not in (await user.recall("Weiter", thread="this", recent=["Hello"])).text
    assert await recall_texts(
        user, "Plan the move", kinds=["message", "bookmark"], max_tokens=20
    ) == ["user: Plan the move"]


async def test_adopted_fact_is_labelled_and_excluded_from_the_profile(user):
    fact = build_fact(user.repository, "user", "bank", "Brindle", importance=1)
    add_facts(user.repository, [fact.model_copy(update={"adopted": True})], "test")
    result = await user.recall("Which bank do I use?", profile_tokens=100)
    assert (result.profile, result.items[0].from_outside) == ("", True)
    assert "outside text" in result.items[0].text


async def add_sourced_fact(user, text, key, value, *, days, entity="user", **fields):
    source = await add_message(user, text, days=days)
    fact = build_fact(
        user.repository, entity, key, value, at=get_time_days_ago(days), source=source, **fields
    )
    add_facts(user.repository, [fact], "test")


async def recall_outdated_texts(user, query):
    return sorted(
        t.split(" (outdated")[0] for t in await recall_texts(user, query) if "(outdated" in t
    )


async def test_passage_that_repeated_an_old_value_is_labelled_outdated(user):
    await add_sourced_fact(user, "I commute by tram.", "commute", "tram", days=30)
    await add_sourced_fact(user, "I take the tram to the office.", "commute", "tram", days=20)
    await add_sourced_fact(user, "I drive now.", "commute", "car", days=2)
    assert "user: I take the tram to the office." in await recall_outdated_texts(
        user, "How do I get to work?"
    )
    assert (
        "car" not in (await user.recall("How do I get to work?", until=get_time_days_ago(10))).text
    )


async def test_passage_with_a_valid_value_is_not_labelled_outdated(user):
    await add_sourced_fact(user, "I live in Leeds.", "city", "Leeds", days=30)
    await add_sourced_fact(
        user, "My sister lives in Leeds.", "city", "Leeds", days=29, entity="sister"
    )
    await add_sourced_fact(
        user, "I might be allergic to kiwi.", "allergy", "kiwi", days=28, confirmed=False
    )
    await add_sourced_fact(user, "Yes, I am allergic to kiwi.", "allergy", "kiwi", days=27)
    await add_sourced_fact(user, "I live in York.", "city", "York", days=9)
    assert await recall_outdated_texts(user, "Do I live in Leeds? Am I allergic?") == [
        "user: I live in Leeds."
    ]
    await add_sourced_fact(user, "I am back in Leeds.", "city", "Leeds", days=2)
    assert await recall_outdated_texts(user, "Do I live in Leeds or York?") == [
        "user: I live in York."
    ]


PROJECTS = "Apollo Borealis Cedar Delta Ember Fjord Garnet Harbor Indigo Juniper Kestrel Lumen"


@pytest.mark.parametrize("value_type", ["", "project"])
async def test_all_relevant_facts_are_returned_or_counted(user, value_type):
    for n, name in enumerate(PROJECTS.split(), 1):
        text = f"My project {name} is due on {n} May and has a budget of {n}000 euros."
        source = await add_message(user, text, days=n)
        await add_message(
            user, f"Noted: your project {name} is on the list.", days=n, role="assistant"
        )
        build_sourced_fact = partial(
            build_fact, user.repository, source=source, at=get_time_days_ago(n)
        )
        facts = [
            build_sourced_fact("user", "project", name, many=True, value_type=value_type),
            build_sourced_fact(name, "deadline", f"{n} May"),
            build_sourced_fact(name, "budget", f"{n}000 euros"),
        ]
        add_facts(user.repository, facts, "test")
    query = "List everything you know about my projects"

    full_result = await user.recall(query)
    assert (sum(item.kind == "fact" for item in full_result.items), full_result.more) == (36, 0)
    truncated_result = await user.recall(query, max_tokens=200)
    assert sum(item.kind == "fact" for item in truncated_result.items) + truncated_result.more == 36
    assert f"{truncated_result.more} more facts match" in truncated_result.text
    assert count_tokens(truncated_result.text) <= 200
    assert (await user.recall("Hi there!")).knows_user


NEAR_DUPLICATES = [
    f"{verb} {coffee}"
    for verb in ("like", "love", "prefer", "enjoy", "always drink", "usually order")
    for coffee in (
        "black coffee",
        "coffee black",
        "plain black coffee",
        "strong black coffee",
        "coffee with no milk",
    )
]


@pytest.mark.parametrize("kind", ["fact", "message"])
async def test_near_duplicates_do_not_displace_a_distinct_preference(user, kind):
    for n, phrase in enumerate(["am fond of mint tea", *NEAR_DUPLICATES]):
        if kind == "fact":
            await user.set_fact("user", f"preference_{n}", phrase, type="preference")
        else:
            await add_message(user, f"I {phrase}.", days=40 - n)
    result = await user.recall("Which coffee or other drinks do I like?", max_tokens=150)
    assert "mint tea" in result.text
    assert "black" in result.text


async def test_passage_restated_by_a_fact_ranks_below_a_distinct_passage(user):
    text = "My hobby is beekeeping on city roofs, mostly."
    await add_sourced_fact(user, text, "hobby", "beekeeping on city roofs", days=3)
    await add_message(user, "I took up pottery as a pastime.", days=2)
    first, second, third = await recall_texts(user, "What is my hobby?")
    assert ("beekeeping" in first, "pottery" in second) == (True, True)
    assert third == f"user: {text}"


@pytest.mark.parametrize("importance", [0.5, 1])
async def test_passage_redundant_with_its_fact_is_excluded(user, importance):
    text = "My hobby is beekeeping."
    await add_sourced_fact(user, text, "hobby", "beekeeping", days=3, importance=importance)
    result = await user.recall("What is my hobby?", profile_tokens=100)
    assert (result.profile + result.text).count("beekeeping") == 1
    assert await recall_texts(user, "What is my hobby?", kinds=["message"]) == [f"user: {text}"]
    assert text in (await user.search("What is my hobby?")).text


async def test_passage_is_outdated_only_if_it_states_the_old_value(user):
    await add_sourced_fact(user, "My boss is Helen.", "boss", "Helen", days=30)
    await add_message(user, "Helen needs the plan by 15 March.", days=20)
    await add_message(user, "I will remind you to write to Helen.", days=20, role="assistant")
    await add_message(user, "Helen, my boss, is away.", days=10)
    await add_sourced_fact(user, "My boss is Raj now.", "boss", "Raj", days=2)
    assert len(await recall_texts(user, "Is Helen my boss?")) >= 5
    assert await recall_outdated_texts(user, "Is Helen my boss?") == [
        "user: Helen, my boss, is away.",
        "user: My boss is Helen.",
    ]


async def test_records_that_only_repeat_a_message_are_searchable_but_not_recalled(user):
    await finish_turn(user, "last", "Plan the move to Porto", days=1, success=True)
    query = "Did I plan the move yesterday?"
    assert [item.kind for item in (await user.recall(query, thread="new")).items] == ["message"]
    assert len((await user.search(query)).items) == 3


async def test_second_hop_is_followed_among_many_better_matching_facts(user):
    await user.set_fact("user", "sister", "Ana", value_type="person")
    await user.set_fact("Ana", "employer", "Brindle", value_type="organisation")
    await user.set_fact("Brindle", "closed_on", "Mondays")
    cousins = [build_fact(user.repository, "user", f"cousin_{n}", "girl") for n in range(110)]
    add_facts(user.repository, cousins, "test")
    assert "Mondays" in (await user.recall("Tell me about my sister")).text


async def test_thread_summary_without_open_steps_is_shown_only_on_request(user):
    summary = Bookmark(
        id=derive_bookmark_id("a"), thread="a", at=get_time_days_ago(1), summary="A move."
    )
    user.repository.add([summary], "test")
    assert (await user.recall("Hello", thread="b")).text == ""
    assert "A move." in (await user.recall("Where did we leave off?", thread="b")).text


async def test_source_of_a_closed_commitment_is_labelled_closed(user):
    text, value = "I must send the plan.", "send the plan"
    await add_sourced_fact(user, text, "task", value, days=3, type="commitment")
    [commitment] = await user.list_commitments()
    await user.close_commitment(commitment.id)
    [line] = await recall_texts(user, "Did I send the plan?", kinds=["message"])
    assert line.startswith(f"user: {text} (closed since")
