"""`ThreadStore`: what a purge needs of a place that saves a user's threads."""

import asyncio
from typing import NamedTuple, Protocol

from recall_agent.threads.deletions import ThreadDeletions, TombstoneIndex
from recall_agent.threads.metadata import ThreadState


class SavedThread(NamedTuple):
    state: ThreadState
    """The latest state."""
    watermark: str | None
    """The `ThreadDeletions.watermark` that its history is known to be purged of."""


class ThreadStore(Protocol):
    """The saved threads of one user."""

    async def list_thread_ids(self) -> list[str]: ...

    async def load_state(self, thread_id: str) -> SavedThread: ...

    async def replace_history(self, thread_id: str, deletions: ThreadDeletions) -> None:
        """Apply `purge_thread_state` to the latest state, and delete every earlier one."""


async def purge_saved_thread(store: ThreadStore, thread_id: str, index: TombstoneIndex) -> None:
    """Purge one thread, unless it was shown nothing deleted or is already purged."""
    state, watermark = await store.load_state(thread_id)
    deletions = await asyncio.to_thread(index.find, thread_id, state["messages"])
    if deletions.has_deleted_text and deletions.watermark != watermark:
        await store.replace_history(thread_id, deletions)
