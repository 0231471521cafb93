"""The read-only memory tools, which the agent, `answer_question` and MCP share.

Each tool is the model of its arguments. Its docstring is the description that a model reads.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator
from pydantic_core import PydanticUseDefault

from recall_agent.client.user_memory import UserMemory
from recall_agent.client.user_memory.base import BaseUserMemory
from recall_agent.memory.facts.events import GroupBy
from recall_agent.memory.facts.normalization import to_datetime
from recall_agent.memory.facts.periods import Period
from recall_agent.memory.records.facts import CommitmentStatus
from recall_agent.memory.retrieval.candidates import Kind, Recall, RetrievalScope
from recall_agent.memory.retrieval.commitments import render_commitments
from recall_agent.memory.retrieval.series import render_aggregates

NOTHING_FOUND = "Nothing found. It may be stored in other words, or in another language."


@dataclass(frozen=True)
class ToolContext:
    user: UserMemory
    now: datetime
    """The present, in the user's time zone."""
    max_tokens: int
    spaces: Sequence[BaseUserMemory] = ()
    thread: str | None = None
    skip: Collection[str] = ()
    """The ids of the messages of `thread` that the model can see."""


def use_default_if_empty(value: Any) -> Any:
    """Treat "" and None as an absent argument. Models send them for optional ones."""
    if value in ("", None):
        raise PydanticUseDefault
    return value


class ReadTool(BaseModel):
    _default_empty_arguments = field_validator("*", mode="before")(use_default_if_empty)

    @classmethod
    def get_name(cls) -> str:
        return str(cls.model_config["title"])

    async def run(self, context: ToolContext) -> Recall:
        """Return the result. Its `text` is for the model, and is never empty."""
        result = await self._load_result(context)
        return result if result.text else result.model_copy(update={"text": NOTHING_FOUND})

    async def _load_result(self, context: ToolContext) -> Recall:
        raise NotImplementedError


class SearchMemory(ReadTool):
    """Search earlier chats, facts and documents for what <memory> does not show.

    With no query it lists, newest first. `entity` and `type` filter facts.
    For what was done in a period, give `since` and `until`.
    `history` adds facts that no longer hold; `as_of` gives the facts of a past date.
    `around` takes the id at the end of a result, and reads the conversation near it.
    `overview` sums up what you know about the user.
    """

    model_config = ConfigDict(title="search_memory")

    query: str = ""
    entity: str | None = None
    type: str | None = None
    kind: Kind | None = None
    since: date | None = None
    until: date | None = None
    history: bool = False
    as_of: date | None = None
    around: str | None = None
    overview: bool = False
    page: int = 1

    async def _load_result(self, context: ToolContext) -> Recall:
        if self.overview:
            return await context.user.overview(max_tokens=context.max_tokens, at=context.now)
        time_zone = context.now.tzinfo
        return await context.user.search(
            **self.model_dump(exclude={"since", "until", "as_of", "overview"}),
            since=to_datetime(self.since, time_zone) if self.since else None,
            until=to_datetime(self.until, time_zone, time.max) if self.until else None,
            as_of=to_datetime(self.as_of, time_zone, time.max) if self.as_of else None,
            max_tokens=context.max_tokens,
            at=context.now,
            spaces=context.spaces,
        )


class AggregateEvents(ReadTool):
    """Count and total all recorded events of a series exactly, such as expenses or workouts.

    Use it for any sum, count or extreme, since a search shows only a sample.
    `key` is the first words of the series' keys. With no key it lists the series.
    """

    model_config = ConfigDict(title="aggregate_events")

    key: str | None = None
    since: date | None = None
    until: date | None = None
    group_by: GroupBy | None = None

    async def _load_result(self, context: ToolContext) -> Recall:
        return await context.user._run(
            render_aggregates,
            context.user._list_space_repositories(context.spaces),
            self.key,
            Period.build(self.since, self.until, context.now.tzinfo),
            self.group_by,
            RetrievalScope(thread=context.thread, skip=context.skip),
            context.max_tokens,
        )


class ListCommitments(ReadTool):
    """List all of the user's to-dos, promises and appointments, earliest due first."""

    model_config = ConfigDict(title="list_commitments")

    status: CommitmentStatus = "open"
    due_before: date | None = None

    async def _load_result(self, context: ToolContext) -> Recall:
        return await context.user._run(
            render_commitments, self.status, self.due_before, context.now, context.max_tokens
        )


READ_TOOLS = {tool.get_name(): tool for tool in (SearchMemory, AggregateEvents, ListCommitments)}
