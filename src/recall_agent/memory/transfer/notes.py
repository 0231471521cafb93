"""Parses the memories of mem0, Claude, a LangGraph store, and the MCP reference memory server."""

import json
from collections.abc import Iterator
from datetime import time, timedelta
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from recall_agent.errors import InputError
from recall_agent.memory.records import UNDATED, USER, LongText, ShortText, Time, derive_id
from recall_agent.memory.records.facts import normalize_key
from recall_agent.memory.transfer.input_models import InputModel, OptionalTime, SkipReason
from recall_agent.text.chunking import split_passages

_CLAUDE_KEYS = {"conversationsmemory", "projectmemories"}


class Note(BaseModel):
    """A free-text memory or, if `relation` is set, a relation to the entity named by `text`."""

    id: ShortText
    text: LongText
    at: Time = UNDATED
    entity: ShortText = USER
    relation: ShortText | None = None
    value_type: str = ""
    tags: list[ShortText] = []
    expires_at: Time | None = None
    adopted: bool = False
    owner: tuple[str, ...] = ()


class _TimestampedModel(InputModel):
    at: OptionalTime = Field(None, validation_alias=AliasChoices("updatedat", "createdat"))


class _Mem0Memory(_TimestampedModel):
    id: str | None = None
    memory: str = ""
    user_id: str | None = None
    agent_id: str | None = None
    speaker: str = Field("user", validation_alias=AliasChoices("actorid", "role"))
    attributed_to: str | None = None
    categories: list[str] = []
    expiration_date: OptionalTime = None

    def to_note(self) -> Note | SkipReason:
        if not self.memory.strip():
            return SkipReason.EMPTY
        if self.attributed_to == "assistant":
            return SkipReason.ASSISTANT_MEMORY
        # mem0 can store other speakers' text verbatim, which must not be attributed to the user.
        is_untrusted = self.speaker not in ("user", self.user_id)
        text = f"{self.speaker} said: {self.memory}" if is_untrusted else self.memory
        owner, expiry = self.user_id or self.agent_id, self.expiration_date
        if expiry and expiry.time() == time.min:
            expiry += timedelta(days=1)  # mem0's expiration date is inclusive.
        return Note(
            id=self.id or derive_id(text),
            text=text,
            at=self.at or UNDATED,
            tags=self.categories,
            expires_at=expiry,
            adopted=is_untrusted,
            owner=(owner,) if owner else (),
        )


class _ClaudeMemories(InputModel):
    account_uuid: str | None = None
    conversations_memory: str = ""
    project_memories: dict[str, str] = {}

    def iter_notes(self) -> Iterator[Note]:
        """Yield one note per passage of each memory, which is a long text in Markdown."""
        owner = (self.account_uuid,) if self.account_uuid else ()
        for project, memory in {"": self.conversations_memory, **self.project_memories}.items():
            for index, text in enumerate(split_passages(memory.strip())):
                yield Note(id=derive_id(*owner, project, index), text=text.strip(), owner=owner)


class _StoreItem(_TimestampedModel):
    namespace: tuple[str, ...]
    key: str
    value: dict[str, Any]

    def to_note(self) -> Note | SkipReason:
        if not (text := _format_store_value(self.value)).strip():
            return SkipReason.EMPTY
        id = derive_id(self.namespace, self.key)
        return Note(id=id, text=text, at=self.at or UNDATED, owner=self.namespace)


def _format_store_value(value: Any) -> str:
    # langmem's tool writes `content`, and its manager nests that again, with a `kind` field.
    while isinstance(value, dict) and value.keys() - {"kind"} == {"content"}:
        value = value["content"]
    if not isinstance(value, dict):
        return _to_text(value)
    return "; ".join(f"{key}: {_to_text(v)}" for key, v in value.items() if v is not None)


def _to_text(value: Any) -> str:
    return (value or "") if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


class _Entity(InputModel):
    name: ShortText = Field(pattern=r"\S")
    entity_type: ShortText = "thing"
    observations: list[str] = []


class _Relation(InputModel):
    source: ShortText = Field(validation_alias="from", pattern=r"\S")
    to: ShortText = Field(pattern=r"\S")
    relation_type: ShortText


def is_memory(fields: dict[str, Any]) -> bool:
    is_store_item = {"namespace", "key", "value"} <= fields.keys()
    has_memory = "memory" in fields or not _CLAUDE_KEYS.isdisjoint(fields)
    return is_store_item or has_memory or fields.get("type") in ("entity", "relation")


class NoteParser:
    def __init__(self, day_first: bool | None) -> None:
        self._day_first = day_first
        # The MCP server lists its entities first, and then the relations between them.
        self._entity_types: dict[str, str] = {}

    def parse(self, fields: dict[str, Any]) -> Iterator[Note | SkipReason]:
        if "memory" in fields:
            yield _Mem0Memory.parse(fields, self._day_first).to_note()
        elif not _CLAUDE_KEYS.isdisjoint(fields):
            yield from _ClaudeMemories.parse(fields).iter_notes()
        elif fields.get("type") == "entity":
            yield from self._parse_observations(_Entity.parse(fields))
        elif fields.get("type") == "relation":
            yield self._parse_relation(_Relation.parse(fields))
        else:
            yield _StoreItem.parse(fields, self._day_first).to_note()

    def _parse_observations(self, entity: _Entity) -> Iterator[Note | SkipReason]:
        self._entity_types[entity.name] = entity.entity_type
        name = _normalize_entity_name(entity.name)
        for text in entity.observations or [""]:
            note = Note(id=derive_id(entity.name, text), text=text, entity=name)
            yield note if text.strip() else SkipReason.EMPTY

    def _parse_relation(self, relation: _Relation) -> Note:
        if not normalize_key(relation.relation_type):
            raise InputError("its relationType contains no letters or digits.")
        return Note(
            id=derive_id(relation.source, relation.relation_type, relation.to),
            entity=_normalize_entity_name(relation.source),
            relation=relation.relation_type,
            text=_normalize_entity_name(relation.to),
            value_type=self._entity_types.get(relation.to, "thing"),
        )


def _normalize_entity_name(name: str) -> str:
    """Map `default_user`, the user's name in the MCP server's prompt, to `USER`."""
    return USER if name == "default_user" else name
