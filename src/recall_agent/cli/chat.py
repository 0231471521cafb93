"""The terminal chat. Replies go to standard output, and all else to standard error."""

import json
import logging
import signal
import sqlite3
import sys
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import AsyncFileLock, Timeout
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command, Interrupt

from recall_agent.cli.options import get_local_time_zone
from recall_agent.cli.output import (
    escape_for_terminal,
    print_notice,
    print_text,
    stderr_console,
    stdout_console,
)
from recall_agent.client.deletion import purge_terminal_threads
from recall_agent.client.memory import Memory
from recall_agent.conversation import with_memory
from recall_agent.errors import InputError, ModelOutputError, RecallError, StorageError
from recall_agent.memory.records import DELETED_PLACEHOLDER, derive_id, replace_surrogates
from recall_agent.models.factory import is_local_model, resolve_model_name
from recall_agent.project import load_graph, open_memory
from recall_agent.settings import LOCAL_USER, Settings
from recall_agent.text.formatting import format_counts
from recall_agent.threads.sqlite_store import BUSY_TIMEOUT_SECONDS

MAX_THREAD_ID_LENGTH = 200
MAX_STATUS_LENGTH = 200
# The local model processes about 35 prompt tokens per second on one core.
LOCAL_RECALL_TOKENS = 250
LOCAL_MODEL_WARNING = (
    "This is a small try-out model that runs on this machine. It is slow and often wrong. "
    "Set OPENAI_API_KEY in .env for a capable one."
)


async def run_chat(
    settings: Settings,
    user_id: str | None,
    *,
    thread: str | None,
    message: str | None,
    incognito: bool,
    spaces: Sequence[str] | None = None,
) -> None:
    """Run turns until standard input ends, or a single turn if `message` is given."""
    user_id = LOCAL_USER if user_id is None else user_id
    if message is not None and not message.strip():
        raise InputError("The message is empty.")
    if thread is not None and not (
        0 < len(thread) <= MAX_THREAD_ID_LENGTH and thread.isprintable()
    ):
        raise InputError(f"A thread id needs 1 to {MAX_THREAD_ID_LENGTH} printable characters.")
    # Memory failures are printed from the state, so their log records would be duplicates.
    logging.getLogger("recall_agent").addHandler(logging.NullHandler())
    # Handle SIGTERM and SIGHUP as SIGINT, so that they lose no more state than Ctrl-C does.
    for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(signal_number) is signal.SIG_DFL:
            signal.signal(signal_number, lambda *_: signal.raise_signal(signal.SIGINT))
    model_name, is_persistent = resolve_model_name(settings), bool(thread or not incognito)
    context: dict[str, Any] = {
        "user_id": user_id,
        "timezone": get_local_time_zone().key,
        "incognito": incognito,
        "spaces": spaces or [],
    }
    if is_local_model(model_name):
        context["recall_tokens"] = LOCAL_RECALL_TOKENS
    thread_id = thread or uuid.uuid4().hex[:8]
    config: Any = {"configurable": {"thread_id": thread_id}}

    async with (
        open_memory(settings) as memory,
        _open_saver(
            path := memory.get_thread_file_path(user_id) if is_persistent else None
        ) as saver,
    ):
        _load_models(memory, await memory.chat_model(), model_name)
        graph = with_memory(load_graph().copy({"checkpointer": saver}), memory)
        if thread and not await saver.aget_tuple(config):
            _print_status(f"There is no thread {thread} yet, so it starts here.")
        user = memory.user(user_id, actor="cli")
        version = await purge_terminal_threads(user, "")
        try:
            interrupts: Sequence[Interrupt] = (await graph.aget_state(config)).interrupts
            _print_interrupt(() if message else interrupts)
            for text in [message] if message else _read_input_lines():
                try:
                    graph_input = _build_graph_input(text, interrupts)
                    async with _lock_thread(path, thread_id):
                        interrupts = await _run_turn(graph, graph_input, config, context)
                    _print_interrupt(interrupts)
                except ModelOutputError as error:
                    if message:
                        raise
                    interrupts = ()
                    print_notice(str(error), style="red")
                finally:
                    # A turn is saved only at its end, which can be after a deletion's purge.
                    version = await purge_terminal_threads(user, version)
        finally:
            if is_persistent and await saver.aget_tuple(config):
                _print_status(f"To go on, add --thread {thread_id}")


@asynccontextmanager
async def _lock_thread(path: Path | None, thread_id: str) -> AsyncIterator[None]:
    """Run one turn at a time in a thread, as two would each save a branch without the other."""
    if not path:
        yield
        return
    lock = AsyncFileLock(path.with_name(f"{derive_id(thread_id)}.lock"))
    try:
        await lock.acquire(blocking=False)
    except Timeout:
        _print_status("Waiting for another chat's turn in this thread to end.")
        await lock.acquire()
    try:
        yield
    finally:
        await lock.release()


def _build_graph_input(text: str, interrupts: Sequence[Interrupt]) -> Any:
    """Return `text` as a new message, or as the resume value of the first interrupt."""
    if not interrupts:
        return {"messages": [HumanMessage(replace_surrogates(text))]}
    answer: Any = replace_surrogates(text)
    with suppress(ValueError):
        # An interrupt may expect a boolean or an object. A number stays a string, as typed.
        answer = parsed if isinstance(parsed := json.loads(text), bool | dict | list) else answer
    return Command(resume={interrupts[0].id: answer})


def _print_interrupt(interrupts: Sequence[Interrupt]) -> None:
    if interrupts:
        value = interrupts[0].value
        print_text(
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        )


async def _run_turn(graph: Any, graph_input: Any, config: Any, context: Any) -> Sequence[Interrupt]:
    """Stream a turn until it ends or is interrupted, and return its interrupts."""
    events = graph.astream(
        graph_input, config, context=context, stream_mode=["messages", "updates"], durability="exit"
    )
    interrupts: list[Interrupt] = []
    needs_newline = False
    with stderr_console.status("Thinking") as spinner:
        try:
            async for mode, event in events:
                if mode == "messages":
                    if isinstance(event[0], AIMessage) and event[0].text:
                        spinner.stop()
                        stdout_console.print(
                            escape_for_terminal(event[0].text), end="", soft_wrap=True
                        )
                        needs_newline = True
                    continue
                if needs_newline:
                    stdout_console.print()
                    needs_newline = False
                interrupts += event.pop("__interrupt__", ())
                for node, updates in event.items():
                    for update in updates if isinstance(updates, list) else [updates or {}]:
                        _print_tool_calls(update)
                    spinner.update("Remembering" if node == "summarize" else "Thinking")
                spinner.start()
        finally:
            if needs_newline:
                stdout_console.print()
    if not interrupts:
        _print_memory_summary((await graph.aget_state(config)).values)
    return interrupts


def _print_tool_calls(update: dict[str, Any]) -> None:
    for message in update.get("messages", []):
        if getattr(message, "content", None) == DELETED_PLACEHOLDER:
            continue
        for call in getattr(message, "tool_calls", []):
            _print_status(f"→ {call['name']} {json.dumps(call['args'], ensure_ascii=False)}")
        if getattr(message, "type", "") == "tool":
            _print_status(f"← {message.text}")


def _print_memory_summary(state: dict[str, Any]) -> None:
    state = state.get("memory", state)  # The middleware nests its state under this key.
    if "memory_status" not in state:  # A parent graph may keep nothing but the messages.
        return
    recalled_count = len(state.get("shown_ids", []))
    parts = [f"recalled {format_counts({'record': recalled_count})}"]
    if state["memory_status"] in ("off", "unavailable"):
        parts = [f"memory is {state['memory_status']}"]
    parts += [f"learned {fact}" for fact in state["learned"]]
    if state["rejected"]:
        parts.append(f"rejected {format_counts({'claim': len(state['rejected'])})}")
    print_notice(" · ".join(parts), style="dim")
    for failure in state["memory_errors"]:
        print_notice(failure, style="yellow")


def _print_status(text: str) -> None:
    line = " ".join(text.split())
    print_notice(line[:MAX_STATUS_LENGTH] + "…" * (len(line) > MAX_STATUS_LENGTH), style="dim")


def _read_input_lines() -> Iterator[str]:
    if is_interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` editing and history.
        _print_status("Ctrl-C or Ctrl-D leaves.")
    while True:
        try:
            with _enable_keyboard_interrupt():
                line = input("\n> " if is_interactive else "")
        except (EOFError, KeyboardInterrupt) as error:
            if is_interactive:
                stderr_console.print()
            if isinstance(error, EOFError):
                return
            raise
        except UnicodeDecodeError:
            raise InputError(f"The input is not {sys.stdin.encoding} text.") from None
        if line.strip():
            yield line


def _load_models(memory: Memory, model: Any, model_name: str) -> None:
    """Load the models before the first turn, so that downloads can show progress."""
    with _enable_keyboard_interrupt():
        if is_local_model(model_name):
            print_notice(LOCAL_MODEL_WARNING, style="yellow")
            model.download()
            with stderr_console.status("Loading the model. The first time takes a minute or two."):
                model.load()
        # The turn reports this failure, and still replies.
        with suppress(RecallError):
            memory.embedder.embed_query("hello")


@contextmanager
def _enable_keyboard_interrupt() -> Iterator[None]:
    """Let Ctrl-C interrupt blocking calls, which the event loop's handler would wait for."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@asynccontextmanager
async def _open_saver(path: Path | None) -> AsyncIterator[AsyncSqliteSaver]:
    if path:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        async with AsyncSqliteSaver.from_conn_string(str(path or ":memory:")) as saver:
            await saver.conn.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_SECONDS * 1000}")
            await saver.setup()
            yield saver
    except sqlite3.Error as error:
        raise StorageError(f"Cannot use the chat's threads in {path}: {error}") from error
