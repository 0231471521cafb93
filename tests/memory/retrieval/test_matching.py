"""The round trips of a retrieval, its caches, and the IDFs that it solves for."""

import pytest

from recall_agent import Memory
from recall_agent.memory.records import Step
from recall_agent.memory.retrieval.candidates import RetrievalScope
from recall_agent.memory.retrieval.decoding import decode_record
from recall_agent.memory.retrieval.pipeline import fetch_candidates
from recall_agent.memory.retrieval.query import analyze_query
from recall_agent.storage.protocol import Query
from recall_agent.text.analyzer import derive_term_id
from tests.memory.retrieval.test_facts import add_sourced_fact, finish_turn
from tests.memory.retrieval.test_pipeline import build_messages


@pytest.fixture
def round_trips(user, monkeypatch):
    """The queries of each call to `Collection.query`."""
    collection_type, calls = type(user.repository.collection), []
    query = collection_type.query
    monkeypatch.setattr(collection_type, "query", lambda c, q: calls.append(q) or query(c, q))
    return calls


async def test_all_kinds_take_two_round_trips_whatever_the_number_of_terms(user, round_trips):
    await add_sourced_fact(user, "I commute by tram.", "commute", "tram", days=9)
    await add_sourced_fact(user, "I commute by bus now.", "commute", "bus", days=3)
    await finish_turn(user, "plan", "Plan my commute", days=1, steps=[Step(tool="map")])
    await user.add_document("travel.md", "The commute is paid for.")
    query_counts = []
    for query in ("my commute", "my commute to work by tram, bus, bicycle, ferry or on foot"):
        round_trips.clear()
        assert {"message", "fact"} <= {item.kind for item in (await user.recall(query)).items}
        assert len(round_trips) == 2
        query_counts.append(len(round_trips[0]))
    assert query_counts[0] == query_counts[1]


async def test_known_speaker_needs_no_further_round_trip_and_is_dropped_once_deleted(
    user, round_trips
):
    await user.add_messages(build_messages("I took up rowing.", name="Ines"))
    await user.add_messages(build_messages("I like chess.", "Ines rows.", thread="b"))
    first = await user.recall("Which sport does Ines do?")
    round_trips.clear()
    assert await user.recall("Which sport does Ines do?") == first
    assert len(round_trips) <= 2
    await user.forget(first.items[0].id)
    assert (await user.recall("Which sport does Ines do?")).items[0].text == "user: Ines rows."


async def test_solved_idfs_equal_those_of_a_query_for_each_term(user):
    texts = ("Bees and bees make honey.", "Bees sting.", "Wax from bees.", "Honey cake.")
    await user.add_messages(build_messages(*texts))
    query = analyze_query(user.repository, "bees honey wax zebra", (), None)
    [search] = fetch_candidates([user.repository], query, RetrievalScope(), 50)
    expected = []
    for term in query.terms:
        [points] = user.repository.query([Query([], 1, {derive_term_id(term): 1})])
        expected.append(sum(p.score / decode_record(*p[:2]).term_weights[term] for p in points))
    assert search._solve_idfs().tolist() == pytest.approx(expected, abs=1e-3)


async def test_cached_record_is_not_shown_after_another_memory_replaces_it(user, settings, model):
    await user.add_messages(build_messages("I keep bees in Leeds."))
    [item] = (await user.recall("my bees")).items
    await user.memory.close()
    async with Memory.open(settings=settings, model=model) as memory:
        other = memory.user("kim")
        await other.add_messages(build_messages("I keep bees in Porto."))
        [other_item] = (await other.recall("my bees")).items
        assert (other_item.id, "Porto" in other_item.text) == (item.id, True)
        await memory.user(user.id).forget(item.id)
        assert not (await memory.user(user.id).recall("my bees")).items
