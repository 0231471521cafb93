"""Measures evidence recall with each ranking signal disabled in turn, without fitting again."""

import argparse
import asyncio
import re
from collections import defaultdict
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import results
from benchmarks.datasets import DATASETS
from benchmarks.quality import score_questions, summarize_scores
from benchmarks.systems import EMBEDDER, open_history
from recall_agent.memory.retrieval import pipeline, query
from recall_agent.memory.retrieval.ranking_config import RANKING_CONFIG

# The object to patch, and the attribute values that disable a signal.
Ablation = tuple[object, dict[str, Any]]


def override_config(**changes: Any) -> Ablation:
    """Every stage gets its weights and thresholds from the configuration that `pipeline` holds."""
    return pipeline, {"RANKING_CONFIG": replace(RANKING_CONFIG, **changes)}


def disable_signals(*signals: str) -> Ablation:
    weights = RANKING_CONFIG.passage_weights
    return override_config(
        passage_weights={
            name: 0 if name.split("/")[0] in signals else weights[name] for name in weights
        }
    )


def disable_cue(pattern_name: str) -> Ablation:
    return query, {pattern_name: re.compile("(?!)")}


THRESHOLD_NAMES = [f.name for f in fields(RANKING_CONFIG) if f.name.endswith("score_threshold")]
ABLATIONS: dict[str, Ablation] = {
    "nothing": override_config(),
    "keywords": override_config(sparse_weight=0),
    "speakers": (query.AnalyzedQuery, {"resolve_speakers": lambda self, speakers: self}),
    "neighbours": disable_signals("follows", "precedes", "conversation"),
    "user": disable_signals("user"),
    "date": (query, {"MAX_DATE_RANGES": 0}),
    "new words": disable_signals("new words"),
    "repeats": override_config(same_message_weight=0, near_duplicate_weight=0),
    "the advice cue": disable_cue("_ADVICE"),
    "the assistant cue": disable_cue("_ABOUT_ASSISTANT"),
    "the threshold": override_config(**dict.fromkeys(THRESHOLD_NAMES, -1)),
}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains the datasets")
    parser.add_argument("--sets", nargs="+", choices=DATASETS, default=DATASETS)
    parser.add_argument("--signals", nargs="+", choices=ABLATIONS, default=ABLATIONS)
    parser.add_argument("--store", type=Path, help="keeps the imported datasets between runs")
    options = parser.parse_args()
    for dataset_name in options.sets:
        scores = defaultdict(list)
        for history in DATASETS[dataset_name](options.data):
            async with open_history(
                history, options.store and options.store / dataset_name
            ) as system:
                for signal in options.signals:
                    target, replacements = ABLATIONS[signal]
                    with patch.multiple(target, **replacements):
                        scores[signal] += await score_questions(system, history)
        for signal, signal_scores in scores.items():
            results.record_metrics(
                "ablations", dataset_name, f"without {signal}", summarize_scores(signal_scores)
            )


if __name__ == "__main__":
    with EMBEDDER.cache_embeddings():
        asyncio.run(main())
