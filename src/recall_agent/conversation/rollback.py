"""Undoes a run's writes to memory when LangGraph server rolls the run back."""

from collections.abc import Awaitable, Callable
from typing import Any
from uuid import UUID

from cachetools import LRUCache
from langchain_core.callbacks import AsyncCallbackHandler

from recall_agent.langgraph_compat import is_rollback

MAX_RUNS = 10_000


class RollbackHandler(AsyncCallbackHandler):
    """Calls the function registered for a server run, if that run is rolled back."""

    ignore_llm = ignore_chat_model = ignore_agent = ignore_retriever = True
    run_inline = True

    def __init__(self) -> None:
        self._undo_by_run: LRUCache[str, Callable[[], Awaitable[None]]] = LRUCache(MAX_RUNS)
        self._server_run_by_chain: dict[UUID, str] = {}

    def register(self, server_run_id: str, undo: Callable[[], Awaitable[None]]) -> None:
        self._undo_by_run[server_run_id] = undo

    def discard(self, server_run_id: str | None) -> None:
        self._undo_by_run.pop(server_run_id or "", None)

    async def handle_error(self, server_run_id: str | None, error: BaseException) -> None:
        if is_rollback(error) and (undo := self._undo_by_run.pop(server_run_id or "", None)):
            await undo()

    async def on_chain_start(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        if server_run_id := (kwargs.get("metadata") or {}).get("run_id"):
            self._server_run_by_chain[run_id] = str(server_run_id)

    async def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._server_run_by_chain.pop(run_id, None)

    async def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        await self.handle_error(self._server_run_by_chain.pop(run_id, None), error)
