"""Checks each dependency of the agent. A failed check's message gives the remedy."""

import os
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from tempfile import TemporaryDirectory
from typing import NamedTuple

from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver

from recall_agent import Memory, Message
from recall_agent.conversation import with_memory
from recall_agent.errors import ModelError, RecallError, SettingsError, StorageError
from recall_agent.langgraph_compat import DEV_DATABASE_PATH
from recall_agent.memory.retrieval.query import MULTILINGUAL_EMBEDDER, needs_multilingual_embedder
from recall_agent.models.factory import is_local_model, resolve_model_name
from recall_agent.project import load_graph, load_project_config
from recall_agent.settings import Settings, get_variable_name
from recall_agent.storage.protocol import check_collections

MIN_FREE_DISK_BYTES = 500_000_000
LOCAL_DETAIL = "the local try-out model, not loaded here. Set OPENAI_API_KEY for a better one."
PROBE_USER_ID = "doctor"
PROBE_PROMPTS = [
    f"This is a test. Call search_memory once for '{topic}', and no other tool. Then say done."
    for topic in ("tea", "coffee")
]


class CheckResult(NamedTuple):
    check: str
    ok: bool
    detail: str


async def run_checks(memory: Memory) -> list[CheckResult]:
    checks: dict[str, Callable[[Memory], Awaitable[str]]] = {
        "Settings": _check_settings,
        "Qdrant": _check_qdrant,
        "Memories": lambda memory: memory.run_in_executor(
            lambda: check_collections(memory.backend)
        ),
        "Disk": _check_disk_space,
        "LangGraph server": _check_server_files,
        "Embedder": _check_embedder,
        "Search": _check_search,
        "Chat model": _check_chat_model,
        "Memory model": _check_memory_model,
    }
    results = []
    for name, check in checks.items():
        try:
            results.append(CheckResult(name, True, await check(memory)))
        except (RecallError, OSError) as error:
            results.append(CheckResult(name, False, str(error)))
    return results


async def _check_settings(memory: Memory) -> str:
    variables = {name.upper() for name in os.environ if name.upper().startswith("RECALL_")}
    if unknown := sorted(variables - set(map(get_variable_name, Settings.model_fields))):
        raise SettingsError(f"No setting is called {', '.join(unknown)}. See .env.example.")
    return "all names and values are valid"


async def _check_qdrant(memory: Memory) -> str:
    try:
        return memory.backend.check()
    except StorageError as error:
        remedy = "QDRANT_URL, and that it runs" if memory.settings.qdrant_url else "RECALL_DATA_DIR"
        raise StorageError(f"{str(error).rstrip('.')}. Check {remedy}.") from error


async def _check_disk_space(memory: Memory) -> str:
    directory = memory.settings.data_dir.expanduser().resolve()
    existing_path = next(path for path in (directory, *directory.parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_path).free
    detail = f"{free_bytes / 1e9:,.1f} GB free for {directory}"
    if free_bytes < MIN_FREE_DISK_BYTES:
        raise StorageError(f"Only {detail}. Free disk space, or move RECALL_DATA_DIR.")
    return detail


async def _check_server_files(memory: Memory) -> str:
    if pickles := sorted(path.name for path in DEV_DATABASE_PATH.parent.glob("*.pckl")):
        raise StorageError(
            f"{DEV_DATABASE_PATH.parent} holds threads of an older `langgraph dev`, which no "
            f"server reads and no deletion reaches. Delete {', '.join(pickles)}."
        )
    config, flags = load_project_config(), ("disable_a2a", "disable_mcp")
    if config and not all(map(config.get("http", {}).get, flags)):
        return (
            "/a2a or /mcp is on, and stores another agent's text as the user's own. "
            f"Set {' and '.join(flags)} under `http` in langgraph.json."
        )
    return "no .pckl files are left"


async def _check_embedder(memory: Memory) -> str:
    detail = f"{memory.embedder.name}, {memory.embedder.vector_space.size} dimensions"
    repositories = [memory.user(id).repository for id in await memory.users()]
    mismatches = (repository.embedder is not memory.embedder for repository in repositories)
    if await memory.run_in_executor(any, mismatches):
        detail += (
            ". Some memories lack the prefixes that this model needs: run `recall-agent reembed`"
        )
    if await memory.run_in_executor(needs_multilingual_embedder, repositories):
        detail += (
            ". It reads only English, and some memories are in other languages. Set "
            f"RECALL_EMBEDDER={MULTILINGUAL_EMBEDDER} and run `recall-agent reembed`."
        )
    return detail


async def _check_search(memory: Memory) -> str:
    user_ids = await memory.users()
    for id in user_ids:
        await memory.user(id).recall("a test")
    return f"works for every user ({len(user_ids):,})"


async def _check_chat_model(memory: Memory) -> str:
    """Run two turns of the project's graph, since providers reject a malformed history."""
    graph, name = load_graph(), resolve_model_name(memory.settings)
    if is_local_model(name):
        return LOCAL_DETAIL
    async with _open_temporary_memory(memory) as temporary_memory:
        graph = with_memory(graph.copy({"checkpointer": InMemorySaver()}), temporary_memory)
        for prompt in PROBE_PROMPTS:
            state = await graph.ainvoke(
                {"messages": [HumanMessage(prompt)]},
                {"configurable": {"thread_id": PROBE_USER_ID}},
                context={"user_id": PROBE_USER_ID},
            )
    if not any(message.type == "tool" for message in state["messages"]):
        raise ModelError(
            f"{name} called no tool when told to. Check that the agent has search_memory, or set "
            "RECALL_MODEL to one that can call tools."
        )
    return f"{name} completed two turns and called a tool"


async def _check_memory_model(memory: Memory) -> str:
    name = resolve_model_name(memory.settings, for_memory=True)
    if is_local_model(name):
        return LOCAL_DETAIL
    async with _open_temporary_memory(memory) as temporary_memory:
        user = temporary_memory.user(PROBE_USER_ID)
        await user.add_messages([Message(role="user", content="I live in Porto.")])
        result = await user.learn()
    if not result.facts:
        raise ModelError(f"{name} learned nothing from a plain statement. Set RECALL_MEMORY_MODEL.")
    return f"{name} learned a fact"


@asynccontextmanager
async def _open_temporary_memory(memory: Memory) -> AsyncIterator[Memory]:
    # No turn triggers extraction, so that each model's failure is reported by its own check.
    settings = memory.settings.model_copy(update={"learn_every": len(PROBE_PROMPTS) + 1})
    with TemporaryDirectory() as directory:
        async with Memory.open(directory, settings=settings, guide=memory.guide) as opened:
            yield opened
