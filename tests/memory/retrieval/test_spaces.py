"""Combined retrieval over a user's memory and spaces."""

import pytest

from recall_agent.errors import InputError, NotFoundError
from recall_agent.text.token_count import count_tokens
from tests.memory.retrieval.test_pipeline import build_messages
from tests.memory.retrieval.test_search import fetch_all_pages

POLICY = "# Trains\nBook second class on trains.\n\n# Hotels\nA hotel may cost 120 euros a night."


@pytest.fixture
async def acme_space(memory):
    space = memory.space("acme")
    await space.add_document("travel.md", POLICY)
    return space


async def test_each_item_is_labelled_with_its_space_and_whether_it_is_untrusted(user, acme_space):
    await user.add_messages(build_messages("I like night trains."))
    await acme_space.add_messages(build_messages("I always miss my trains."))
    await acme_space.set_fact("team", "train_card", "BahnCard")
    await acme_space.contribute("kim", "user", "favourite_train", "Eurostar")
    items = (await user.recall("Which trains do we take?", spaces=[acme_space])).items

    def get_item_origin(substring):
        [item] = [item for item in items if substring in item.text]
        assert ("[space acme]" in item.text) == bool(item.space)
        assert ("outside text" in item.text) == item.from_outside
        return item.space, item.from_outside

    assert get_item_origin("user: ") == get_item_origin("night trains") == (None, False)
    assert get_item_origin("BahnCard") == ("acme", False)
    assert (
        get_item_origin("travel.md > Trains")
        == get_item_origin("said by kim")
        == get_item_origin("miss")
        == ("acme", True)
    )
    assert "acme" not in (await user.recall("Which trains do we take?")).text


async def test_query_without_first_person_pronoun_retrieves_a_document(user, acme_space):
    await user.add_document("bees.md", "A hive needs checking every nine days.")
    assert (
        "120 euros"
        in (await user.recall("What is the limit for hotels?", spaces=[acme_space])).text
    )
    [item] = (await user.recall("How often is a hive checked?", spaces=[acme_space])).items
    assert (item.kind, item.space, item.from_outside) == ("document", None, True)


async def test_only_operator_instructions_are_added_to_the_profile(user, acme_space):
    await user.set_fact("user", "name", "Dana", importance=1)
    await acme_space.set_fact("team", "tone", "Answer in British English", type="instruction")
    await acme_space.set_fact("user", "name", "Acme", importance=1)
    await acme_space.contribute("kim", "user", "name", "Kim")
    result = await user.recall("Hello", profile_tokens=200, spaces=[acme_space])
    assert {(i.space, "British" in i.text) for i in result.profile_items} == {
        (None, False),
        ("acme", True),
    }
    assert len(result.profile_items) == 2


async def test_spaces_share_one_query_embedding_and_one_token_budget(memory, user, monkeypatch):
    spaces = [memory.space(name) for name in "abc"]
    for space in spaces:
        await space.add_messages(
            build_messages(*(f"Train {space.space}{n} is late." for n in range(30)))
        )
    embedded_queries, embed = [], memory.embedder.embed_query
    monkeypatch.setattr(
        memory.embedder, "embed_query", lambda text: embedded_queries.append(text) or embed(text)
    )
    result = await user.recall("Is my train late?", max_tokens=300, spaces=spaces)
    assert len(embedded_queries) == 1
    assert 250 < count_tokens(result.text) <= 300
    assert not result.knows_user


async def test_search_supports_listing_and_around_in_spaces(user, acme_space):
    await user.add_messages(build_messages("I like night trains."))
    pages = await fetch_all_pages(user, spaces=[acme_space, acme_space], max_tokens=50)
    assert [item.space for page in pages for item in page.items] == [None, "acme", "acme"]
    top_item = (await user.search("hotel", spaces=[acme_space])).items[0]
    assert "second class" in (await user.search(around=top_item.id[:8], spaces=[acme_space])).text
    with pytest.raises(NotFoundError):
        await user.search(around=top_item.id[:8])


async def test_spaces_argument_rejects_users_and_strings(memory, user):
    for spaces in ([memory.user("kim")], ["acme"]):
        with pytest.raises(InputError, match="spaces"):
            await user.recall("trains", spaces=spaces)
