"""Runs `langgraph dev` with the repository's langgraph.json in a separate directory."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]
PROJECT_VARIABLE_PREFIXES = (
    "RECALL_",
    "OPENAI_",
    "QDRANT_",
    "LANGSMITH_",
    "LANGCHAIN_",
    "LANGGRAPH_",
)
CLI_COMMAND = [sys.executable, "-c", "from recall_agent.cli import main; main()"]
NO_TELEMETRY_VARIABLES = {"LANGGRAPH_CLI_NO_ANALYTICS": "1", "LANGGRAPH_NO_VERSION_CHECK": "1"}


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def build_environment(**variables: str) -> dict[str, str]:
    """Return `os.environ` without the developer's API keys and settings, plus `variables`."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(PROJECT_VARIABLE_PREFIXES)
    }
    return {**inherited, **NO_TELEMETRY_VARIABLES, **variables}


class DevServer:
    def __init__(self, directory: Path, *options: str, **variables: str) -> None:
        self.directory, self.options = directory, options
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_path = directory.with_suffix(".log")
        self.python = sys.executable
        if not (directory / "langgraph.json").exists():
            shutil.copy(ROOT / "langgraph.json", directory)
        (directory / ".env").write_text("".join(f"{k}={v}\n" for k, v in variables.items()))

    def start(self) -> None:
        command = [self.python, "-m", "langgraph_cli", "dev", "--no-browser", *self.options]
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                [*command, "--port", str(self.port), "--n-jobs-per-worker", "4"],
                cwd=self.directory,
                env=build_environment(CRON_SCHEDULER_SLEEP_TIME="1"),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + 180
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(
                    f"langgraph dev did not start:\n{self.log_path.read_text()[-5000:]}"
                )
            time.sleep(0.2)

    def is_ready(self) -> bool:
        try:
            # The URL is plain HTTP, and loading the CA bundle at each poll would cost 20 ms.
            return httpx.get(f"{self.url}/ok", verify=False).is_success
        except httpx.TransportError:
            return False

    def stop(self) -> None:
        """Send SIGINT to the process group. After a 30 s timeout, send SIGKILL and raise."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            raise
