"""Standing instructions, which every prompt has, and procedures, which match a task."""

from collections.abc import Sequence

import numpy as np

from recall_agent.memory.records import get_current_time
from recall_agent.memory.records.base import Partition
from recall_agent.memory.records.facts import INSTRUCTION
from recall_agent.memory.repository.reader import build_validity_filter
from recall_agent.memory.retrieval.candidates import Candidate, sort_by_score
from recall_agent.memory.retrieval.matching import CollectionSearch, Features, NamedQuery
from recall_agent.memory.retrieval.sections import Section
from recall_agent.storage.protocol import Query, match_any
from recall_agent.text.analyzer import extract_terms

INSTRUCTIONS_HEADING = "# Instructions"
PROCEDURES_HEADING = "# Instructions for particular tasks"
MAX_INSTRUCTIONS = 200
PROCEDURE_FETCH_LIMIT = 32
# The weight of the share of a task's terms that the request has. The dense score has weight 1.
COVERAGE_WEIGHT = 0.3
# A missed procedure costs more than an extra one, whose task the model can read.
PROCEDURE_THRESHOLD, MAX_DEFICIT_TO_BEST = 0.45, 0.3


def build_instruction_queries(search: CollectionSearch) -> list[NamedQuery]:
    conditions = [
        match_any("type", INSTRUCTION),
        *build_validity_filter(get_current_time(), [Partition.PROFILE]),
    ]
    limit = MAX_INSTRUCTIONS if search.may_have(Partition.PROFILE) else 0
    return [("instruction", Query(conditions, limit, order_by="time"))]


def build_instruction_section(searches: Sequence[CollectionSearch], max_tokens: int) -> Section:
    """Order the instructions of spaces first, and then the user's own, newest first."""
    instructions = [fact for search in searches for fact in search.list_candidates("instruction")]
    instructions = [fact for fact in instructions if not fact.payload.get("negative")]
    instructions.sort(key=lambda fact: (fact.space is None, -fact.time, fact.id))
    unfetched_count = sum(
        search.count_unfetched(*query)
        for search in searches
        for query in build_instruction_queries(search)
    )
    return Section(INSTRUCTIONS_HEADING, instructions, max_tokens, "instruction", unfetched_count)


def build_procedure_queries(search: CollectionSearch) -> list[NamedQuery]:
    if not ("fact" in search.selected_kinds and search.may_have(Partition.PROCEDURE)):
        return []
    valid = build_validity_filter(get_current_time(), [Partition.PROCEDURE])
    return [
        ("procedure", Query([*valid, *search.scope.filters], PROCEDURE_FETCH_LIMIT, vector))
        for vector in (search.query.dense_vector, search.query.sparse_vector)
    ]


def build_procedure_section(searches: Sequence[CollectionSearch], max_tokens: int) -> Section:
    procedures = sort_by_score(fact for search in searches for fact in _match_procedures(search))
    return Section(PROCEDURES_HEADING, procedures, max_tokens, "instruction")


def _match_procedures(search: CollectionSearch) -> list[Candidate]:
    if not search.results["procedure"]:
        return []
    matches = search.match_points(search.results["procedure"])
    tasks = [set(extract_terms(record.payload["applies_to"])) for record in matches.records]
    coverage = np.array(
        [len(task & search.query.terms.keys()) / (len(task) or 1) for task in tasks]
    )
    scores = matches.dense + COVERAGE_WEIGHT * coverage
    threshold = max(PROCEDURE_THRESHOLD, scores.max() - MAX_DEFICIT_TO_BEST)
    features: Features = {"meaning": matches.dense, "keywords": coverage}
    weights = {"meaning": 1, "keywords": COVERAGE_WEIGHT}
    is_selected = (scores >= threshold) | (coverage == 1)
    return search.build_candidates(matches, features, weights, is_selected)
