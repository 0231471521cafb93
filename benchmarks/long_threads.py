"""Measures turn latency and checkpoint size as a thread grows. See docs/benchmarks.md."""

import argparse
import asyncio
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph_sdk import get_client

from benchmarks import results, speed
from recall_agent import Memory
from recall_agent.agent.graph import build_graph
from recall_agent.testing import ScriptedModel, notes
from tests.server.dev_server import DevServer
from tests.server.endpoint import ScriptedEndpoint
from tests.server.helpers import build_input, serve_http

THREAD_LENGTHS, WINDOW_TURNS = (10, 300), 5
SIZE_QUERY = """SELECT (SELECT sum(length(checkpoint) + length(metadata)) FROM checkpoints)
    + (SELECT sum(length(value)) FROM writes)"""


async def measure_in_process(data_directory: Path) -> None:
    messages, model = speed.iter_messages(data_directory, slice(5, None)), ScriptedModel()
    model.always("reply", lambda _: next(messages).content)
    model.always("notes", notes())
    model.always("summary", "They spoke of their week.")
    config, latencies = {"configurable": {"thread_id": "long"}}, []
    with TemporaryDirectory() as directory:
        async with (
            Memory.open(directory, model=model) as memory,
            AsyncSqliteSaver.from_conn_string(":memory:") as saver,
        ):
            graph = build_graph(memory, checkpointer=saver)
            for turn in range(1, max(THREAD_LENGTHS) + 1):
                start = time.perf_counter()
                graph_input = {"messages": next(messages).content}
                state = await graph.ainvoke(graph_input, config, context={"user_id": "dana"})
                latencies.append((time.perf_counter() - start) * 1000)
                assert state["memory_errors"] == []
                if turn in THREAD_LENGTHS:
                    [(byte_count,)] = await saver.conn.execute_fetchall(SIZE_QUERY)
                    metrics = {
                        "turn ms": median(latencies[-WINDOW_TURNS:]),
                        "all checkpoints kB": byte_count / 1000,
                    }
                    results.record_metrics("long_threads", "graph", f"{turn} turns", metrics)


async def measure_on_server(data_directory: Path) -> None:
    """Measure the size on `langgraph dev`. Its scripted model always gives the same short reply."""
    messages = speed.iter_messages(data_directory, slice(5, None))
    with TemporaryDirectory() as directory, serve_http(ScriptedEndpoint()) as endpoint_url:
        server = DevServer(Path(directory), "--no-reload", OPENAI_BASE_URL=endpoint_url)
        server.start()
        try:
            client = get_client(url=server.url, api_key=None)
            thread = (await client.threads.create())["thread_id"]
            for _ in range(max(THREAD_LENGTHS)):
                await client.runs.wait(thread, "agent", input=build_input(next(messages).content))
            print(await client.http.get(f"/threads/{thread}/storage"))
        finally:
            server.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains locomo/")
    parser.add_argument("--server", action="store_true", help="use `langgraph dev`")
    options = parser.parse_args()
    asyncio.run((measure_on_server if options.server else measure_in_process)(options.data))
