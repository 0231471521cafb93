"""The weights and thresholds of ranking.

A score is a sum of features times their weights. A feature named "signal/variant" is reported in
`Item.signals` under "signal". The unit of a score is the dense score: 1 for identical texts, and 0
for unrelated ones.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# Written by benchmarks/fit_ranking.py.
PASSAGE_WEIGHTS_PATH = Path(__file__).with_name("passage_weights.json")


@dataclass(frozen=True)
class RankingConfig:
    """Only `passage_weights` are fitted, since no public dataset labels the other kinds."""

    passage_weights: Mapping[str, float]
    fact_weights: Mapping[str, float]

    sparse_weight: float = 0.19
    """The weight of the sparse score in a match score, where the dense score has weight 1."""
    document_weight: float = 0.2
    """Ranks a document passage level with a user message."""
    episode_weight: float = 0.35
    guidance_weight: float = 0.2
    """For an episode with a lesson or feedback."""
    episode_date_weight: float = 0.6
    latest_passage_weight: float = 0.6
    latest_thread_weight: float = 2.0
    outdated_weight: float = -0.3

    same_message_weight: float = -0.5
    near_duplicate_weight: float = -0.2
    fact_coverage_weight: float = -0.8
    packing_length_weight: float = 0.06

    # Minimum match scores. General knowledge needs no memory; advice benefits from weak matches.
    score_threshold: float = 0.15
    statement_score_threshold: float = 0.25
    general_score_threshold: float = 0.38
    advice_score_threshold: float = 0.06
    speaker_score_threshold: float = 0.0
    """A query that names a speaker is certainly about the memory."""
    sparse_score_threshold: float = 0.02
    """Without a dense score. Term overlap scores lower, and occurs less often by chance."""
    chance_score_threshold: float = 0.6
    """For a query in an unsupported language whose terms match only by chance."""
    chance_bm25_score: float = 9.0
    chance_sparse_score: float = 0.15
    """In an unsupported script, matches are by chance if the best is under both of these."""
    episode_score_threshold: float = 0.4
    relative_score_threshold: float = 0.3
    """The fraction of the best match score that a passage needs, unless weak matches are useful."""


RANKING_CONFIG = RankingConfig(
    passage_weights=json.loads(PASSAGE_WEIGHTS_PATH.read_text()),
    fact_weights={
        "meaning": 1,
        "keywords": 1,
        "link": 0.7,
        "learned": 0.25,
        "speaker": 0.2,
        "importance": 0.2,
        "doubt": -0.2,
        "recency": 0.03,
    },
)
