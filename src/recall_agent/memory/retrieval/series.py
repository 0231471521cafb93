"""Shows computed totals for the series of events that a query matches, in place of a sample."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache

import numpy as np

from recall_agent.memory.facts.events import (
    EventAggregate,
    EventBatch,
    GroupBy,
    aggregate_events,
    format_aggregate,
    group_events,
    load_events,
)
from recall_agent.memory.facts.periods import Period
from recall_agent.memory.records import ensure_timezone, get_current_time
from recall_agent.memory.records.base import Partition
from recall_agent.memory.records.facts import list_key_prefixes
from recall_agent.memory.repository import PAGE_SIZE, RecordRepository
from recall_agent.memory.repository.reader import build_validity_filter
from recall_agent.memory.retrieval.candidates import (
    Candidate,
    Recall,
    RetrievalScope,
    select_standouts,
    sort_by_score,
)
from recall_agent.memory.retrieval.context import convert_time
from recall_agent.memory.retrieval.matching import CollectionSearch, NamedQuery
from recall_agent.memory.retrieval.sections import Section, render_sections
from recall_agent.storage.protocol import Query
from recall_agent.text.analyzer import extract_terms
from recall_agent.text.formatting import SHORT_ID_LENGTH, format_count

TOTALS_HEADING, EVENTS_HEADING = "# Totals, computed from all recorded events", "# Events"
EVENT_FETCH_LIMIT = 16
EVENT_THRESHOLD, MAX_DEFICIT_TO_BEST = 0.3, 0.15
MAX_ROOTS, MAX_SERIES, MAX_DATE_RANGES = 2, 4, 2
MAX_LISTED = 5
MAX_LISTED_IDS = 8

_list_prefixes = lru_cache(maxsize=1_024)(list_key_prefixes)


def build_event_queries(search: CollectionSearch) -> list[NamedQuery]:
    if not ("fact" in search.selected_kinds and search.may_have(Partition.EVENT)):
        return []
    valid = build_validity_filter(get_current_time(), [Partition.EVENT])
    return [
        ("event", Query([*valid, *search.scope.filters], EVENT_FETCH_LIMIT, vector))
        for vector in (search.query.dense_vector, search.query.sparse_vector)
    ]


def build_event_sections(
    searches: Sequence[CollectionSearch], time_zone: tzinfo | None, max_tokens: int
) -> list[Section]:
    """Return the totals of the matching series, and the few events that are worth a line each."""
    totals: list[Candidate] = []
    listed: list[Candidate] = []
    for search in (search for search in searches if search.results["event"]):
        matches = search.match_points(search.results["event"])
        events = sort_by_score(search.select_matches(matches, np.isfinite(matches.score)))
        threshold = max(EVENT_THRESHOLD, events[0].score - MAX_DEFICIT_TO_BEST)
        if matched := [event for event in events if event.score >= threshold]:
            totals += _build_totals(search, matched, time_zone)
            keys = {event.payload["key"] for event in matched}
            siblings = (event for event in events if event.payload["key"] in keys)
            listed += [e for e in select_standouts(siblings, MAX_LISTED) if e.score >= threshold]
    return [
        Section(TOTALS_HEADING, totals, max_tokens, "total"),
        Section(EVENTS_HEADING, listed, max_tokens // 2, "event"),
    ]


def build_series_section(
    repository: RecordRepository, time_zone: tzinfo | None, max_tokens: int
) -> Section:
    """Return one line for each series, longest first."""
    aggregates = aggregate_events(repository, None, Period(time_zone=time_zone), "key")
    lines = [
        _build_candidate(aggregate, str(aggregate.group), repository.space)
        for aggregate in sorted(aggregates, key=lambda aggregate: -aggregate.count)
    ]
    return Section(TOTALS_HEADING, lines, max_tokens, "total")


def render_aggregates(
    repository: RecordRepository,
    spaces: Sequence[RecordRepository],
    key: str | None,
    period: Period,
    group_by: GroupBy | None,
    scope: RetrievalScope,
    max_tokens: int,
) -> Recall:
    """Render `aggregate_events` for a model. If `key` matches nothing, list the series instead."""
    lines = [
        _build_candidate(aggregate, _format_group(aggregate, key, group_by), source.space)
        for source in (repository, *spaces)
        for aggregate in aggregate_events(source, key, period, group_by)
    ]
    # A model can list a long series with `search_memory`, but needs no call for a short one.
    if sum(len(line.fact_ids) for line in lines) <= MAX_LISTED_IDS:
        lines = [replace(line, line=line.line + _format_earlier_ids(line)) for line in lines]
    notices = [*_list_pending_notice(repository, scope)]
    section = Section(TOTALS_HEADING, lines, max_tokens, "group")
    if not lines:
        notices.insert(0, "No recorded event matches.")
        section = build_series_section(repository, period.time_zone, max_tokens)
    result = render_sections([section], max_tokens, period.time_zone)
    return result.model_copy(update={"text": "\n".join([*notices, result.text]).strip()})


def _build_totals(
    search: CollectionSearch, matched: Sequence[Candidate], time_zone: tzinfo | None
) -> list[Candidate]:
    """Return the totals of the series that the query names, or else of those of `matched`."""
    paths = [_list_prefixes(event.payload["key"]) for event in matched]
    members: dict[str, list[EventBatch]] = {}
    for root in [*dict.fromkeys(path[0] for path in paths)][:MAX_ROOTS]:
        for batch in load_events(search.repository, root, Period(time_zone=time_zone)):
            for prefix in _list_prefixes(batch.attributes.key):
                members.setdefault(prefix, []).append(batch)
    terms = search.query.terms.keys()
    named = [prefix for prefix in members if terms & extract_terms(prefix.rpartition("_")[2])]
    # "My food expenses" names a series and its root, and means the series.
    named = [a for a in named if "_" in a or not any(b.startswith(f"{a}_") for b in named)]
    prefixes = named or [prefix for path in paths for prefix in path if prefix in members]
    # Of the prefixes that have the same events, the longest is the most informative.
    distinct = {(members[p][0].ids[0], len(members[p])): p for p in prefixes}.values()
    series = [prefix for prefix in distinct if sum(len(b.ids) for b in members[prefix]) > 1]
    periods = [*_list_named_periods(search, time_zone), Period()]
    lines = [
        line
        for period in periods
        for prefix in series[:MAX_SERIES]
        for line in _build_period_lines(members[prefix], prefix, period, search.repository.space)
    ]
    if lines and search.is_primary:
        lines[0].notes = (*_list_pending_notice(search.repository, search.scope),)
    return lines


def _list_named_periods(search: CollectionSearch, time_zone: tzinfo | None) -> Iterator[Period]:
    """Yield the periods of the scope and the query, as dates in `time_zone`."""
    if search.scope.since or search.scope.until:
        bounds = search.scope.since, search.scope.until
        since, until = (b and convert_time(ensure_timezone(b), time_zone).date() for b in bounds)
        yield Period(since, until)
    for timestamps in search.query.date_ranges[:MAX_DATE_RANGES]:
        start, end = (datetime.fromtimestamp(t, time_zone or UTC) for t in timestamps)
        yield Period(start.date(), (end - timedelta(seconds=1)).date())


def _build_period_lines(
    batches: Sequence[EventBatch], prefix: str, period: Period, space: str | None
) -> list[Candidate]:
    bounds = {"from": period.since, "until": period.until}
    name = "_".join(batches[-1].attributes.key.split("_")[: prefix.count("_") + 1])
    label = " ".join([name, *(f"{word} {day:%Y-%m-%d}" for word, day in bounds.items() if day)])
    in_period = (batch for batch in batches if period.contains(batch.day, all_day=True))
    return [_build_candidate(total, label, space) for total in group_events(in_period, None)]


def _build_candidate(aggregate: EventAggregate, label: str, space: str | None) -> Candidate:
    """Return a computed line. It has the id of its latest event, which links it for deletion."""
    payload = {
        "kind": "fact",
        "at": f"{aggregate.last_date}T00:00:00Z",
        "adopted": aggregate.from_outside,
    }
    id = (aggregate.fact_ids or aggregate.unconfirmed_ids)[-1]
    line = format_aggregate(aggregate, label)
    return Candidate(id, payload, space, line=line, fact_ids=aggregate.fact_ids)


def _format_group(aggregate: EventAggregate, key: str | None, group_by: GroupBy | None) -> str:
    return f"week of {aggregate.group}" if group_by == "week" else str(aggregate.group or key)


def _format_earlier_ids(line: Candidate) -> str:
    return "".join(f" [{id[:SHORT_ID_LENGTH]}]" for id in line.fact_ids[:-1])


def _list_pending_notice(repository: RecordRepository, scope: RetrievalScope) -> Iterable[str]:
    """Say how many messages await extraction, except those that the model can see itself."""
    if not (count := repository.count_unprocessed_passages()):
        return []
    newest = repository.find_newest_pending_passages(PAGE_SIZE) if scope.skip else []
    count -= sum(scope.is_in_prompt(passage.to_payload()) for passage in newest)
    return [f"may be incomplete: {format_count('message', count)} still pending"] if count else []
