"""Runs seeded random conversations, and counts the leaks and changed bystanders of deletions."""

import argparse
import asyncio
import logging
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from langchain_core.embeddings import DeterministicFakeEmbedding

from benchmarks import results
from recall_agent import Memory
from recall_agent.settings import Settings
from recall_agent.testing import ScriptedModel
from tests.conversation.simulator import BystanderError, LeakError, check_absent, open_simulator
from tests.storage.files import read_directory_bytes

EVENT_COUNT = 3
VIOLATIONS = {LeakError: "leaks", BystanderError: "changed bystanders", Exception: "errors"}


async def run_conversation(seed: int, directory: Path) -> Counter[str]:
    """Return the conversation's counts. Keyword search does the retrieval, which costs less CPU."""
    model, embeddings = ScriptedModel(), DeterministicFakeEmbedding(size=16)
    settings = Settings(_env_file=None, history_tokens=120, history_turns=1)
    async with (
        Memory.open(directory, settings=settings, model=model, embeddings=embeddings) as memory,
        open_simulator(memory, model, seed) as simulator,
    ):
        await simulator.run_conversation(EVENT_COUNT)
    # Closing the memory completes the compaction of its shards.
    check_absent(
        simulator.deleted_values, read_directory_bytes(directory).decode("latin-1"), "a file"
    )
    return simulator.counts + Counter(deletions=len(simulator.deleted_values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="the number of conversations")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--under", type=Path, help="the parent of the temporary directories")
    options = parser.parse_args()
    logging.getLogger("recall_agent").setLevel(logging.CRITICAL)
    counts, violations = Counter[str](), dict.fromkeys(VIOLATIONS.values(), 0)
    for index, seed in enumerate(range(options.first, options.first + options.count), 1):
        with TemporaryDirectory(dir=options.under) as directory:
            try:
                counts += asyncio.run(run_conversation(seed, Path(directory)))
            except Exception as error:  # noqa: BLE001  Every failure is counted.
                violations[
                    next(v for kind, v in VIOLATIONS.items() if isinstance(error, kind))
                ] += 1
                print(f"Seed {seed}: {error!r}", flush=True)
        if index % 10 == 0:
            print(
                f"{index} conversations, {time.process_time():.0f} s of CPU", violations, flush=True
            )
    metrics = {"conversations": options.count, **violations, **dict(sorted(counts.items()))}
    results.record_metrics("deletions", "random conversations", "embedded", metrics)
    if any(violations.values()):
        raise SystemExit("A violation count is not zero.")


if __name__ == "__main__":
    main()
