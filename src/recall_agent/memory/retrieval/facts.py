"""Queries and scoring for facts, which follow their links to other entities."""

import numpy as np

from recall_agent.memory.records import USER, get_current_time, normalize_name
from recall_agent.memory.records.base import PARTITION_FIELD, Partition
from recall_agent.memory.records.facts import INSTRUCTION
from recall_agent.memory.repository.reader import IS_EVENT, NOT_EVENT, build_validity_filter
from recall_agent.memory.retrieval.candidates import Candidate
from recall_agent.memory.retrieval.context import FACTS_HEADING
from recall_agent.memory.retrieval.matching import (
    CollectionSearch,
    Column,
    Features,
    Mask,
    Matches,
    NamedQuery,
)
from recall_agent.memory.retrieval.sections import Section
from recall_agent.storage.protocol import Filter, NoneOf, Query, match_any

# The match score at which a fact gets all of its `learned` signal.
SATURATION_SCORE = 0.4
HALF_LIFE_SECONDS = 180 * 86_400
# Two hops lead from "my sister" to Ana, then to Ana's town.
MAX_LINK_HOPS, MAX_LINKING_FACTS, MAX_ENTITY_NAME_LENGTH = 2, 24, 60
FACTS_PER_LINK = 8
MAX_PROFILE_FACTS = 100

_IN_PROFILE = match_any(PARTITION_FIELD, Partition.PROFILE)


def build_profile_queries(search: CollectionSearch) -> list[NamedQuery]:
    if not (search.is_primary and search.may_have(Partition.PROFILE)):
        return []
    valid = build_validity_filter(get_current_time(), [Partition.PROFILE])
    conditions: Filter = [*valid, NoneOf("type", [INSTRUCTION])]
    return [("profile", Query(conditions, MAX_PROFILE_FACTS, order_by="importance"))]


def build_profile_section(search: CollectionSearch, max_tokens: float) -> Section:
    """Order the profile independently of the query, so that providers can cache the prompt."""
    facts = search.list_candidates("profile")
    for fact in facts:
        fact.add_signal("importance", fact.payload["importance"])
    facts.sort(key=lambda fact: (-fact.score, fact.time, fact.id))
    unfetched_count = sum(search.count_unfetched(*q) for q in build_profile_queries(search))
    return Section(FACTS_HEADING, facts, max_tokens, "fact", unfetched_count)


def build_fact_queries(search: CollectionSearch) -> list[NamedQuery]:
    conditions, limit, query = search.scope.build_filter("fact"), search.limit, search.query
    event_queries = []
    if search.scope.is_explicit_search and search.may_have(Partition.EVENT):
        # Queried apart, since a long series would displace all other facts.
        vectors = query.sparse_vector, query.dense_vector
        event_queries = [("fact", Query([*conditions, IS_EVENT], limit, v)) for v in vectors]
        conditions = [*conditions, NOT_EVENT]
    return [
        *event_queries,
        ("fact", Query(conditions, limit // 2, query.sparse_vector)),
        # Fetch more than can fit, so that the context can report omitted facts.
        ("fact", Query(conditions, 2 * limit, query.dense_vector)),
        ("fact", Query([*conditions, _IN_PROFILE], limit // 4, query.dense_vector)),
    ]


def build_link_query(search: CollectionSearch, *, edges_only: bool = False) -> NamedQuery:
    """Build the query for the facts of the linked entities that were not followed yet.

    With `edges_only`, a link counts only if the fact's value is known to be an entity.
    """
    matches = search.match_points(search.results["fact"])
    names = _follow_links(search, matches, edges_only=edges_only)[1] - search.followed_entities
    search.followed_entities |= names
    conditions = [*search.scope.build_filter("fact"), match_any("entities", *sorted(names))]
    return "fact", Query(conditions, FACTS_PER_LINK * len(names), search.query.dense_vector)


def score_facts(search: CollectionSearch) -> list[Candidate]:
    """Return the facts that reach the score threshold, directly or through a linked entity."""
    matches = search.match_points(search.results["fact"])
    link_gains, _ = _follow_links(search, matches)
    scores = matches.score + search.config.fact_weights["link"] * link_gains
    return build_fact_candidates(
        search, matches, link_gains, scores >= _list_thresholds(search, matches)
    )


def build_fact_candidates(
    search: CollectionSearch, matches: Matches, link_gains: Column, is_selected: Mask
) -> list[Candidate]:
    query, weights = search.query, search.config.fact_weights
    rows = [
        (
            p["importance"],
            p["confidence"] * p["confirmed"],
            p["time"],
            p["entity"] in query.speakers,
        )
        for p in (record.payload for record in matches.records)
    ]
    importance, certainty, time, is_speaker = np.array(rows, np.float64).reshape(-1, 4).T
    saturation = ((matches.score + weights["link"] * link_gains) / SATURATION_SCORE).clip(0, 1)
    features: Features = {
        "meaning": matches.dense,
        "keywords": matches.sparse,
        "link": link_gains,
        "learned": np.maximum(saturation, query.cues.advice),
        "speaker": is_speaker,
        "importance": importance,
        "doubt": 1 - certainty,
        "recency": 0.5 ** ((get_current_time().timestamp() - time) / HALF_LIFE_SECONDS),
    }
    return search.build_candidates(matches, features, weights, is_selected)


def _list_thresholds(search: CollectionSearch, matches: Matches) -> Column:
    """Return the score threshold of each fact, which is lower for an important one."""
    importance = np.array([record.payload["importance"] for record in matches.records], np.float64)
    threshold = search.get_score_threshold(about_user=True)
    return threshold - search.config.fact_weights["importance"] * (importance - 0.5)


def _follow_links(
    search: CollectionSearch, matches: Matches, *, edges_only: bool = False
) -> tuple[Column, set[str]]:
    """Return each fact's deficit to the best fact that links to it, and the linked entities."""
    payloads = [record.payload for record in matches.records]
    thresholds, gains = _list_thresholds(search, matches), np.zeros(len(payloads))
    names: set[str] = set()
    for _ in range(MAX_LINK_HOPS):
        scores = matches.score + search.config.fact_weights["link"] * gains
        order = np.argsort(-scores, kind="stable")
        link_scores: dict[str, float] = {}
        for index in order[(scores >= thresholds)[order]][:MAX_LINKING_FACTS].tolist():
            fact = payloads[index]
            # A short value may be an entity name even if it has no `value_type`.
            for name in (
                fact["entities"] if fact["value_type"] else [fact["value"]] * (not edges_only)
            ):
                if name != USER and len(name) <= MAX_ENTITY_NAME_LENGTH:
                    link_scores.setdefault(normalize_name(name), scores[index])
        names.update(link_scores)
        best_links = np.full(len(payloads), -1.0)
        for index, fact in enumerate(payloads):
            for name in fact["entities"]:
                if name in link_scores:
                    best_links[index] = max(best_links[index], link_scores[name])
        if not (gains := (best_links - matches.score).clip(0)).any():
            break
    return gains, names
