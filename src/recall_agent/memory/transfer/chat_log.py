"""Parses generic chat logs, including LangChain and OpenAI messages. Fields have aliases."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Annotated, Any
from weakref import WeakKeyDictionary

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from recall_agent.errors import InputError
from recall_agent.langgraph_compat import is_summary_message
from recall_agent.memory.records import UNDATED, Message, derive_id
from recall_agent.memory.transfer.input_models import (
    ConversationHeader,
    InputModel,
    OptionalTime,
    Role,
    Row,
    SkipReason,
    normalize_field_names,
    split_content,
)
from recall_agent.memory.transfer.json_stream import StreamedList

_ROLE_KEYS = ("role", "sender", "from", "speaker", "author", "type")
_CONTENT_KEYS = ("content", "text", "message", "value", "parts")
_TOOL_CALL_KEYS = ("toolcalls", "functioncall")
_BODY_KEYS = _CONTENT_KEYS + _TOOL_CALL_KEYS
_THREAD_KEYS = ("thread", "threadid", "conversation", "conversationid", "session", "sessionid")
_TIME_KEYS = ("at", "time", "timestamp", "createdat", "createtime", "created", "sentat", "date")

ROLES: dict[str, Role] = {
    **dict.fromkeys(("user", "human", "customer"), "user"),
    **dict.fromkeys(("assistant", "ai", "bot", "model", "gpt", "chatgpt", "agent"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_call", "observation"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
# The types of the items of OpenAI's Responses API that are not messages.
_TOOL_ITEM_PATTERN = re.compile(r"\w+_call(?:_output)?|mcp_\w+|tool_search_output")
_OTHER_ITEM_TYPES = ("reasoning", "compaction", "item_reference")


# Part of stored thread ids, which are hashed into passage ids.
_DERIVED_THREAD_PREFIX = "import-"

# A database dump may serialize an id as an object.
_Id = Annotated[str | None, BeforeValidator(str)]

# The keys of `StoredMetadata` that mark a message which the agent kept out of memory.
_EXCLUSION_KEYS = ("private", "incognito", "forgotten", "source")

_SKIP_REASON_BY_ROLE = {"system": SkipReason.SYSTEM, "tool": SkipReason.TOOL}


class _TimestampedModel(InputModel):
    time: OptionalTime = Field(None, validation_alias=AliasChoices(*_TIME_KEYS, "datetime", "ts"))
    user_id: _Id = None

    @model_validator(mode="before")
    @classmethod
    def _join_date_and_time(cls, fields: dict[str, Any]) -> dict[str, Any]:
        date, time = fields.get("date"), fields.get("time")
        return fields | {"at": f"{date} {time}"} if date and time else fields


class _Header(_TimestampedModel):
    id: _Id = Field(None, validation_alias=AliasChoices(*_THREAD_KEYS, "chatid", "id", "uuid"))


class _Message(_TimestampedModel):
    id: _Id = Field(None, validation_alias=AliasChoices("id", "messageid", "uuid"))
    thread: _Id = Field(None, validation_alias=AliasChoices(*_THREAD_KEYS, "chatid"))
    content: Any = Field("", validation_alias=AliasChoices(*_CONTENT_KEYS))
    name: Any = None
    additional_kwargs: Any = None
    response_metadata: Any = None


def is_message(fields: dict[str, Any]) -> bool:
    return _get_role(fields) is not None and not fields.keys().isdisjoint(_BODY_KEYS)


def has_message_keys(fields: dict[str, Any]) -> bool:
    return not fields.keys().isdisjoint(_ROLE_KEYS + _CONTENT_KEYS)


def parse_header(fields: dict[str, Any], day_first: bool | None) -> ConversationHeader:
    """Parse the sibling fields of a list of messages."""
    _reject_nested_messages(fields)
    header = _Header.parse(fields, day_first)
    return ConversationHeader(header.id, header.time, header.user_id)


def parse_row(fields: dict[str, Any], day_first: bool | None) -> Row:
    fields = _unwrap_message(fields)
    if not is_message(fields) and (item := _parse_response_item(fields, day_first)):
        return item
    if not (role := _get_role(fields)):
        raise InputError("its role must be user, assistant, system or tool.")
    if not is_message(fields):
        raise InputError("it has no content.")
    _reject_nested_messages(fields)
    message = _Message.parse(fields, day_first)
    text, skip_reasons = split_content(message.content if role in ("user", "assistant") else "")
    skip_reasons += [SkipReason.TOOL for key in _TOOL_CALL_KEYS if fields.get(key)]
    if isinstance(message.additional_kwargs, dict) and is_summary_message(
        message.additional_kwargs
    ):
        role = "system"  # It has the role of a user, but a model wrote it.
    return Row(
        role,
        text,
        message.id,
        message.time,
        skip_reasons,
        cites_sources=_has_citations(fields),
        name=message.name,
        thread=message.thread,
        owner=message.user_id,
        tool_names=_list_tool_names(fields, role),
        metadata=_get_agent_metadata(message.response_metadata),
    )


def _get_agent_metadata(response_metadata: Any) -> dict[str, Any]:
    """Return the `StoredMetadata` that this project's agent keeps on a LangChain message."""
    match response_metadata:
        case {"memory": dict(metadata)}:
            return metadata
    return {}


def _parse_response_item(fields: dict[str, Any], day_first: bool | None) -> Row | None:
    item_type = str(fields.get("type"))
    if _TOOL_ITEM_PATTERN.fullmatch(item_type):
        names = _list_tool_names(fields, "tool")
        row = Row("tool", "", tool_names=names or [item_type] * item_type.endswith("_call"))
    elif item_type in _OTHER_ITEM_TYPES:
        row = Row("assistant", "", skip_reasons=[SkipReason.REASONING])
    else:
        return None
    return replace(row, thread=_Message.parse(fields, day_first).thread)


def _list_tool_names(fields: dict[str, Any], role: Role) -> list[str]:
    calls = fields.get("toolcalls")
    names = []
    for call in [fields] if role == "tool" else calls if isinstance(calls, list) else []:
        match call:
            case {"name": str(name)} | {"function": {"name": str(name)}} if name:
                names.append(name)
    return names


def _has_citations(fields: dict[str, Any]) -> bool:
    """Return whether a reply cites what a provider's built-in search found."""
    content = fields.get("content")
    blocks = [fields, *(content if isinstance(content, list) else [])]
    return any(isinstance(b, dict) and (b.get("annotations") or b.get("citations")) for b in blocks)


def _unwrap_message(fields: dict[str, Any]) -> dict[str, Any]:
    """Unwrap a LangChain message from `data` (`messages_to_dict`) or `kwargs` (`dumpd`)."""
    inner: Any = fields.get("kwargs" if "lc" in fields else "data")
    is_wrapped = isinstance(inner, dict) and not is_message(fields)
    return fields | normalize_field_names(inner) if is_wrapped else fields


def _get_role(fields: dict[str, Any]) -> Role | None:
    name = next((fields[key] for key in _ROLE_KEYS if fields.get(key)), None)
    # The type of a streamed LangChain message is, for example, `AIMessageChunk`.
    return ROLES.get(str(name).strip().lower().removesuffix("messagechunk"))


def _reject_nested_messages(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        items = value if isinstance(value, list | StreamedList) and key not in _CONTENT_KEYS else []
        objects = (normalize_field_names(item) for item in items if isinstance(item, dict))
        if any(map(is_message, objects)):
            raise InputError(f"it has more messages under {key[:80]!r}, in an unknown format.")


class ImportedMessage(Message):
    owner: tuple[str, ...] = Field((), exclude=True, description="The user id in the file, if any.")


@dataclass(slots=True)
class _ThreadState:
    """The state accumulated from the rows of one thread."""

    name: str | None
    is_named: bool
    owner: str | None
    last_known_time: datetime | None
    digest: str = ""
    digest_time: datetime | None = None
    has_untrusted_content: bool = False
    excludes_replies: bool = False


class MessageAssembler:
    """Converts rows to messages, and assigns missing thread ids, message ids and times."""

    def __init__(self) -> None:
        self._by_name: dict[str, _ThreadState] = {}
        self._by_header: WeakKeyDictionary[ConversationHeader, _ThreadState] = WeakKeyDictionary()
        self._first_digest_counts: Counter[str] = Counter()
        self._content_hashes: dict[int, int] = {}
        self._undated_thread: _ThreadState | None = None
        self._undated_time = UNDATED

    def add_row(
        self, row: Row, conversation: ConversationHeader
    ) -> Iterator[ImportedMessage | SkipReason]:
        thread = self._get_thread_state(row, conversation)
        if row.role == "user" or thread.owner is None:
            thread.owner = row.owner or conversation.owner or thread.owner
        thread.last_known_time = row.time or thread.last_known_time
        thread.has_untrusted_content &= row.role != "user"
        thread.has_untrusted_content |= row.has_untrusted_content
        is_excluded = any(map(row.metadata.get, _EXCLUSION_KEYS))
        if row.role == "user":
            thread.excludes_replies = is_excluded or bool(row.metadata.get("withheld"))
        if row.role in _SKIP_REASON_BY_ROLE:
            yield _SKIP_REASON_BY_ROLE[row.role]
        elif is_excluded or (row.role == "assistant" and thread.excludes_replies):
            yield SkipReason.EXCLUDED_TURN
        elif row.text.strip():
            yield self._build_message(row, thread)
            yield from row.skip_reasons
        else:
            yield from row.skip_reasons or [SkipReason.EMPTY]

    def _get_thread_state(self, row: Row, conversation: ConversationHeader) -> _ThreadState:
        name = row.thread or conversation.id
        initial = _ThreadState(name, name is not None, conversation.owner, conversation.time)
        if name is None:
            return self._by_header.setdefault(conversation, initial)
        return self._by_name.setdefault(name, initial)

    def _build_message(self, row: Row, thread: _ThreadState) -> ImportedMessage:
        # These keys, their order and their values are hashed into the id. A change would break
        # tombstones, so that an import restores deleted messages.
        fields: dict[str, Any] = {"role": row.role, "name": row.name, "content": row.text}
        id = self._derive_message_id(row, thread, fields)
        return ImportedMessage(
            **fields,
            id=id,
            thread=thread.name,
            at=thread.last_known_time or self._assign_undated_time(thread),
            from_tool=thread.has_untrusted_content and row.role == "assistant",
            owner=(thread.owner,) if thread.owner else (),
        )

    def _assign_undated_time(self, thread: _ThreadState) -> datetime:
        """Return a time that advances 1 ms per thread change. Positions order within a thread."""
        if self._undated_thread is not None and self._undated_thread is not thread:
            self._undated_time += timedelta(milliseconds=1)
        self._undated_thread = thread
        return self._undated_time

    def _derive_message_id(self, row: Row, thread: _ThreadState, fields: dict[str, Any]) -> str:
        # The digest covers the message's own timestamp or, without one, all preceding messages.
        previous_digest = thread.digest if row.time in (None, thread.digest_time) else ""
        thread.digest = derive_id(previous_digest, row.time and row.time.timestamp(), fields)
        thread.digest_time = row.time
        if thread.name is None:
            self._first_digest_counts[thread.digest] += 1
            occurrence = self._first_digest_counts[thread.digest]
            thread.name = _DERIVED_THREAD_PREFIX + derive_id(thread.digest, occurrence)
        # Logs with the same first message share a derived thread id, and may both number from 1.
        if row.id is None or not thread.is_named:
            return thread.digest
        id_hash, content_hash = hash((thread.name, row.id)), hash(str(fields))
        if self._content_hashes.setdefault(id_hash, content_hash) != content_hash:
            raise InputError("it has the id of an earlier message. Make ids unique in a thread.")
        return row.id
