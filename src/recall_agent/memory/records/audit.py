"""The audit log. Its `forget` entries are also the tombstones."""

import hmac
import unicodedata
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from recall_agent.memory.records.base import (
    PARTITION_FIELD,
    BaseRecord,
    Id,
    Partition,
    ShortText,
    derive_id,
    is_dated,
    to_sort_time,
)
from recall_agent.memory.records.facts import Fact
from recall_agent.memory.records.passages import Document, Passage
from recall_agent.text.analyzer import extract_terms

# Stored in audit entries and matched on, so these must not change.
CONTENT_KEY_TAG = "content key"
DOCUMENT_DELETION_REASON = "asked to forget a document"
PRIVATE_REASON = "asked to keep it private"


class HashedPhrase(BaseModel):
    """A deleted value, in a form that can be recognized in a thread but not read."""

    model_config = ConfigDict(frozen=True)

    digest: ShortText
    token_count: int = Field(ge=1)
    is_capitalized: bool = False
    context_digests: tuple[ShortText, ...] = Field((), description="A match needs one of these.")


class AuditEntry(BaseRecord):
    """The actor, action and record ids of one write. It never holds the records' content.

    A finished entry whose `action` is `forget` names one record, and is that record's tombstone.
    One more such entry, with `linked_ids` and `values` instead, completes each deletion.
    """

    HAS_CONTENT = False

    kind: Literal["audit"] = "audit"
    action: Literal["add", "change", "delete", "forget"]
    actor: ShortText
    reason: ShortText
    ids: list[Id]
    content_hash: ShortText | None = Field(None, description="An HMAC of the deleted content.")
    content_key: ShortText | None = Field(None, description="A key of those HMACs.")
    thread: ShortText | None = None
    message_id: ShortText | None = None
    unfinished: bool = Field(False, description="It lists the records of a deletion in progress.")
    value_source_ids: list[Id] = Field(
        [], description="If unfinished: the messages to mask words of."
    )
    related_ids: list[Id] = Field([], description="If unfinished: the facts to reconcile.")
    shared_hashes: list[ShortText] = Field(
        [], description="If unfinished: the deleted facts, whose copies a space may still hold."
    )
    awaits_server: bool = Field(False, description="If unfinished: only server threads are left.")
    linked_ids: list[Id] = Field([], description="The records that were deleted or masked.")
    values: list[HashedPhrase] = Field([], description="What to mask where those were shown.")
    masked: bool = Field(False, description="The record is kept, and only a span was deleted.")

    def build_index_fields(self) -> dict[str, Any]:
        partition = Partition.TOMBSTONE if self.action == "forget" else Partition.AUDIT_LOG
        tag = CONTENT_KEY_TAG if self.content_key else self.content_hash
        return {
            PARTITION_FIELD: Partition.DELETION_INTENT if self.unfinished else partition,
            "tags": [tag] if tag else [],
        }


def hash_content(key: str, content: str) -> str:
    return hmac.digest(key.encode(), content.encode(), "sha256").hex()


def list_content_variants(record: BaseRecord) -> list[str]:
    """Return the strings that a tombstone of `record` can hash. They are part of the format.

    The first matches the same text in any record. A document's passage has a second, for the
    deletion of the whole document, which matches only under the document's name.
    """
    match record:
        case Passage():
            return [format_message_content(record.role, record.text, record.at)]
        case Fact():
            return [_normalize_content(record.text)]
        case Document():
            return list_document_variants(record.name, record.text)
    return []


def list_document_variants(name: str, text: str) -> list[str]:
    content = _normalize_content(text)
    return [content, f"{content}\n{name}"]


def format_message_content(role: str, text: str, at: datetime) -> str:
    """Return the string to hash for a passage of a message, or "" for none.

    One term, such as "Thanks", recurs in unrelated turns. It identifies a user's message only
    together with its time, and never identifies a reply.
    """
    if len(extract_terms(text)) > 1:
        return _normalize_content(text)
    if role != "user" or not text.strip():
        return ""
    return f"{_normalize_content(text)}\n{to_sort_time(at) if is_dated(at) else None}"


def _normalize_content(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def derive_tombstone_id(record_id: str) -> str:
    return derive_id("tombstone", record_id)


def derive_completion_id(intent_id: str) -> str:
    return derive_id("completion", intent_id)


def derive_mask_id(record_id: str) -> str:
    return derive_id("mask", record_id)
