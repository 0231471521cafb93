"""A name in NFC and in NFD is one entity, also in data that was indexed under both forms."""

import unicodedata
from datetime import UTC, datetime

import pytest

from recall_agent import Memory
from recall_agent.memory.facts.normalization import build_fact
from recall_agent.memory.records import derive_id
from tests.helpers import list_fact_values

NFC, NFD = (unicodedata.normalize(form, "Zoë") for form in ("NFC", "NFD"))
ROWS = [(NFD, "city", "Leeds"), (NFD, "job", "vet"), (NFC, "city", "Porto")]


def store_format_2_facts(repository):
    """Store `ROWS` as format 2 indexed them: each form is its own entity."""
    for year, (entity, key, value) in enumerate(ROWS, 2020):
        fact = build_fact(repository, entity, key, value, at=datetime(year, 1, 1, tzinfo=UTC))
        repository.add([fact.model_copy(update={"status": "settled"})], "test")
        fields = {"slot": f"{entity.lower()}/{key}", "entities": [entity.lower()], "format": 2}
        repository.collection.patch({fact.id: fields})
    repository.update_header(format=2)


@pytest.fixture(params=["new", "format 2"])
async def user(request, settings):
    async with Memory.open(settings=settings) as memory:
        if request.param == "new":
            for row in ROWS:
                await memory.user("dana").set_fact(*row)
        else:
            store_format_2_facts(memory.user("dana").repository)
    async with Memory.open(settings=settings) as memory:
        yield memory.user("dana")


async def test_later_value_invalidates_the_earlier_one(user):
    assert await list_fact_values(user) == ["Porto", "vet"]


@pytest.mark.parametrize("name", [NFC, NFD], ids=["NFC", "NFD"])
class TestEitherForm:
    async def test_history_is_shared(self, user, name):
        assert [fact.value for fact in await user.history(name, "city")] == ["Leeds", "Porto"]

    async def test_graph_has_one_entity(self, user, name):
        [entity] = (await user.neighbourhood(name)).entities
        assert [fact.value for fact in entity.facts] == ["vet", "Porto"]

    async def test_search_finds_both(self, user, name):
        assert len((await user.search(entity=name)).items) == 2

    async def test_write_replaces_the_value(self, user, name):
        await user.set_fact(name, "job", "pilot")
        assert await list_fact_values(user) == ["Porto", "pilot"]

    async def test_forget_deletes_both_and_spares_another_name(self, user, name):
        await user.set_fact("Mira", "job", "pilot")
        await user.forget(entity=name)
        assert [fact.value for fact in (await user.page("fact")).records] == ["pilot"]


def test_fact_id_keeps_the_form_that_tombstones_match(memory):
    at = datetime(2020, 1, 1, tzinfo=UTC)
    fact = build_fact(memory.user("dana").repository, NFD, "job", "vet", at=at)
    assert fact.id == derive_id("fact", NFD.lower(), "job", "vet", at.timestamp())
