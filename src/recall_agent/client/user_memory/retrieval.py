"""The methods of `UserMemory` that retrieve, list and explain records."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Annotated

from pydantic import Field, InstanceOf

from recall_agent.client.user_memory.base import AsyncUserMemory, BaseUserMemory
from recall_agent.memory.listing import Why, count_records, explain_record, get_record
from recall_agent.memory.records import (
    Page,
    Record,
    ShortText,
    ensure_timezone,
    get_current_time,
    validate_arguments,
)
from recall_agent.memory.repository.pagination import list_page
from recall_agent.memory.retrieval.candidates import Kind, Recall, RetrievalScope
from recall_agent.memory.retrieval.overview import render_overview
from recall_agent.memory.retrieval.recall import retrieve_context
from recall_agent.memory.retrieval.search import search_records
from recall_agent.telemetry import trace_public_methods

TokenBudget = Annotated[int, Field(ge=0, le=1_000_000, strict=True)]


@trace_public_methods
class RetrievalMethods(AsyncUserMemory):
    @validate_arguments
    async def recall(
        self,
        query: str,
        *,
        max_tokens: TokenBudget = 1_000,
        profile_tokens: TokenBudget = 0,
        instruction_tokens: TokenBudget | None = None,
        kinds: Collection[Kind] | None = None,
        type: str | None = None,
        tag: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        at: datetime | None = None,
        thread: str | None = None,
        recent: Sequence[str] = (),
        skip: Collection[str] = (),
        spaces: Sequence[InstanceOf[BaseUserMemory]] = (),
    ) -> Recall:
        """Retrieve the context for a prompt. It calls no chat model.

        Args:
            query: The request to retrieve for.
            max_tokens: The token budget of the result's `text`.
            profile_tokens: The token budget of the facts in the result's `profile`.
            instruction_tokens: The budget of the standing instructions in `profile`. The default
                is RECALL_INSTRUCTION_TOKENS, or 0 if `profile_tokens` is 0.
            kinds: Only records of these kinds.
            type: Only facts of this type.
            tag: Only facts and episodes with this tag.
            since: Only records from this time on.
            until: Only records up to this time.
            at: The present in the user's time zone, for words such as "yesterday".
            thread: The current thread.
            recent: The texts of the last messages in `thread`.
            skip: The ids of the messages of `thread` that the prompt already holds.
            spaces: Spaces to search as well, within the same budget.

        Returns:
            The best matches that fit, or none if all score under the threshold, and the commitments
            that are due. Its `prompt` is the complete text for a system message.
        """
        if instruction_tokens is None:
            instruction_tokens = self.memory.settings.instruction_tokens if profile_tokens else 0
        scope = RetrievalScope(
            kinds=kinds,
            type=type,
            tag=tag,
            since=since,
            until=until,
            thread=thread,
            skip=frozenset(skip),
            is_first_turn=thread is not None and not recent,
        )
        return await self._run(
            retrieve_context,
            self._list_space_repositories(spaces),
            query,
            scope,
            max_tokens=max_tokens,
            profile_tokens=profile_tokens,
            instruction_tokens=instruction_tokens,
            at=at,
            recent=recent,
        )

    @validate_arguments
    async def search(
        self,
        query: str = "",
        *,
        entity: ShortText | None = None,
        type: str | None = None,
        kind: Kind | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        history: bool = False,
        as_of: datetime | None = None,
        around: str | None = None,
        page: Annotated[int, Field(ge=1, le=1_000)] = 1,
        max_tokens: TokenBudget = 1_000,
        at: datetime | None = None,
        spaces: Sequence[InstanceOf[BaseUserMemory]] = (),
    ) -> Recall:
        """Search or list records, one page at a time. Each line ends in a short id.

        Args:
            query: What to search for. Without one, records are listed newest first.
            entity: Only facts about this entity.
            type: Only facts of this type.
            kind: Only records of this kind.
            since: Only records from this time on.
            until: Only records up to this time.
            history: Only facts, including those that were replaced or have ended.
            as_of: Only the facts that were valid at this time.
            around: A short id. The result is that record and the passages nearest to it.
            page: The page number, from 1.
            max_tokens: The token budget of one page.
            at: The present in the user's time zone.
            spaces: Spaces to search as well.

        Returns:
            The page. Its `more` counts the results after it.

        Raises:
            NotFoundError: No record has the id `around`.
        """
        kinds = kind and [kind]
        scope = RetrievalScope(
            kinds,
            entity,
            type,
            since=since,
            until=until,
            is_explicit_search=True,
            with_history=history,
            as_of=as_of and ensure_timezone(as_of),
        )
        return await self._run(
            search_records,
            self._list_space_repositories(spaces),
            query,
            scope,
            around=around,
            page=page,
            max_tokens=max_tokens,
            at=at,
        )

    @validate_arguments
    async def overview(
        self, *, max_tokens: TokenBudget = 1_000, at: datetime | None = None
    ) -> Recall:
        """Compute what is known about the user. It calls no chat model.

        Args:
            max_tokens: The token budget. What does not fit is counted.
            at: The present in the user's time zone.

        Returns:
            The open commitments, the total of each series, and the most important current facts.
        """
        now = ensure_timezone(at or get_current_time())
        return await self._run(render_overview, now, max_tokens)

    @validate_arguments
    async def get(self, id: str) -> Record:
        """Load one record.

        Args:
            id: Its full id.

        Returns:
            The record, of any kind.

        Raises:
            NotFoundError: No record has this id.
        """
        return await self._run(get_record, id)

    @validate_arguments
    async def page(self, kind: str, cursor: str | None = None, limit: int = 50) -> Page:
        """List the records of one kind, newest first.

        Args:
            kind: "message", "fact", "episode", "bookmark", "document" or "audit".
            cursor: The `next` of the previous page.
            limit: The most records to return, up to 256.

        Returns:
            A page, which can be short. The last has no `next`.
        """
        return await self._run(list_page, kind, cursor, limit)

    async def counts(self) -> dict[str, int]:
        """Count the records.

        Returns:
            The count of each kind. A long message counts once for each passage.
        """
        return await self._run(count_records)

    @validate_arguments
    async def why(self, id: str, *, thread: str | None = None) -> Why:
        """Load a record's provenance.

        Args:
            id: A record's id or, with `thread`, a message's id as the chat client knows it.
            thread: That message's thread.

        Returns:
            For a fact, its source and what it replaced. For a turn, what the model was shown.

        Raises:
            NotFoundError: There is no such record.
        """
        return await self._run(explain_record, id, thread=thread)
