"""`Memory`: opens the configured storage, and provides each user's and space's memory."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from recall_agent.client.user_memory import UserMemory
from recall_agent.errors import InputError, StorageError
from recall_agent.memory.extraction.schema import Guide
from recall_agent.memory.facts.commitments import list_due_commitments
from recall_agent.memory.facts.periods import DateOrTime
from recall_agent.memory.records import Fact, validate_arguments
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.repository.links import find_keys_with_commitments, load_owner_name
from recall_agent.memory.repository.reader import list_space_names
from recall_agent.models.factory import load_model, resolve_model_name
from recall_agent.settings import Settings, derive_space_key, derive_user_key
from recall_agent.storage.embedder import Embedder
from recall_agent.storage.process_local import ProcessLocal
from recall_agent.storage.protocol import Backend
from recall_agent.telemetry import trace_public_methods

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings
    from langchain_core.language_models import BaseChatModel


WORKER_THREADS = 32

logger = logging.getLogger(__name__)

type ThreadPurger = Callable[[UserMemory, str | None], Awaitable[list[str]]]
"""Purges one of a user's threads, or all if None, and returns the ids that it skipped."""


@trace_public_methods
class Memory:
    """The memories of all users and spaces. The constructor does no I/O."""

    def __init__(
        self,
        settings: Settings,
        *,
        embeddings: Embeddings | None = None,
        model: BaseChatModel | None = None,
        guide: Guide | None = None,
    ) -> None:
        self.settings = settings
        self.embedder = Embedder(settings, embeddings)
        self.guide = guide or Guide()
        self.model = model
        self.server_thread_purger: ThreadPurger | None = None
        self._backend: Backend | None = None
        self._backend_lock = ProcessLocal(threading.Lock)
        self._executor = ProcessLocal(lambda: ThreadPoolExecutor(WORKER_THREADS, "memory"))
        self._background_tasks: set[asyncio.Task[None]] = set()

    @classmethod
    def open(
        cls,
        folder: str | PathLike[str] | None = None,
        *,
        settings: Settings | None = None,
        embeddings: Embeddings | None = None,
        model: BaseChatModel | None = None,
        guide: Guide | None = None,
    ) -> Self:
        """Create a memory. As a context manager, it closes itself.

        Args:
            folder: A data directory for embedded Qdrant. It overrides the settings.
            settings: The default is to load them from the environment and `.env`.
            embeddings: Replaces the configured embedder.
            model: Replaces the configured chat model and extraction model.
            guide: What to extract.

        Returns:
            The memory. Its storage is opened on first use.

        Raises:
            SettingsError: A setting is invalid.
        """
        settings = settings or Settings.load()
        if folder is not None:
            settings = settings.model_copy(update={"data_dir": Path(folder), "qdrant_url": None})
        return cls(settings, embeddings=embeddings, model=model, guide=guide)

    async def __aenter__(self) -> Self:
        await self.run_in_executor(lambda: self.backend)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def backend(self) -> Backend:
        """The storage backend. The first access opens it, and blocks."""
        with self._backend_lock.get():
            self._backend = self._backend or _open_backend(self.settings)
            return self._backend

    def user(self, user_id: str | int, *, actor: str = "api") -> UserMemory:
        """Return one user's memory.

        Args:
            user_id: The user. 7 and "7" are the same one.
            actor: Who the audit log names for writes through the result.

        Returns:
            The user's memory, which is empty until its first write.

        Raises:
            InputError: `user_id` is empty, too long or of another type.
        """
        if not isinstance(user_id, str | int):
            raise InputError("A user id must be text or a whole number.")
        derive_user_key(str(user_id))
        return self._build_user_memory(str(user_id), None, actor)

    def space(self, name: str, *, actor: str = "api") -> UserMemory:
        """Return the shared memory of a team, a project or an agent.

        Args:
            name: The space's name. A user of the same name is unrelated.
            actor: Who the audit log names for writes through the result.

        Returns:
            The space's memory, which is empty until its first write.

        Raises:
            InputError: `name` is empty, too long or not a string.
        """
        if not isinstance(name, str):
            raise InputError("A space's name must be text.")
        derive_space_key(name)
        return self._build_user_memory(name, name, actor)

    async def spaces(self) -> list[str]:
        """List the spaces that have records.

        Returns:
            Their names, sorted.
        """
        return await self.run_in_executor(lambda: list_space_names(self.backend))

    async def users(self) -> list[str]:
        """List the users who have records.

        Returns:
            Their ids, sorted.
        """
        owners = await self.run_in_executor(lambda: self.backend.list_owners())
        return sorted(name for kind, name in owners if kind == "user")

    @validate_arguments
    async def list_due_commitments(self, before: DateOrTime) -> dict[str, list[Fact]]:
        """List every user's due commitments. It opens only the memories that have open ones.

        A memory that cannot be read is logged as an error and left out, so that it does not cost
        the other users their reminders.

        Args:
            before: The last due date or time to include.

        Returns:
            The open commitments by user id, earliest due first. Users with none are left out.
        """
        anyone = self._build_user_memory("", None, "api").repository
        due: dict[str, list[Fact]] = {}
        for key in await self.run_in_executor(find_keys_with_commitments, anyone):
            try:
                if user_id := await self.run_in_executor(load_owner_name, anyone, key):
                    due[user_id] = await self.user(user_id)._run(list_due_commitments, before)
            except StorageError as error:
                logger.error("A memory's commitments could not be read: %s", error)
        return {user_id: due[user_id] for user_id in sorted(due) if due[user_id]}

    async def chat_model(
        self, name: str | None = None, *, for_memory: bool = False
    ) -> BaseChatModel:
        """Load a chat model.

        Args:
            name: "provider:model". The default comes from the settings.
            for_memory: Whether the default is the extraction model.

        Returns:
            The `model` that was passed to `open` or, without one, the named model.

        Raises:
            AccessError: `name` is not in RECALL_ALLOWED_MODELS.
            ModelError: The model cannot be loaded.
        """
        return self.model or await self.run_in_executor(
            lambda: load_model(
                self.settings,
                resolve_model_name(self.settings, name, for_memory=for_memory),
                os.getpid(),
            )
        )

    async def close(self) -> None:
        """Wait for background extraction, and release the storage."""
        await self.wait_for_background_tasks()
        await asyncio.to_thread(self._executor.get().shutdown)
        if self._backend:
            await asyncio.to_thread(self._backend.close)

    # Internal to this package.

    def get_thread_file_path(self, user_id: str) -> Path:
        """Return the SQLite file of the user's terminal threads. Erasure deletes its directory."""
        directory = self.settings.data_dir.expanduser() / "threads" / derive_user_key(user_id)
        return directory / "threads.sqlite"

    async def run_in_executor[**P, T](
        self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `work` in a worker thread, in a copy of the caller's context variables."""
        context = contextvars.copy_context()
        try:
            future = self._executor.get().submit(lambda: context.run(work, *args, **kwargs))
        except RuntimeError:
            raise StorageError("This memory is closed.") from None
        return await asyncio.wrap_future(future)

    def start_background_task(self, work: Coroutine[Any, Any, None]) -> None:
        """Start a task that only `close` waits for. It inherits no run's callbacks."""
        task = asyncio.create_task(work, context=contextvars.Context())
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)

    async def wait_for_background_tasks(self) -> None:
        loop, tasks = asyncio.get_running_loop(), list(self._background_tasks)
        await asyncio.gather(*(task for task in tasks if task.get_loop() is loop))

    def _build_user_memory(self, id: str, space: str | None, actor: str) -> UserMemory:
        repository = RecordRepository(
            id, lambda: self.backend, self.embedder, self.settings, space=space, actor=actor
        )
        return UserMemory(self, repository)


def _open_backend(settings: Settings) -> Backend:
    # Each client is slow to import, and only one is needed.
    if settings.qdrant_url:
        from recall_agent.storage.remote import RemoteBackend

        return RemoteBackend(settings)
    from recall_agent.storage.edge import EdgeBackend

    return EdgeBackend(settings.data_dir)
