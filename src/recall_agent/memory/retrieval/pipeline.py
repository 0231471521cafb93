"""The stages of retrieval, over a user's memory and any spaces, in two round trips to each."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from recall_agent.memory.facts.versions import reconcile_pending
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.repository.queries import UNRECONCILED
from recall_agent.memory.retrieval.candidates import (
    IS_RETRIEVABLE,
    PARTITIONS_BY_KIND,
    Candidate,
    RetrievalScope,
)
from recall_agent.memory.retrieval.diversification import diversify_candidates
from recall_agent.memory.retrieval.episodes import (
    build_episode_queries,
    build_thread_summary_queries,
    score_episodes,
    score_thread_summaries,
)
from recall_agent.memory.retrieval.facts import build_fact_queries, build_link_query, score_facts
from recall_agent.memory.retrieval.matching import CollectionSearch, NamedQuery
from recall_agent.memory.retrieval.outdated import (
    annotate_outdated_passages,
    build_invalidated_query,
    build_related_fact_queries,
)
from recall_agent.memory.retrieval.passages import (
    build_document_queries,
    build_neighbour_query,
    build_passage_queries,
    find_speakers,
    score_documents,
    score_passages,
)
from recall_agent.memory.retrieval.query import AnalyzedQuery
from recall_agent.memory.retrieval.ranking_config import RANKING_CONFIG
from recall_agent.storage.process_local import ProcessLocal
from recall_agent.storage.protocol import Query
from recall_agent.telemetry import trace_stage

QueryBuilder = Callable[[CollectionSearch], list[NamedQuery]]

QUERY_BUILDERS: dict[str, QueryBuilder] = {
    "message": build_passage_queries,
    "document": build_document_queries,
    "fact": build_fact_queries,
    "episode": build_episode_queries,
    "bookmark": build_thread_summary_queries,
}
SCORERS: dict[str, Callable[[CollectionSearch], list[Candidate]]] = {
    "message": score_passages,
    "document": score_documents,
    "fact": score_facts,
    "episode": score_episodes,
    "bookmark": score_thread_summaries,
}
MIN_SPACE_LIMIT = 8
TOKENS_PER_CANDIDATE = 20
MIN_CANDIDATES, MAX_CANDIDATES = 50, 400
SPEAKER_CACHE_SIZE, MAX_KNOWN_SPEAKERS = 1_024, 64

_executor = ProcessLocal(lambda: ThreadPoolExecutor(32, "recall"))
_known_speakers: OrderedDict[tuple[str, ...], set[str]] = OrderedDict()


def get_candidate_limit(max_tokens: int, scope: RetrievalScope) -> int:
    limit = max(max_tokens // TOKENS_PER_CANDIDATE, MIN_CANDIDATES) + len(scope.skip)
    return min(limit, MAX_CANDIDATES)


def fetch_candidates(
    repositories: Sequence[RecordRepository],
    query: AnalyzedQuery,
    scope: RetrievalScope,
    limit: int,
    extra_builders: Sequence[QueryBuilder] = (),
) -> list[CollectionSearch]:
    """Run the first round trip: the dense, sparse and date queries for each kind of record.

    Args:
        repositories: The user's own, then the spaces, which share another `limit`.
        query: The analyzed query.
        scope: The records that may be returned.
        limit: The approximate number of records that each query fetches.
        extra_builders: Add queries to the round trip. Their points are in each search's `results`.
    """
    key = tuple(repository.key for repository in repositories)

    def fetch_all(resolved: AnalyzedQuery) -> list[CollectionSearch]:
        searches = _build_searches(repositories, resolved, scope, limit)
        _ = resolved.dense_vector  # Embed once, before any thread starts.
        with trace_stage("retrieval.fetch_candidates"):
            _run_for_each(searches, lambda search: _fetch_collection(search, extra_builders))
        return searches

    # A query that names a speaker is rewritten before it is embedded, but only results tell who
    # the speakers are. Assume those of earlier results, and fetch again if that was wrong.
    assumed_speakers = (
        _known_speakers.get(key, set()) if "message" in scope.selected_kinds else set()
    )
    searches = fetch_all(query.resolve_speakers(assumed_speakers))
    speakers = find_speakers(point for search in searches for point in search.results["message"])
    absent_speakers = searches[0].query.speakers - speakers
    is_confirmed = speakers <= assumed_speakers and not absent_speakers
    if is_confirmed or "message" not in searches[0].selected_kinds:
        return searches
    known_speakers = (assumed_speakers - absent_speakers) | speakers
    _known_speakers[key] = known_speakers if len(known_speakers) <= MAX_KNOWN_SPEAKERS else speakers
    if len(_known_speakers) > SPEAKER_CACHE_SIZE:
        _known_speakers.popitem(last=False)
    resolved = query.resolve_speakers(speakers)
    return searches if resolved.speakers == searches[0].query.speakers else fetch_all(resolved)


def _build_searches(
    repositories: Sequence[RecordRepository],
    query: AnalyzedQuery,
    scope: RetrievalScope,
    limit: int,
) -> list[CollectionSearch]:
    primary, *spaces = repositories
    searches = [CollectionSearch(primary, query, scope, RANKING_CONFIG, limit, is_primary=True)]
    for space in spaces:
        space_scope = replace(scope, thread=None, skip=())
        space_limit = max(limit // len(repositories), MIN_SPACE_LIMIT)
        searches.append(
            CollectionSearch(
                space, query, space_scope, RANKING_CONFIG, space_limit, is_primary=False
            )
        )
    return searches


def _fetch_collection(search: CollectionSearch, extra_builders: Sequence[QueryBuilder]) -> None:
    builders = [*(QUERY_BUILDERS[kind] for kind in search.kinds), *extra_builders]
    queries = [query for build_queries in builders for query in build_queries(search)]
    if "message" in search.kinds:
        queries.append(build_invalidated_query(search))
    pending_limit = int(search.may_have(*UNRECONCILED.values))
    search.run_queries([*queries, ("unreconciled", Query([UNRECONCILED], pending_limit))])
    if search.results["unreconciled"]:
        reconcile_pending(search.repository)
        search.results.clear()
        search.run_queries(queries)


def rank_candidates(searches: Sequence[CollectionSearch]) -> list[Candidate]:
    """Expand, score and diversify the results of `fetch_candidates`, and sort them for packing."""
    with trace_stage("retrieval.expand_candidates"):
        _run_for_each(searches, expand_candidates)
    with trace_stage("retrieval.score_candidates"):
        candidates = [candidate for search in searches for candidate in score_candidates(search)]
    with trace_stage("retrieval.diversify_candidates"):
        return diversify_candidates(candidates, searches[0].config)


def expand_candidates(search: CollectionSearch) -> None:
    """Run the second round trip: missing dense scores, neighbouring passages and linked facts."""
    queries = [search.build_dense_score_query()]
    if search.results["message"]:
        queries += [build_neighbour_query(search), *build_related_fact_queries(search)]
    if search.results["fact"]:
        queries.append(build_link_query(search))
    known_ids = {point.id for point in search.results["fact"]}
    search.run_queries(queries)
    # A second hop needs a round trip of its own only if the first trip missed the edge to it.
    if any(p.payload["value_type"] for p in search.results["fact"] if p.id not in known_ids):
        search.run_queries([build_link_query(search, edges_only=True)])


def score_candidates(search: CollectionSearch) -> list[Candidate]:
    """Score the fetched records, and return those that reach the score threshold."""
    by_kind = {kind: SCORERS[kind](search) for kind in search.kinds}
    # A successor may also match by itself. Its better score counts.
    for successor in annotate_outdated_passages(search, by_kind.get("message", [])):
        same = [fact for fact in by_kind["fact"] if fact.id == successor.id]
        others = [fact for fact in by_kind["fact"] if fact.id != successor.id]
        by_kind["fact"] = [*others, max([successor, *same], key=lambda fact: fact.score)]
    return [candidate for candidates in by_kind.values() for candidate in candidates]


def _run_for_each(
    searches: Sequence[CollectionSearch], operation: Callable[[CollectionSearch], None]
) -> None:
    # Server requests can overlap. Embedded Qdrant holds the GIL, so threads gain nothing.
    is_concurrent = len(searches) > 1 and searches[0].repository.settings.qdrant_url
    list((_executor.get().map if is_concurrent else map)(operation, searches))


def has_fetched_records(search: CollectionSearch) -> bool:
    """Return whether `search` fetched a retrievable record that is not in the prompt."""
    points = (point for name in [*PARTITIONS_BY_KIND, "profile"] for point in search.results[name])
    return not all(search.scope.is_in_prompt(point.payload) for point in points)


def has_retrievable_records(repository: RecordRepository, scope: RetrievalScope) -> bool:
    [points] = repository.query([Query([IS_RETRIEVABLE], len(scope.skip) + 1)])
    return len(points) > len(scope.skip) or not all(scope.is_in_prompt(p.payload) for p in points)
