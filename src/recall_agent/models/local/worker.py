"""The child process that runs the local model, and the parent's client for it.

mistral.rs holds the GIL while it loads a model, which would block a server. Each request has its
own connection, so the listen backlog queues requests, and closing a connection cancels one. Ctrl-C
in a terminal also terminates the child.
"""

import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import cached_assets_path, hf_hub_download
from langchain_core.messages import AIMessageChunk

from recall_agent.errors import ModelError, ModelOutputError
from recall_agent.models.local.prompts import Chat, Json

MODEL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
# Q8_0 processes a prompt eight times slower on CPUs without VNNI.
QUANTIZATION = "Q6K"
MESSAGE_OVERHEAD_TOKENS = 5
# On a CPU, mistral.rs never evicts its prompt cache. This limit is 4 GB with the default model.
MAX_CACHED_TOKENS = 24_000
CACHE_BLOCK_TOKENS = 512


class Worker:
    """The parent's client for the child process. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._auth_key = secrets.token_hex()
        self._process: subprocess.Popen[str] | None = None
        self._port = 0

    def start(self, repo: str) -> None:
        with self._lock:
            if self._process and self._process.poll() is None:
                return
            # Rayon's threads busy-wait, so having more threads than free cores is very slow.
            thread_env = {"RAYON_NUM_THREADS": str((os.cpu_count() or 1) // 2 or 1)}
            process = subprocess.Popen(
                [sys.executable, "-P", __file__, download_model(repo)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env=thread_env
                | dict(os.environ)
                | {"RUST_LOG": "off", "WORKER_KEY": self._auth_key},
            )
            assert process.stdout
            if not (line := process.stdout.readline().strip()).isdigit():
                process.communicate()
                reason = line or "its process exited, possibly out of memory"
                raise ModelError(f"Could not load the local model {repo}: {reason}")
            self._process, self._port = process, int(line)

    def stream_reply(self, **request: Any) -> Iterator[AIMessageChunk]:
        try:
            with Client(("127.0.0.1", self._port), authkey=self._auth_key.encode()) as connection:
                connection.send(request)
                while (chunk := connection.recv()) is not None:
                    if isinstance(chunk, ModelError):
                        raise chunk
                    yield chunk
        except (EOFError, OSError) as error:
            raise ModelError("The local model process exited, possibly out of memory.") from error


def download_model(repo: str) -> Path:
    if Path(repo).is_dir():
        return Path(repo)
    try:
        return [_download_file(repo, name) for name in MODEL_FILES][-1].parent
    # huggingface_hub propagates its HTTP library's errors, so there is no common base class.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"Could not download the local model {repo}: {reason}") from error


def _download_file(repo: str, name: str) -> Path:
    with suppress(FileNotFoundError):
        return Path(hf_hub_download(repo, name, local_files_only=True))
    return Path(hf_hub_download(repo, name))


def _serve(model_directory: Path) -> None:
    """Run the child process: print a port or an error, then serve until the parent exits."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    try:
        runner = _load_runner(model_directory)
    except (ValueError, OSError) as error:
        print(error, flush=True)
        os._exit(1)
    listener = Listener(("127.0.0.1", 0), backlog=128, authkey=os.environ["WORKER_KEY"].encode())
    print(listener.address[1], flush=True)
    cached_tokens = 0
    while True:
        with suppress(OSError, EOFError, AuthenticationError), listener.accept() as connection:
            request = connection.recv()
            try:
                token_count = _truncate_chat(runner, request["messages"], request["max_tokens"])
                cached_tokens += token_count + CACHE_BLOCK_TOKENS
                _send_reply(runner, request, connection)
            except ValueError as error:
                connection.send(ModelOutputError(f"The local model could not answer: {error}"))
        if cached_tokens > MAX_CACHED_TOKENS:
            del runner
            runner, cached_tokens = _load_runner(model_directory), 0


def _load_runner(model_directory: Path) -> Any:
    """Load the model. Quantization takes a minute, so its output is cached with the downloads."""
    from mistralrs import Runner, Which

    plain_model: Any = Which.Plain
    version = f"{(model_directory / MODEL_FILES[-1]).stat().st_mtime_ns}-{QUANTIZATION}"
    cache_path = cached_assets_path("recall-agent", model_directory.name, version) / "ready"
    with FileLock(cache_path.with_name("lock")):
        if not cache_path.exists():
            (partial_path := cache_path.with_name("part")).mkdir(exist_ok=True)
            source = plain_model(str(model_directory), write_uqff=partial_path / "m.uqff")
            Runner(source, in_situ_quant=QUANTIZATION)
            partial_path.rename(cache_path)
    uqff_files = sorted(map(str, cache_path.glob("*.uqff")))
    return Runner(plain_model(str(cache_path), from_uqff=uqff_files))


def _truncate_chat(runner: Any, chat: Chat, reply_tokens: int) -> int:
    """Drop the oldest messages of `chat` until it fits the context, and return its token count.

    The system message and the last message are never dropped.
    """
    budget = runner.max_sequence_length() - reply_tokens
    token_counts = [
        len(runner.tokenize_text(message["content"], False, None)) + MESSAGE_OVERHEAD_TOKENS
        for message in chat
    ]
    while sum(token_counts) > budget:
        if (oldest := int(chat[0]["role"] == "system")) >= len(chat) - 1:
            raise ValueError(f"the input has {sum(token_counts):,} tokens, and only {budget:,} fit")
        del chat[oldest], token_counts[oldest]
    return sum(token_counts)


def _send_reply(runner: Any, request: Json, connection: Connection[Any, Any]) -> None:
    from mistralrs import ChatCompletionRequest

    completion = ChatCompletionRequest(model="default", stream=True, temperature=0, **request)
    for response in runner.send_chat_completion_request(completion):
        chunk = AIMessageChunk(content=response.choices[0].delta.content or "")
        if reason := response.choices[0].finish_reason:
            chunk.response_metadata = {"finish_reason": reason}
            chunk.usage_metadata = {
                "input_tokens": response.usage.prompt_tokens,
                "output_tokens": response.usage.completion_tokens,
                "total_tokens": response.usage.total_tokens,
            }
        connection.send(chunk)
    connection.send(None)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
