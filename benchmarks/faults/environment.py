"""Shared scenario setup: local Qdrant nodes, a fake model endpoint and random test data."""

import os
import random
import re
import string
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import httpx
from langgraph.checkpoint.memory import InMemorySaver

from recall_agent import Memory
from recall_agent.agent.graph import build_graph
from recall_agent.settings import Settings
from tests.server.dev_server import find_free_port
from tests.server.endpoint import build_notes_call, build_response, get_requested_schema
from tests.server.helpers import serve_http

# A scenario's metrics and its violation counts. Every violation count must be zero.
ScenarioResult = tuple[dict[str, float], dict[str, float]]

HANG_SECONDS = 600
STRICT_MODE_PREFIX = "QDRANT__STORAGE__COLLECTION__STRICT_MODE__"


class QdrantNode:
    """A Qdrant process on loopback, in strict mode."""

    def __init__(
        self, binary: Path, directory: Path, *, cluster: bool, bootstrap_node: QdrantNode | None
    ) -> None:
        http_port, grpc_port, peer_port = (find_free_port() for _ in range(3))
        self.url, self.peer_url = f"http://127.0.0.1:{http_port}", f"http://127.0.0.1:{peer_port}"
        self.directory = directory
        self.command = [str(binary.resolve()), "--disable-telemetry"]
        self.command += ["--uri", self.peer_url] if cluster else []
        self.command += ["--bootstrap", bootstrap_node.peer_url] if bootstrap_node else []
        self.environment_variables = {
            "QDRANT__SERVICE__HOST": "127.0.0.1",
            "QDRANT__SERVICE__HTTP_PORT": str(http_port),
            "QDRANT__SERVICE__GRPC_PORT": str(grpc_port),
            "QDRANT__CLUSTER__ENABLED": str(cluster).lower(),
            "QDRANT__CLUSTER__P2P__PORT": str(peer_port),
            f"{STRICT_MODE_PREFIX}ENABLED": "true",
            f"{STRICT_MODE_PREFIX}UNINDEXED_FILTERING_RETRIEVE": "false",
            f"{STRICT_MODE_PREFIX}UNINDEXED_FILTERING_UPDATE": "false",
        }

    def start(self) -> None:
        self.directory.mkdir(exist_ok=True)
        with (self.directory / "log").open("a") as log:
            environment = {**os.environ, **self.environment_variables}
            self.process = subprocess.Popen(
                self.command, cwd=self.directory, env=environment, stdout=log, stderr=log
            )
        while self.process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/readyz").is_success:
                    return
            time.sleep(0.2)
        raise SystemExit(f"Qdrant did not start:\n{(self.directory / 'log').read_text()[-2000:]}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class FakeModelEndpoint:
    """An OpenAI-compatible endpoint that replies "Noted." and extracts "My KEY is VALUE." facts."""

    def __init__(self) -> None:
        self.prompts: list[str] = []
        self.faults: dict[str, str] = {}  # "429" or "hang", for the job "reply" or "notes".

    def __call__(self, request: dict[str, Any]) -> tuple[Any, ...]:
        prompt = "\n".join(str(message["content"]) for message in request["messages"])
        self.prompts.append(prompt)
        job = "notes" if get_requested_schema(request) == "Notes" else "reply"
        if self.faults.get(job) == "429":
            return "application/json", '{"error": {"message": "Too many requests."}}', 429
        if self.faults.get(job) == "hang":
            time.sleep(HANG_SECONDS)
        statements = re.findall(r"User: (My (\w+) is (\w+))", prompt)
        return build_response(
            request, [build_notes_call(statements) if job == "notes" else {"content": "Noted."}]
        )


class FaultEnvironment(ExitStack):
    def __init__(self, directory: Path, binary: Path | None, node_count: int, layout: str) -> None:
        super().__init__()
        self.directory, self.model = directory, FakeModelEndpoint()
        self.nodes: list[QdrantNode] = []
        for index in range(node_count if binary else 0):
            bootstrap_node = self.nodes[0] if index else None
            self.nodes.append(
                QdrantNode(
                    binary,
                    directory / f"node{index}",
                    cluster=node_count > 1,
                    bootstrap_node=bootstrap_node,
                )
            )
        self.settings = Settings(
            _env_file=None,
            data_dir=directory / "data",
            qdrant_url=self.nodes[0].url if binary else None,
            qdrant_api_key=None,
            qdrant_layout=layout,
            qdrant_shards=node_count if layout == "shared" else 1,
            qdrant_replicas=node_count,
            openai_base_url=self.enter_context(serve_http(self.model)),
            openai_api_key="made-up",
            model="stand-in",
            memory_model=None,
        )

    def __enter__(self) -> Self:
        for node in self.nodes:
            self.callback(node.kill)
            node.start()
        return self

    def open_memory(self, **overrides: Any) -> Memory:
        return Memory.open(settings=self.settings.model_copy(update=overrides))


class Agent:
    def __init__(self, memory: Memory) -> None:
        self.graph = build_graph(memory, checkpointer=InMemorySaver())

    async def send_message(self, user_id: str, text: str, thread: str = "main") -> dict[str, Any]:
        config = {"configurable": {"thread_id": f"{user_id}/{thread}"}}
        return await self.graph.ainvoke({"messages": [text]}, config, context={"user_id": user_id})


def generate_word() -> str:
    return "".join(random.choices(string.ascii_lowercase, k=12))
