"""Queries and scoring for episodes and thread summaries."""

import numpy as np

from recall_agent.memory.retrieval.candidates import Candidate, sort_by_score
from recall_agent.memory.retrieval.matching import CollectionSearch, Mask, Matches, NamedQuery
from recall_agent.storage.protocol import Filter, NoneOf, Query, Range, ScoredPoint

EPISODE_LIMIT = 10
MAX_SIMILAR_EPISODES = 3
# The fields of episodes and thread summaries that no message has.
INFORMATIVE_FIELDS = ("steps", "lesson", "feedback", "summary", "unfinished")


def build_episode_queries(search: CollectionSearch) -> list[NamedQuery]:
    conditions = search.scope.build_filter("episode")
    queries = [
        Query(conditions, EPISODE_LIMIT, search.query.sparse_vector),
        Query(conditions, EPISODE_LIMIT, search.query.dense_vector),
        *_build_date_queries(search, conditions),
    ]
    return [("episode", query) for query in queries]


def score_episodes(search: CollectionSearch) -> list[Candidate]:
    """Return the episodes in the query's date ranges, and the most similar ones."""
    matches, config = search.match_points(_list_informative(search, "episode")), search.config
    # The sparse score counts half, since unrelated tasks often share terms.
    is_similar = matches.dense + matches.sparse / 2 >= config.episode_score_threshold
    is_in_range = _match_dates(search, matches)
    in_range = search.select_matches(matches, is_in_range)
    similar = search.select_matches(matches, is_similar & ~is_in_range)
    for episode in in_range:
        episode.add_signal("date", config.episode_date_weight)
    for episode in in_range + similar:
        has_guidance = bool(episode.payload["lesson"] or episode.payload["feedback"])
        episode.add_signal("learned", config.episode_weight)
        episode.add_signal("importance", config.guidance_weight * has_guidance)
    return in_range + sort_by_score(similar)[:MAX_SIMILAR_EPISODES]


def build_thread_summary_queries(search: CollectionSearch) -> list[NamedQuery]:
    scope, conditions = search.scope, search.scope.build_filter("bookmark")
    is_resuming = search.is_primary and (scope.is_first_turn or search.query.cues.resume)
    sparse_limit = EPISODE_LIMIT if scope.is_explicit_search else 0
    other_threads = _exclude_current_thread(search, conditions)
    return [
        ("latest bookmark", Query(other_threads, int(is_resuming), order_by="time")),
        ("bookmark", Query(conditions, sparse_limit, search.query.sparse_vector)),
        *(("bookmark", query) for query in _build_date_queries(search, conditions)),
    ]


def score_thread_summaries(search: CollectionSearch) -> list[Candidate]:
    """Return the summaries that match, and the latest if it is asked for or has open steps."""
    config = search.config
    summaries = [
        Candidate(id, payload, search.repository.space).add_signal(
            "latest", config.latest_thread_weight
        )
        for id, payload, _ in _list_informative(search, "latest bookmark")
        if search.query.cues.resume or payload["unfinished"]
    ]
    latest_ids = {summary.id for summary in summaries}
    if points := [p for p in _list_informative(search, "bookmark") if p.id not in latest_ids]:
        matches = search.match_points(points)
        is_in_range = _match_dates(search, matches)
        for summary in search.select_matches(matches, is_in_range):
            summaries.append(summary.add_signal("date", config.episode_date_weight))
        is_similar = matches.score >= config.score_threshold
        summaries += search.select_matches(matches, is_similar & ~is_in_range)
    return summaries


def _list_informative(search: CollectionSearch, name: str) -> list[ScoredPoint]:
    """Return the results `name`. A recall omits those that only repeat a stored message."""
    return [
        point
        for point in search.results[name]
        if search.scope.is_explicit_search
        or any(map(point.payload.get, INFORMATIVE_FIELDS))
        or point.payload.get("success") is False
    ]


def _build_date_queries(search: CollectionSearch, conditions: Filter) -> list[Query]:
    conditions = _exclude_current_thread(search, conditions)
    return [
        Query([*conditions, Range("time", start - 1, end)], EPISODE_LIMIT, order_by="time")
        for start, end in search.query.date_ranges
    ]


def _exclude_current_thread(search: CollectionSearch, conditions: Filter) -> Filter:
    thread = search.scope.thread
    return [*conditions, NoneOf("thread", [thread])] if thread else conditions


def _match_dates(search: CollectionSearch, matches: Matches) -> Mask:
    times = (record.payload["time"] for record in matches.records)
    return np.array([search.query.score_date_match(time) == 1 for time in times], np.bool_)
