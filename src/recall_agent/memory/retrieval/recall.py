"""Assembles the profile and the context for one request, each within its token budget."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from operator import attrgetter

from recall_agent.errors import InputError
from recall_agent.memory.records import ensure_timezone, get_current_time
from recall_agent.memory.records.diagnostics import NearMiss
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.retrieval.candidates import (
    PARTITIONS_BY_KIND,
    Candidate,
    Recall,
    RetrievalScope,
)
from recall_agent.memory.retrieval.commitments import (
    build_due_queries,
    build_due_section,
    build_open_section,
    drop_closed_commitments,
    is_about_commitments,
)
from recall_agent.memory.retrieval.context import CONTEXT_RULES, ContextBuilder, pack_context
from recall_agent.memory.retrieval.diversification import drop_restated_passages
from recall_agent.memory.retrieval.facts import build_profile_queries, build_profile_section
from recall_agent.memory.retrieval.instructions import (
    build_instruction_queries,
    build_instruction_section,
    build_procedure_queries,
    build_procedure_section,
)
from recall_agent.memory.retrieval.matching import CollectionSearch
from recall_agent.memory.retrieval.overview import build_overview_sections
from recall_agent.memory.retrieval.pipeline import (
    QueryBuilder,
    fetch_candidates,
    get_candidate_limit,
    has_fetched_records,
    has_retrievable_records,
    rank_candidates,
)
from recall_agent.memory.retrieval.query import analyze_query
from recall_agent.memory.retrieval.sections import Section, add_sections
from recall_agent.memory.retrieval.series import build_event_queries, build_event_sections
from recall_agent.telemetry import trace_stage

# The most of the context's budget that one section can take from the ranked candidates.
PROCEDURE_SHARE, LIST_SHARE, TOTALS_SHARE = 0.6, 0.6, 0.4
MAX_NEAR_MISSES = 5


def retrieve_context(
    repository: RecordRepository,
    spaces: Sequence[RecordRepository],
    query: str,
    scope: RetrievalScope,
    *,
    max_tokens: int,
    profile_tokens: int,
    instruction_tokens: int,
    at: datetime | None,
    recent: Sequence[str],
) -> Recall:
    if not set(scope.kinds or ()) <= PARTITIONS_BY_KIND.keys():
        raise InputError(f"kinds must be a list drawn from {', '.join(PARTITIONS_BY_KIND)}.")
    with trace_stage("retrieval.analyze_query"):
        analyzed = analyze_query(repository, query, recent, at)
    now, time_zone = ensure_timezone(at or get_current_time()), analyzed.time_zone
    builders: list[QueryBuilder] = [build_profile_queries] if profile_tokens else []
    if instruction_tokens:
        builders.append(build_instruction_queries)
    if max_tokens:
        builders += [
            partial(build_due_queries, now=now),
            build_procedure_queries,
            build_event_queries,
        ]
    limit = get_candidate_limit(max_tokens, scope)
    searches = fetch_candidates([repository, *spaces], analyzed, scope, limit, builders)
    candidates = rank_candidates(searches)

    with trace_stage("retrieval.render_context"):
        profile = ContextBuilder("profile", profile_tokens + instruction_tokens, time_zone)
        fact_tokens = profile.remaining_tokens - instruction_tokens
        add_sections(
            profile,
            [
                build_profile_section(searches[0], fact_tokens),
                build_instruction_section(searches, instruction_tokens),
            ],
        )
        context = ContextBuilder("memory", max_tokens, time_zone)
        sections = _build_sections(searches, candidates, now, max_tokens)
        omitted_count = add_sections(context, sections, skipped=profile.record_keys)
        if any(search.results["fact"] for search in searches):
            candidates = drop_closed_commitments(candidates)
        if shown := profile.record_keys | context.record_keys:
            candidates = [c for c in candidates if c.record_key not in shown]
        candidates = drop_restated_passages(candidates, profile.included.values())
        context, omitted = pack_context(context, candidates)
        near_misses = sorted(omitted, key=attrgetter("score"), reverse=True)[:MAX_NEAR_MISSES]
        profile_text, text = profile.render(), context.render()
        blocks = [block for block in (profile_text, text) if block]
        return Recall(
            text=text,
            items=context.build_items(),
            more=omitted_count + context.omitted_counts["fact"],
            more_messages=context.omitted_counts["message"],
            near_misses=[NearMiss(id=c.id, score=round(c.score, 3)) for c in near_misses],
            profile=profile_text,
            profile_items=profile.build_items(),
            prompt="\n\n".join([CONTEXT_RULES, *blocks]) if blocks else "",
            knows_user=has_fetched_records(searches[0])
            or has_retrievable_records(repository, scope),
        )


def _build_sections(
    searches: Sequence[CollectionSearch],
    candidates: Sequence[Candidate],
    now: datetime,
    max_tokens: int,
) -> list[Section]:
    """Return the sections that precede the ranked `candidates`, most important first."""
    own = searches[0]
    sections = [
        build_procedure_section(searches, int(PROCEDURE_SHARE * max_tokens)),
        build_due_section(own, now, max_tokens // 2),
    ]
    is_unfiltered = "fact" in own.selected_kinds and not own.scope.filters
    if is_unfiltered and own.query.cues.about_user:
        return [*sections, *build_overview_sections(own.repository, now, max_tokens)]
    if is_unfiltered and is_about_commitments(candidates):
        sections.append(build_open_section(own.repository, now, int(LIST_SHARE * max_tokens)))
    share = int(TOTALS_SHARE * max_tokens)
    return [*sections, *build_event_sections(searches, own.query.time_zone, share)]
