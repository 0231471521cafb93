"""Penalizes redundant candidates, so that they do not displace distinct ones from the context."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, islice

from recall_agent.memory.retrieval.candidates import Candidate, sort_by_score, sort_for_packing
from recall_agent.memory.retrieval.ranking_config import RankingConfig
from recall_agent.text.analyzer import extract_terms

MAX_PENALIZED_DUPLICATES = 4
# A near-duplicate is a short text with at most one new term and no new number.
MAX_NEW_TERMS, MAX_SHORT_TEXT_TERMS = 1, 12


def diversify_candidates(candidates: Iterable[Candidate], config: RankingConfig) -> list[Candidate]:
    """Penalize the redundant `candidates`, and sort them all for packing."""
    ranked = sort_by_score(candidates)
    facts = [candidate for candidate in ranked if candidate.payload["kind"] == "fact"]
    passages = [candidate for candidate in ranked if candidate.payload["kind"] == "message"]
    # Only facts about the same entity can be near-duplicates: twelve deadlines are all distinct.
    by_entity = defaultdict(list)
    for fact in facts:
        by_entity[fact.payload["entity"]].append((fact, _extract_term_set(fact.payload["value"])))
    for group in [*by_entity.values(), [(passage, passage.terms) for passage in passages]]:
        _penalize_near_duplicates(group, config.near_duplicate_weight)
    for passage, coverage in _compute_fact_coverage(facts, passages):
        passage.add_signal("stated", config.fact_coverage_weight * coverage)
    _penalize_same_message(passages, config.same_message_weight)
    return sort_for_packing(ranked)


def drop_restated_passages(
    candidates: list[Candidate], profile: Iterable[Candidate]
) -> list[Candidate]:
    """Drop each short passage whose terms all occur in the facts extracted from it.

    A single uncovered term keeps the passage, since extraction may have missed that detail.
    """
    facts = [*profile, *(c for c in candidates if c.payload["kind"] == "fact")]
    if not facts:
        return candidates
    coverages = _compute_fact_coverage(facts, candidates)
    restated_ids = {
        p.id for p, coverage in coverages if coverage == 1 and len(p.terms) <= MAX_SHORT_TEXT_TERMS
    }
    return [candidate for candidate in candidates if candidate.id not in restated_ids]


def _penalize_near_duplicates(
    group: Iterable[tuple[Candidate, frozenset[str]]], weight: float
) -> None:
    """Penalize a text per higher-ranked near-duplicate, except the first, which it may update."""
    # For each term, the higher-ranked texts that have it.
    indexes_by_term: dict[str, list[int]] = defaultdict(list)
    term_counts: list[int] = []
    for candidate, terms in group:
        if not 1 < len(terms) <= MAX_SHORT_TEXT_TERMS:
            continue
        new_terms = terms.difference(indexes_by_term)
        if len(new_terms) <= MAX_NEW_TERMS and all(map(str.isalpha, new_terms)):
            shared_counts = Counter(chain(*map(indexes_by_term.__getitem__, terms)))
            # Two texts are near-duplicates if they share at least half of the terms of each.
            duplicates = (
                index
                for index, shared_count in shared_counts.items()
                if 2 * shared_count >= len(terms) and 2 * shared_count >= term_counts[index]
            )
            penalized_count = len([*islice(duplicates, 1, MAX_PENALIZED_DUPLICATES + 1)])
            candidate.add_signal("rewording", weight * penalized_count)
        for term in terms:
            indexes_by_term[term].append(len(term_counts))
        term_counts.append(len(terms))


def _compute_fact_coverage(
    facts: Iterable[Candidate], passages: Iterable[Candidate]
) -> list[tuple[Candidate, float]]:
    """Return each source passage of `facts` with the fraction of its terms that they contain."""
    fact_terms: dict[str, set[str]] = defaultdict(set)
    for fact in facts:
        for passage_id in fact.payload["sources"]:
            fact_terms[passage_id] |= _extract_term_set(fact.payload["text"])
    sources = [passage for passage in passages if passage.id in fact_terms and passage.terms]
    return [(p, len(p.terms & fact_terms[p.id]) / len(p.terms)) for p in sources]


def _penalize_same_message(passages: Sequence[Candidate], weight: float) -> None:
    seen = set()
    for passage in passages:
        if passage.payload["parts"] > 1:
            message = passage.space, passage.payload["thread"], passage.payload["message_id"]
            passage.add_signal("same message", weight * (message in seen))
            seen.add(message)


@lru_cache(maxsize=2_048)
def _extract_term_set(text: str) -> frozenset[str]:
    return frozenset(extract_terms(text))
