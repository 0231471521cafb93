"""Splits a thread into turns, and reads and writes the metadata on its messages.

A parent graph may keep nothing of a thread but its messages, so all durable state is stored there.
The first message of a turn is its request. All functions are pure.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, TypedDict, Unpack, cast

from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    BaseMessage,
    HumanMessage,
    ToolMessage,
    get_notification_metadata,
)

from recall_agent.langgraph_compat import is_summary_message

Messages = Sequence[AnyMessage]
ThreadState = Mapping[str, Any]

METADATA_KEY = "memory"
SUMMARY_SOURCE = "a summary"
MEMORY_TOOL_NAMES = {
    "search_memory",
    "read_tool_result",
    "aggregate_events",
    "list_commitments",
    "remember",
    "correct",
    "forget",
}
PLAN_TOOL_NAME = "update_plan"
# Calls of these tools are not steps of a task.
BOOKKEEPING_TOOL_NAMES = {*MEMORY_TOOL_NAMES, PLAN_TOOL_NAME}


class PlanStep(TypedDict):
    """One step of the plan that the agent keeps with `update_plan`."""

    step: str
    done: bool


class StoredMetadata(TypedDict, total=False):
    """The stored form of `MessageMetadata`, `TurnMetadata` and `ThreadMetadata`.

    Saved threads hold these keys, so none may be renamed. Those of earlier releases also hold
    `cleared`, `withheld`, `tombstones` and `lost_at`, which are ignored.
    """

    at: str
    source: str
    forgotten: bool
    trusted: list[str]
    filtered: bool
    answer_call: str

    unstored: bool
    private: bool
    repeats: list[str]
    has_secret: bool
    consent: str
    summary: str

    owner: str
    thread: str
    timezone: str
    incognito: bool
    origins: list[str]
    purged: str
    checked: str
    plan: list[PlanStep]


class MessageMetadata:
    """The metadata of any message. Fields are decoded on access, as whole threads are scanned."""

    __slots__ = ("stored",)

    def __init__(self, message: BaseMessage) -> None:
        self.stored = cast(StoredMetadata, message.response_metadata.get(METADATA_KEY, {}))

    @property
    def is_deleted(self) -> bool:
        return self.stored.get("forgotten", False)

    @property
    def is_filtered(self) -> bool:
        """Whether other middleware blocked this request or replaced this reply."""
        return self.stored.get("filtered", False)

    @property
    def answer_call_id(self) -> str | None:
        """The id of the tool call whose arguments are this message's structured answer."""
        return self.stored.get("answer_call")

    @property
    def trusted_tools(self) -> list[str]:
        """Of the tools that this message calls, those whose results are trusted."""
        return self.stored.get("trusted", [])


class TurnMetadata(MessageMetadata):
    """The metadata of a request, which describes its whole turn."""

    __slots__ = ()

    @property
    def has_thread_metadata(self) -> bool:
        """False for a request that memory has not seen, such as that of a rejected run."""
        return "owner" in self.stored

    @property
    def is_pending(self) -> bool:
        """Whether storing is still due. That includes the public start of a private request."""
        return self.stored.get("unstored", False)

    @property
    def is_private(self) -> bool:
        return self.stored.get("private", False)

    @property
    def is_incognito(self) -> bool:
        return self.stored.get("incognito", False)

    @property
    def has_secret(self) -> bool:
        return self.stored.get("has_secret", False)

    @property
    def untrusted_sources(self) -> list[str]:
        """The sources of all untrusted content that the model had seen when the turn began."""
        return self.stored.get("origins", [])

    @property
    def repeated_ids(self) -> list[str]:
        """Only in threads of release 0.3: the records that the turn's unstored text repeats."""
        return self.stored.get("repeats", [])

    @property
    def confirmation(self) -> str | None:
        """The outcome, if the request answers the question whether to delete something."""
        return self.stored.get("consent")

    @property
    def summary(self) -> str | None:
        """The summary that replaces all earlier turns in the prompt."""
        return self.stored.get("summary")

    @property
    def plan(self) -> list[PlanStep]:
        return self.stored.get("plan", [])


class ThreadMetadata(NamedTuple):
    """What each request carries over from the previous one."""

    user_id: str | None
    thread_id: str | None
    timezone: str
    is_incognito: bool
    untrusted_sources: list[str]
    watermark: str
    """The `ThreadDeletions.watermark` that the state has been purged of."""
    deletion_version: str
    """The user's deletion version when `watermark` was checked. It only saves that check."""
    plan: list[PlanStep]

    def encode(self) -> StoredMetadata:
        return StoredMetadata(
            owner=self.user_id or "",
            thread=self.thread_id or "",
            timezone=self.timezone,
            incognito=self.is_incognito,
            origins=self.untrusted_sources,
            purged=self.watermark,
            checked=self.deletion_version,
            plan=self.plan,
        )


def decode_thread_metadata(messages: Messages, state: ThreadState) -> ThreadMetadata:
    """Decode the thread's metadata, and upgrade that of release 0.2, which kept it in `state`.

    The user comes from the first request, since a client writes the metadata of new input.
    """
    first, last = _find_request_metadata(messages), _find_request_metadata(reversed(messages))
    if not first:
        if state.keys() >= {"user_id", "thread_id"}:
            first = StoredMetadata(owner=state["user_id"], thread=state["thread_id"])
        last = StoredMetadata(origins=["a tool"] if state.get("saw_tool_output") else [])
    return ThreadMetadata(
        user_id=first.get("owner"),
        thread_id=first.get("thread"),
        timezone=last.get("timezone", "UTC"),
        is_incognito=state.get("incognito") or last.get("incognito", False),
        untrusted_sources=last.get("origins", []),
        watermark=last.get("purged", ""),
        deletion_version=last.get("checked", ""),
        plan=state.get("plan") or last.get("plan", []),
    )


def upgrade_pending_requests(
    turns: Sequence[Messages], state: ThreadState
) -> list[tuple[AnyMessage, str]]:
    """Return the requests that release 0.2 listed as pending in `state`, each with its time."""
    time_by_id = state.get("unstored", {})
    return [
        (turn[0], min(times))
        for turn in (turns if time_by_id else ())
        if (times := [time_by_id[message.id] for message in turn if message.id in time_by_id])
    ]


def _find_request_metadata(messages: Iterable[AnyMessage]) -> StoredMetadata:
    stored = (MessageMetadata(message).stored for message in messages)
    return next((metadata for metadata in stored if "owner" in metadata), StoredMetadata())


def update_message_metadata[M: BaseMessage](message: M, **fields: Unpack[StoredMetadata]) -> M:
    """Return a copy with these fields. Empty ones are dropped, to keep checkpoints small."""
    merged = (MessageMetadata(message).stored | fields).items()
    stored = {key: value for key, value in merged if value or key == "summary"}
    return _replace_metadata(message, stored)


def drop_message_metadata[M: BaseMessage](message: M, *keys: str) -> M:
    """Return `message` without these stored keys: the same object, if it has none of them."""
    stored = MessageMetadata(message).stored
    if stored.keys().isdisjoint(keys):
        return message
    return _replace_metadata(message, {key: v for key, v in stored.items() if key not in keys})


def _replace_metadata[M: BaseMessage](message: M, stored: dict[str, object]) -> M:
    response_metadata = message.response_metadata | {METADATA_KEY: stored}
    return message.model_copy(update={"response_metadata": response_metadata})


def from_outside[M: BaseMessage](message: M, source: str = "another agent") -> M:
    """Label a message as untrusted content, such as a fetched page or another agent's task.

    It is never stored or extracted from, and the replies that follow it are labelled too.

    Args:
        message: A message that the user did not write.
        source: Its origin, as the label shows it.

    Returns:
        A labelled copy of `message`.
    """
    return update_message_metadata(message, source=source)


def get_untrusted_source(message: BaseMessage) -> str | None:
    """Return the source of a message that is labelled as untrusted, or is a notification."""
    if message.additional_kwargs and (notification := get_notification_metadata(message)):
        if is_summary_message(message.additional_kwargs):
            return SUMMARY_SOURCE
        if message.type == "human":
            return notification["source"] or "a notification"
    return MessageMetadata(message).stored.get("source")


def get_message_time(message: BaseMessage) -> datetime | None:
    time = MessageMetadata(message).stored.get("at")
    return datetime.fromisoformat(time) if time else None


def get_message_text(message: BaseMessage) -> str:
    """Return the message's text, and the arguments of its tool calls."""
    calls = message.tool_calls if isinstance(message, AIMessage) else []
    arguments = (
        json.dumps([*call["args"].values()], ensure_ascii=False, default=str) for call in calls
    )
    return "\n".join([message.text, *arguments])


def list_thread_ids(thread: str, messages: Messages) -> set[str]:
    """Return `thread`, and the ids of the threads that it was copied from."""
    return {thread, *(MessageMetadata(m).stored.get("thread", thread) for m in messages)}


def split_turns(messages: Messages) -> list[list[AnyMessage]]:
    """Split before each request, so that a tool call and its result are in the same turn."""
    turns: list[list[AnyMessage]] = []
    for message in messages:
        if not turns or (isinstance(message, HumanMessage) and _is_request(message, turns[-1])):
            turns.append([])
        turns[-1].append(message)
    return turns


def _is_request(message: HumanMessage, previous_turn: Messages) -> bool:
    """Untrusted content belongs to a turn in progress. After a finished turn it is a new task."""
    if not get_untrusted_source(message):
        return True
    has_reply = previous_turn[-1].type == "ai" and not list_call_ids(previous_turn[-1])
    return has_reply and not TurnMetadata(previous_turn[0]).is_pending


def list_call_ids(message: AnyMessage) -> list[str]:
    """Return the ids of a message's tool calls, valid or not. Each needs exactly one result."""
    if not isinstance(message, AIMessage):
        return []
    return [call["id"] or "" for call in (*message.tool_calls, *message.invalid_tool_calls)]


def pair_tool_results(messages: Messages) -> list[tuple[AnyMessage, dict[str, ToolMessage]]]:
    """Pair each message with the tool results that follow it, since some servers reuse call ids."""
    pairs: list[tuple[AnyMessage, dict[str, ToolMessage]]] = []
    for message in messages:
        if not isinstance(message, ToolMessage):
            pairs.append((message, {}))
        elif pairs:
            pairs[-1][1][message.tool_call_id] = message
    return pairs


def list_memory_artifacts(messages: Iterable[AnyMessage]) -> list[dict[str, Any]]:
    """Return the artifacts in which the memory tools record what they did."""
    results = (message for message in messages if isinstance(message, ToolMessage))
    artifacts = (result.artifact for result in results if result.name in MEMORY_TOOL_NAMES)
    return [artifact for artifact in artifacts if isinstance(artifact, dict)]


def _has_file_or_image(message: AnyMessage) -> bool:
    """Audio does not count, since it is usually the user's own voice."""
    blocks = message.content_blocks if isinstance(message.content, list) else []
    return any(block["type"] not in ("text", "audio") for block in blocks)


def list_untrusted_sources(messages: Messages) -> list[str]:
    """Return the distinct sources of the untrusted content in `messages`, in order."""
    sources: list[str] = []
    tool_by_call_id: dict[str | None, str] = {}
    trusted_tools: list[str] = []
    for message in messages:
        if source := get_untrusted_source(message):
            sources.append(source)
        elif message.type == "human" and _has_file_or_image(message):
            sources.append("an attachment")
        elif isinstance(message, AIMessage):
            tool_by_call_id = {call["id"]: call["name"] for call in message.tool_calls}
            trusted_tools = MessageMetadata(message).trusted_tools
        elif isinstance(message, ToolMessage):
            tool = tool_by_call_id.get(message.tool_call_id) or message.name or "a tool"
            if tool in MEMORY_TOOL_NAMES:
                artifacts = list_memory_artifacts([message])
                sources += ["memory" for artifact in artifacts if artifact.get("outside")]
            elif tool not in trusted_tools or message.status == "error":
                sources.append(tool)
    return list(dict.fromkeys(sources))
