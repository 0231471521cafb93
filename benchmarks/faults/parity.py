"""Measures LoCoMo evidence recall with ten users in one backend: embedded and in both layouts."""

import argparse
import asyncio
import tempfile
from pathlib import Path

from benchmarks import results
from benchmarks.datasets import History, load_locomo
from benchmarks.faults.environment import FaultEnvironment
from benchmarks.quality import score_questions, summarize_scores
from benchmarks.systems import EMBEDDER, RecallAgent


async def measure_recall(
    environment: FaultEnvironment, histories: list[History]
) -> dict[str, float]:
    async with environment.open_memory() as memory:
        memory.embedder = EMBEDDER
        users = [(RecallAgent(memory.user(n)), history) for n, history in enumerate(histories)]
        for system, history in users:
            await system.add(history.messages)
        return summarize_scores(
            [score for system, history in users for score in await score_questions(system, history)]
        )


def compare_layouts(histories: list[History], qdrant_binary: Path) -> None:
    for binary, layout in [
        (None, "per-user"),
        (qdrant_binary, "per-user"),
        (qdrant_binary, "shared"),
    ]:
        with (
            tempfile.TemporaryDirectory() as directory,
            FaultEnvironment(Path(directory), binary, 1, layout) as environment,
        ):
            metrics = asyncio.run(measure_recall(environment, histories))
        results.record_metrics("faults", "locomo", layout if binary else "embedded", metrics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains locomo/")
    parser.add_argument("--qdrant", type=Path, required=True, help="a Qdrant binary")
    options = parser.parse_args()
    with EMBEDDER.cache_embeddings():
        compare_layouts(load_locomo(options.data), options.qdrant)


if __name__ == "__main__":
    main()
