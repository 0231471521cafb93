"""Fits the weights of message passages on half of each dataset. See docs/benchmarks.md.

The result depends only on the data and the embedder: there is no random step, and the features do
not depend on the current weights.
"""

import argparse
import asyncio
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.datasets import DATASETS, HALVES, Question
from benchmarks.systems import EMBEDDER, MAX_CONTEXT_CHARACTERS, open_history
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.retrieval.candidates import RetrievalScope
from recall_agent.memory.retrieval.matching import Column
from recall_agent.memory.retrieval.passages import (
    LINE_OVERHEAD_CHARACTERS,
    build_passage_features,
    match_passages,
    select_relevant_passages,
)
from recall_agent.memory.retrieval.pipeline import (
    MIN_CANDIDATES,
    expand_candidates,
    fetch_candidates,
)
from recall_agent.memory.retrieval.query import analyze_query
from recall_agent.memory.retrieval.ranking_config import PASSAGE_WEIGHTS_PATH, RANKING_CONFIG
from recall_agent.text.token_count import CHARACTERS_PER_TOKEN, estimate_tokens

# Each dataset's share of the loss. Those with real conversations count most.
DATASET_WEIGHTS = {
    "locomo": 2,
    "realtalk": 2,
    "beam": 1.5,
    "prefeval": 0.7,
    "madial-en": 0.5,
    "madial-zh": 0.5,
    "memsim": 0.5,
}
# The weights of these features add up to 1, which makes the dense score the unit of a score.
UNIT_FEATURES = ("meaning", "meaning/capped", "user/match")
# The score difference at which one passage counts as about three quarters ahead of another.
TEMPERATURE = 0.04
TOP_TEN_SHARE = 0.4
L2_PENALTY = 1e-3
STEP_COUNT, LEARNING_RATE = 200, 0.1


class Example(NamedTuple):
    """The passages of one question that reach the score threshold."""

    features: dict[str, Column]
    characters: Column
    evidence: list[NDArray[np.intp]]
    """For each evidence message that was fetched, the indexes of its passages."""
    weight: float


def build_example(
    repository: RecordRepository, question: Question, weight: float
) -> Example | None:
    query = analyze_query(repository, question.text, (), None)
    [search] = fetch_candidates([repository], query, RetrievalScope(), MIN_CANDIDATES)
    expand_candidates(search)
    matches = match_passages(search)
    features = build_passage_features(search, matches)
    rows = np.flatnonzero(select_relevant_passages(search, matches, features))
    passages = [matches.records[row].payload for row in rows]
    ids = np.array([passage["message_id"] for passage in passages], np.str_)
    evidence = [np.flatnonzero(ids == id) for id in sorted(question.evidence) if id in ids]
    if not 0 < sum(map(len, evidence)) < len(rows):
        return None
    return Example(
        {name: column[rows].astype(np.float64) for name, column in features.items()},
        np.array([estimate_tokens(p["text"]) * CHARACTERS_PER_TOKEN for p in passages]),
        evidence,
        weight / len(question.evidence),
    )


class RankLoss:
    """A smooth stand-in for the evidence that misses the top ten, or the context.

    An evidence message has the score of its best passage. Its rank is the sum of a sigmoid of the
    score difference over all other passages, and costs `rank / (rank + cutoff)`. For the context,
    the rank is in characters and the scores include the length penalty of packing.
    """

    def __init__(self, examples: list[Example]) -> None:
        self.features = np.concatenate([np.array([*e.features.values()]).T for e in examples])
        self._characters = np.concatenate([example.characters for example in examples])
        positives, negatives, weights, offset = [], [], [], 0
        for example in examples:
            others = np.setdiff1d(range(len(example.characters)), np.concatenate(example.evidence))
            for rows in example.evidence:
                positives.append(offset + rows)
                negatives.append(offset + others)
                weights.append(example.weight)
            offset += len(example.characters)
        self._weights = np.array(weights) / sum(weights)
        self._positives, self._positive_groups = _flatten_groups(positives)
        self._negatives, self._negative_groups = _flatten_groups(negatives)

    def compute_gradient(self, weights: Column) -> Column:
        """Return the gradient for `weights`, which are in units of `TEMPERATURE`."""
        scores = self.features @ weights
        penalties = np.log1p(self._characters / LINE_OVERHEAD_CHARACTERS)
        packing_scores = scores - RANKING_CONFIG.packing_length_weight / TEMPERATURE * penalties
        sizes = self._characters[self._negatives] + LINE_OVERHEAD_CHARACTERS
        top_ten = self._differentiate(scores, np.ones(len(sizes)), 10)
        context = self._differentiate(packing_scores, sizes, MAX_CONTEXT_CHARACTERS)
        return (TOP_TEN_SHARE * top_ten + (1 - TOP_TEN_SHARE) * context) @ self.features

    def _differentiate(self, scores: Column, sizes: Column, cutoff: float) -> Column:
        """Return the derivative of the loss by each passage's score."""
        positives, groups = self._positive_groups, self._negative_groups
        exponentials = np.exp(scores[self._positives])
        totals = np.bincount(positives, exponentials)
        ahead = 1 / (1 + totals[groups] * np.exp(-scores[self._negatives]))
        ranks = np.bincount(groups, ahead * sizes)
        slopes = (
            (self._weights * cutoff / (ranks + cutoff) ** 2)[groups] * sizes * ahead * (1 - ahead)
        )
        shares = exponentials * (np.bincount(groups, slopes) / totals)[positives]
        count = len(scores)
        return np.bincount(self._negatives, slopes, count) - np.bincount(
            self._positives, shares, count
        )


def _flatten_groups(groups: list[NDArray[np.intp]]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the concatenated `groups`, and the index of each element's group."""
    return np.concatenate(groups), np.repeat(range(len(groups)), [len(group) for group in groups])


def fit_weights(examples: list[Example]) -> dict[str, float]:
    """Minimize `RankLoss` with Adam on all examples at once, keeping the weights non-negative."""
    loss = RankLoss(examples)
    deviations = loss.features.std(axis=0) + 1e-9
    standardized, mean, variance = np.zeros((3, len(deviations)))
    for step in range(1, STEP_COUNT + 1):
        gradient = loss.compute_gradient(standardized / deviations) / deviations
        gradient += L2_PENALTY * standardized
        mean, variance = 0.8 * mean + 0.2 * gradient, 0.99 * variance + 0.01 * gradient**2
        direction = mean / (1 - 0.8**step) / np.sqrt(variance / (1 - 0.99**step) + 1e-12)
        rate = LEARNING_RATE * (1 - step / (STEP_COUNT + 1))
        standardized = (standardized - rate * direction).clip(0)
    weights = dict(zip(examples[0].features, (standardized / deviations).tolist(), strict=True))
    unit = sum(weights[name] for name in UNIT_FEATURES)
    return {name: round(weight / unit, 3) for name, weight in weights.items()}


async def load_examples(data_directory: Path, store_directory: Path | None) -> list[Example]:
    examples = []
    for name, dataset_weight in DATASET_WEIGHTS.items():
        histories = DATASETS[name](data_directory)[HALVES["fitted"]]
        weight = dataset_weight / sum(len(history.questions) for history in histories)
        for history in histories:
            async with open_history(history, store_directory and store_directory / name) as system:
                repository = system.user.repository
                examples += [build_example(repository, q, weight) for q in history.questions]
    return [example for example in examples if example]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains the datasets")
    parser.add_argument("--store", type=Path, help="keeps the imported datasets between runs")
    options = parser.parse_args()
    with EMBEDDER.cache_embeddings():
        fitted = fit_weights(asyncio.run(load_examples(options.data, options.store)))
    PASSAGE_WEIGHTS_PATH.write_text(json.dumps(fitted, indent=1) + "\n")
    print(fitted)
