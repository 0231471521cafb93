"""Measures the CPU time of `aggregate_events` over one long series, and checks its totals.

    python -m benchmarks.aggregation --events 100000

Aggregation reads no vectors, so the events get constant ones, which makes the setup much faster.
"""

import argparse
import random
import tempfile
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from statistics import median

from langchain_core.embeddings import Embeddings

from recall_agent import SyncMemory
from recall_agent.memory.facts.normalization import build_fact

KEYS = ("expense_food_coffee", "expense_food_lunch", "expense_travel")


class ConstantEmbeddings(Embeddings):
    def embed_documents(self, texts):
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        return [1.0, 0.0]


def add_events(repository, count):
    """Store `count` events over ten years, and return their exact total."""
    generator, now = random.Random(0), datetime.now(UTC)
    quantities = [Decimal(generator.randrange(1, 10_000)) / 100 for _ in range(count)]
    events = (
        build_fact(
            repository,
            "user",
            generator.choice(KEYS),
            "purchase",
            type="event",
            quantity=quantity,
            unit="EUR",
            occurred_at=now - timedelta(days=generator.uniform(0, 3_650)),
            status="settled",
        )
        for quantity in quantities
    )
    repository.add(events, "benchmark")
    return sum(quantities)


def measure_cpu_seconds(function):
    durations = []
    for _ in range(5):
        start = time.process_time()
        function()
        durations.append(time.process_time() - start)
    return median(durations)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000)
    event_count = parser.parse_args().events
    with (
        tempfile.TemporaryDirectory() as directory,
        SyncMemory.open(directory, embeddings=ConstantEmbeddings()) as memory,
    ):
        user = memory.user("dana")
        expected = add_events(user.aio.repository, event_count)
        for group_by in (None, "day", "week", "month", "key"):

            def aggregate(group_by=group_by):
                groups = user.aggregate_events("expense", group_by=group_by, time_zone="Asia/Tokyo")
                assert sum(group.total for group in groups) == expected

            print(f"group_by={group_by}: {measure_cpu_seconds(aggregate):.3f} s")
        calls = {
            "recall": lambda: user.recall("What did I spend on food?"),
            "add_event": lambda: user.add_event("run", "park", quantity=5, unit="km"),
        }
        for name, function in calls.items():
            print(f"{name}: {measure_cpu_seconds(function):.3f} s")


if __name__ == "__main__":
    main()
