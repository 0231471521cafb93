"""Measures evidence recall of recall-agent and the baselines. See docs/benchmarks.md."""

import argparse
import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean

from benchmarks import results
from benchmarks.datasets import DATASETS, HALVES, SMALL_TALK, UNRELATED_QUESTIONS, History, Question
from benchmarks.systems import (
    BASELINES,
    EMBEDDER,
    MAX_CONTEXT_CHARACTERS,
    RECALL_AGENT,
    SYSTEMS,
    SearchResult,
    System,
    open_history,
)

MIN_QUOTED_CHARACTERS = 80
NOISE_QUERIES = {"unrelated": UNRELATED_QUESTIONS, "small talk": SMALL_TALK}
NOISE_HISTORY_COUNT = 2


def compute_context_recall(question: Question, result: SearchResult, history: History) -> float:
    """Return the fraction of the evidence that is retrieved and appears in `result.context`."""
    assert len(result.context) <= MAX_CONTEXT_CHARACTERS
    context = " ".join(result.context.split())
    retrieved_ids = question.evidence.intersection(result.message_ids)
    quoted_ids = {
        m.id for m in history.messages if m.id in retrieved_ids and _is_quoted(m.content, context)
    }
    return len(quoted_ids | (retrieved_ids & result.fact_source_ids)) / len(question.evidence)


def compute_recall_at_ten(question: Question, result: SearchResult) -> float:
    top_ten_ids = list(dict.fromkeys(result.message_ids))[:10]
    return len(question.evidence.intersection(top_ten_ids)) / len(question.evidence)


def _is_quoted(content: str, context: str) -> bool:
    normalized = " ".join(content.split())
    starts = range(max(len(normalized) - MIN_QUOTED_CHARACTERS, 0) + 1)
    return any(normalized[start : start + MIN_QUOTED_CHARACTERS] in context for start in starts)


async def score_questions(system: System, history: History) -> list[tuple[float, float]]:
    search_results = [
        (question, await system.search(question.text)) for question in history.questions
    ]
    return [
        (compute_context_recall(q, result, history), compute_recall_at_ten(q, result))
        for q, result in search_results
    ]


def summarize_scores(scores: list[tuple[float, float]]) -> dict[str, float]:
    context_recalls, recalls_at_ten = zip(*scores, strict=True)
    return {
        "questions": len(scores),
        "block": fmean(context_recalls),
        "top ten": fmean(recalls_at_ten),
    }


async def measure_recall(
    system_name: str, histories: list[History], store_directory: Path | None = None
) -> dict[str, float]:
    scores: list[list[tuple[float, float]]] = []
    lengths = defaultdict(list)
    for index, history in enumerate(histories):
        async with open_system(system_name, history, store_directory) as system:
            scores.append(await score_questions(system, history))
            for name, texts in NOISE_QUERIES.items() if index < NOISE_HISTORY_COUNT else ():
                lengths[name] += [len((await system.search(text)).context) for text in texts]
    metrics = summarize_scores([*chain(*scores)])
    for half, selection in HALVES.items():
        if half_scores := [*chain(*scores[selection])]:
            metrics |= {f"{k}, {half}": v for k, v in summarize_scores(half_scores).items()}
    return metrics | {f"characters if {name}": fmean(values) for name, values in lengths.items()}


@asynccontextmanager
async def open_system(name: str, history: History, directory: Path | None) -> AsyncIterator[System]:
    if name in BASELINES:
        async with SYSTEMS[name]() as baseline:
            await baseline.add(history.messages)
            yield baseline
    else:
        async with open_history(history, directory) as system:
            yield replace(system, uses_search=name != RECALL_AGENT)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains the datasets")
    parser.add_argument("--sets", nargs="+", choices=DATASETS, default=DATASETS)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=[RECALL_AGENT, *BASELINES])
    parser.add_argument("--label", default="", help="added to the name of each row")
    parser.add_argument("--store", type=Path, help="keeps the imported datasets between runs")
    options = parser.parse_args()
    for dataset_name in options.sets:
        histories = DATASETS[dataset_name](options.data)
        store_directory = options.store and options.store / dataset_name
        for system_name in options.systems:
            if system_name not in BASELINES or not histories[0].observations:
                row = f"{system_name} {options.label}".strip()
                results.record_metrics(
                    "quality",
                    dataset_name,
                    row,
                    await measure_recall(system_name, histories, store_directory),
                )


if __name__ == "__main__":
    with EMBEDDER.cache_embeddings():
        asyncio.run(main())
