"""`Conversation`: a thread and its run, as one node or tool sees them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Concatenate, Self
from zoneinfo import ZoneInfo

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AnyMessage, HumanMessage

from recall_agent.client.access import SpaceAccess
from recall_agent.client.memory import Memory
from recall_agent.client.session import MemorySession, run_in_session
from recall_agent.client.user_memory import UserMemory
from recall_agent.conversation.failures import FailureLog
from recall_agent.conversation.rollback import RollbackHandler
from recall_agent.conversation.state import RunOptions, Update
from recall_agent.errors import ErasedError, InputError, ModelError
from recall_agent.memory.records.diagnostics import NearMiss
from recall_agent.memory.retrieval.candidates import Item
from recall_agent.settings import Settings
from recall_agent.threads.metadata import (
    Messages,
    ThreadMetadata,
    ThreadState,
    TurnMetadata,
    decode_thread_metadata,
    get_message_time,
    get_untrusted_source,
    list_memory_artifacts,
    list_untrusted_sources,
    split_turns,
)


@dataclass(frozen=True)
class RunInfo:
    """What LangGraph reports about the current run."""

    id: str | None
    has_user_id: bool
    is_delegated: bool
    """Another agent's tool started the run, so its input is untrusted."""
    branched_at: datetime | None
    """The creation time of the checkpoint that the run names, if it names one."""
    access: SpaceAccess
    rollbacks: RollbackHandler


@dataclass(frozen=True)
class Conversation:
    """An immutable view of a thread and its run. Get one from `open_conversation`."""

    messages: Messages
    state: ThreadState
    options: RunOptions
    user: UserMemory
    thread: str
    run: RunInfo
    is_under_middleware: bool = False
    host_model: BaseChatModel | None = None
    """Under the middleware, the agent's model, once this run has called it."""

    @property
    def memory(self) -> Memory:
        return self.user.memory

    @property
    def settings(self) -> Settings:
        return self.memory.settings

    @cached_property
    def turns(self) -> list[list[AnyMessage]]:
        return split_turns(self.messages)

    @property
    def turn(self) -> list[AnyMessage]:
        """The messages of the current turn, starting with its request."""
        if not self.turns or not isinstance(self.turns[-1][0], HumanMessage):
            raise InputError("The input needs a message from the user.")
        return self.turns[-1]

    @property
    def request(self) -> AnyMessage:
        return self.turn[0]

    @property
    def steps_taken(self) -> int:
        """The number of model calls in this turn."""
        return sum(message.type == "ai" for message in self.turn)

    @property
    def turn_metadata(self) -> TurnMetadata:
        return TurnMetadata(self.request)

    @cached_property
    def thread_metadata(self) -> ThreadMetadata:
        return decode_thread_metadata(self.messages, self.state)

    @property
    def incognito(self) -> bool:
        return self.options.incognito or self.thread_metadata.is_incognito

    @property
    def is_persisted(self) -> bool:
        """Whether this turn is stored. A request that another agent wrote is not."""
        is_untrusted = self.run.is_delegated or get_untrusted_source(self.request)
        return not (self.incognito or is_untrusted)

    @property
    def untrusted_sources(self) -> list[str]:
        """The sources of the untrusted content that this thread holds."""
        earlier = self.thread_metadata.untrusted_sources
        return list(dict.fromkeys([*earlier, *list_untrusted_sources(self.turn)]))

    @property
    def has_seen_untrusted(self) -> bool:
        """Whether the prompt holds untrusted content, in the thread or among the memories."""
        return bool(self.state.get("untrusted_items") or self.untrusted_sources)

    @property
    def has_deleted(self) -> bool:
        """Whether the `forget` tool has deleted something in this turn."""
        return any("forgot" in artifact for artifact in list_memory_artifacts(self.turn))

    @property
    def shown_ids(self) -> list[str]:
        """The ids of the user's records that were retrieved or searched for in this turn."""
        searched = (id for a in list_memory_artifacts(self.turn) for id in a.get("shown", []))
        return list(dict.fromkeys([*self.state.get("shown_ids", []), *searched]))

    @property
    def summary(self) -> tuple[str, int]:
        """The summary, and the number of leading turns that it replaces."""
        for index in reversed(range(len(self.turns))):
            if (text := TurnMetadata(self.turns[index][0]).summary) is not None:
                return text, index
        return self.state.get("summary", ""), 0

    @property
    def spaces(self) -> list[UserMemory]:
        names = dict.fromkeys(self.options.spaces)
        return [self.memory.space(name, actor="agent") for name in names]

    @property
    def writable_spaces(self) -> list[str]:
        """With authentication, the token grants these, and the context can only narrow them."""
        allowed, access = self.options.write_spaces, self.run.access
        if allowed is None:
            allowed = self.options.spaces if access.is_auth_enabled else []
        names = dict.fromkeys(self.options.spaces)
        return [name for name in names if name in allowed and access.can_write(name)]

    @property
    def recall_tokens(self) -> int:
        limits = self.settings.max_recall_tokens, self.settings.prompt_tokens // 4
        return min(self.options.recall_tokens, *limits)

    @property
    def instruction_tokens(self) -> int:
        settings = self.settings
        return settings.profile_tokens and min(
            settings.instruction_tokens, settings.prompt_tokens // 4
        )

    def get_step_limit(self, requested: int | None) -> int:
        """Return `requested`, or RECALL_MAX_STEPS for None. Raises `InputError` above that."""
        limit = self.settings.max_steps
        if requested and requested > limit:
            raise InputError(
                f"`max_steps` must be at most {limit} (RECALL_MAX_STEPS); got {requested}."
            )
        return requested or limit

    @property
    def uses_host_model(self) -> bool:
        has_own_model = self.options.memory_model or self.memory.model or self.settings.memory_model
        return self.is_under_middleware and not has_own_model

    @property
    def awaits_model(self) -> bool:
        """Whether work for the extraction model must wait until this run picks its model."""
        return self.uses_host_model and not self.host_model

    def now(self) -> datetime:
        """Return the time in the user's zone, which the thread keeps until a run sets another."""
        is_set = "timezone" in self.options.model_fields_set
        zone = self.options.timezone if is_set else self.thread_metadata.timezone
        return datetime.now(ZoneInfo(zone))

    async def run_in_session[**P, T](
        self, work: Callable[Concatenate[MemorySession, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run the blocking function `work` in a worker thread, with this thread's session."""
        return await run_in_session(self.user, self.thread, work, *args, **kwargs)

    async def record_shown(
        self, items: Sequence[Item], near_misses: Sequence[NearMiss] = ()
    ) -> None:
        """Link this turn to `items`, so that deleting one of them reaches the reply."""
        time = get_message_time(self.request) or self.now()
        await self.run_in_session(
            MemorySession.record_shown, str(self.request.id), time, items, near_misses
        )

    async def record_links(self, record_ids: list[str]) -> None:
        """Link this turn to records whose text it holds, so that their deletion purges it."""
        time = get_message_time(self.request) or self.now()
        await self.run_in_session(
            MemorySession.record_links, str(self.request.id), time, record_ids
        )

    async def load_memory_model(self) -> BaseChatModel:
        if not self.uses_host_model:
            return await self.memory.chat_model(self.options.memory_model, for_memory=True)
        if not self.host_model:
            raise ModelError("This run has called no model. A later turn reads its messages.")
        return self.host_model

    async def load_profile(self) -> str:
        result = await self.user.recall(
            "",
            max_tokens=0,
            profile_tokens=self.settings.profile_tokens,
            instruction_tokens=self.instruction_tokens,
        )
        try:
            await self.record_shown(result.profile_items)
        except ErasedError:  # The turn began before the erasure, and can record nothing.
            return ""
        return result.profile

    def create_failure_log(self, *, is_empty: bool = False) -> FailureLog:
        """Return a log that starts with this turn's failures so far, unless `is_empty`."""
        return FailureLog(self.user.sanitize_text, {} if is_empty else self.state)

    def with_updates(self, messages: Sequence[AnyMessage] = (), **state: Any) -> Self:
        """Return a copy in which `messages` replace those with their ids, and `state` is merged."""
        message_by_id = {message.id: message for message in messages}
        merged = [message_by_id.get(message.id, message) for message in self.messages]
        return replace(self, messages=merged, state={**self.state, **state})

    def build_update_since(self, earlier: Conversation) -> Update:
        """Return the update that turns `earlier`, a view of the same thread, into this one."""
        pairs = zip(self.messages, earlier.messages, strict=True)
        changed = {k: v for k, v in self.state.items() if v is not earlier.state.get(k)}
        messages = [new for new, old in pairs if new is not old]
        # Even an empty list would make the checkpointer write the whole transcript again.
        return changed | {"messages": messages} if messages else changed

    def add_token_usage(self, job: str, token_count: int) -> dict[str, int]:
        """Return the turn's `tokens`, with `token_count` added to `job`."""
        usage: dict[str, int] = self.state.get("tokens", {})
        return usage | {job: usage.get(job, 0) + token_count} if token_count else usage
