"""Stores fact versions, and keeps their derived fields consistent."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import batched

from recall_agent.memory.facts.entity_resolution import (
    disambiguate_entities,
    find_role_edges,
    resolve_role,
)
from recall_agent.memory.facts.reconciliation import get_affected_values, reconcile
from recall_agent.memory.records import (
    USER,
    BaseRecord,
    Fact,
    get_current_time,
    normalize_name,
    to_sort_time,
)
from recall_agent.memory.records.facts import format_key
from recall_agent.memory.repository import PAGE_SIZE, RecordRepository

MAX_RECONCILE_ATTEMPTS = 8
# Up to this many versions per key, full reconciliation is cheaper than incremental.
INCREMENTAL_THRESHOLD = 16


def add_facts(
    repository: RecordRepository,
    facts: Sequence[Fact],
    reason: str,
    *,
    require_sources: bool = False,
) -> list[Fact]:
    """Store `facts`, and return them as they are after reconciliation."""
    facts, renames = disambiguate_entities(repository, facts)
    replace_facts(repository, renames, "told apart from a namesake")
    edges = [fact for fact in facts if fact.entity == USER and fact.value_type]
    reconciled: dict[str, Fact] = {}
    # Write edges first, so that "my boss" in the same batch resolves to the new boss.
    for group in (edges, [fact for fact in facts if fact.entity != USER or not fact.value_type]):
        role_edges = find_role_edges(repository, {fact.entity for fact in group})
        resolved = [resolve_role(fact, role_edges[fact.entity]) for fact in group]
        written = repository.add(resolved, reason, require_sources=require_sources)
        reconciled |= {fact.id: fact for fact in _reconcile_added(repository, resolved, written)}
    _resolve_stored_aliases(repository, {format_key(edge.key) for edge in edges})
    return [reconciled[id] for id in dict.fromkeys(fact.id for fact in facts) if id in reconciled]


def _resolve_stored_aliases(repository: RecordRepository, roles: set[str]) -> None:
    """Rename the facts stored under one of `roles` to the entity that had the role at the time."""
    facts = repository.find_facts_by_entity(roles)
    aliased = [fact for fact in facts if normalize_name(fact.entity) in roles]
    edges = find_role_edges(repository, {normalize_name(fact.entity) for fact in aliased})
    renames = [(fact, resolve_role(fact, edges[normalize_name(fact.entity)])) for fact in aliased]
    replace_facts(repository, renames, "given a name")


def replace_facts(
    repository: RecordRepository, renames: Sequence[tuple[Fact, Fact]], reason: str
) -> list[Fact]:
    """Overwrite each (old, new) pair in `renames`, and reconcile the fact keys of both."""
    renames = [(old, new) for old, new in renames if old != new]
    unreconciled = [new.model_copy(update={"status": "new"}) for _, new in renames]
    repository.add(unreconciled, reason, overwrite=True)
    return reconcile_keys(repository, {fact.fact_key for pair in renames for fact in pair})


def delete_records(
    repository: RecordRepository, records: Sequence[BaseRecord], reason: str
) -> None:
    """Delete `records` with no tombstones. The facts that they invalidated become valid again."""
    repository.delete(records, reason)
    reconcile_keys(repository, {record.fact_key for record in records if isinstance(record, Fact)})


def reconcile_keys(repository: RecordRepository, fact_keys: Iterable[str]) -> list[Fact]:
    """Recompute and store the derived fields of `fact_keys`, and return all their versions.

    A concurrent writer can overwrite the fields with stale values. Every writer rereads until
    nothing changes, so the last writer leaves them correct.
    """
    batches = batched(fact_keys, PAGE_SIZE)
    return [fact for batch in batches for fact in _reconcile_batch(repository, batch)]


def _reconcile_batch(repository: RecordRepository, fact_keys: Sequence[str]) -> list[Fact]:
    for _ in range(MAX_RECONCILE_ATTEMPTS):
        stored = repository.find_facts_by_key(fact_keys)
        groups = _group_by_key(stored).values()
        reconciled = [fact for group in groups for fact in reconcile(group, get_current_time())]
        if not _save_changes(repository, stored, reconciled):
            break
    return reconciled


def _reconcile_added(
    repository: RecordRepository, facts: Sequence[Fact], written: Sequence[Fact]
) -> list[Fact]:
    """Reconcile the keys of `facts`, at a cost independent of the length of their history."""
    facts_by_key, written_by_key = _group_by_key(facts), _group_by_key(written)
    if repository.count_versions(facts_by_key) <= len(facts) + INCREMENTAL_THRESHOLD * len(
        facts_by_key
    ):
        return reconcile_keys(repository, facts_by_key)
    reconciled = []
    for fact_key, group in facts_by_key.items():
        added = written_by_key[fact_key]
        # `since` can shorten the validity of any earlier version.
        is_incremental = len(added) == len(group) and not any(fact.since for fact in added)
        latest = _reconcile_latest(repository, fact_key, added) if is_incremental else None
        reconciled += latest or _reconcile_batch(repository, [fact_key])
    return reconciled


def _reconcile_latest(
    repository: RecordRepository, fact_key: str, written: Sequence[Fact]
) -> list[Fact] | None:
    """Reconcile `written` against only the versions that were valid just before it.

    Returns None if full reconciliation is required, because a later version exists or another
    writer changed the key.
    """
    start = to_sort_time(min(fact.at for fact in written)) - 0.0005
    total_count = repository.count_versions([fact_key])
    values = get_affected_values(written)
    candidates = repository.find_versions_valid_after(fact_key, start, values)
    valid = [fact for fact in candidates if fact.valid_until in (None, fact.expires_at)]
    unreconciled = repository.find_unreconciled_facts(fact_key)
    recent_count = repository.count_versions([fact_key], after=start)
    if recent_count != len(written) or {f.id for f in unreconciled} != {f.id for f in written}:
        return None
    reconciled = reconcile(unreconciled, get_current_time(), valid)
    _save_changes(repository, valid + unreconciled, reconciled)
    stored = [
        *repository.find_versions_valid_after(fact_key, start, values),
        *repository.get(Fact, [fact.id for fact in unreconciled]),
    ]
    is_unchanged = {f.id: f for f in stored} == {f.id: f for f in reconciled}
    return (
        reconciled
        if is_unchanged and repository.count_versions([fact_key]) == total_count
        else None
    )


def _save_changes(
    repository: RecordRepository, stored: Sequence[Fact], reconciled: Sequence[Fact]
) -> bool:
    """Write the `reconciled` facts that differ from `stored`, and return whether any did."""
    before = {fact.id: fact for fact in stored}
    changes = [(before[fact.id], fact) for fact in reconciled if fact != before[fact.id]]
    # Write invalidations first, so that no reader sees the old and new values as both valid.
    repository.update([c for c in changes if c[0].status != "new"], "repeated, replaced or expired")
    repository.update([c for c in changes if c[0].status == "new"], None)
    return bool(changes)


def _group_by_key(facts: Iterable[Fact]) -> dict[str, list[Fact]]:
    by_key = defaultdict(list)
    for fact in facts:
        by_key[fact.fact_key].append(fact)
    return by_key


def reconcile_pending(repository: RecordRepository) -> None:
    """Reconcile the facts whose writer was interrupted between storing and reconciling them."""
    reconcile_keys(repository, {fact.fact_key for fact in repository.find_unreconciled_facts()})
