"""Erases a user's crons and threads on LangGraph's server, together with their memory."""

import logging
from contextlib import suppress
from typing import Annotated

from fastapi import Query
from langgraph_sdk import get_client
from langgraph_sdk.client import LangGraphClient
from langgraph_sdk.errors import NotFoundError
from langgraph_sdk.schema import Cron

from recall_agent.client.user_memory import UserMemory
from recall_agent.errors import InputError
from recall_agent.server.auth import OWNER_KEY
from recall_agent.server.identity import Caller
from recall_agent.server.thread_store import (
    ACTIVE_RUN_STATUSES,
    fetch_all_pages,
    find_user_threads,
    get_user_in_options,
)
from recall_agent.settings import LOCAL_USER

logger = logging.getLogger(__name__)


async def erase_user(
    user: Caller, confirm: Annotated[str, Query(description="Must equal the user's id.")]
) -> dict[str, int]:
    """Delete the user's crons, threads, store items and memory, and return the counts by kind."""
    if confirm != user.id:
        raise InputError(f"Nothing was erased: `confirm` must be the user's id, {user.id!r}.")
    # Delete crons and threads first, as they can write. With no URL, the client is in-process.
    async with get_client(api_key=None) as client:
        cron_ids = await _find_user_cron_ids(client, user)
        for cron_id in cron_ids:
            await client.crons.delete(cron_id)
        thread_ids, unreadable_ids = await find_user_threads(client, user)
        deleted_ids = [id for id in thread_ids if await _try_delete_thread(client, id)]
    await user.memory.wait_for_background_tasks()
    counts = {**await user.erase(), "thread": len(deleted_ids), "cron": len(cron_ids)}
    skipped_count = len(unreadable_ids) + len(thread_ids) - len(deleted_ids)
    return counts | {"skipped_thread": skipped_count} if skipped_count else counts


async def _find_user_cron_ids(client: LangGraphClient, user: UserMemory) -> list[str]:
    is_auth_enabled = user.memory.settings.is_auth_enabled
    metadata = {OWNER_KEY: user.id} if is_auth_enabled else None
    return [
        cron["cron_id"]
        for cron in await fetch_all_pages(client.crons.search, metadata=metadata)
        if is_auth_enabled or await _resolve_cron_user(client, cron) == user.id
    ]


async def _resolve_cron_user(client: LangGraphClient, cron: Cron) -> str:
    """Return the cron's user id. As in a run, its options override those of its assistant."""
    if user_id := get_user_in_options(cron["payload"]):
        return user_id
    with suppress(NotFoundError):
        user_id = get_user_in_options(await client.assistants.get(cron["assistant_id"]))
    return user_id or LOCAL_USER


async def _try_delete_thread(client: LangGraphClient, thread_id: str) -> bool:
    try:
        with suppress(NotFoundError):  # A stateless run deletes its thread when it ends.
            await _cancel_runs(client, thread_id)
            # By default the server deletes the checkpoints later, from a queue.
            parameters = {"sync_checkpoint_delete": "true"}
            await client.threads.delete(thread_id, params=parameters)
    except Exception:
        logger.warning("Could not delete thread %s.", thread_id, exc_info=True)
        return False
    return True


async def _cancel_runs(client: LangGraphClient, thread_id: str) -> None:
    """Cancel the active runs, which would outlive a deleted thread and store their turns."""
    for status in ACTIVE_RUN_STATUSES:
        for run in await fetch_all_pages(client.runs.list, thread_id=thread_id, status=status):
            with suppress(NotFoundError):  # The run has just ended.
                await client.runs.cancel(thread_id, run["run_id"], wait=status == "running")
