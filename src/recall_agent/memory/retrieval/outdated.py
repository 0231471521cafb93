"""Marks the passages that state an invalidated value, and retrieves the facts that replace it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime

import numpy as np

from recall_agent.memory.records import FACT_PARTITIONS, USER, Fact, get_current_time
from recall_agent.memory.records.base import GROUP_KEY_FIELD, PARTITION_FIELD
from recall_agent.memory.records.facts import get_topic_terms
from recall_agent.memory.retrieval.candidates import Candidate, sort_by_score
from recall_agent.memory.retrieval.context import convert_time
from recall_agent.memory.retrieval.facts import build_fact_candidates
from recall_agent.memory.retrieval.matching import CollectionSearch, NamedQuery
from recall_agent.storage.protocol import Condition, Payload, Query, Range, match_any
from recall_agent.text.analyzer import extract_terms

MAX_INVALIDATED_FACTS = 40
SUCCESSORS_PER_KEY = 3
FACTS_PER_PASSAGE = 3


def build_invalidated_query(search: CollectionSearch) -> NamedQuery:
    limit = MAX_INVALIDATED_FACTS if search.may_have(*FACT_PARTITIONS) else 0
    return "invalidated", Query(_build_invalidated_filter(), limit, search.query.dense_vector)


def build_related_fact_queries(search: CollectionSearch) -> list[NamedQuery]:
    """Build the queries for the successors of invalidated facts, and for the passages' facts."""
    invalidated, passages = search.results["invalidated"], search.results["message"]
    if not invalidated or not passages:
        return []
    keys = {point.payload[GROUP_KEY_FIELD] for point in invalidated}
    limit, vector = FACTS_PER_PASSAGE * len(passages), search.query.dense_vector
    overflow_limit = limit if len(invalidated) == MAX_INVALIDATED_FACTS else 0
    successor_filter = [*search.scope.build_filter("fact"), match_any(GROUP_KEY_FIELD, *keys)]
    source_filter = [match_any("kind", "fact"), match_any("sources", *(p.id for p in passages))]
    # The neighbours of `passages` are not fetched yet, but are in the same threads.
    thread_filter = match_any("thread", *{p.payload["thread"] for p in passages} - {None})
    return [
        ("successor", Query(successor_filter, SUCCESSORS_PER_KEY * len(keys), vector)),
        ("extracted", Query(source_filter, limit, vector)),
        (
            "invalidated",
            Query([*_build_invalidated_filter(), thread_filter], overflow_limit, vector),
        ),
    ]


def annotate_outdated_passages(
    search: CollectionSearch, passages: Sequence[Candidate]
) -> list[Candidate]:
    """Annotate outdated `passages`, and return their successor facts, scored to outrank them."""
    results = search.results
    if not passages or not results["invalidated"]:
        return []
    points = results["invalidated"] + results["successor"] + results["extracted"]
    facts = [Fact.model_validate(payload) for payload in {p.id: p.payload for p in points}.values()]
    best_scores = _penalize_outdated_passages(search, passages, facts)
    if not best_scores or "fact" not in search.kinds:
        return []
    matches = search.match_points(
        point for point in results["successor"] if point.payload[GROUP_KEY_FIELD] in best_scores
    )
    count = len(matches.records)
    successors = build_fact_candidates(search, matches, np.zeros(count), np.ones(count, np.bool_))
    for fact in successors:
        fact.add_signal("replaces", max(best_scores[fact.payload[GROUP_KEY_FIELD]] - fact.score, 0))
    return successors


def _build_invalidated_filter() -> list[Condition]:
    return [
        match_any(PARTITION_FIELD, *FACT_PARTITIONS),
        Range("until", up_to=get_current_time().timestamp()),
    ]


def _penalize_outdated_passages(
    search: CollectionSearch, passages: Iterable[Candidate], facts: Sequence[Fact]
) -> dict[str, float]:
    """Annotate and penalize outdated `passages`; return their best prior score per fact key."""
    now, facts_by_source = get_current_time(), defaultdict(list)
    for fact in facts:
        for passage_id in fact.source_ids:
            facts_by_source[passage_id].append(fact)
    # An invalidated value may have become valid again, or have been confirmed.
    valid_claims = {fact.claim_key for fact in facts if fact.is_valid_at(now)}
    invalidated = [
        (fact, until, frozenset(extract_terms(fact.value)))
        for fact in facts
        if (until := fact.ends_at) and until <= now and fact.claim_key not in valid_claims
    ]
    closed_keys = {
        fact.fact_key
        for fact in facts
        if fact.commitment_status and not fact.is_open_commitment and fact.is_valid_at(now)
    }
    best_scores: dict[str, float] = {}
    for passage in sort_by_score(passages) if invalidated else ():
        extracted = facts_by_source[passage.id]
        for fact, until, value_terms in invalidated:
            is_source = any(f.claim_key == fact.claim_key and f.at <= until for f in extracted)
            has_value = value_terms and value_terms <= passage.terms and passage.at < until
            if is_source or (has_value and _is_value_restated(passage, fact, extracted)):
                local_until = convert_time(until, search.query.time_zone)
                passage.notes += (_format_note(fact, local_until, fact.fact_key in closed_keys),)
                best_scores.setdefault(fact.fact_key, passage.score)
        passage.add_signal("outdated", search.config.outdated_weight * bool(passage.notes))
    return best_scores


def _format_note(fact: Fact, until: datetime, is_closed: bool) -> str:
    if is_closed:
        return f"closed since {until:%Y-%m-%d}: {fact.value[:60]}"
    # A corrected event or commitment may differ only in its quantity or date.
    return f"outdated since {until:%Y-%m-%d}: {fact.value[:60]}{fact.format_details()}"


def _is_value_restated(passage: Candidate, fact: Fact, extracted: Sequence[Fact]) -> bool:
    """Return whether `passage`, which has the value of `fact`, gives it as the value of that key.

    "Helen needs the plan" does not state that Helen is the boss, and "I was born in Leeds" does not
    state a home. So it must also name the key and the entity, or be the reply to the fact's source.
    """
    if fact.negative or any(
        f.normalized_value == fact.normalized_value and not f.ends_at for f in extracted
    ):
        return False
    if _is_reply_to_source(passage.payload, fact):
        return True
    names_entity = fact.entity == USER or not passage.terms.isdisjoint(extract_terms(fact.entity))
    return names_entity and not passage.terms.isdisjoint(get_topic_terms(fact.key))


def _is_reply_to_source(passage: Payload, fact: Fact) -> bool:
    source = fact.source
    if not source or passage["role"] != "assistant" or passage["thread"] != source.thread:
        return False
    if request_id := passage.get("follows"):
        return bool(request_id == source.message_id)
    return bool(passage["position"] - passage["part"] == source.position + 1)
