"""Deletion by fact key through the store, and the cost of its filters and puts."""

import pytest

from recall_agent.memory.repository import queries
from recall_agent.server.store import MemoryStore, build_space_namespace, user_namespace
from recall_agent.storage.protocol import PAGE_SIZE
from tests.helpers import list_fact_values

FACTS_NAMESPACE = (*user_namespace("dana@example.org"), "facts")
NOTES_NAMESPACE = (*user_namespace("dana@example.org"), "notes")


@pytest.fixture
def store(memory):
    return MemoryStore(memory)


async def test_deleting_a_key_deletes_all_of_its_values(store, user):
    for value in ("peanuts", "shellfish", "latex"):
        await store.aput(FACTS_NAMESPACE, "allergy", {"value": value})
    await user.retract("user", "allergy", "latex")
    await user.set_fact("user", "allergy", "pollen", confirmed=False)
    await user.set_fact("Mira", "allergy", "sesame")
    await store.adelete(FACTS_NAMESPACE, "allergy")
    assert await user.history("user", "allergy") == []
    assert await list_fact_values(user) == ["sesame"]


async def test_deleting_an_id_keeps_the_other_values(store, user):
    first, _ = [await user.set_fact("user", "allergy", value) for value in ("peanuts", "latex")]
    await store.adelete(FACTS_NAMESPACE, first.id)
    assert await list_fact_values(user) == ["latex"]


async def test_deleting_likes_keeps_dislikes(store, user):
    for key, value in [("likes", "tea"), ("dislikes", "tea"), ("likes", "jazz")]:
        await user.set_fact("user", key, value)
    await store.adelete(FACTS_NAMESPACE, "likes")
    assert [(fact.key, fact.value) for fact in await user.facts()] == [("dislikes", "tea")]


async def test_member_deletes_only_their_own_key(store, memory):
    space, facts = memory.space("acme"), (*build_space_namespace("acme"), "facts")
    for author, value in [("kim", "555 0100"), ("kim", "555 0101"), ("lee", "555 0199")]:
        await store.aput((*facts, author), "phone", {"value": value})
    await space.contribute("lee", "kim", "phone", "555 0142", many=True)
    for _ in range(2):
        await store.adelete((*facts, "kim"), "phone")
    assert [fact.value for fact in await space.history("kim", "phone")] == ["555 0142"]
    assert await list_fact_values(space) == ["555 0142", "555 0199"]


async def test_filter_ranks_a_linear_number_of_points(store, user, monkeypatch):
    item_count, ranked_counts = 12 * PAGE_SIZE, []
    for number in range(item_count):
        await store.aput(NOTES_NAMESPACE, str(number), {"n": number}, index=False)
    collection_type = type(user.repository.collection)
    run_queries = collection_type.query

    def count_ranked_points(collection, batch):
        results = run_queries(collection, batch)
        ranked_counts.extend(q.offset + len(r) for q, r in zip(batch, results, strict=True))
        return results

    monkeypatch.setattr(collection_type, "query", count_ranked_points)
    items = await store.asearch(NOTES_NAMESPACE, filter={"n": {"$lt": 3}})
    assert [item.key for item in items] == ["2", "1", "0"]
    assert sum(ranked_counts) < 3 * item_count


@pytest.mark.parametrize("path", ["set_fact", "store", "untrusted"])
async def test_records_read_per_value_do_not_grow_with_the_key(store, user, monkeypatch, path):
    add_value = {
        "set_fact": lambda value: user.set_fact("user", "likes", value),
        "store": lambda value: store.aput(FACTS_NAMESPACE, "likes", {"value": value}),
        "untrusted": lambda value: user.add_untrusted_fact("user", "likes", value, True),
    }[path]
    for number in range(40):
        await add_value(f"song {number}")
    parse_as, reads = queries.parse_as, []
    monkeypatch.setattr(queries, "parse_as", lambda *args: reads.append(1) or parse_as(*args))
    for value in ("song 40", "Song 3"):
        reads.clear()
        await add_value(value)
        assert len(reads) < 10
    await user.retract("user", "likes", "song 5")
    mentions = {fact.value: fact.mentions for fact in await user.facts() if not fact.negative}
    assert (len(mentions), mentions["song 3"], "song 5" in mentions) == (40, 2, False)
