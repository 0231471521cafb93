"""Finds a user's threads on LangGraph's server, and purges deleted text from them."""

import asyncio
import contextvars
import logging
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cachetools import LRUCache
from langchain_core.messages import messages_from_dict
from langgraph.constants import END
from langgraph_sdk import get_client
from langgraph_sdk.client import LangGraphClient
from langgraph_sdk.errors import BadRequestError, ConflictError, NotFoundError
from langgraph_sdk.schema import Thread

from recall_agent.client.session import (
    delete_server_intents,
    load_server_purge_version,
    load_tombstone_index,
)
from recall_agent.client.user_memory import UserMemory
from recall_agent.errors import StorageError
from recall_agent.langgraph_compat import DEV_DATABASE_PATH, is_dev_server
from recall_agent.server.auth import OWNER_KEY
from recall_agent.settings import LOCAL_USER
from recall_agent.threads.deletions import ThreadDeletions
from recall_agent.threads.metadata import METADATA_KEY, ThreadState
from recall_agent.threads.protocol import SavedThread, purge_saved_thread
from recall_agent.threads.purge import build_empty_state, purge_thread_state
from recall_agent.threads.sqlite_store import connect_sqlite, vacuum_sqlite

SERVER_PAGE_SIZE = 1_000
ACTIVE_RUN_STATUSES = ("pending", "running")
# The middleware and a parent graph have no `user_id`, but the requests name their owner.
USER_ID_PATHS = {
    "field": "values.user_id",
    "mark": f"values.messages[0].response_metadata.{METADATA_KEY}.owner",
}

# A stored key of thread metadata: the watermark that the history has been purged of.
PURGE_WATERMARK_KEY = "memory_purged"
EMPTY_UPDATE: dict[str, Any] = {"messages": []}
PURGE_TIMEOUT_SECONDS = 20
# The time that a client has to fetch the reply of a run that has just ended.
GRACE_PERIOD_SECONDS = 3
MAX_TRACKED_USERS = 10_000

logger = logging.getLogger(__name__)


async def find_user_threads(
    client: LangGraphClient, user: UserMemory
) -> tuple[list[str], list[str]]:
    """Return the ids of the user's threads, and of those whose user cannot be determined.

    Without authentication no thread has an owner in its metadata, so every thread is read.
    """
    is_auth_enabled = user.memory.settings.is_auth_enabled
    threads = await fetch_all_pages(
        client.threads.search,
        metadata={OWNER_KEY: user.id} if is_auth_enabled else None,
        select=["thread_id"],
        extract=USER_ID_PATHS,
        sort_by="created_at",
        sort_order="asc",
    )
    owned_ids, unreadable_ids = [], []
    for thread in threads:
        try:
            if is_auth_enabled or await _resolve_thread_user(client, thread) == user.id:
                owned_ids.append(thread["thread_id"])
        except Exception:  # In process, the client re-raises whatever another graph raises.
            logger.warning("Skipped unreadable thread %s.", thread["thread_id"], exc_info=True)
            unreadable_ids.append(thread["thread_id"])
    return owned_ids, unreadable_ids


async def fetch_all_pages(
    search: Callable[..., Awaitable[Sequence[Any]]], **query: Any
) -> list[Any]:
    results: list[Any] = []
    while page := await search(**query, offset=len(results), limit=SERVER_PAGE_SIZE):
        results += page
    return results


def filter_chat_state(values: Any) -> dict[str, Any]:
    """Return `values` with only chat messages in `messages`. Other graphs can store anything."""
    match values:
        case {"messages": [*entries]}:
            messages = [m for m in entries if isinstance(m, dict) and "response_metadata" in m]
            return {**values, "messages": messages}
    return {**(values if isinstance(values, dict) else {}), "messages": []}


def get_user_in_options(options: Any) -> str | None:
    context = options.get("context") or (options.get("config") or {}).get("configurable") or {}
    return None if context.get("user_id") is None else str(context["user_id"])


async def _resolve_thread_user(client: LangGraphClient, thread: Thread) -> Any:
    if user_id := next(filter(None, thread["extracted"].values()), None):
        return user_id
    # Searches show no state for a copy or during a first run, and a stateless run has none.
    id = thread["thread_id"]
    try:
        state = filter_chat_state((await client.threads.get_state(id))["values"])
    except Exception:
        if not await client.threads.search(ids=[id], select=["thread_id"]):
            return None
        if user_id := await _resolve_last_run_user(client, id):
            return user_id
        raise
    metadata = (message["response_metadata"].get(METADATA_KEY, {}) for message in state["messages"])
    owner = next((fields["owner"] for fields in metadata if "owner" in fields), None)
    with suppress(NotFoundError):
        return owner or state.get("user_id") or await _resolve_last_run_user(client, id)


async def _resolve_last_run_user(client: LangGraphClient, thread_id: str) -> str | None:
    for run in await client.runs.list(thread_id, limit=1, select=["status", "kwargs"]):
        # Its context includes its assistant's. Its config has a user id even if none was given.
        user_id = get_user_in_options({"context": run["kwargs"].get("context")})  # type: ignore[typeddict-item]
        return user_id or (LOCAL_USER if run["status"] in ACTIVE_RUN_STATUSES else None)
    return None


class ThreadBusyError(Exception):
    """A run is active, so the thread's state cannot be updated yet."""


class ThreadInterruptedError(Exception):
    """The thread waits for an answer, and an update would discard its interrupt."""


class ServerThreadStore:
    """The `ThreadStore` of LangGraph's server, through its API."""

    def __init__(self, client: LangGraphClient, user: UserMemory) -> None:
        self._client, self._user = client, user
        self.unreadable_ids: list[str] = []
        """The threads whose user `list_thread_ids` could not determine."""

    async def list_thread_ids(self) -> list[str]:
        thread_ids, self.unreadable_ids = await find_user_threads(self._client, self._user)
        return thread_ids

    async def load_state(self, thread_id: str) -> SavedThread:
        thread = await self._client.threads.get(thread_id)
        if thread["status"] == "busy":
            raise ThreadBusyError
        # A copy shows no values until its first run.
        values = thread.get("values") or (await self._client.threads.get_state(thread_id))["values"]
        state = await asyncio.to_thread(_parse_state, values)
        return SavedThread(state, (thread["metadata"] or {}).get(PURGE_WATERMARK_KEY))

    async def replace_history(self, thread_id: str, deletions: ThreadDeletions) -> None:
        client = self._client
        runs = await fetch_all_pages(
            client.runs.list, thread_id=thread_id, select=["run_id", "status"]
        )
        try:
            checkpoint = await _purge_latest_state(client, thread_id, deletions)
            await _purge_subgraphs(client, thread_id, deletions)
        except ConflictError:
            raise ThreadBusyError from None
        await _prune_history(client, thread_id, checkpoint)
        for run in runs:  # Each holds its input.
            if run["status"] not in ACTIVE_RUN_STATUSES:
                with suppress(NotFoundError):
                    await client.runs.delete(thread_id, run["run_id"])
        await client.threads.update(thread_id, metadata={PURGE_WATERMARK_KEY: deletions.watermark})


async def _purge_latest_state(
    client: LangGraphClient, thread_id: str, deletions: ThreadDeletions
) -> Any:
    """Write the purged state as a new checkpoint, read it back, and return the checkpoint."""
    state = await client.threads.get_state(thread_id)
    if state["interrupts"]:
        raise ThreadInterruptedError
    update = await asyncio.to_thread(_build_purge_update, state["values"], deletions)
    for write_update in (_update_state, _update_as_final_node):
        await write_update(client, thread_id, update)
        previous, state = state, await client.threads.get_state(thread_id)
        update = await asyncio.to_thread(_build_purge_update, state["values"], deletions)
        # Only a new checkpoint is free of the pending writes of the previous one. It also
        # holds a snapshot of every `DeltaChannel`, so it needs none of its ancestors.
        if state["checkpoint"] != previous["checkpoint"] and update == EMPTY_UPDATE:
            return state["checkpoint"]
    raise StorageError(f"The state of thread {thread_id} still holds deleted text.")


def _build_purge_update(values: Any, deletions: ThreadDeletions) -> dict[str, Any]:
    return EMPTY_UPDATE | purge_thread_state(_parse_state(values), deletions)


async def _update_state(client: LangGraphClient, thread_id: str, update: Any) -> None:
    """Write `update` as the last node that ran.

    The server refuses this if several nodes ran last. If none has finished since the last input,
    it drops every key outside the input schema, with status 200.
    """
    with suppress(BadRequestError):
        await client.threads.update_state(thread_id, update)


async def _update_as_final_node(client: LangGraphClient, thread_id: str, update: Any) -> None:
    """Write `update` as a node that leads to the end, and drop any task that follows from it."""
    thread: Any = await client.threads.get(thread_id)
    edges = (await client.assistants.get_graph(thread["metadata"]["graph_id"]))["edges"]
    final_edge = max(edges, key=lambda edge: (edge["target"] == END, not edge.get("conditional")))
    await client.threads.update_state(thread_id, update, as_node=final_edge["source"])
    if (await client.threads.get_state(thread_id))["next"]:
        await client.threads.update_state(thread_id, None, as_node=END)


async def _list_tasks(client: LangGraphClient, thread_id: str, namespace: str) -> list[Any]:
    """Return the tasks of all checkpoints in `namespace`, newest first."""
    tasks: list[Any] = []
    query = {
        "checkpoint": {"checkpoint_ns": namespace},
        "select": ["checkpoint", "tasks"],
        "limit": SERVER_PAGE_SIZE,
    }
    while states := await client.http.post(f"/threads/{thread_id}/history", json=query):
        tasks += [task for state in states for task in state["tasks"]]
        query["before"] = states[-1]["checkpoint"]
    return tasks


async def _purge_subgraphs(
    client: LangGraphClient, thread_id: str, deletions: ThreadDeletions
) -> None:
    """Overwrite the last state of each subgraph, which a prune keeps."""
    tasks, seen = await _list_tasks(client, thread_id, ""), set()
    for task in tasks:  # It grows by the tasks of nested subgraphs.
        if not (checkpoint := task["checkpoint"]):
            continue
        state = await client.threads.get_state(thread_id, checkpoint)
        namespace = state["checkpoint"]["checkpoint_ns"]
        if namespace in seen or not filter_chat_state(state["values"])["messages"]:
            continue
        seen.add(namespace)
        inner_tasks = await _list_tasks(client, thread_id, namespace)
        tasks += inner_tasks
        # One task's namespace is never resumed, and cannot be listed after the prune.
        if ":" in namespace:
            update = await asyncio.to_thread(build_empty_state, _parse_state(state["values"]))
        else:
            update = await asyncio.to_thread(_build_purge_update, state["values"], deletions)
        last_node = inner_tasks[0]["name"] if inner_tasks else None
        await client.threads.update_state(
            thread_id, update, as_node=last_node, checkpoint=checkpoint
        )


async def _prune_history(client: LangGraphClient, thread_id: str, checkpoint: Any) -> None:
    """Delete the history before `checkpoint`. The SDK cannot send `sync_checkpoint_delete`."""
    body = {"thread_ids": [thread_id], "strategy": "keep_latest", "sync_checkpoint_delete": True}
    # The server answers 200 to a prune that failed, or that kept a `DeltaChannel`'s history.
    is_pruned = (await client.http.post("/threads/prune", json=body))["pruned_count"]
    if not is_pruned or await client.threads.get_history(thread_id, limit=1, before=checkpoint):
        raise StorageError(f"The server did not prune the history of thread {thread_id}.")


def _parse_state(values: Any) -> ThreadState:
    def parse_messages(messages: list[Any]) -> Any:
        return messages_from_dict([{"type": m["type"], "data": m} for m in messages])

    state = filter_chat_state(values)
    state["messages"] = parse_messages(state["messages"])
    if isinstance(memory_state := state.get("memory"), dict) and memory_state.get("request"):
        state["memory"] = memory_state | {"request": parse_messages([memory_state["request"]])[0]}
    return state


@dataclass
class _Progress:
    """How far this process has purged one user's threads."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    version: tuple[str, list[str]] = field(default_factory=lambda: ("", []))
    pending_ids: set[str] = field(default_factory=set)
    """The threads that are still to be purged of `version`."""
    awaited_ids: set[str] = field(default_factory=set)
    """The busy ones among them, for each of which a task is waiting."""


class ServerThreadPurger:
    """Each thread has its watermark and each deletion its intent, so any process can resume."""

    def __init__(self) -> None:
        self._progress_by_user: LRUCache[tuple[str, object], _Progress] = LRUCache(
            MAX_TRACKED_USERS
        )
        self._tasks: set[asyncio.Task[Any]] = set()

    async def __call__(self, user: UserMemory, ended_thread: str | None) -> list[str]:
        """Purge the user's threads after a deletion, or after a turn in `ended_thread`.

        Returns the ids of the threads that failed within `PURGE_TIMEOUT_SECONDS`.
        """
        skipped_ids: list[str] = []
        task = self._start_task(self._purge_threads(user.memory.user(user.id), skipped_ids))
        if not ended_thread:  # No reply waits for it.
            await asyncio.wait([task], timeout=PURGE_TIMEOUT_SECONDS)
        return [*skipped_ids]

    def _start_task(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        # With an empty context, the task inherits neither a run's callbacks nor a caller's token.
        task = asyncio.create_task(coroutine, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.warning("Threads were not purged. A later call retries.", exc_info=error)

    async def _purge_threads(self, user: UserMemory, skipped_ids: list[str]) -> None:
        """Purge every thread after a new deletion, and otherwise those that are pending."""
        # A lock belongs to one event loop, and synchronous callers have their own.
        key = user.id, asyncio.get_running_loop()
        progress = self._progress_by_user.setdefault(key, _Progress())
        async with progress.lock:
            version = await load_server_purge_version(user)
            if version == progress.version and progress.pending_ids <= progress.awaited_ids:
                return
            index = await load_tombstone_index(user)
            async with get_client(api_key=None) as client:
                store = ServerThreadStore(client, user)
                thread_ids = progress.pending_ids - progress.awaited_ids
                if version != progress.version:
                    thread_ids = set(await store.list_thread_ids())
                    progress.version, progress.pending_ids = version, set(thread_ids)
                    skipped_ids += store.unreadable_ids
                for thread_id in thread_ids:
                    try:
                        await purge_saved_thread(store, thread_id, index)
                        progress.pending_ids.remove(thread_id)
                    except ThreadBusyError:
                        if thread_id not in progress.awaited_ids:
                            progress.awaited_ids.add(thread_id)
                            self._start_task(self._purge_when_idle(user, thread_id, progress))
                    except ThreadInterruptedError:
                        pass  # The turn that resumes it calls this again.
                    except Exception as error:  # The client re-raises what another graph raises.
                        if await _is_deleted(client, thread_id, error):
                            progress.pending_ids.remove(thread_id)
                        else:
                            logger.warning("Thread %s was not purged.", thread_id, exc_info=True)
                            skipped_ids.append(thread_id)
            if not progress.pending_ids:
                await delete_server_intents(user, version[1])
                progress.version = version[0], []

    async def _purge_when_idle(self, user: UserMemory, thread_id: str, progress: _Progress) -> None:
        try:
            async with get_client(api_key=None) as client:
                # Poll, since the run may be in another process.
                search = partial(client.threads.search, ids=[thread_id], select=["status"])
                while await search(status="busy"):  # noqa: ASYNC110
                    await asyncio.sleep(1)
            await asyncio.sleep(GRACE_PERIOD_SECONDS)
        finally:
            progress.awaited_ids.discard(thread_id)
        await self._purge_threads(user, [])


async def _is_deleted(client: LangGraphClient, thread_id: str, error: Exception) -> bool:
    """The server also answers 404 if it no longer has the thread's graph."""
    is_missing = isinstance(error, NotFoundError)
    return is_missing and not await client.threads.search(ids=[thread_id], select=["thread_id"])


@asynccontextmanager
async def vacuum_on_shutdown(app: object) -> AsyncIterator[None]:
    """Vacuum the database of `langgraph dev` at shutdown. On other servers, do nothing."""
    yield
    if is_dev_server():
        await asyncio.to_thread(_vacuum_dev_database)


def _vacuum_dev_database() -> None:
    """Rewrite `core.sqlite`, whose free pages keep deleted text. This blocks its other writers."""
    path = DEV_DATABASE_PATH
    if not path.exists():  # Persistence is off.
        return
    try:
        with connect_sqlite(path) as database:
            vacuum_sqlite(database)
    except sqlite3.Error as error:
        logger.warning("VACUUM failed, so %s may keep deleted text: %s", path, error)
