"""Measures retrieval latency, import rate, memory use and stalls. See docs/benchmarks.md."""

import argparse
import asyncio
import resource
import subprocess
import sys
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from functools import partial
from importlib.util import find_spec
from itertools import count, cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import results
from benchmarks.datasets import load_beam, load_locomo, load_locomo_with_facts
from benchmarks.systems import (
    BASELINES,
    EMBEDDER,
    RECALL_AGENT,
    SYSTEMS,
    RecallAgent,
    open_recall_agent,
)
from recall_agent import Memory, Message, UserMemory
from recall_agent.settings import Settings
from recall_agent.storage.protocol import Query

MAX_BASELINE_MESSAGES = 10_000
QUERY_COUNT, WARM_UP_QUERY_COUNT = 100, 5

Clock = Callable[[], float]
Search = Callable[[str], Awaitable[object]]


def iter_messages(data_directory: Path, conversations: slice = slice(None)) -> Iterator[Message]:
    """Yield LoCoMo's 5,882 messages indefinitely, with new thread ids in each repetition."""
    histories = load_locomo(data_directory)[conversations]
    for repetition in count():
        for history in histories:
            for message in history.messages:
                thread = f"{repetition}/{history.name}/{message.thread}"
                yield message.model_copy(update={"thread": thread, "id": f"{thread}/{message.id}"})


def read_batch(messages: Iterator[Message], batch_size: int) -> list[Message]:
    return list(islice(messages, batch_size))


def load_queries(data_directory: Path) -> list[str]:
    """Return distinct queries about the first two conversations, which every size includes."""
    texts = sorted(
        {q.text for history in load_locomo(data_directory)[:2] for q in history.questions}
    )
    return np.random.default_rng(0).permutation(texts).tolist()[: WARM_UP_QUERY_COUNT + QUERY_COUNT]


async def measure_ms(operation: Awaitable[object], clock: Clock = time.perf_counter) -> float:
    start = clock()
    await operation
    return (clock() - start) * 1000


async def compare_latencies(
    data_directory: Path, searches: dict[tuple[str, str], Search], clock: Clock
) -> None:
    """Send each query to every search in turn, so that all run under the same load."""
    search_functions = searches.values()
    latencies = [
        [await measure_ms(search(query), clock) for search in search_functions]
        for query in load_queries(data_directory)
    ]
    for (group, row), column in zip(
        searches, np.transpose(latencies[WARM_UP_QUERY_COUNT:]), strict=True
    ):
        results.record_metrics("speed", group, row, compute_percentiles(column))


def compute_percentiles(latencies: Sequence[float]) -> dict[str, float]:
    return {"p50 ms": float(np.median(latencies)), "p95 ms": float(np.percentile(latencies, 95))}


async def run_bare_vector_query(user: UserMemory, query: str) -> None:
    """Run the lower bound of any dense search: one embedding and one vector query."""
    user.repository.collection.query([Query([], 10, EMBEDDER.embed_query(query))])


async def measure_recall_time(data_directory: Path, sizes: list[int]) -> None:
    """Measure CPU time, which a busy machine distorts least. mem0 is included if installed."""
    names = [name for name in (RECALL_AGENT, *BASELINES) if name != "mem0" or find_spec("mem0")]
    for size in sizes:
        group, messages = f"recall at {size}", read_batch(iter_messages(data_directory), size)
        searches: dict[tuple[str, str], Search] = {}
        async with AsyncExitStack() as stack:
            with EMBEDDER.cache_embeddings():
                for name in names if size <= MAX_BASELINE_MESSAGES else [RECALL_AGENT]:
                    system = await stack.enter_async_context(SYSTEMS[name]())
                    await system.add(messages)
                    searches[group, name] = system.search
                    if isinstance(system, RecallAgent):
                        searches[group, "floor"] = partial(run_bare_vector_query, system.user)
            await compare_latencies(data_directory, searches, time.process_time)


async def measure_with_facts(data_directory: Path, sizes: list[int]) -> None:
    """Measure the CPU time of the first recall, later ones and `search`, with a tenth facts."""
    observations = [o for h in load_locomo_with_facts(data_directory) for o in h.observations]
    for size in sizes:
        group = f"a tenth facts at {size}"
        with TemporaryDirectory() as directory:
            async with Memory.open(directory) as memory:
                memory.embedder = EMBEDDER
                system = RecallAgent(memory.user("user"))
                with EMBEDDER.cache_embeddings():
                    await system.add(read_batch(iter_messages(data_directory), size - size // 10))
                    await system.add_observations(observations[: size // 10])
            async with Memory.open(directory) as memory:
                memory.embedder = EMBEDDER
                user = memory.user("user")
                first_call = user.recall(load_queries(data_directory)[0])
                first_ms = await measure_ms(first_call, time.process_time)
                results.record_metrics("speed", group, "first recall", {"ms": first_ms})
                searches: dict[tuple[str, str], Search] = {
                    (group, "recall"): user.recall,
                    (group, "search"): user.search,
                }
                await compare_latencies(data_directory, searches, time.process_time)


async def measure_options(data_directory: Path, sizes: list[int]) -> None:
    """Measure the cost of spaces and `search`: CPU time, or wall time if QDRANT_URL is set."""
    with TemporaryDirectory() as directory:
        settings = Settings.load(data_dir=directory, qdrant_prefix=f"speed_{uuid.uuid4().hex[:8]}")
        async with Memory.open(settings=settings) as memory:
            memory.embedder = EMBEDDER
            user, spaces = memory.user("user"), [memory.space(name) for name in "abc"]
            with EMBEDDER.cache_embeddings():
                await user.add_messages(read_batch(iter_messages(data_directory), sizes[0]))
                for space, history in zip(
                    spaces, load_locomo_with_facts(data_directory), strict=False
                ):
                    text = "\n\n".join(message.content for message in history.messages)
                    await space.add_document("talk", text)
                    await RecallAgent(space).add_observations(history.observations[:50])
            group = f"{'server' if settings.qdrant_url else 'embedded'} at {sizes[0]}"
            searches: dict[tuple[str, str], Search] = {
                (group, "recall"): user.recall,
                (group, "with three spaces"): partial(user.recall, spaces=spaces),
                (group, "search, reranked" if settings.reranker else "search"): user.search,
            }
            clock = time.perf_counter if settings.qdrant_url else time.process_time
            await compare_latencies(data_directory, searches, clock)
            for owner in (user, *spaces):
                await owner.erase()


async def measure_import_rate(data_directory: Path, sizes: list[int]) -> None:
    """Import 1,000 messages, in batches of 200 that go to each system in turn."""
    messages = iter_messages(data_directory)
    async with AsyncExitStack() as stack:
        systems = {
            n: await stack.enter_async_context(SYSTEMS[n]()) for n in (RECALL_AGENT, *BASELINES)
        }
        batches = [read_batch(messages, size) for size in (100, *[200] * 5)]
        latencies = [
            [await measure_ms(s.add(batch)) for s in systems.values()] for batch in batches
        ]
    for name, total in zip(systems, np.sum(latencies[1:], axis=0), strict=True):
        results.record_metrics(
            "speed", "import", name, {"messages a second": 1_000 / (total / 1000)}
        )


async def measure_long_reply(data_directory: Path, sizes: list[int]) -> None:
    replies = "\n".join(
        m.content for m in load_beam(data_directory)[0].messages if m.role == "assistant"
    )
    async with open_recall_agent() as system:
        await system.add(read_batch(iter_messages(data_directory), 200))
        for length in (500, 5_000, 50_000):
            texts = (replies[n * length :][:length] for n in range(7))
            turns = ([Message(role="assistant", content=text)] for text in texts)
            latencies = [await measure_ms(system.add(turn)) for turn in turns]
            results.record_metrics(
                "speed", "storing a reply", f"{length} characters", compute_percentiles(latencies)
            )


async def measure_resident_memory(data_directory: Path, sizes: list[int]) -> None:
    """Measure this process's peak RSS during import and retrieval. Run it in its own process."""
    messages, stored_count = iter_messages(data_directory), 0
    async with open_recall_agent() as system:
        with EMBEDDER.cache_embeddings():
            for size in sizes:
                stored_count += await system.user.add_messages(
                    islice(messages, size - stored_count)
                )
                for query in load_queries(data_directory):
                    await system.search(query)
                unit = 2**20 if sys.platform == "darwin" else 2**10
                peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
                results.record_metrics("speed", "resident", str(size), {"peak MB": peak_mb})


async def measure_stall(data_directory: Path, sizes: list[int]) -> None:
    """Measure one user's retrieval latency while another user imports 3,000 messages."""
    async with open_recall_agent() as system:
        await system.add(read_batch(iter_messages(data_directory), 1_000))
        queries, latencies = cycle(load_queries(data_directory)), []
        await system.search(next(queries))
        other_user = system.user.memory.user("other")
        import_task = asyncio.create_task(
            other_user.add_messages(read_batch(iter_messages(data_directory), 3_000))
        )
        while not import_task.done():
            latencies.append(await measure_ms(system.search(next(queries))))
        await import_task
    results.record_metrics(
        "speed",
        "during an import",
        RECALL_AGENT,
        compute_percentiles(latencies) | {"max ms": max(latencies)},
    )


async def measure_cold_start(data_directory: Path, sizes: list[int]) -> None:
    program = Path(sys.executable).with_name("recall-agent")
    with TemporaryDirectory() as directory:
        async with Memory.open(Path(directory, ".recall")) as memory:
            await memory.user("user").add_messages(read_batch(iter_messages(data_directory), 1_000))
        commands = (
            [program, "search", query, "--user", "user"]
            for query in load_queries(data_directory)[:7]
        )
        run = partial(subprocess.run, cwd=directory, check=True, capture_output=True)
        latencies = [await measure_ms(asyncio.to_thread(run, command)) for command in commands]
    results.record_metrics("speed", "command line", "search", compute_percentiles(latencies))


BENCHMARKS = {
    "recall-time": measure_recall_time,
    "with-facts": measure_with_facts,
    "options": measure_options,
    "import-rate": measure_import_rate,
    "long-reply": measure_long_reply,
    "resident": measure_resident_memory,
    "stall": measure_stall,
    "cold-start": measure_cold_start,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=BENCHMARKS)
    parser.add_argument("data", type=Path, help="the directory that contains locomo/ and beam/")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1_000, 10_000, 100_000])
    arguments = parser.parse_args()
    asyncio.run(BENCHMARKS[arguments.measure](arguments.data, arguments.sizes))
