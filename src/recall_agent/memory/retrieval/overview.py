"""Computes an overview of a user from their current facts, series and open commitments."""

from datetime import datetime

from recall_agent.memory.facts.versions import reconcile_pending
from recall_agent.memory.records import USER, get_current_time
from recall_agent.memory.records.base import Partition
from recall_agent.memory.records.facts import COMMITMENT, FACT_PARTITIONS
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.repository.reader import build_validity_filter
from recall_agent.memory.retrieval.candidates import Candidate, Recall
from recall_agent.memory.retrieval.commitments import build_open_section
from recall_agent.memory.retrieval.context import MIN_LINE_TOKENS
from recall_agent.memory.retrieval.sections import Section, render_sections
from recall_agent.memory.retrieval.series import build_series_section
from recall_agent.storage.protocol import Filter, NoneOf, Query, match_any

OVERVIEW_HEADING = "# Current facts"
# The most that the series, or the commitments, can take of the budget. Facts get the rest.
SECTION_SHARE = 0.25


def render_overview(repository: RecordRepository, now: datetime, max_tokens: int) -> Recall:
    return render_sections(
        build_overview_sections(repository, now, max_tokens), max_tokens, now.tzinfo
    )


def build_overview_sections(
    repository: RecordRepository, now: datetime, max_tokens: int
) -> list[Section]:
    reconcile_pending(repository)
    share = int(SECTION_SHARE * max_tokens)
    return [
        build_open_section(repository, now, share),
        build_series_section(repository, now.tzinfo, share),
        _build_fact_section(repository, max_tokens),
    ]


def _build_fact_section(repository: RecordRepository, max_tokens: int) -> Section:
    """Order the facts about the user before those about others, each by importance."""
    valid = build_validity_filter(get_current_time(), (*FACT_PARTITIONS, Partition.PROCEDURE))
    conditions: Filter = [*valid, NoneOf("type", [COMMITMENT])]
    limit = max_tokens // MIN_LINE_TOKENS + 1
    filters = [[*conditions, match_any("entities", USER)], conditions]
    results = repository.query([Query(f, limit, order_by="importance") for f in filters])
    facts = [*{id: Candidate(id, p) for points in results for id, p, _ in points}.values()]
    facts.sort(key=lambda f: (f.payload["entity"] != USER, -f.payload["importance"], -f.time, f.id))
    for fact in facts:
        fact.add_signal("asked for", 1)
    total = repository.collection.count(conditions) if len(results[1]) == limit else len(facts)
    return Section(OVERVIEW_HEADING, facts, max_tokens, "fact", total - len(facts))
