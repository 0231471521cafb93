"""Measures first-call and median latency of each feature and interface. See docs/benchmarks.md."""

import argparse
import asyncio
import subprocess
import sys
import time
from datetime import date, timedelta
from functools import partial
from itertools import batched, count, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph_sdk import get_client
from mcp import Client, StdioServerParameters

from benchmarks import results, speed
from benchmarks.datasets import load_locomo
from benchmarks.systems import EMBEDDER
from recall_agent import Memory, MemoryMiddleware, Message
from recall_agent.agent.graph import build_graph
from recall_agent.memory.facts.normalization import build_fact
from recall_agent.memory.facts.versions import add_facts
from recall_agent.memory.records import Passage
from recall_agent.server.store import MemoryStore, user_namespace
from recall_agent.storage.protocol import PAGE_SIZE
from recall_agent.testing import ScriptedModel, notes
from tests.server.dev_server import DevServer, build_environment
from tests.server.endpoint import ScriptedEndpoint
from tests.server.helpers import run_turn, serve_http

USER_ID, EVENTS_USER_ID = "local", "events"
SERIES = ("expense_food", "expense_travel", "expense_home", "steps", "run")
HELD_OUT = slice(5, None)


async def populate_memory(directory, record_count, messages):
    """Store `record_count` records: nine messages per fact, all marked as processed."""
    async with Memory.open(directory) as memory:
        memory.embedder = EMBEDDER
        user = memory.user(USER_ID)
        with EMBEDDER.cache_embeddings():
            await user.add_messages(islice(messages, record_count - record_count // 10))
        for batch in batched(user.repository.scan(Passage), PAGE_SIZE):
            user.repository.update(
                [(p, p.model_copy(update={"status": "read"})) for p in batch], None
            )
        facts = (
            build_fact(
                user.repository, f"Project {n // 10}", f"milestone {n % 10}", f"build {n + 1000}"
            )
            for n in range(record_count // 10)
        )
        for batch in batched(facts, PAGE_SIZE):
            add_facts(user.repository, batch, "benchmark")
        await populate_events(memory.user(EVENTS_USER_ID), record_count)


async def populate_events(user, record_count):
    """Store `record_count` events over one year, and one open commitment per hundred."""
    days = [date(2026, 1, 1) + timedelta(days=n % 365) for n in range(record_count)]
    events = (
        build_fact(
            user.repository,
            "user",
            SERIES[n % len(SERIES)],
            "entry",
            type="event",
            quantity=day.day,
            unit="EUR",
            occurred_at=day,
        )
        for n, day in enumerate(days)
    )
    with EMBEDDER.cache_embeddings():
        for batch in batched(events, PAGE_SIZE):
            add_facts(user.repository, batch, "benchmark")
    for day in days[: record_count // 100]:
        await user.add_commitment(f"Send report {day}", due_at=day)


class LatencyRecorder:
    def __init__(self, record_count, queries):
        self.record_count, self.queries, self.word_counter = record_count, iter(queries), count()

    def get_next_query(self):
        return next(self.queries)

    def generate_word(self):
        return f"zq{next(self.word_counter)}x"

    async def measure(self, row, operation, repeat_count=9):
        latencies = []
        for _ in range(1 + repeat_count):
            start = time.perf_counter()
            await operation()
            latencies.append((time.perf_counter() - start) * 1000)
        self.record_latencies(row, latencies)

    def record_latencies(self, row, latencies):
        metrics = {"first ms": latencies[0], "median ms": median(latencies[1:])}
        results.record_metrics("interfaces", str(self.record_count), row, metrics)


async def measure_python_api(recorder, memory):
    user, created_facts = memory.user(USER_ID), []

    async def set_fact():
        created_facts.append(
            await user.set_fact("user", recorder.generate_word(), recorder.generate_word())
        )

    async def export():
        async for _ in user.export():
            pass

    await recorder.measure("recall", lambda: user.recall(recorder.get_next_query()))

    def add_message():
        return user.add_messages([Message(role="assistant", content=recorder.get_next_query())])

    await recorder.measure("search", lambda: user.search(recorder.get_next_query()))
    await recorder.measure("add a message", add_message)
    await recorder.measure("set_fact", set_fact)
    await recorder.measure("facts of an entity", lambda: user.facts(entity="Project 0"))
    await recorder.measure("all facts", user.facts, 3)
    await recorder.measure("neighbourhood", lambda: user.neighbourhood("Project 0"))
    await recorder.measure("page", lambda: user.page("message"))
    await recorder.measure("why", lambda: user.why(created_facts[0].id))
    await recorder.measure("export", export, 1)
    await recorder.measure("consolidate", user.consolidate, 1)
    return lambda: recorder.measure(
        "forget", lambda: user.forget(about=created_facts.pop().value), 3
    )


async def measure_events(recorder, memory):
    user, commitments = memory.user(EVENTS_USER_ID), []
    memory.model.always("reply", "I see.")

    async def add_commitment():
        commitments.append(await user.add_commitment(recorder.generate_word()))

    operations = {
        "add_event": lambda: user.add_event("run", "entry", quantity=5, unit="km"),
        "aggregate_events": lambda: user.aggregate_events("expense", group_by="week"),
        "list the series": user.aggregate_events,
        "recall a total": lambda: user.recall("What did I spend on food?"),
        "add_commitment": add_commitment,
        "list_commitments": user.list_commitments,
        "close_commitment": lambda: user.close_commitment(commitments.pop().id),
        "list_due_commitments": lambda: memory.list_due_commitments(date(2026, 2, 1)),
        "overview": user.overview,
        "answer_question": lambda: memory.user(USER_ID).answer_question(recorder.get_next_query()),
        "search history": lambda: memory.user(USER_ID).search("milestone", history=True),
    }
    for row, operation in operations.items():
        await recorder.measure(row, operation)


async def measure_agents(recorder, memory):
    graph = build_graph(memory, checkpointer=InMemorySaver())
    agent = create_agent(memory.model, middleware=[MemoryMiddleware(memory)])
    pre_model_latencies, model_call_times = [], []
    memory.model.always(
        "reply", lambda _: model_call_times.append(time.perf_counter()) or "I see. Go on."
    )
    memory.model.always("notes", notes())

    async def run_agent_turn(runnable):
        start = time.perf_counter()
        config = {"configurable": {"thread_id": f"turns {len(pre_model_latencies) // 5}"}}
        state = await runnable.ainvoke(
            {"messages": recorder.get_next_query()}, config, context={"user_id": USER_ID}
        )
        assert state.get("memory", state)["memory_errors"] == []
        pre_model_latencies.append((model_call_times[-1] - start) * 1000)

    await recorder.measure("graph turn", partial(run_agent_turn, graph), 20)
    recorder.record_latencies("graph turn, before the model", pre_model_latencies)
    await recorder.measure("middleware turn", partial(run_agent_turn, agent))


async def measure_store(recorder, memory):
    store, namespace = MemoryStore(memory), user_namespace(USER_ID)
    await recorder.measure(
        "store search", lambda: store.asearch(namespace, query=recorder.get_next_query())
    )
    await recorder.measure(
        "store put", lambda: store.aput((*namespace, "notes"), recorder.generate_word(), {"a": 1})
    )


async def measure_server(recorder, directory):
    with serve_http(ScriptedEndpoint()) as endpoint_url:
        dev_server = DevServer(directory, "--no-reload", OPENAI_BASE_URL=endpoint_url)
        dev_server.start()
        try:
            client = get_client(url=dev_server.url, api_key=None)
            get, post = client.http.get, client.http.post

            def search():
                return post("/memory/search", json={"query": recorder.get_next_query()})

            def build_fact_body():
                return {
                    "key": recorder.generate_word(),
                    "value": recorder.generate_word(),
                }

            await recorder.measure("HTTP search", search)
            await recorder.measure("HTTP list", lambda: get("/memory/records"))
            await recorder.measure("HTTP overview", lambda: get("/memory"))
            await recorder.measure(
                "HTTP remember", lambda: post("/memory/facts", json=build_fact_body())
            )
            query = {"user_id": EVENTS_USER_ID}
            await recorder.measure(
                "HTTP aggregate",
                lambda: get("/memory/events/aggregate", params=query | {"key": "expense"}),
            )
            await recorder.measure(
                "HTTP commitments", lambda: get("/memory/commitments", params=query)
            )
            await recorder.measure(
                "server run", lambda: run_turn(client, recorder.get_next_query()), 5
            )
        finally:
            dev_server.stop()


async def measure_mcp(recorder, directory):
    program = str(Path(sys.executable).with_name("recall-agent"))

    async def call_tool(client, tool, build_arguments):
        assert not (await client.call_tool(tool, build_arguments())).is_error

    for row, user_id, tool, build_arguments in [
        ("MCP search", USER_ID, "search_memory", lambda: {"query": recorder.get_next_query()}),
        ("MCP aggregate", EVENTS_USER_ID, "aggregate_events", lambda: {"key": "expense"}),
    ]:
        server = StdioServerParameters(
            command=program, args=["mcp", "-u", user_id], cwd=directory, env=build_environment()
        )
        async with Client(server) as client:
            await recorder.measure(row, partial(call_tool, client, tool, build_arguments))


async def measure_commands(recorder, directory):
    def run_command(*arguments):
        command_line = [Path(sys.executable).with_name("recall-agent"), *arguments]
        return asyncio.to_thread(
            subprocess.run, command_line, cwd=directory, check=True, capture_output=True
        )

    await recorder.measure(
        "command search", lambda: run_command("search", recorder.get_next_query()), 3
    )
    await recorder.measure("command events", lambda: run_command("events", "-u", EVENTS_USER_ID), 3)
    await recorder.measure("command list", lambda: run_command("list", "messages"), 3)
    await recorder.measure(
        "command remember", lambda: run_command("remember", recorder.get_next_query()), 3
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains locomo/")
    parser.add_argument("size", type=int, help="the number of records; run one size per process")
    parser.add_argument(
        "--directory", type=Path, help="a persistent project directory, populated on first use"
    )
    options = parser.parse_args()
    histories = load_locomo(options.data)[HELD_OUT]
    recorder = LatencyRecorder(
        options.size, (q.text for history in histories for q in history.questions)
    )
    with TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory, "project")
        if not directory.exists():
            await populate_memory(
                directory / ".recall", options.size, speed.iter_messages(options.data, HELD_OUT)
            )
        await measure_commands(recorder, directory)
        await measure_mcp(recorder, directory)
        await measure_server(recorder, directory)
        async with Memory.open(directory / ".recall", model=ScriptedModel()) as memory:
            measure_deletion = await measure_python_api(recorder, memory)
            await measure_agents(recorder, memory)
            await measure_events(recorder, memory)
            await measure_store(recorder, memory)
            # Measured last, because deletion starts a background compaction.
            await measure_deletion()


if __name__ == "__main__":
    asyncio.run(main())
