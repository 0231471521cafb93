from datetime import UTC, datetime
from pathlib import Path
from typing import TypedDict

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.store.base import InvalidNamespaceError, PutOp
from langmem import create_manage_memory_tool, create_search_memory_tool

from recall_agent import Memory, Message
from recall_agent.errors import InputError
from recall_agent.server.store import COMMON_COLLECTION_KEY, MemoryStore, user_namespace

USER_NAMESPACE = user_namespace("dana@example.org")
FACTS_NAMESPACE, MESSAGES_NAMESPACE, NOTES_NAMESPACE = (
    (*USER_NAMESPACE, "facts"),
    (*USER_NAMESPACE, "messages"),
    (*USER_NAMESPACE, "notes"),
)


@pytest.fixture
def store(memory):
    yield MemoryStore(memory)
    memory.backend.get_collection(COMMON_COLLECTION_KEY).drop()


def list_keys(items):
    return [item.key for item in items]


async def test_put_in_the_facts_namespace_creates_a_fact(store, user):
    await store.aput(FACTS_NAMESPACE, "city", {"value": "Porto", "tags": ["home"]})
    [fact] = await user.facts()
    assert (fact.key, fact.value, fact.tags) == ("city", "Porto", ["home"])
    assert await store.aget(FACTS_NAMESPACE, "city") == await store.aget(FACTS_NAMESPACE, fact.id)
    assert {entry.actor for entry in (await user.page("audit")).records} == {"store"}


async def test_put_corrects_a_fact_and_delete_removes_its_history(store, user):
    await user.set_fact("user", "city", "Porto")
    [item] = await store.asearch(FACTS_NAMESPACE)
    await store.aput(FACTS_NAMESPACE, item.key, {**item.value, "value": "Ghent"})
    assert [fact.value for fact in await user.history("user", "city")] == ["Porto", "Ghent"]
    assert [item.value["value"] for item in await store.asearch(FACTS_NAMESPACE)] == ["Ghent"]
    await store.adelete(FACTS_NAMESPACE, "city")
    await store.adelete(FACTS_NAMESPACE, "city")
    assert await user.history("user", "city") == []


async def test_put_into_memory_is_redacted_and_validated(store, user):
    await store.aput(FACTS_NAMESPACE, "card", {"value": "4111 1111 1111 1111"})
    assert "4111 1111" not in (await user.facts())[0].text
    for namespace, value in [
        (FACTS_NAMESPACE, {"text": "no value"}),
        (FACTS_NAMESPACE, {"value": "x", "importance": 7}),
        (MESSAGES_NAMESPACE, {"value": "words that nobody said"}),
    ]:
        with pytest.raises(InputError):
            await store.aput(namespace, "key", value)
    assert (await user.counts())["fact"] == 1


async def test_memory_search_supports_query_filter_and_offset(store, user):
    texts = ["I adopted a greyhound.", "My invoice is overdue.", "The tram was late."]
    await user.add_messages(
        [
            Message(role="user", thread=text, content=text, at=datetime(2026, 1, day, tzinfo=UTC))
            for day, text in enumerate(texts, 1)
        ]
    )
    top_item, *_ = await store.asearch(USER_NAMESPACE, query="Which dog did I adopt?")
    assert (top_item.namespace, top_item.value["text"]) == (MESSAGES_NAMESPACE, texts[0])
    assert [i.value["text"] for i in await store.asearch(MESSAGES_NAMESPACE, offset=1)] == texts[
        1::-1
    ]
    assert len(await store.asearch(MESSAGES_NAMESPACE, filter={"thread": texts[2]})) == 1
    assert await store.aget(FACTS_NAMESPACE, top_item.key) is None


async def test_generic_item_round_trips(store):
    value = {"big": 2**70, "a.b": [0.1, None], "half an emoji": "\ud83d", "pin": "PIN: 1234"}
    await store.aput(("app",), "k", {"old": True})
    first = await store.aget(("app",), "k")
    await store.aput(("app",), "k", value)
    item = await store.aget(("app",), "k")
    assert (item.value, item.created_at) == (value, first.created_at)
    assert item.updated_at > first.updated_at
    await store.adelete(("app",), "k")
    assert await store.aget(("app",), "k") is None


async def test_generic_items_support_semantic_search_and_filters(store):
    await store.aput(
        NOTES_NAMESPACE, "dog", {"text": "Walk the greyhound", "n": 1, "at": {"day": "Mon"}}
    )
    await store.aput(
        NOTES_NAMESPACE, "tax", {"text": "Pay the invoice", "n": 2, "x": "dog"}, ["text"]
    )
    await store.aput(NOTES_NAMESPACE, "raw", {"text": "A dog", "n": "three"}, index=False)
    results = await store.asearch(NOTES_NAMESPACE, query="dog")
    assert (list_keys(results), results[-1].score) == (["dog", "tax", "raw"], None)
    assert list_keys(await store.asearch(NOTES_NAMESPACE, limit=1, offset=1)) == ["tax"]
    for filter, expected in [
        ({"n": {"$gt": 1}}, ["tax"]),
        ({"n": {"$ne": 2}}, ["raw", "dog"]),
        ({"at": {"day": "Mon"}}, ["dog"]),
    ]:
        assert list_keys(await store.asearch(NOTES_NAMESPACE, filter=filter, limit=2)) == expected


async def test_namespace_prefix_matches_only_its_own_user(store, memory):
    for user_id in ("kim", "kim2", "k.im", "*"):
        await store.aput((*user_namespace(user_id), "notes"), "k", {"of": user_id})
    await store.aput(("users",), "k", {"of": "nobody"})
    await memory.user("kim").set_fact("user", "city", "Porto")
    for user_id in ("kim2", "k.im", "*"):
        namespace = user_namespace(user_id)
        assert [item.value for item in await store.asearch(namespace)] == [{"of": user_id}]
        assert await store.alist_namespaces(prefix=namespace) == [(*namespace, "notes")]
    assert await store.asearch(("users", "%2A", "*")) == []
    assert len(await store.asearch(())) == 6
    assert await store.alist_namespaces(prefix=("users", "*", "facts")) == [
        ("users", "kim", "facts")
    ]
    assert len(await store.alist_namespaces(suffix=("notes",), max_depth=2)) == 4


async def test_erasing_a_user_deletes_their_generic_items(store, user):
    await store.aput(NOTES_NAMESPACE, "k", {"text": "private"})
    await store.aput(("app",), "k", {"text": "common"})
    await user.erase()
    assert await store.alist_namespaces() == [("app",)]


async def test_items_are_found_after_a_change_of_embedder(store, settings):
    await store.aput(NOTES_NAMESPACE, "k", {"text": "Walk the greyhound"}, ["text"])
    async with Memory.open(
        settings=settings, embeddings=DeterministicFakeEmbedding(size=8)
    ) as reopened:
        await reopened.user("dana@example.org").reembed()
        [item] = await MemoryStore(reopened).asearch(NOTES_NAMESPACE, query="Walk the greyhound")
    assert item.score == pytest.approx(1, abs=1e-4)


async def test_errors_name_the_limit_or_invalid_argument(store):
    await store.aput(NOTES_NAMESPACE, "k", {})
    for call, expected_error in [
        (store.aput(NOTES_NAMESPACE, "k", {"text": "x" * 1_000_000}), "1,000,000"),
        (store.asearch(NOTES_NAMESPACE, offset=10_000), "10,000"),
        (store.asearch(NOTES_NAMESPACE, filter={"n": {"$in": [1]}}), r"\$in"),
        (store.aget(("users", "dana@example%2Eorg", "notes"), "k"), "dana%40example"),
    ]:
        with pytest.raises(InputError, match=expected_error):
            await call


async def test_sync_node_accesses_memory_through_its_runtime(store, user):
    class State(TypedDict):
        city: str

    def get_city(state: State, runtime: Runtime):
        return {"city": runtime.store.get(FACTS_NAMESPACE, "city").value["value"]}

    await user.set_fact("user", "city", "Porto")
    graph = StateGraph(State).add_node(get_city).add_edge(START, "get_city").compile(store=store)
    assert await graph.ainvoke({"city": ""}) == {"city": "Porto"}


async def test_an_items_key_counts_towards_its_limit(memory):
    with pytest.raises(InputError, match="up to 1,000,000"):
        await MemoryStore(memory).aput(("notes",), "k" * 1_000_000, {"a": 1})


async def test_space_name_round_trips_between_put_and_search(store):
    facts = ("spaces", "my team", "facts")
    await store.aput(facts, "standup", {"entity": "team", "value": "9:30"})
    assert [item.value["value"] for item in await store.asearch(facts)] == ["9:30"]


@pytest.mark.parametrize("query", [None, "Which tea do I drink?"])
async def test_pages_of_memory_neither_overlap_nor_leave_gaps(store, user, query):
    at = datetime(2026, 1, 1, tzinfo=UTC)
    for number, tea in enumerate(["oolong", "sencha", "rooibos", "assam"]):
        await user.set_fact("user", f"tea {number}", tea, at=at)
    await user.add_messages([Message(role="user", content="I drink mint tea at night.")])
    all_items = await store.asearch(USER_NAMESPACE, query=query)
    pages = [await store.asearch(USER_NAMESPACE, query=query, offset=n, limit=2) for n in (0, 2, 4)]
    assert len(all_items) == 5
    assert [key for page in pages for key in list_keys(page)] == list_keys(all_items)
    assert await store.asearch(USER_NAMESPACE, query=query, limit=0) == []


async def test_each_indexed_field_has_its_own_vector(store, user, memory):
    value = {"title": "Quarterly invoices", "tags": ["sailing", "greyhound"]}
    await store.aput(NOTES_NAMESPACE, "k", value, ["title", "tags[*]"])
    Path("export.jsonl").write_text("\n".join([r.model_dump_json() async for r in user.export()]))
    await memory.user("copy").import_file("export.jsonl")
    for namespace in (NOTES_NAMESPACE, user_namespace("copy")):
        for query in ("Quarterly invoices", "greyhound"):
            [item] = await store.asearch(namespace, query=query)
            assert item.score == pytest.approx(1, abs=1e-3)

    point_count = user.repository.collection.count([])
    await store.aput(NOTES_NAMESPACE, "k", {"tags": ["sailing", "tax"]}, ["tags[*]"])
    [item] = await store.asearch(NOTES_NAMESPACE, query="greyhound")
    assert item.score < 0.5
    await store.adelete(NOTES_NAMESPACE, "k")
    assert user.repository.collection.count([]) == point_count - 3


async def test_sync_methods_work_inside_an_event_loop(store):
    store.put(NOTES_NAMESPACE, "k", {"user": {"role": "admin"}})
    assert list_keys(store.search(NOTES_NAMESPACE, filter={"user.role": "admin"})) == ["k"]
    assert store.search(NOTES_NAMESPACE, filter={"user.role": "guest"}) == []


async def test_batch_with_an_invalid_op_writes_nothing(store):
    with pytest.raises(InvalidNamespaceError):
        await store.abatch([PutOp(NOTES_NAMESPACE, "k", {}), PutOp(("a.b",), "k", {})])
    assert await store.aget(NOTES_NAMESPACE, "k") is None


async def test_langmem_tools_reach_only_the_namespace_of_their_user(store, memory):
    def build_tools(key):
        namespace = ("users", f"{{{key}}}", "notes")
        factories = (create_manage_memory_tool, create_search_memory_tool)
        return [create_tool(namespace, store=store) for create_tool in factories]

    manage, search = build_tools("user_id")
    config = {"configurable": {"user_id": "auth0|42"}}
    manage.invoke({"content": "Likes oolong"}, config)
    assert "oolong" in await search.ainvoke({"query": "tea"}, config)
    [item] = await store.asearch(("users", "auth0|42"))
    assert [item.namespace] == await store.alist_namespaces(prefix=("users", "auth0|42"))
    assert item.namespace == ("users", "auth0|42", "notes")
    assert list_keys(await store.asearch(user_namespace("auth0|42"))) == [item.key]

    other_id = "auth0%7C42"
    with pytest.raises(InputError, match="ambiguous"):
        search.invoke({"query": "tea"}, {"configurable": {"user_id": other_id}})
    config = {"configurable": {"user_id": other_id, "user_label": user_namespace(other_id)[1]}}
    assert await build_tools("user_label")[1].ainvoke({"query": "tea"}, config) == "[]"
    assert (await memory.user("auth0|42").erase())["item"] == 1
