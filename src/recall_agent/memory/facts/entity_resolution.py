"""Resolves aliases such as "my sister", and disambiguates people who share a name."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from recall_agent.memory.facts.normalization import normalize_entity, rename_fact
from recall_agent.memory.records import (
    USER,
    Fact,
    derive_fact_key,
    get_current_time,
    normalize_name,
)
from recall_agent.memory.records.facts import AMBIGUOUS_ROLES, format_key, normalize_key
from recall_agent.memory.repository import RecordRepository

_QUALIFIED_NAME_PATTERN = re.compile(r"^([^()]+) \(([^()]+)\)")
_MAX_EDGES_PER_NAME = 50
# Two roles that name the same place or company mean one entity. For these types they need not.
_NAMED_TYPES = ("person", "pet")


def resolve_entity(repository: RecordRepository, entity: str) -> str:
    """Return the stored name of `entity`, which is a name or an alias such as "my sister"."""
    name = normalize_entity(entity)
    edges = find_role_edges(repository, [name])[name]
    return _get_target_at(get_current_time(), edges) or resolve_stored_name(repository, name)


def find_role_edges(repository: RecordRepository, roles: Iterable[str]) -> dict[str, list[Fact]]:
    """Map each of `roles`, such as "boss", to all past and present user edges with that key."""
    role_by_key = {
        derive_fact_key(USER, normalize_key(role)): role
        for role in roles
        if normalize_name(role) not in (USER, *AMBIGUOUS_ROLES)
    }
    edges_by_role = defaultdict(list)
    for fact in repository.find_facts_by_key(role_by_key):
        if fact.is_edge:
            edges_by_role[role_by_key[fact.fact_key]].append(fact)
    return edges_by_role


def _get_target_at(time: datetime, edges: Sequence[Fact]) -> str | None:
    """Return the target of the `edges` valid at `time`, or None unless there is exactly one.

    A `time` before the first edge is treated as the time of that edge.
    """
    time = max(time, min((edge.at for edge in edges), default=time))
    names = {edge.value for edge in edges if edge.is_valid_at(time)}
    return names.pop() if len(names) == 1 else None


def resolve_role(fact: Fact, edges: Sequence[Fact]) -> Fact:
    """Return `fact` with its alias replaced by the target of `edges` at `fact.at`, if unique."""
    return rename_fact(fact, entity=_get_target_at(fact.at, edges) or fact.entity)


class QualifiedName(NamedTuple):
    """A name with a role, such as "Nora (boss)", and the edges to its unqualified `name`."""

    full_name: str
    name: str
    fact_key: str
    """The fact key of the user's edges for the role."""
    edges: list[Fact]
    """The user's stored edges to `name`, in any role."""

    @property
    def first_edge_time(self) -> float:
        times = (edge.at.timestamp() for edge in self.edges if edge.fact_key == self.fact_key)
        return min(times, default=math.inf)


def load_qualified_name(repository: RecordRepository, full_name: str) -> QualifiedName | None:
    """Parse `full_name` and load its edges. Return None if it has no role or an ambiguous one."""
    match = _QUALIFIED_NAME_PATTERN.fullmatch(full_name)
    if not match or normalize_name(role := normalize_entity(match[2])) in AMBIGUOUS_ROLES:
        return None
    facts = repository.find_facts_by_entity([normalize_name(match[1])])
    edges = [fact for fact in facts if _is_user_edge_to(fact, match[1])]
    return QualifiedName(full_name, match[1], derive_fact_key(USER, normalize_key(role)), edges)


def _is_stored_unqualified(
    repository: RecordRepository, person: QualifiedName, edges: Sequence[Fact]
) -> bool:
    """Return whether `person` is stored, as the only entity with its unqualified name."""
    is_unique = {edge.fact_key for edge in edges} == {person.fact_key}
    is_stored = person.first_edge_time < math.inf
    return is_unique and is_stored and not repository.has_entity(person.full_name)


def resolve_stored_name(repository: RecordRepository, name: str) -> str:
    """Return the entity name under which `name`, qualified or not, is stored."""
    if person := load_qualified_name(repository, name):
        return person.name if _is_stored_unqualified(repository, person, person.edges) else name
    full_names = {edge.value for edge in _find_qualified_edges(repository, name)}
    return full_names.pop() if len(full_names) == 1 else name


def resolve_short_name(repository: RecordRepository, name: str) -> str:
    """Return `name` without its role, unless the unqualified name is ambiguous."""
    match = _QUALIFIED_NAME_PATTERN.fullmatch(name)
    return match[1] if match and resolve_stored_name(repository, match[1]) == name else name


def disambiguate_entities(
    repository: RecordRepository, facts: Sequence[Fact]
) -> tuple[Sequence[Fact], list[tuple[Fact, Fact]]]:
    """Give each person one entity name.

    Returns the renamed `facts`, and (old, new) pairs for the stored facts to rename.
    """
    facts = _qualify_names(repository, facts)
    names = sorted(_collect_entity_names(repository, facts) | _qualify_aliases(repository, facts))
    people = filter(None, (load_qualified_name(repository, name) for name in names))
    renames: dict[str, tuple[Fact, Fact]] = {}
    # The earliest stored person is processed last, and so keeps their existing entity name.
    for person in sorted(people, key=lambda person: -person.first_edge_time):
        stored = [edge for edge in person.edges if edge.id not in renames]
        edges = stored + [fact for fact in facts if _is_user_edge_to(fact, person.name)]
        if _is_stored_unqualified(repository, person, edges):
            facts = [_replace_name(fact, person.full_name, person.name) for fact in facts]
        else:
            in_role = (edge for edge in edges if edge.fact_key == person.fact_key)
            qualified = {edge.id: rename_fact(edge, value=person.full_name) for edge in in_role}
            facts = [qualified.get(fact.id, fact) for fact in facts]
            renames |= {
                edge.id: (edge, qualified[edge.id]) for edge in stored if edge.id in qualified
            }
            for fact in _find_unambiguous_facts(repository, person, edges):
                renames[fact.id] = fact, rename_fact(fact, entity=person.full_name)
    return facts, list(renames.values())


def _qualify_names(repository: RecordRepository, facts: Sequence[Fact]) -> Sequence[Fact]:
    """Rename "Nora" to the stored "Nora (sister)" in `facts`, unless another Nora could match."""
    matches = (
        _QUALIFIED_NAME_PATTERN.fullmatch(name) for f in facts for name in (f.entity, f.value)
    )
    qualified_in_batch = {match[1] for match in matches if match}
    for name in {fact.entity for fact in facts} - qualified_in_batch:
        role_keys = {fact.fact_key for fact in facts if _is_user_edge_to(fact, name)}
        edges = _find_qualified_edges(repository, name)
        full_names = {edge.value for edge in edges if role_keys <= {edge.fact_key}}
        if len(full_names) == 1:
            full_name = full_names.pop()
            facts = [_replace_name(fact, name, full_name) for fact in facts]
    return facts


def _qualify_aliases(repository: RecordRepository, facts: Sequence[Fact]) -> set[str]:
    """Return "Ivo (dentist)" if facts are filed under "dentist", and another role has an Ivo too.

    Otherwise both aliases would resolve to one entity.
    """
    new_edges = [fact for fact in facts if _is_user_edge_to(fact, fact.value)]
    aliases = {fact.entity for fact in facts} - {USER}
    aliases |= set(filter(repository.has_entity, (format_key(edge.key) for edge in new_edges)))
    keys = {derive_fact_key(USER, normalize_key(alias)) for alias in aliases}
    now, names = get_current_time(), set()
    stored_edges = [
        e for e in repository.find_facts_by_key(keys) if e.is_edge and e.is_valid_at(now)
    ]
    for edge in (*stored_edges, *new_edges):
        if edge.fact_key in keys and edge.value_type in _NAMED_TYPES:
            others = [*new_edges, *repository.find_facts_by_entity([edge.normalized_value], now)]
            if any(_is_user_edge_to(e, edge.value) and e.fact_key != edge.fact_key for e in others):
                names.add(f"{edge.value} ({format_key(edge.key)})")
    return names


def _find_qualified_edges(repository: RecordRepository, name: str) -> list[Fact]:
    """Return the user's edges to "`name` (role)", or [] if `name` is itself a stored entity."""
    if name == USER or repository.has_entity(name):
        return []
    facts = repository.search_user_facts(name, _MAX_EDGES_PER_NAME)
    prefix = f"{normalize_name(name)} ("
    return [f for f in facts if f.is_edge and normalize_name(f.value).startswith(prefix)]


def _find_unambiguous_facts(
    repository: RecordRepository, person: QualifiedName, edges: Sequence[Fact]
) -> list[Fact]:
    """Return the facts under `person.name` that predate every other entity with that name.

    A fact key with any later version is excluded, so that its history is never split.
    """
    other_times = (edge.at.timestamp() for edge in edges if edge.fact_key != person.fact_key)
    ambiguous_since = min(other_times, default=math.inf)
    if not person.first_edge_time < ambiguous_since < math.inf:
        return []
    name = normalize_name(person.name)
    facts = [f for f in repository.find_facts_by_entity([name]) if normalize_name(f.entity) == name]
    ambiguous_keys = {fact.fact_key for fact in facts if fact.at.timestamp() >= ambiguous_since}
    return [fact for fact in facts if fact.fact_key not in ambiguous_keys]


def _collect_entity_names(repository: RecordRepository, facts: Sequence[Fact]) -> set[str]:
    """Return the entity names in `facts`, and the stored qualified names that they imply.

    For example, a `boss` edge to "Nora" implies "Nora (boss)".
    """
    edges = [fact for fact in facts if _is_user_edge_to(fact, fact.value)]
    implied = {normalize_name(f"{edge.value} ({format_key(edge.key)})") for edge in edges}
    stored = (n for f in repository.find_facts_by_entity(implied) for n in (f.entity, f.value))
    return {
        *(fact.entity for fact in facts),
        *(fact.value for fact in facts if fact.value_type),
        *(name for name in stored if normalize_name(name) in implied),
    }


def _is_user_edge_to(fact: Fact, name: str) -> bool:
    return (
        fact.entity == USER and fact.is_edge and normalize_name(fact.value) == normalize_name(name)
    )


def _replace_name(fact: Fact, old_name: str, new_name: str) -> Fact:
    fields = [
        field for field in ("entity", "value", "retracts") if getattr(fact, field) == old_name
    ]
    return rename_fact(fact, **dict.fromkeys(fields, new_name))
