"""A deletion selects what was named, and keeps what only shares a word or a stem with it."""

import pytest

from recall_agent import Message
from recall_agent.memory.masking.phrases import Phrase
from recall_agent.testing import claim
from tests.helpers import dump_memory, list_fact_values


async def add_requests(user, *texts):
    await user.add_messages([Message(role="user", content=text, thread=text) for text in texts])


async def list_message_texts(user):
    return sorted(passage.text for passage in (await user.page("message")).records)


@pytest.mark.parametrize(
    ("phrase", "matching_texts", "other_texts"),
    [
        ("Mark", ["Ask Mark.", "MARK's car"], ["I marked it", "a mark", "Denmark"]),
        ("mark", ["Mark", "a mark"], ["marks"]),
        ("Don", ["Don has shingles"], ["Don't go", "London"]),
        ("C", ["I use C."], ["C++", "C#"]),
        ("C++", ["I use C++."], ["C", "C+++"]),
        ("Zoë", ["Zoe\u0308 came"], ["Zoe came"]),
        ("Zorblax", ["我在Zorblax工作"], ["Zorblaxian"]),
        ("納豆", ["納豆が嫌いです"], ["豆腐"]),
        ("林", [], ["森林公園"]),
        ("555 0100", ["555-0100", "(555) 0100"], ["555 01000"]),
    ],
)
def test_a_phrase_matches_whole_words_as_written(phrase, matching_texts, other_texts):
    texts = [*matching_texts, *other_texts]

    assert [text for text in texts if Phrase(phrase).find_spans(text)] == matching_texts


@pytest.mark.parametrize("selector", ["where I live", "Leeds"])
async def test_a_document_with_the_value_is_kept_whole_and_listed(extract_claims, user, selector):
    sections = (f"# Route {number}\nLeaves Leeds at 9:{number}." for number in range(10, 50))
    passage_count = await user.add_document("Timetable", "\n\n".join(sections))
    await extract_claims("I live in Leeds", claim("I live in Leeds", "city", "Leeds"))

    result = await user.forget(about=selector)

    assert result.counts == {"fact": 1, "message": 1}
    assert (await user.counts())["document"] == passage_count == len(result.remaining)


async def test_a_spaces_document_with_a_members_value_is_kept(memory):
    space = memory.space("acme")
    await space.add_document("Handbook", "Ask Legal before you sign.")
    fact = await space.contribute("ann", "user", "team", "Legal")

    assert (await space.forget(fact.id)).counts == {"fact": 1}
    assert (await space.counts())["document"] == 1


@pytest.mark.parametrize(
    ("name", "named_text", "other_text"),
    [
        ("Mark", "Mark is ill", "I marked 30 exams"),
        ("Bill", "Bill's dog bit me", "My billing address changed, so send the bill again"),
        ("Don", "Don has shingles", "Don't call me"),
    ],
)
@pytest.mark.parametrize("selector", ["entity", "about"])
@pytest.mark.parametrize("is_known", [True, False])
async def test_a_name_selects_only_the_records_that_have_it(
    user, name, named_text, other_text, selector, is_known
):
    if is_known:
        await user.set_fact("user", "friend", name, value_type="person")
    await user.set_fact("user", "billing address", "9 Elm Road")
    await add_requests(user, named_text, other_text)

    await user.forget(**{selector: name})

    assert await list_message_texts(user) == [other_text]
    assert await list_fact_values(user) == ["9 Elm Road"]


async def test_a_one_character_name_only_lists_unspaced_text(user):
    await user.set_fact("林", "job", "医生")
    await add_requests(user, "我去了森林公園")

    result = await user.forget(entity="林")

    assert result.counts == {"fact": 1}
    assert [passage.text for passage in result.remaining] == ["我去了森林公園"]


@pytest.mark.parametrize(
    ("description", "expected_values"),
    [
        ("my hazelnut allergy", ["hazelnuts"]),
        ("my cat Hazelnut", ["Hazelnut"]),
        ("my hazelnut cake", []),
        ("F#", ["F#"]),
        ("F", ["F"]),
    ],
)
async def test_a_description_selects_the_facts_that_cover_all_its_words(
    user, description, expected_values
):
    facts = {"allergy": "hazelnuts", "cat": "Hazelnut", "language": "F#", "grade": "F"}
    for key, value in facts.items():
        await user.set_fact("user", key, value)

    result = await user.forget(about=description)

    assert [fact.value for fact in result.records] == expected_values


async def test_a_looser_match_is_only_listed(user):
    await user.set_fact("user", "hobby", "running")
    looser = await user.set_fact("user", "best score", "runs")

    result = await user.forget(about="running")

    assert [fact.value for fact in result.records] == ["running"]
    assert result.remaining == [looser]


async def test_an_earlier_different_value_makes_a_deletion_broad(user):
    await user.set_fact("user", "city", "Leeds")
    assert not (await user.forget(about="my city", dry_run=True)).broad
    porto = await user.set_fact("user", "city", "Porto")

    assert (await user.forget(porto.id, dry_run=True)).broad


async def test_documents_count_towards_a_broad_deletion(user):
    await user.add_document("Log", "\n\n".join(f"# Day {n}\nMira called." for n in range(20)))
    before = await dump_memory(user)

    assert (await user.forget(entity="Mira", dry_run=True)).broad
    assert await dump_memory(user) == before
