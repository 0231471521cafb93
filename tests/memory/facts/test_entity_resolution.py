"""Two people with the same name resolve to distinct entities, however the model names them."""

from itertools import batched, product

import pytest

from recall_agent import Message
from recall_agent.memory.facts.normalization import build_fact
from recall_agent.memory.facts.versions import add_facts


def add_fact_batch(user, *facts):
    """Add `facts`, each an (entity, key, value) tuple, in a single `add_facts` call."""
    batch = [
        build_fact(user.repository, *fact, value_type="person" if fact[0] == "user" else "")
        for fact in facts
    ]
    add_facts(user.repository, batch, "test")


async def list_valid_values(user, entity, key):
    return [fact.value for fact in await user.facts(entity=entity, key=key)]


# Each pair is (value of the relation fact, entity of the city fact).
SISTER_NAMES = [("Nora", "Nora"), ("Nora", "Nora (sister)"), ("Nora (sister)", "Nora (sister)")]
BOSS_NAMES = [("Nora", "Nora"), ("Nora", "Nora (boss)"), ("Nora (boss)", "Nora (boss)")]
NAME_COMBINATIONS = [
    sister + boss for sister, boss in product(SISTER_NAMES, BOSS_NAMES) if sister != boss
]


@pytest.mark.parametrize("single_batch", [True, False])
@pytest.mark.parametrize("names", NAME_COMBINATIONS, ids="|".join)
async def test_each_alias_resolves_to_its_own_entity(user, names, single_batch):
    sister = [("user", "sister", names[0]), (names[1], "city", "Ghent")]
    boss = [("user", "boss", names[2]), (names[3], "city", "Turin")]
    for facts in [sister + boss] if single_batch else [sister, boss]:
        add_fact_batch(user, *facts)
    assert await list_valid_values(user, "my sister", "city") == ["Ghent"]
    assert await list_valid_values(user, "my boss", "city") == ["Turin"]


async def test_first_entity_keeps_its_facts_when_its_name_is_later_qualified(user):
    add_fact_batch(
        user, ("user", "sister", "Nora"), ("Nora", "city", "Ghent"), ("Nora", "job", "vet")
    )
    add_fact_batch(user, ("user", "boss", "Nora (boss)"), ("Nora (boss)", "city", "Turin"))
    add_fact_batch(user, ("user", "sister", "Nora (sister)"), ("Nora (sister)", "city", "Bruges"))
    add_fact_batch(user, ("user", "boss", "Nora"), ("my boss", "job", "architect"))

    for sister in ("my sister", "Nora", "Nora (sister)"):
        assert await list_valid_values(user, sister, "city") == ["Bruges"]
        assert await list_valid_values(user, sister, "job") == ["vet"]
    assert await list_valid_values(user, "my boss", "city") == ["Turin"]
    assert await list_valid_values(user, "Nora (boss)", "job") == ["architect"]
    assert len(await user.history("user", "boss")) == 1


async def test_edge_is_updated_when_its_entity_is_later_disambiguated(user):
    add_fact_batch(user, ("user", "sister", "Nora"), ("Nora", "job", "vet"))
    add_fact_batch(user, ("user", "boss", "Nora"))
    add_fact_batch(user, ("Nora (sister)", "city", "Ghent"), ("Nora (boss)", "city", "Turin"))

    assert await list_valid_values(user, "my sister", "job") == ["vet"]
    assert await list_valid_values(user, "my sister", "city") == ["Ghent"]
    assert await list_valid_values(user, "my boss", "job") == []
    assert await list_valid_values(user, "my boss", "city") == ["Turin"]


@pytest.mark.parametrize("edge", [[], [("user", "sister", "Nora")]])
async def test_unqualified_name_resolves_to_the_only_matching_entity(user, edge):
    add_fact_batch(user, ("user", "sister", "Nora (sister)"), ("Nora (sister)", "city", "Ghent"))
    assert await list_valid_values(user, "Nora", "city") == ["Ghent"]

    add_fact_batch(user, *edge, ("Nora", "city", "Bruges"))
    for sister in ("my sister", "Nora", "Nora (sister)"):
        assert await list_valid_values(user, sister, "city") == ["Bruges"]


@pytest.mark.parametrize("other_role", ["boss", "friend"])
async def test_ambiguous_unqualified_name_updates_neither_entity(user, other_role):
    for role, city in (("sister", "Ghent"), (other_role, "Turin")):
        add_fact_batch(user, ("user", role, f"Nora ({role})"), (f"Nora ({role})", "city", city))
    add_fact_batch(user, ("Nora", "city", "Bruges"))
    assert await list_valid_values(user, "my sister", "city") == ["Ghent"]

    await user.forget(entity="my sister")
    assert await list_valid_values(user, f"Nora ({other_role})", "city") == ["Turin"]


async def test_first_entity_keeps_its_facts_when_second_takes_the_unqualified_name(user):
    add_fact_batch(user, ("user", "sister", "Nora"), ("Nora", "job", "vet"))
    add_fact_batch(user, ("user", "boss", "Nora"), ("Nora", "city", "Turin"))
    add_fact_batch(user, ("Nora (sister)", "city", "Ghent"))

    assert await list_valid_values(user, "my sister", "job") == ["vet"]
    assert await list_valid_values(user, "my boss", "job") == []
    assert await list_valid_values(user, "my boss", "city") == ["Turin"]


@pytest.mark.parametrize("selector", ["entity", "about"])
@pytest.mark.parametrize("name", ["Nora", "my sister"])
async def test_deleting_an_entity_deletes_records_under_its_unqualified_name(user, selector, name):
    add_fact_batch(user, ("user", "sister", "Nora (sister)"), ("Nora (sister)", "city", "Ghent"))
    add_fact_batch(user, ("Nora", "job", "vet"))
    await user.add_messages([Message(role="user", content="Nora broke her wrist")])

    await user.forget(**{selector: name})
    assert "Nora" not in str([record async for record in user.export()])


@pytest.mark.parametrize("roles", [("cousin", "neighbour"), ("brother", "dentist")])
@pytest.mark.parametrize("batch_size", [4, 1])
@pytest.mark.parametrize("is_name_first", [True, False])
async def test_facts_filed_under_roles_stay_distinct(user, roles, batch_size, is_name_first):
    facts = []
    for role, city in zip(roles, ["Split", "Graz"], strict=True):
        facts += [("user", role, "Ivo"), (role, "city", city)][:: 1 if is_name_first else -1]
    for batch in batched(facts, batch_size, strict=True):
        add_fact_batch(user, *batch)

    cities = [await list_valid_values(user, f"my {role}", "city") for role in roles]
    assert cities == [["Split"], ["Graz"]]
