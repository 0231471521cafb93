"""Parses the exports of ChatGPT, Claude, LibreChat and Open WebUI, and LangGraph's threads.

In each app, a conversation is a tree of edits and retries, of which one branch is imported.
Messages are validated one at a time: as models, they take several times the memory of their JSON.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from typing import Any, Literal

from pydantic import AliasChoices, AliasPath, Field, TypeAdapter, ValidationError

from recall_agent.errors import InputError
from recall_agent.memory.records import UNDATED
from recall_agent.memory.transfer.chat_log import ROLES, parse_row
from recall_agent.memory.transfer.input_models import (
    ConversationHeader,
    InputModel,
    OptionalTime,
    Role,
    Row,
    SkipReason,
    normalize_field_names,
    parse_time,
    split_content,
)

Chat = tuple[ConversationHeader, list[Row | SkipReason]]

# The parent id of a root message in Claude and LibreChat.
_NULL_PARENT_IDS = ("00000000-0000-4000-8000-000000000000", "00000000-0000-0000-0000-000000000000")
# ChatGPT delimits citations, widgets and entity links with private-use characters.
_MARKUP_PATTERN = re.compile("\ue200([^\ue200\ue201]*)\ue201")
# Older exports have citations such as 【4†source】.
CITATION_PATTERN = re.compile(r"\u200b?【[\d:]+†[^【】]*】\u200b?")
_MARKUP_ARGUMENTS_ADAPTER = TypeAdapter(list[Any])
# Open WebUI embeds reasoning and tool results in a reply's text as `<details>` elements.
_DETAILS_PATTERN = re.compile(
    r'<details\s+type="(reasoning|tool_calls|code_interpreter)".*?(?:</details>\s*|\Z)', re.DOTALL
)


def find_chat_parser(
    fields: dict[str, Any],
) -> Callable[[dict[str, Any], bool | None], Chat] | None:
    """Return the parser for `fields`, or None if it is not a conversation of a supported app."""
    match fields:
        case {"mapping": _}:
            return _parse_chatgpt
        case {"uuid": _, "chatmessages": [dict(first), *_]} if _is_claude_message(first):
            return _parse_claude
        case {"messagestree": _} | {"conversationid": _, "recursive": _, "messages": _}:
            return _parse_librechat
        case {"values": dict() | None} if fields.keys() & {"threadid", "checkpoint", "next"}:
            return _parse_langgraph
        case {"values": {"messages": list()}}:
            return _parse_langgraph
    history = _get_webui_history(fields)
    messages = isinstance(history, dict) and normalize_field_names(history).get("messages")
    return _parse_webui if isinstance(messages, dict) else None


class _MessageTree:
    def __init__(self) -> None:
        self.last_added_id: str | None = None
        self._rows: dict[str, Row | None] = {}
        self._parents: dict[str, str | None] = {}
        self._listed_parents: dict[str, str] = {}

    def add(self, id: str, parent: str | None, row: Row | None) -> None:
        if id in self._rows:
            raise InputError("two of its messages have the same id.")
        self._rows[id], self._parents[id] = row, None if parent in _NULL_PARENT_IDS else parent
        self.last_added_id = id

    def add_children(self, id: str, children: Iterable[str]) -> None:
        self._listed_parents |= dict.fromkeys(children, id)

    def link_roots(self) -> None:
        """Give the tree one root, for a format in which a second root means a missing link.

        Messages with no links at all are ordered by time.
        """
        self._parents = {id: p or self._listed_parents.get(id) for id, p in self._parents.items()}
        roots = [id for id, parent in self._parents.items() if parent is None]
        if len(roots) == len(self._parents):
            if all((row := self._rows[id]) and row.time for id in roots):
                roots.sort(key=self._get_time)
            self._parents |= {id: parent for parent, id in pairwise(roots)}
        elif (root_count := sum(self._rows[id] is not None for id in roots)) > (len(roots) == 1):
            raise InputError(f"the `parent` link is missing from {root_count} of its messages.")

    def _get_time(self, id: str) -> datetime:
        return row.time if (row := self._rows[id]) and row.time else UNDATED

    def select_branch(self, leaf_id: str | None) -> list[Row | SkipReason]:
        """Return the rows from the root to `leaf_id`, or to the newest leaf if it is None.

        They follow one `SkipReason.BRANCH` for each row on another branch.
        """
        parent_ids = set(self._parents.values())
        id = leaf_id or max(
            reversed(self._rows),
            key=lambda id: (id not in parent_ids, self._get_time(id)),
            default=None,
        )
        unvisited, branch = dict(self._rows), []
        while id is not None:
            if id not in unvisited:
                raise InputError("its message tree has a cycle or a missing message.")
            branch.append(unvisited.pop(id))
            id = self._parents[id]
        skipped = (SkipReason.BRANCH for row in unvisited.values() if row)
        return [*skipped, *filter(None, branch[::-1])]


# ChatGPT


class _GptAuthor(InputModel):
    role: str


class _GptContent(InputModel):
    content_type: str = "text"
    parts: list[Any] | str = []


class _GptMetadata(InputModel):
    is_visually_hidden_from_conversation: bool = False
    attachments: list[Any] = []


class _GptMessage(InputModel):
    author: _GptAuthor
    recipient: str = "all"
    create_time: OptionalTime = None
    content: _GptContent = _GptContent()
    metadata: _GptMetadata = _GptMetadata()

    def to_row(self, id: str) -> Row:
        is_to_user = self.recipient.lower() == "all"
        role = ROLES.get(self.author.role.lower(), "tool") if is_to_user else "tool"
        if self.content.content_type in ("thoughts", "reasoning_recap"):
            return Row(role, "", id, self.create_time, [SkipReason.REASONING])
        if self.metadata.is_visually_hidden_from_conversation:
            return Row(role, "", id, self.create_time)
        text, skip_reasons = split_content(self.content.parts)
        # An image is listed both as a part and as an attachment.
        skip_reasons = skip_reasons or [SkipReason.ATTACHMENT for _ in self.metadata.attachments]
        visible_text = _MARKUP_PATTERN.sub(_render_markup, text)
        cites_sources = "cite\ue202" in text
        if role == "assistant":
            visible_text, citation_count = CITATION_PATTERN.subn("", visible_text)
            cites_sources |= citation_count > 0
        return Row(role, visible_text, id, self.create_time, skip_reasons, cites_sources)


class _GptNode(InputModel):
    parent: str | None = None
    children: list[str] = []
    message: _GptMessage | None = None


class _GptChat(InputModel):
    id: str | None = None
    conversation_id: str | None = None
    create_time: OptionalTime = None
    user_id: str | None = None
    current_node: str | None = None
    mapping: dict[str, Any]


def _parse_chatgpt(fields: dict[str, Any], day_first: bool | None) -> Chat:
    if fields.get("isdonotremember"):
        return ConversationHeader(), [SkipReason.PRIVATE]
    chat, tree = _GptChat.parse(fields, day_first), _MessageTree()
    for id, data in chat.mapping.items():
        node = _GptNode.parse(data, day_first)
        tree.add(id, node.parent, node.message.to_row(id) if node.message else None)
        tree.add_children(id, node.children)
    tree.link_roots()
    header = ConversationHeader(chat.conversation_id or chat.id, chat.create_time, chat.user_id)
    return header, tree.select_branch(chat.current_node)


def _render_markup(markup: re.Match[str]) -> str:
    """Return the text that ChatGPT displays for `markup`."""
    kind, _, arguments = markup[1].partition("\ue202")
    if kind == "url":
        return arguments.partition("\ue202")[0]
    if kind not in ("entity", "product_entity"):
        return ""
    try:
        return str(_MARKUP_ARGUMENTS_ADAPTER.validate_json(arguments)[1])
    except ValidationError, IndexError:
        return arguments


# Claude


class _ClaudeMessage(InputModel):
    uuid: str
    parent_message_uuid: str | None = None
    sender: Literal["human", "assistant"]
    created_at: OptionalTime = None
    text: str = ""
    content: list[Any] | str = []
    attachments: list[Any] = []
    files: list[Any] = []

    def to_row(self) -> Row:
        text, skip_reasons = split_content(self.content or self.text)
        skip_reasons += [SkipReason.ATTACHMENT for _ in self.attachments or self.files]
        return Row(ROLES[self.sender], text, self.uuid, self.created_at, skip_reasons)


class _ClaudeAccount(InputModel):
    uuid: str | None = None


class _ClaudeChat(InputModel):
    uuid: str
    created_at: OptionalTime = None
    account: _ClaudeAccount = _ClaudeAccount()
    current_leaf_message_uuid: str | None = None
    chat_messages: list[Any]


def _is_claude_message(message: dict[str, Any]) -> bool:
    """Distinguish a Claude export from a generic chat log, which may also use `chat_messages`."""
    fields = normalize_field_names(message)
    return "parentmessageuuid" in fields or ("uuid" in fields and fields.get("sender") == "human")


def _parse_claude(fields: dict[str, Any], day_first: bool | None) -> Chat:
    chat, tree = _ClaudeChat.parse(fields, day_first), _MessageTree()
    for data in chat.chat_messages:
        message = _ClaudeMessage.parse(data, day_first)
        # Messages in older exports have no parent id.
        tree.add(message.uuid, message.parent_message_uuid or tree.last_added_id, message.to_row())
    header = ConversationHeader(chat.uuid, chat.created_at, chat.account.uuid)
    return header, tree.select_branch(chat.current_leaf_message_uuid)


# LibreChat, whose messages are in a list or nested in one another


class _LibreMessage(InputModel):
    message_id: str
    parent_message_id: str | None = None
    is_created_by_user: bool
    created_at: OptionalTime = None
    text: str = ""
    content: list[Any] = []
    files: list[Any] = []
    # A long conversation exceeds pydantic's recursion limit, so children are parsed one by one.
    children: list[Any] = []

    def to_row(self) -> Row:
        text, skip_reasons = split_content([_unwrap_text_block(block) for block in self.content])
        skip_reasons += [SkipReason.ATTACHMENT for _ in self.files]
        role: Role = "user" if self.is_created_by_user else "assistant"
        return Row(role, text or self.text, self.message_id, self.created_at, skip_reasons)


class _LibreChat(InputModel):
    conversation_id: str
    messages_tree: list[Any] = []
    messages: Iterable[Any] = []


def _parse_librechat(fields: dict[str, Any], day_first: bool | None) -> Chat:
    chat, tree = _LibreChat.parse(fields, day_first), _MessageTree()
    queue = deque((data, "") for data in chat.messages_tree or chat.messages)
    while queue:
        data, container_id = queue.popleft()
        message = _LibreMessage.parse(data, day_first)
        parent = message.parent_message_id or container_id or tree.last_added_id
        tree.add(message.message_id, parent, message.to_row())
        queue.extend((child, message.message_id) for child in message.children)
    return ConversationHeader(chat.conversation_id), tree.select_branch(None)


def _unwrap_text_block(block: Any) -> Any:
    """Return the text of an OpenAI Assistants block, which nests it in `text.value`."""
    match block:
        case {"type": "text", "text": {"value": str(text)}}:
            return text
    return block


# Open WebUI


class _WebuiOutput(InputModel):
    type: str
    content: Any = ""


class _WebuiMessage(InputModel):
    parent_id: str | None = None
    role: Role
    timestamp: OptionalTime = None
    content: Any = ""
    output: list[_WebuiOutput] = []
    files: list[Any] = []
    sources: list[Any] = []

    def to_row(self, id: str) -> Row:
        text, skip_reasons = split_content(self.content)
        output_types = [item.type for item in self.output if item.type != "message"]
        if self.role == "assistant":
            output_types = output_types or _DETAILS_PATTERN.findall(text)
            text = _DETAILS_PATTERN.sub("", text)
        messages = (item for item in self.output if item.type == "message")
        text = text or "\n".join(split_content(item.content)[0] for item in messages)
        skip_reasons += [
            SkipReason.REASONING if t == "reasoning" else SkipReason.TOOL for t in output_types
        ]
        skip_reasons += [SkipReason.ATTACHMENT for _ in self.files]
        cites_sources = bool(self.sources)
        return Row(self.role, text, id, self.timestamp, skip_reasons, cites_sources)


class _WebuiHistory(InputModel):
    current_id: str | None = None
    messages: dict[str, Any]


class _WebuiChat(InputModel):
    id: str | None = None
    user_id: str | None = None
    created_at: OptionalTime = None
    history: _WebuiHistory


def _parse_webui(fields: dict[str, Any], day_first: bool | None) -> Chat:
    chat = _WebuiChat.parse(fields | {"history": _get_webui_history(fields)}, day_first)
    tree = _MessageTree()
    for id, data in chat.history.messages.items():
        message = _WebuiMessage.parse(data, day_first)
        tree.add(id, message.parent_id, message.to_row(id))
    header = ConversationHeader(chat.id, chat.created_at, chat.user_id)
    return header, tree.select_branch(chat.history.current_id)


def _get_webui_history(fields: dict[str, Any]) -> Any:
    """Return `chat.history`, or the top-level `history` of an older export."""
    chat = fields.get("chat")
    return (normalize_field_names(chat) if isinstance(chat, dict) else fields).get("history")


# LangGraph


class _LangGraphThread(InputModel):
    """A thread or a thread's state, as LangGraph's SDK returns it."""

    thread_id: str | None = Field(
        None,
        validation_alias=AliasChoices(
            "threadid",
            AliasPath("checkpoint", "thread_id"),
            AliasPath("config", "configurable", "thread_id"),
            AliasPath("metadata", "thread_id"),
        ),
    )
    owner: str | None = Field(
        None,
        validation_alias=AliasChoices(
            AliasPath("metadata", "owner"), AliasPath("metadata", "user_id")
        ),
    )
    created_at: OptionalTime = None
    messages: list[dict[str, Any]] = Field([], validation_alias=AliasPath("values", "messages"))


def _parse_langgraph(fields: dict[str, Any], day_first: bool | None) -> Chat:
    thread = _LangGraphThread.parse(fields, day_first)
    rows = [parse_row(normalize_field_names(message), day_first) for message in thread.messages]
    # This project's agent records the time of each message, and the user of the thread.
    rows = [replace(r, time=r.time or parse_time(r.metadata.get("at"), day_first)) for r in rows]
    owners = (str(row.metadata["owner"]) for row in rows if row.metadata.get("owner"))
    header = ConversationHeader(thread.thread_id, thread.created_at, next(owners, thread.owner))
    return header, [*rows] or [SkipReason.EMPTY]
