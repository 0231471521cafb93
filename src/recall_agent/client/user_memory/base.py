"""The identity of one memory, and the way that its methods run engine functions."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Concatenate, Self

from recall_agent.client.deletion import run_operation
from recall_agent.errors import InputError, RecallError
from recall_agent.memory.extraction.sharing import update_shared_copies
from recall_agent.memory.records import BaseRecord, Fact
from recall_agent.memory.repository import RecordRepository
from recall_agent.telemetry import are_metrics_enabled, record_pending_messages

if TYPE_CHECKING:
    from recall_agent.client.memory import Memory


@dataclass(frozen=True)
class BaseUserMemory:
    """What `UserMemory` and `SyncUserMemory` share. A `spaces` argument takes either."""

    memory: Memory
    repository: RecordRepository
    """Internal to this package."""
    started_at: datetime | None = None
    writable_spaces: Collection[str] | None = None
    """Internal: the spaces in which a correction may replace its shared copy. None means all."""

    @property
    def id(self) -> str:
        """The user's id, or the space's name."""
        return self.repository.user_id

    @property
    def space(self) -> str | None:
        """The space's name, or None for a user."""
        return self.repository.space

    @property
    def actor(self) -> str:
        """Who the audit log names for writes."""
        return self.repository.actor

    def with_start_time(self, time: datetime) -> Self:
        """Return this memory for work that began at `time`. A later erasure refuses its writes."""
        return replace(self, started_at=time)


class AsyncUserMemory(BaseUserMemory):
    """The base of the classes that make up `UserMemory`."""

    # Internal to this package.

    def sanitize_text(self, text: str) -> str:
        """Return `text` as it would be stored: encodable, and with secrets redacted."""
        return self.repository.sanitize_text(text)

    async def resolve_short_id(self, prefix: str) -> list[str]:
        """Return the ids that start with these eight characters."""
        return await self._run(RecordRepository.find_ids_by_prefix, prefix)

    async def load_records(self, ids: Iterable[str]) -> list[BaseRecord]:
        return await self._run(RecordRepository.get, BaseRecord, ids)

    async def report_pending_messages(self) -> None:
        """Record the length of the extraction queue, if an SDK collects metrics."""
        if are_metrics_enabled():
            with suppress(RecallError):
                record_pending_messages(await self._run(RecordRepository.count_pending_passages))

    async def _write_fact[**P](
        self,
        write: Callable[Concatenate[RecordRepository, P], Fact],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Fact:
        """Run `write`, and update the shared copies of the facts that it supersedes."""

        def write_and_share(repository: RecordRepository) -> Fact:
            fact = write(repository, *args, **kwargs)
            update_shared_copies(repository, fact, self.writable_spaces)
            return fact

        return await self._run(write_and_share)

    async def _run[**P, T](
        self,
        work: Callable[Concatenate[RecordRepository, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Run an engine function in a worker thread, and purge threads if it deleted anything."""
        return await run_operation(self, lambda repository: work(repository, *args, **kwargs))

    def _list_space_repositories(self, spaces: Sequence[BaseUserMemory]) -> list[RecordRepository]:
        if not all(space.space for space in spaces):
            raise InputError("spaces must be a list of what `Memory.space` returns.")
        by_name = {s.space: replace(s.repository) for s in spaces if s.space != self.space}
        return [*by_name.values()]
