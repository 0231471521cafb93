"""Shows commitments: those that are due in every context, and all open ones on request."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime, timedelta

from recall_agent.memory.facts.commitments import get_due_timestamp, is_due_in, list_commitments
from recall_agent.memory.facts.periods import Period, localize_time
from recall_agent.memory.records import USER, Fact
from recall_agent.memory.records.base import Partition
from recall_agent.memory.records.facts import ITEM_TIME_FIELD, CommitmentStatus
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.repository.item_queries import build_open_commitment_filter
from recall_agent.memory.retrieval.candidates import Candidate, Recall, select_standouts
from recall_agent.memory.retrieval.context import MAX_SHORT_FIELD_TOKENS
from recall_agent.memory.retrieval.matching import CollectionSearch, NamedQuery
from recall_agent.memory.retrieval.sections import Section, render_sections
from recall_agent.storage.protocol import Query
from recall_agent.text.formatting import format_count
from recall_agent.text.token_count import truncate_text

DUE_HEADING, OPEN_HEADING = "# Due", "# Open commitments"
DUE_SOON = timedelta(days=3)
MAX_DUE_TOKENS, DUE_FETCH_LIMIT = 200, 24
# A query that matches this many commitments is about the list, and not about one of them.
MIN_MATCHES_FOR_LIST = 2
MAX_CLOSED = 2


def build_due_queries(search: CollectionSearch, now: datetime) -> list[NamedQuery]:
    is_applicable = search.is_primary and "fact" in search.scope.selected_kinds
    if not (is_applicable and search.may_have(Partition.FACT)):
        return []
    conditions = build_open_commitment_filter(_get_due_period(now).timestamp_bounds[1])
    conditions += search.scope.filters
    return [("due", Query(conditions, DUE_FETCH_LIMIT, order_by=ITEM_TIME_FIELD))]


def build_due_section(search: CollectionSearch, now: datetime, max_tokens: int) -> Section:
    """List what is overdue or due soon, nearest to `now` first, so that old items go first."""
    facts = [Fact.model_validate(point.payload) for point in search.results["due"]]
    if len(facts) == DUE_FETCH_LIMIT:
        facts = list_commitments(search.repository, "open", (now + DUE_SOON).date(), now.tzinfo)
    due = [
        fact
        for fact in facts
        if fact.confirmed and is_due_in(fact, _get_due_period(now))
        # An appointment, which expires, is never overdue.
        if not fact.expires_at or is_due_in(fact, Period(now.date(), time_zone=now.tzinfo))
    ]
    due.sort(key=lambda fact: (abs(get_due_timestamp(fact) - now.timestamp()), fact.id))
    budget = min(max_tokens, MAX_DUE_TOKENS)
    return Section(DUE_HEADING, _build_candidates(due, now), budget, "due commitment")


def is_about_commitments(candidates: Sequence[Candidate]) -> bool:
    matches = (c for c in candidates if c.payload.get("commitment_status") and not c.space)
    return sum(1 for _ in matches) >= MIN_MATCHES_FOR_LIST


def drop_closed_commitments(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Drop the closed commitments, which accumulate, unless few match or one stands out."""
    closed = [c for c in candidates if c.payload.get("commitment_status") not in (None, "open")]
    dropped = {c.id for c in closed} - {c.id for c in select_standouts(closed, MAX_CLOSED)}
    return [candidate for candidate in candidates if candidate.id not in dropped]


def build_open_section(repository: RecordRepository, now: datetime, max_tokens: int) -> Section:
    candidates = _build_candidates(list_commitments(repository, "open"), now)
    return Section(OPEN_HEADING, candidates, max_tokens, "open commitment")


def render_commitments(
    repository: RecordRepository,
    status: CommitmentStatus,
    due_before: date | None,
    now: datetime,
    max_tokens: int,
) -> Recall:
    facts = list_commitments(repository, status, due_before, now.tzinfo)
    heading = f"# {status.capitalize()} commitments"
    section = Section(heading, _build_candidates(facts, now), max_tokens, "commitment")
    result = render_sections([section], max_tokens, now.tzinfo)
    return result if facts else Recall(text=f"No {status} commitment is recorded.")


def _get_due_period(now: datetime) -> Period:
    return Period(until=(now + DUE_SOON).date(), time_zone=now.tzinfo)


def _build_candidates(facts: Iterable[Fact], now: datetime) -> list[Candidate]:
    return [Candidate(f.id, f.to_payload(), line=_format_commitment(f, now)) for f in facts]


def _format_commitment(fact: Fact, now: datetime) -> str:
    line = truncate_text(fact.value, MAX_SHORT_FIELD_TOKENS)
    line = line if fact.entity == USER else f"{fact.entity}: {line}"
    if not fact.due_at:
        return line
    due_at = localize_time(fact.due_at, fact.all_day, now.tzinfo)
    line += f": due {due_at:%a %Y-%m-%d}" + f" {due_at:%H:%M}" * (not fact.all_day)
    days_left = (due_at.date() - now.date()).days
    if fact.is_open_commitment and days_left < 0:
        return f"{line}, overdue by {format_count('day', -days_left)}"
    return line + {0: ", today", 1: ", tomorrow"}.get(days_left, "")
