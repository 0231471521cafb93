"""The knowledge graph: facts whose value is another entity are its edges."""

from pydantic import BaseModel

from recall_agent.errors import InputError
from recall_agent.memory.facts.entity_resolution import resolve_entity
from recall_agent.memory.facts.versions import reconcile_pending
from recall_agent.memory.records import USER, Fact, ShortText, get_current_time, normalize_name
from recall_agent.memory.records.facts import format_key
from recall_agent.memory.repository import RecordRepository

MAX_DEPTH = 6


class Entity(BaseModel):
    """A node of the graph. `distance` is the number of relations from the start entity."""

    name: str
    type: str = "thing"
    aliases: list[str] = []
    distance: int = 0
    facts: list[Fact] = []


class Relation(BaseModel):
    """An edge of the graph. `strength` is the mention count of its fact."""

    source: str
    key: str
    target: str
    strength: int
    fact_id: str


class Graph(BaseModel):
    entities: list[Entity]
    relations: list[Relation]


def load_neighbourhood(
    repository: RecordRepository, entity: ShortText = USER, depth: int = 2
) -> Graph:
    """Return the entities within `depth` relations of `entity`, either way, with their facts."""
    if not 0 <= depth <= MAX_DEPTH:
        raise InputError(f"depth must be from 0 to {MAX_DEPTH}, got {depth}.")
    reconcile_pending(repository)
    start_name = resolve_entity(repository, entity)
    entities = {normalize_name(start_name): Entity(name=start_name)}
    facts: dict[str, Fact] = {}
    for distance in range(depth + 1):
        frontier = [name for name, node in entities.items() if node.distance == distance]
        for fact in repository.find_facts_by_entity(frontier, valid_at=get_current_time()):
            facts[fact.id] = fact
            for name in (fact.entity, fact.value) if fact.is_edge and distance < depth else ():
                entities.setdefault(normalize_name(name), Entity(name=name, distance=distance + 1))
    return _build_graph(entities, sorted(facts.values(), key=lambda fact: (fact.at, fact.id)))


def _build_graph(entities: dict[str, Entity], facts: list[Fact]) -> Graph:
    relations = []
    for fact in facts:
        source = entities.get(normalize_name(fact.entity))
        target = entities.get(normalize_name(fact.value)) if fact.is_edge else None
        if target:
            target.type = fact.value_type
            if fact.entity == USER:
                target.aliases.append(f"my {format_key(fact.key)}")
        if source and target:
            endpoints = {"source": source.name, "target": target.name}
            relations.append(
                Relation(**endpoints, key=fact.key, strength=fact.mentions, fact_id=fact.id)
            )
        elif source:
            source.facts.append(fact)
    if USER in entities:
        entities[USER].type = "person"
    return Graph(entities=list(entities.values()) if facts else [], relations=relations)
