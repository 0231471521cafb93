"""Adds, lists and closes commitments."""

from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from typing import Any

from recall_agent.errors import InputError
from recall_agent.memory.facts.normalization import build_fact, get_appointment_end, to_datetime
from recall_agent.memory.facts.operations import add_fact, correct_fact, list_facts
from recall_agent.memory.facts.periods import Period, localize_time
from recall_agent.memory.facts.reconciliation import get_fact_order
from recall_agent.memory.facts.versions import reconcile_pending
from recall_agent.memory.records import MAX_TIMESTAMP, USER, Fact
from recall_agent.memory.records.facts import COMMITMENT, CommitmentStatus
from recall_agent.memory.repository import RecordRepository

# A date is over when it has ended in this zone.
_LAST_TIME_ZONE = timezone(timedelta(hours=-12))


def add_commitment(
    repository: RecordRepository,
    /,
    value: str,
    *,
    due_at: date | None,
    key: str = "task",
    is_appointment: bool = False,
    **fields: Any,
) -> Fact:
    if is_appointment:
        if not due_at:
            raise InputError("An appointment needs `due_at`.")
        fields["expires_at"] = get_appointment_end(
            to_datetime(due_at, UTC if isinstance(due_at, datetime) else _LAST_TIME_ZONE)
        )
    commitment = build_fact(repository, USER, key, value, type=COMMITMENT, due_at=due_at, **fields)
    return add_fact(repository, commitment, "set directly")


def close_commitment(repository: RecordRepository, fact_id: str, status: CommitmentStatus) -> Fact:
    if not (fact := repository.get_one(Fact, fact_id)).commitment_status:
        raise InputError(f"fact_id must name a commitment, got a fact of type {fact.type!r}.")
    return correct_fact(repository, fact_id, None, f"marked as {status}", commitment_status=status)


def list_commitments(
    repository: RecordRepository,
    status: CommitmentStatus | None,
    due_before: date | None = None,
    time_zone: tzinfo | None = None,
) -> list[Fact]:
    """Return the commitments with `status`, or with any if None, earliest due first."""
    period = Period.build(None, due_before, time_zone)
    if status == "open":
        reconcile_pending(repository)
        facts = repository.find_open_commitments(min(period.timestamp_bounds[1], MAX_TIMESTAMP))
    else:
        facts = list_facts(repository, type=COMMITMENT)
    matches = (
        fact
        for fact in facts
        if fact.commitment_status and status in (None, fact.commitment_status)
        if fact.confirmed and not fact.negative and (not due_before or is_due_in(fact, period))
    )
    return sorted(matches, key=lambda fact: (get_due_timestamp(fact), get_fact_order(fact)))


def list_due_commitments(repository: RecordRepository, before: date) -> list[Fact]:
    """Return one user's due commitments. Unlink a user with no open ones from later searches."""
    if not (due := list_commitments(repository, "open", before)):
        repository.refresh_commitment_link()
    return due


def is_due_in(fact: Fact, period: Period) -> bool:
    time = fact.due_at and localize_time(fact.due_at, fact.all_day, period.time_zone)
    return time is not None and period.contains(time, fact.all_day)


def get_due_timestamp(fact: Fact) -> float:
    return fact.due_at.timestamp() if fact.due_at else MAX_TIMESTAMP
