"""Runs an operation, and finishes the deletions that it starts or finds unfinished.

A deletion's intent is deleted last, after the purge of the terminal's and the server's threads.
"""

import asyncio
import shutil
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from recall_agent.errors import RecallError, StorageError
from recall_agent.memory.deletion.execution import (
    DeletionResult,
    recheck_intents_on_error,
    resume_interrupted_deletions,
)
from recall_agent.memory.masking.readers import mask_space_readers
from recall_agent.memory.records import AuditEntry, Document, Fact, Record, get_current_time
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.spaces import withdraw_contributions

if TYPE_CHECKING:
    from recall_agent.client.memory import Memory
    from recall_agent.client.user_memory import UserMemory
    from recall_agent.client.user_memory.base import BaseUserMemory

type ServerPurge = Future[list[str]] | None


async def run_operation[T](user: BaseUserMemory, work: Callable[[RecordRepository], T]) -> T:
    """Run `work` in a worker thread, and purge the threads that its deletions concern."""
    memory, loop = user.memory, asyncio.get_running_loop()
    started_at = user.started_at or get_current_time()
    repository = replace(
        user.repository, started_at=started_at, tombstoned_ids=[], pending_purges={}
    )

    def is_own(user_id: str) -> bool:
        return user.space is None and user_id == user.id

    def start_server_purge(user_id: str) -> ServerPurge:
        if not (purger := memory.server_thread_purger):
            return None
        return asyncio.run_coroutine_threadsafe(purger(memory.user(user_id), None), loop)  # type: ignore[arg-type]

    def purge_threads() -> dict[str, ServerPurge]:
        if repository.tombstoned_ids and user.space is None:
            repository.pending_purges.setdefault(user.id, [])
        repository.tombstoned_ids.clear()
        pending = dict(repository.pending_purges)
        repository.pending_purges.clear()
        for user_id, intent_ids in pending.items():
            owner = replace(repository, user_id=user_id, space=None)
            # Another user's failure is left to their intent, and does not fail this operation.
            with suppress(*() if is_own(user_id) else (StorageError,)), recheck_intents_on_error():
                _purge_thread_file(memory, owner)
                _release_intents(memory, owner, intent_ids)
        return {user_id: start_server_purge(user_id) for user_id in pending}

    # All of this runs in the worker, so that cancelling the caller cannot interrupt it.
    def run() -> tuple[T, dict[str, ServerPurge]]:
        # If storage is unusable, `work` reports that itself. Erasing must proceed regardless.
        with suppress(RecallError):
            if any(intent.awaits_server for intent in resume_interrupted_deletions(repository)):
                start_server_purge(user.id)
            purge_threads()
        return work(repository), purge_threads()

    result, purges = await memory.run_in_executor(run)
    for user_id, purge in purges.items():
        if purge and user.actor != "agent":  # No reply waits for the server's threads.
            skipped_ids = await asyncio.shield(asyncio.wrap_future(purge))
            if isinstance(result, DeletionResult) and is_own(user_id):
                result.skipped_threads = skipped_ids
    return result


def _release_intents(memory: Memory, repository: RecordRepository, ids: list[str]) -> None:
    """Delete the intents `ids` or, in a server's process, leave that to its thread purger."""
    if memory.server_thread_purger:
        intents = repository.get(AuditEntry, ids)
        changes = [(old, old.model_copy(update={"awaits_server": True})) for old in intents]
        repository.update(changes, None)
    elif ids:
        repository.delete_intents(ids)


def load_deletion_version(repository: RecordRepository) -> str:
    """Return a value that changes with each deletion and erasure, by any process, or ""."""
    count, erased_at = repository.count_tombstones(), repository.get_erasure_time()
    return f"{count} {erased_at or 0}" if count or erased_at else ""


async def purge_terminal_threads(user: UserMemory, purged_version: str) -> str:
    """Purge if there was a deletion since `purged_version`, and return the current version."""
    try:
        version = await run_operation(user, load_deletion_version)
    except RecallError:  # The chat's turn reports this failure.
        return purged_version
    if version != purged_version:
        await user.memory.run_in_executor(_purge_thread_file, user.memory, user.repository)
    return version


def _purge_thread_file(memory: Memory, repository: RecordRepository) -> None:
    if (path := memory.get_thread_file_path(repository.user_id)).exists():
        # LangGraph is slow to import, and most callers never need it.
        from recall_agent.threads.sqlite_store import purge_thread_file

        purge_thread_file(repository, path)


def erase_memory(repository: RecordRepository, memory: Memory) -> dict[str, int]:
    """Erase a user with their terminal threads and contributions, or a space."""
    if repository.space is not None:
        with suppress(StorageError):  # A space that cannot be read must still be erased.
            records: list[Record] = [*repository.scan(Fact), *repository.scan(Document)]
            mask_space_readers(repository, records)
        return repository.erase()
    counts = repository.erase()
    with suppress(FileNotFoundError):
        shutil.rmtree(memory.get_thread_file_path(repository.user_id).parent)
    if withdrawn_count := withdraw_contributions(repository):
        counts["contribution"] = withdrawn_count
    return counts
