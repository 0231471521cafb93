"""State a fact, restart the process, and query it in a new thread, with the real local model.

RECALL_TEST_LOCAL_MODEL=1 uv run pytest -s tests/test_local_conversation.py
"""

import os
import subprocess
import time

import pytest
from langgraph_sdk import get_sync_client

from tests.server.dev_server import CLI_COMMAND, DevServer, build_environment

pytestmark = pytest.mark.skipif(
    not os.environ.get("RECALL_TEST_LOCAL_MODEL"),
    reason="set RECALL_TEST_LOCAL_MODEL=1: it downloads 3.4 GB and takes minutes",
)


def stream_cli_reply(directory, text):
    with subprocess.Popen(
        [*CLI_COMMAND, "chat", "--message", text],
        cwd=directory,
        env=build_environment(),
        stdout=subprocess.PIPE,
    ) as process:
        while chunk := process.stdout.read1():
            yield chunk.decode()
    assert process.returncode == 0


def stream_server_reply(directory, text):
    server = DevServer(directory)
    server.start()
    try:
        client = get_sync_client(url=server.url)
        graph_input = {"messages": [{"role": "user", "content": text}]}
        for part in client.runs.stream(
            None, "agent", input=graph_input, stream_mode="messages-tuple"
        ):
            assert part.event != "error", part.data
            if part.event == "messages":
                yield part.data[0]["content"]
    finally:
        server.stop()


def run_timed_turn(stream_reply, directory, text):
    start = time.monotonic()
    timed_chunks = [(time.monotonic() - start, chunk) for chunk in stream_reply(directory, text)]
    reply = "".join(chunk for _, chunk in timed_chunks).strip()
    print(f"\n> {text}\n{reply}")
    print(
        f"First word after {timed_chunks[0][0]:.0f} s, exit after {time.monotonic() - start:.0f} s."
    )
    return reply


@pytest.mark.parametrize("stream_reply", [stream_cli_reply, stream_server_reply])
def test_a_stated_fact_is_retrieved_after_a_restart(stream_reply, tmp_path):
    run_timed_turn(stream_reply, tmp_path, "I live in Porto.")
    assert "Porto" in run_timed_turn(stream_reply, tmp_path, "Which city do I live in?")
