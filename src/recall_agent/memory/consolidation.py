"""Consolidation: merges near-duplicates, invalidates expired facts, and enforces `max_facts`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from itertools import batched

from pydantic import BaseModel

from recall_agent.errors import InputError
from recall_agent.memory.deletion.cascade import expand_versions
from recall_agent.memory.facts.normalization import rename_fact
from recall_agent.memory.facts.reconciliation import get_fact_order
from recall_agent.memory.facts.versions import (
    delete_records,
    reconcile_keys,
    reconcile_pending,
    replace_facts,
)
from recall_agent.memory.messages import add_messages
from recall_agent.memory.records import (
    PROFILE_IMPORTANCE,
    SUMMARY_THREAD,
    Fact,
    Message,
    derive_id,
    get_current_time,
    normalize_name,
)
from recall_agent.memory.records.facts import format_key, split_key, strip_plural
from recall_agent.memory.repository import RecordRepository

FACTS_PER_SUMMARY = 50
HALF_LIFE_DAYS = 180

_ARTICLES = ("a", "an", "the", "my")


class ConsolidationResult(BaseModel):
    """The changes that consolidation made or, if `dry_run`, would make."""

    merged: list[Fact] = []
    expired: list[Fact] = []
    dropped: list[Fact] = []
    summaries: list[str] = []
    dry_run: bool = False


def consolidate(
    repository: RecordRepository, *, dry_run: bool = False, max_facts: int | None = None
) -> ConsolidationResult:
    """Consolidate the facts in `repository`. The operation is idempotent.

    Nothing is deleted unless `max_facts` is set, here or in the settings.
    """
    limit = repository.settings.max_facts if max_facts is None else max_facts
    if limit is not None and limit < 1:
        raise InputError(f"max_facts must be at least 1, got {limit}.")
    if not dry_run:
        reconcile_pending(repository)
    now, versions = get_current_time(), sorted(repository.scan(Fact), key=get_fact_order)
    # Equal events are separate occurrences, and totals and commitments must stay complete.
    valid_facts = [f for f in versions if f.is_valid_at(now) and not (f.item_id or f.applies_to)]
    originals = _find_originals(valid_facts)
    expired = [
        fact
        for fact in versions
        if fact.status == "settled" and not fact.valid_until and (fact.expires_at or now) < now
    ]
    distinct = [fact for fact in valid_facts if fact.id not in originals]
    dropped = _select_evicted_facts(distinct, limit, now)
    summaries = [_build_summary(batch) for batch in batched(dropped, FACTS_PER_SUMMARY)]
    merged = [fact for fact in valid_facts if fact.id in originals]
    if not dry_run:
        renames = _build_merge_renames(versions, merged, originals)
        replace_facts(repository, renames, "merged with a near-duplicate")
        reconcile_keys(repository, {fact.fact_key for fact in expired})
        add_messages(repository, summaries)
        delete_records(repository, expand_versions(repository, dropped), "past the cap on facts")
    texts = [summary.content for summary in summaries]
    return ConsolidationResult(
        merged=merged, expired=expired, dropped=dropped, summaries=texts, dry_run=dry_run
    )


def _find_originals(valid_facts: Sequence[Fact]) -> dict[str, Fact]:
    """Map the id of each near-duplicate to the earliest equivalent fact.

    Facts are grouped by a normal form, because embeddings do not separate "3 kids" from "4 kids".
    Grouping also avoids pairwise comparison.
    """
    first_by_form: dict[object, Fact] = {}
    originals = {}
    for fact in valid_facts:
        # Include `many`, or a single-valued `language` would invalidate the other values of
        # `languages`.
        key = split_key(fact.key), fact.many
        entity, value = normalize_name(fact.entity), _normalize_value(fact.value)
        form = entity, key, value, fact.confirmed, fact.expires_at
        if first_by_form.setdefault(form, fact) is not fact and not fact.negative:
            originals[fact.id] = first_by_form[form]
    return originals


def _normalize_value(value: str) -> tuple[str, ...]:
    """Strip case, a leading article and plurals. Preserve names, numbers and negations."""
    words = [word.strip(".,;:!\"'") for word in value.split()]
    words = words[1:] if len(words) > 1 and words[0].casefold() in _ARTICLES else words
    return tuple(strip_plural(word).casefold() for word in words)


def _build_merge_renames(
    versions: Sequence[Fact], merged: Sequence[Fact], originals: dict[str, Fact]
) -> list[tuple[Fact, Fact]]:
    """Return (old, new) pairs that turn the `merged` facts into exact repeats of their originals.

    A renamed key takes all of its versions with it.
    """
    new_keys: dict[str, str] = {}
    new_values: dict[str, dict[str, str]] = defaultdict(dict)
    for fact in merged:
        original = originals[fact.id]
        new_values[fact.fact_key][fact.normalized_value] = original.value
        if fact.key != original.key:
            new_keys[fact.fact_key] = min(fact.key, original.key)
            new_keys[original.fact_key] = new_keys[fact.fact_key]
    renames = []
    for old in (f for f in versions if f.fact_key in new_values or f.fact_key in new_keys):
        key = new_keys.get(old.fact_key, old.key)
        value = new_values[old.fact_key].get(normalize_name(old.value), old.value)
        renames.append((old, rename_fact(old, key=key, value=value)))
    return renames


def _select_evicted_facts(facts: Sequence[Fact], limit: int | None, now: datetime) -> list[Fact]:
    """Return the lowest-scoring evictable facts, as many as `facts` exceeds `limit` by."""

    def compute_retention_score(fact: Fact) -> tuple[float, str]:
        recency = 0.5 ** ((now - fact.at).days / HALF_LIFE_DAYS)
        usage = math.log(fact.uses + fact.mentions)
        return fact.importance + 0.1 * usage + 0.1 * recency, fact.id

    # Contributions are exempt: their text in a summary would survive the erasure of their author.
    evictable = [
        f for f in facts if f.importance < PROFILE_IMPORTANCE and not (f.is_in_profile or f.author)
    ]
    excess_count = max(len(facts) - limit, 0) if limit else 0
    evictable.sort(key=compute_retention_score)
    return sorted(evictable[:excess_count], key=get_fact_order)


def _build_summary(facts: Sequence[Fact]) -> Message:
    """Return a message that lists the evicted `facts`, so they stay retrievable and deletable."""
    by_entity = defaultdict(list)
    for fact in facts:
        suffix = "" if fact.confirmed else " (unconfirmed)"
        by_entity[fact.entity].append(f"{format_key(fact.key)}: {fact.value}{suffix}")
    return Message(
        id=derive_id(*(fact.id for fact in facts)),
        thread=SUMMARY_THREAD,
        role="assistant",
        content="\n".join(
            f"About {name}: {'; '.join(notes)}." for name, notes in by_entity.items()
        ),
        at=facts[-1].at,
    )
