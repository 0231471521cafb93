"""Derives the validity of each version of one fact key.

Versions are ordered by statement time, never by write time, so the result does not depend on write
order, duplicate writes or races between writers.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from recall_agent.memory.records import Fact, normalize_name

# One value can have several valid versions: confirmed and unconfirmed, or by different authors.
_VersionsByValue = dict[str, list[Fact]]


def reconcile(
    versions: Iterable[Fact], now: datetime, previously_valid: Sequence[Fact] = ()
) -> list[Fact]:
    """Return `previously_valid` and `versions`, each oldest first, with derived fields set.

    `previously_valid` substitutes for the history before `versions`: it lists the reconciled facts
    that were still valid at that point.
    """
    ordered = sorted({fact.id: fact for fact in versions}.values(), key=get_fact_order)
    previously_valid = sorted(previously_valid, key=get_fact_order)
    derived = {fact.id: _build_initial_fields(fact, now) for fact in ordered}
    by_id = {fact.id: fact for fact in (*previously_valid, *ordered)}
    valid: _VersionsByValue = {}
    for fact in previously_valid:
        accumulated = fact.model_dump(include={"replaced", "mentions"})
        derived[fact.id] = _build_initial_fields(fact, now) | accumulated
        valid.setdefault(fact.normalized_value, []).append(fact)
    for fact in (fact for fact in ordered if not fact.hidden):
        original = fact
        for old in _list_conflict_candidates(fact, valid):
            if old.expires_at and old.expires_at <= fact.at:
                _remove_version(old, valid)
            elif _is_repeat(fact, old):
                original = old
            elif _should_invalidate(fact, old):
                _remove_version(old, valid)
                derived[old.id]["valid_until"] = fact.at
                derived[fact.id]["replaced"].append(old.id)
        if fact.since:
            _backdate_predecessors(fact, by_id, derived)
        if fact.moved:
            continue
        if original is fact:
            valid.setdefault(fact.normalized_value, []).append(fact)
        else:
            original_fields = derived[original.id]
            original_fields["mentions"] += fact.confirmed
            original_fields["importance"] = max(original_fields["importance"], fact.importance)
            derived[fact.id] |= {"status": "repeat", "valid_until": None}
    return [fact.model_copy(update=derived[fact.id]) for fact in (*previously_valid, *ordered)]


def get_fact_order(fact: Fact) -> tuple[datetime, str, int, str]:
    """Return the sort key of `fact`.

    Imported logs often give a whole thread one timestamp, so the source position breaks ties.
    """
    source = fact.source
    return fact.at, source.thread if source else "", source.position if source else 0, fact.id


def get_affected_values(facts: Sequence[Fact]) -> set[str] | None:
    """Return the normalized values that `facts` can repeat or invalidate, or None for any value."""
    if not all(fact.many or (fact.negative and not fact.item_id) for fact in facts):
        return None
    return {value for f in facts for value in (f.normalized_value, normalize_name(f.retracts))}


def _build_initial_fields(fact: Fact, now: datetime) -> dict[str, Any]:
    is_expired = fact.expires_at and fact.expires_at <= now
    return {
        "status": "inactive" if fact.hidden or fact.moved else "settled",
        "valid_until": fact.expires_at if is_expired else None,
        "replaced": [],
        "mentions": 1,
        "importance": fact.importance,
    }


def _backdate_predecessors(
    fact: Fact, by_id: dict[str, Fact], derived: dict[str, dict[str, Any]]
) -> None:
    """End the versions that `fact` replaced, and those that they replaced, at `fact.since`."""
    pending = [*derived[fact.id]["replaced"]]
    while pending:
        old = by_id[pending.pop()]
        fields = derived[old.id]
        fields["valid_until"] = min(fields["valid_until"], max(fact.valid_from, old.valid_from))
        if old.valid_from > fact.valid_from:
            pending += fields["replaced"]


def _remove_version(fact: Fact, valid: _VersionsByValue) -> None:
    valid[fact.normalized_value].remove(fact)
    if not valid[fact.normalized_value]:
        del valid[fact.normalized_value]


def _list_conflict_candidates(fact: Fact, valid: _VersionsByValue) -> list[Fact]:
    """Return the `valid` versions that `fact` could repeat or invalidate."""
    subjects = get_affected_values([fact]) or valid
    candidates = (old for subject in subjects for old in valid.get(subject, ()))
    return sorted(candidates, key=lambda old: (old.confirmed, get_fact_order(old)))


def _is_repeat(new: Fact, old: Fact) -> bool:
    is_covered = old.expires_at in (None, new.expires_at)
    is_more_trusted = (new.confirmed and not old.confirmed) or (old.adopted and not new.adopted)
    if old.author and not new.author:
        return False  # An operator's fact must not depend on one that members can invalidate.
    if new.since and new.since != old.since:
        return False
    return new.claim_key == old.claim_key and is_covered and not (is_more_trusted or new.moved)


def _should_invalidate(new: Fact, old: Fact) -> bool:
    if old.confirmed and not new.confirmed:
        return False
    if new.author and new.author != old.author and (not old.author or old.is_about_author):
        # A member cannot invalidate an operator's fact, or another member's fact about themselves.
        return False
    if new.item_id:
        return True
    is_named = new.negative or normalize_name(new.retracts) == old.normalized_value
    if normalize_name(new.applies_to) != normalize_name(old.applies_to) and not is_named:
        return False  # Instructions for different tasks do not conflict.
    if new.normalized_value == old.normalized_value and not (
        new.adopted and new.negative and not old.adopted
    ):
        return True
    if new.adopted and not old.adopted:
        return False
    if new.expires_at and not old.expires_at:
        return False  # A temporary value does not invalidate a permanent one.
    if normalize_name(new.retracts) == old.normalized_value:
        return not old.negative
    has_same_source = new.source and new.source == old.source
    return not (new.many or new.negative or has_same_source)
