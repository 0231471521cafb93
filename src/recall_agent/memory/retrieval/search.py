"""Paginated explicit search: by query, by filter, or around a record."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, tzinfo

from recall_agent.errors import NotFoundError
from recall_agent.memory.facts.entity_resolution import resolve_entity
from recall_agent.memory.facts.versions import reconcile_pending
from recall_agent.memory.records import MAX_TIMESTAMP, Fact, get_current_time
from recall_agent.memory.records.base import GROUP_KEY_FIELD, PARTITION_FIELD, Partition
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.retrieval.candidates import (
    IS_RETRIEVABLE,
    Candidate,
    Recall,
    RetrievalScope,
    sort_for_packing,
)
from recall_agent.memory.retrieval.context import MIN_LINE_TOKENS, ContextBuilder, format_line
from recall_agent.memory.retrieval.pipeline import (
    fetch_candidates,
    get_candidate_limit,
    has_retrievable_records,
    rank_candidates,
)
from recall_agent.memory.retrieval.query import AnalyzedQuery, analyze_query
from recall_agent.storage.protocol import (
    Filter,
    HasId,
    Query,
    Range,
    ScoredPoint,
    match_any,
    scan_points,
)
from recall_agent.storage.reranker import score_relevance
from recall_agent.text.formatting import SHORT_ID_LENGTH
from recall_agent.text.token_count import count_tokens

# The candidate limit after the first page. It is constant, so that pages never overlap.
DEEP_CANDIDATE_LIMIT = 200
MAX_LEADING_EVENTS = 10
AROUND_WINDOW = 100
RERANK_COUNT, RERANKER_WEIGHT = 30, 0.04

_NEXT_PAGE_FOOTER = "({}{:,} more: ask for page {})"
_LOWER_BOUND = "at least "
_ID_PREFIX = re.compile(rf"[0-9a-f]{{{SHORT_ID_LENGTH}}}[0-9a-f-]*")


def search_records(
    repository: RecordRepository,
    spaces: Sequence[RecordRepository],
    query: str,
    scope: RetrievalScope,
    *,
    around: str | None,
    page: int,
    max_tokens: int,
    at: datetime | None,
) -> Recall:
    scope = replace(scope, entity=scope.entity and resolve_entity(repository, scope.entity))
    repositories, unfetched_count = [repository, *spaces], 0
    if around:
        candidates = _load_record_with_neighbours(repositories, around)
    elif query.strip():
        analyzed = analyze_query(repository, query, (), at)
        # An explicit search always targets memory, even if it looks like general knowledge.
        analyzed = replace(analyzed, cues=analyzed.cues._replace(general=False, statement=False))
        candidates = _rank_pages(repositories, analyzed, scope, page, max_tokens)
    elif scope.as_of:
        candidates = _filter_valid(_scan_facts(repositories, scope), scope)
    else:
        limit = page * max_tokens // MIN_LINE_TOKENS + 1
        candidates, unfetched_count = _list_records(repositories, scope, limit)
    context, remaining_count = _build_page(candidates, page, max_tokens, at.tzinfo if at else None)
    more = remaining_count + unfetched_count
    qualifier = _LOWER_BOUND if query.strip() and not around else ""
    context.footer = _NEXT_PAGE_FOOTER.format(qualifier, more, page + 1) if more else ""
    return Recall(
        text=context.render(),
        items=context.build_items(),
        more=more,
        knows_user=any(c.space == repository.space for c in candidates)
        or has_retrievable_records(repository, scope),
    )


def _rank_pages(
    repositories: Sequence[RecordRepository],
    query: AnalyzedQuery,
    scope: RetrievalScope,
    page: int,
    max_tokens: int,
) -> list[Candidate]:
    """Rank as many candidates as a recall for the first page, and more only for a later one."""

    def rank(limit: int) -> list[Candidate]:
        candidates = rank_candidates(fetch_candidates(repositories, query, scope, limit))
        candidates = _filter_valid(candidates, scope)
        return _defer_events(_rerank_candidates(repositories[0], query.text, candidates))

    limit = get_candidate_limit(max_tokens, scope)
    # With `as_of`, any number of the fetched facts may turn out not to be valid yet.
    if scope.as_of or limit >= DEEP_CANDIDATE_LIMIT:
        return rank(max(limit, DEEP_CANDIDATE_LIMIT))
    candidates = rank(limit)
    if page == 1:
        return candidates
    _, remaining_count = _build_page(candidates, 1, max_tokens, query.time_zone)
    # The first item that did not fit stays next, so that the first page ends where it did.
    head = candidates[: len(candidates) - remaining_count + 1]
    deep = rank(DEEP_CANDIDATE_LIMIT) if remaining_count else []
    by_key = {candidate.record_key: candidate for candidate in head}
    for candidate in [*deep, *candidates]:
        by_key.setdefault(candidate.record_key, candidate)
    return list(by_key.values())


def _filter_valid(candidates: list[Candidate], scope: RetrievalScope) -> list[Candidate]:
    if not scope.as_of:
        return candidates
    return [fact for fact in candidates if Fact(**fact.payload).is_valid_at(scope.as_of)]


def _defer_events(ranked: Sequence[Candidate]) -> list[Candidate]:
    """Move all but the best few events behind the other results, which they would displace."""
    events = [c for c in ranked if c.payload[PARTITION_FIELD] == Partition.EVENT]
    deferred = {event.record_key: event for event in events[MAX_LEADING_EVENTS:]}
    return [*(c for c in ranked if c.record_key not in deferred), *deferred.values()]


def _rerank_candidates(
    repository: RecordRepository, query: str, candidates: list[Candidate]
) -> list[Candidate]:
    """Add the reranker's score to the top `candidates`. That score alone ranks worse."""
    if not (model_name := repository.settings.reranker) or not candidates:
        return candidates
    top = candidates[:RERANK_COUNT]
    scores = score_relevance(model_name, query, [format_line(candidate) for candidate in top])
    for candidate, score in zip(top, scores, strict=True):
        candidate.add_signal("reranker", RERANKER_WEIGHT * (score - min(scores)))
    return sort_for_packing(candidates)


def _build_page(
    candidates: Sequence[Candidate], page: int, max_tokens: int, time_zone: tzinfo | None
) -> tuple[ContextBuilder, int]:
    """Return the context for `page`, and the number of candidates after it."""
    budget, offset = (
        max_tokens - count_tokens(_NEXT_PAGE_FOOTER.format(_LOWER_BOUND, 10**4, 1_000) + "\n"),
        0,
    )
    for _ in range(page):
        context = ContextBuilder("memory", budget, time_zone, with_ids=True)
        # Truncate a line that exceeds a page, or pagination would never advance past it.
        while offset < len(candidates) and context.add(
            candidates[offset], truncate=not context.included
        ):
            offset += 1
    return context, len(candidates) - offset


def _list_records(
    repositories: Sequence[RecordRepository], scope: RetrievalScope, limit: int
) -> tuple[list[Candidate], int]:
    """Return up to `limit` records, by kind and newest first, and the number of the rest."""
    candidates: list[Candidate] = []
    total = 0
    for repository in repositories:
        reconcile_pending(repository)
    for kind in scope.selected_kinds:
        conditions = scope.build_filter(kind)
        count = sum(repository.collection.count(conditions) for repository in repositories)
        total += count
        if (fetch_count := min(limit - len(candidates), count)) > 0:
            newest = (c for r in repositories for c in _load_newest(r, conditions, fetch_count))
            candidates += sorted(newest, key=_get_listing_order)[:fetch_count]
    return candidates, max(total - len(candidates), 0)


def _scan_facts(repositories: Sequence[RecordRepository], scope: RetrievalScope) -> list[Candidate]:
    candidates = []
    for repository in repositories:
        reconcile_pending(repository)
        points = scan_points(repository.collection, scope.build_filter("fact"))
        candidates += [Candidate(id, payload, repository.space) for id, payload, _ in points]
    return sorted(candidates, key=_get_listing_order)


def _load_newest(repository: RecordRepository, conditions: Filter, limit: int) -> list[Candidate]:
    [points] = repository.query([Query(conditions, limit, order_by="time")])
    if len(points) == limit:
        # Ties have no stable order, so load every record that shares the last timestamp.
        since = Range("time", above=points[-1].payload["time"] - 0.001)
        points = list(scan_points(repository.collection, [*conditions, since]))
    return [Candidate(id, payload, repository.space) for id, payload, _ in points]


def _get_listing_order(candidate: Candidate) -> tuple[float, int, str]:
    """Return a key that sorts newest first, but a document's passages in reading order."""
    position = candidate.payload.get("position", 0)
    return -candidate.time, position if candidate.kind == "document" else -position, candidate.id


def _load_record_with_neighbours(
    repositories: Sequence[RecordRepository], short_id: str
) -> list[Candidate]:
    """Load the record `short_id`, then its source thread or document, nearest passage first."""
    id = short_id.strip("[] ").lower()
    for repository in repositories if _ID_PREFIX.fullmatch(id) else ():
        ids = [
            full_id
            for full_id in repository.collection.find_ids_by_prefix(id[:SHORT_ID_LENGTH])
            if full_id.startswith(id)
        ]
        for point in repository.query([Query([HasId(ids), IS_RETRIEVABLE], 1)])[0]:
            if point.payload.get("until", MAX_TIMESTAMP) > get_current_time().timestamp():
                points = [point, *_load_neighbour_passages(repository, point)]
                payloads = {id: payload for id, payload, _ in points}
                return [Candidate(id, p, repository.space) for id, p in payloads.items()]
    raise NotFoundError(f"No memory has the id {repositories[0].sanitize_text(short_id[:80])!r}.")


def _load_neighbour_passages(repository: RecordRepository, point: ScoredPoint) -> list[ScoredPoint]:
    payload = point.payload
    if payload["kind"] == "document":
        kind, parent = "document", match_any(GROUP_KEY_FIELD, payload["name"])
    elif payload["thread"] is not None:
        kind, parent = "message", match_any("thread", payload["thread"])
    else:
        return []
    conditions = [*RetrievalScope().build_filter(kind), parent]
    # A thread summary has no source passage, so its anchor is the end of its thread.
    is_summary = payload["kind"] == "bookmark"
    source = [] if is_summary else [HasId(payload.get("sources", [point.id])[:1])]
    [anchors] = repository.query([Query([*conditions, *source], 1, order_by="position")])
    if not anchors:
        return []
    anchor = anchors[0].payload["position"]
    window = Range("position", anchor - AROUND_WINDOW - 1, anchor + AROUND_WINDOW)
    passages = scan_points(repository.collection, [*conditions, window])
    # At equal distance, the later passage comes first.
    return sorted(passages, key=lambda passage: abs(passage.payload["position"] - anchor - 0.1))
