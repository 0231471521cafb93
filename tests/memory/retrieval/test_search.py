"""Search with queries, filters and pagination."""

from datetime import timedelta
from importlib import import_module

import pytest

from recall_agent.errors import InputError, ModelError, NotFoundError
from recall_agent.memory.records import Episode, Fact, Passage, Step
from recall_agent.storage.reranker import score_relevance
from recall_agent.text.token_count import count_tokens
from tests.memory.retrieval.test_facts import add_sourced_fact, finish_turn, get_time_days_ago
from tests.memory.retrieval.test_pipeline import MAY, build_messages


async def fetch_all_pages(user, *query, **options):
    pages = [await user.search(*query, **options)]
    while pages[-1].more:
        assert f"{pages[-1].more} more: ask for page {len(pages) + 1}" in pages[-1].text
        pages.append(await user.search(*query, page=len(pages) + 1, **options))
    return pages


@pytest.mark.parametrize("query", ["", "jars of honey"])
async def test_pagination_returns_each_item_once_within_the_token_budget(user, query):
    await user.add_messages(build_messages(*(f"I filled {n} jars of honey." for n in range(70))))
    pages = await fetch_all_pages(user, query, max_tokens=100)
    message_ids = [item.message_ids[0] for page in pages for item in page.items]
    assert sorted(message_ids) == sorted(f"chat{n}" for n in range(70))
    assert max(count_tokens(page.text) for page in pages) <= 100
    assert (await user.search(query, page=len(pages) + 1, max_tokens=100)).text == ""


async def test_line_longer_than_a_page_does_not_stop_pagination(user):
    await user.add_messages(build_messages("Short.", "Honey and wax. " * 25))
    assert [len(page.items) for page in await fetch_all_pages(user, max_tokens=50)] == [1, 1]


async def test_facts_are_listed_by_entity_alias_and_type(user):
    await user.set_fact("user", "sister", "Ana", value_type="person")
    await user.set_fact("Ana", "drink", "mate", type="preference")
    await user.set_fact("Bea", "drink", "cocoa")
    await user.add_messages(build_messages("Ana rang."))
    for entity in ("ana", "my sister"):
        assert len((await user.search(entity=entity)).items) == 2
    assert ["mate" in item.text for item in (await user.search(type="preference")).items] == [True]
    assert "mate" not in (await user.search("drink", entity="Bea")).text
    assert [item.kind for item in (await user.search(kind="message")).items] == ["message"]


async def test_time_range_returns_thread_summaries_and_episodes(user):
    for thread, days in (("party", 30), ("move", 1)):
        await finish_turn(user, thread, f"Plan the {thread}", days=days, steps=[Step(tool="map")])
    range_result = await user.search(since=get_time_days_ago(7), until=get_time_days_ago(0))
    assert [item.kind for item in range_result.items] == ["bookmark", "episode", "message"]
    query_result = await user.search("What did we do yesterday?")
    assert {"bookmark", "episode"} <= {
        item.kind for item in query_result.items if "move" in item.text
    }
    assert "party" not in range_result.text


async def test_search_around_a_message_returns_its_thread_in_order(user):
    await user.add_messages(
        build_messages(*(f"Step {n}." for n in range(20)), "A gasket.", "Then glue.")
    )
    await user.add_messages(
        build_messages("Elsewhere.", thread="other", at=MAY + timedelta(days=1))
    )
    short_id = (await user.search("gasket")).items[0].text.split()[-1]
    lines = (await user.search(around=short_id, max_tokens=45)).text.splitlines()
    assert [line.split(" [")[0] for line in lines[2:-2]] == [
        "user: Step 19.",
        "user: A gasket.",
        "user: Then glue.",
    ]


async def test_search_around_a_fact_episode_or_thread_summary_returns_its_source(user):
    await add_sourced_fact(user, "I have moved to Porto.", "city", "Porto", days=3)
    await finish_turn(user, "move", "Plan the move", days=2, steps=[Step(tool="map")])
    for kind, source in (("fact", "I have moved"), ("episode", "Plan"), ("bookmark", "Plan")):
        [item] = (await user.search(kind=kind)).items
        assert f"user: {source}" in (await user.search(around=item.id)).text


@pytest.mark.parametrize("field", ["hidden", "this_thread_only"])
async def test_hidden_and_thread_scoped_records_are_excluded(user, field):
    await add_sourced_fact(user, "I keep bees.", "hobby", "bees", days=3)
    if field == "hidden":
        await finish_turn(user, "t", "Count my bees", days=2, steps=[Step(tool="count")])
    records = [record for kind in (Passage, Fact, Episode) for record in user.repository.scan(kind)]
    user.repository.update(
        [(r, r.model_copy(update={field: True, **build_status_update(r, field)})) for r in records],
        None,
    )
    for result in (await user.recall("my bees"), await user.search("bees"), await user.search()):
        assert {item.kind for item in result.items} <= {"bookmark"}
    for record in records:
        with pytest.raises(NotFoundError):
            await user.search(around=record.id)


def build_status_update(record, field):
    return {"status": "inactive"} if isinstance(record, Fact) and field == "hidden" else {}


@pytest.mark.parametrize("options", [{"page": 0}, {"kind": "audit"}, {"max_tokens": -1}])
async def test_invalid_option_is_named_in_the_error(user, options):
    with pytest.raises(InputError, match=next(iter(options))):
        await user.search(**options)


@pytest.mark.parametrize("id", ["nonsense", "0123abcd", "12"])
async def test_unknown_id_is_named_in_the_error(user, id):
    with pytest.raises(NotFoundError, match=id):
        await user.search(around=id)


@pytest.mark.settings(reranker="any")
async def test_a_reranker_reorders_a_search_and_never_a_recall(user, monkeypatch):
    def score_by_keyword(name, query, texts):
        return [20 if "wax" in text else -20 for text in texts]

    monkeypatch.setattr(
        import_module("recall_agent.memory.retrieval.search"), "score_relevance", score_by_keyword
    )
    await user.add_messages(
        build_messages("I sell honey.", thread="a") + build_messages("I sell wax.", thread="b")
    )
    assert "wax" in (await user.search("Do I sell honey?")).items[0].text
    assert "honey" in (await user.recall("Do I sell honey?")).items[0].text


def test_reranker_load_error_names_the_model(tmp_path):
    with pytest.raises(ModelError, match=tmp_path.name):
        score_relevance(str(tmp_path), "honey", ["I sell honey."])


async def test_later_pages_reach_past_the_candidates_of_the_first(user):
    await user.add_messages(build_messages(*(f"I filled {n} jars." for n in range(150))))
    pages = await fetch_all_pages(user, "jars", max_tokens=700)
    message_ids = [item.message_ids[0] for page in pages for item in page.items]
    assert len(pages[0].items) + pages[0].more < 150
    assert sorted(message_ids) == sorted(f"chat{n}" for n in range(150))
