"""Messages as callers pass them, and the stored passages of messages and documents."""

import re
import uuid
from pathlib import PurePath
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from recall_agent.memory.records.base import (
    GROUP_KEY_FIELD,
    PARTITION_FIELD,
    POSITION_KEY_FIELD,
    BaseRecord,
    LongText,
    Partition,
    ShortText,
    Time,
    derive_id,
    get_current_time,
    replace_surrogates,
    to_sort_time,
)

MAX_MESSAGE_LENGTH = 1_000_000
# The stored name of the thread in which consolidation lists evicted facts.
SUMMARY_THREAD = "older notes"
MAX_EMBEDDED_REPLY_PARTS = 6

# The stored values of `Passage.status`, which tracks extraction.
PENDING: Final = "unread"
PROCESSED: Final = "read"
DEAD_LETTERED: Final = "parked"
# The stored `Passage.speaker_type` of a user message in the first person.
FIRST_PERSON_TYPE = "about self"

FIRST_PERSON_PATTERN = re.compile(r"(?i)\b(?:I|Im|Ive|my|me|we|our)\b")
_LINK_TARGET_PATTERN = re.compile(r"\]\([^\s()]*\)")
_TEXT_TYPES = (None, "text", "input_text", "output_text")


def extract_text(content: Any) -> Any:
    """Return the joined text blocks of `content`, omitting images and files."""
    if isinstance(content, list):
        blocks = [{"text": block} if isinstance(block, str) else block for block in content]
        texts = [
            b.get("text") for b in blocks if isinstance(b, dict) and b.get("type") in _TEXT_TYPES
        ]
        content = "\n".join(text for text in texts if isinstance(text, str))
    return replace_surrogates(content)


class Message(BaseModel):
    """An input to `add_messages`, identified by `thread` and `id` together.

    Args:
        id: The id within the thread. Defaults to a random UUID.
        thread: The id of the thread. If it is omitted, `id` cannot be reused for other text.
        role: "user" or "assistant". Facts are extracted only from user messages.
        name: The name of the speaker.
        content: A string or a list of content blocks, of which only the text is kept.
        at: The time of the message. Defaults to now. A naive time is read as UTC.
        from_tool: Whether it derives from untrusted content, which excludes it from extraction.
        origins: The tools or other sources of that content.
        follows: The id of the preceding message, or of the request that a reply answers.

    Raises:
        pydantic.ValidationError: A field is invalid or unknown.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True, extra="forbid")

    id: ShortText = Field(default_factory=lambda: str(uuid.uuid4()))
    thread: ShortText = "default"
    role: Literal["user", "assistant"]
    name: LongText | None = None
    content: Annotated[str, Field(max_length=MAX_MESSAGE_LENGTH), BeforeValidator(extract_text)]
    at: Time = Field(default_factory=get_current_time)
    from_tool: bool = Field(False, description="Derived from untrusted content: not extracted.")
    origins: list[ShortText] = Field([], description="The tools or other sources of that content.")
    follows: str | None = Field(
        None,
        description="The id of the message before a user's, empty at the start of a thread; or of "
        "the one that a reply answers. Messages that follow the same one are alternatives.",
    )


class Passage(BaseRecord):
    """A stored message, or one part of a long one."""

    REDACTED_FIELDS = ("text", "name")

    kind: Literal["message"] = "message"
    message_id: ShortText
    thread: ShortText
    position: int = Field(description="The index of the passage in its thread.")
    part: int = 0
    parts: int = 1
    role: Literal["user", "assistant"]
    name: str | None = None
    text: LongText
    from_tool: bool = False
    origins: list[ShortText] = []
    follows: str | None = None
    hidden: bool = Field(False, description="It was edited, regenerated or rolled back.")
    this_thread_only: bool = Field(False, description="It sets a rule for its own thread.")
    status: Literal["unread", "read", "parked"] = PROCESSED
    failures: int = 0
    masked: bool = Field(False, description="A deleted value was removed from `text`.")

    @property
    def speaker_type(self) -> str:
        """The role, or `FIRST_PERSON_TYPE` for a user's self-description, which ranks higher."""
        is_first_person = self.role == "user" and FIRST_PERSON_PATTERN.search(self.text)
        return FIRST_PERSON_TYPE if is_first_person else self.role

    @property
    def position_key(self) -> str:
        return derive_position_key(self.thread, self.position)

    @property
    def source_ids(self) -> list[str]:
        """The id of a reply's request, so that a reply to a deleted request is never stored."""
        is_reply = self.role == "assistant"
        return [derive_passage_id(self.thread, self.follows)] if is_reply and self.follows else []

    @property
    def is_untrusted(self) -> bool:
        return self.from_tool

    def build_index_fields(self) -> dict[str, Any]:
        partition = Partition.UNTRUSTED_MESSAGE if self.from_tool else Partition.MESSAGE
        if self.hidden or self.this_thread_only:
            partition = Partition.HIDDEN if self.hidden else Partition.THREAD_MESSAGE
        alternatives_key = None
        if self.follows is not None:
            alternatives_key = derive_alternatives_key(self.thread, self.role, self.follows)
        return {
            PARTITION_FIELD: partition,
            "type": self.speaker_type if partition == Partition.MESSAGE else None,
            GROUP_KEY_FIELD: alternatives_key,
            POSITION_KEY_FIELD: self.position_key,
            "time": to_sort_time(self.at) + self.part / 1000,
        }

    def search_text(self) -> str:
        return self.text

    def get_embedding_text(self) -> str:
        # Later parts of a long reply get only a sparse vector, which bounds turn latency.
        if self.role == "assistant" and self.part >= MAX_EMBEDDED_REPLY_PARTS:
            return ""
        return f"{self.name}: {self.text}" if self.name else self.text


def derive_passage_id(thread: str, message_id: str, part: int = 0) -> str:
    return derive_id("message", thread, message_id, part)


def derive_position_key(thread: str, position: int) -> str:
    return f"{position}@{thread}"


def derive_alternatives_key(thread: str, role: str, follows: str | None) -> str:
    return derive_id("alternatives", thread, role, follows)


class Document(BaseRecord):
    """One passage of a document. The passages of one version share their `at`."""

    REDACTED_FIELDS = ("section", "text")

    kind: Literal["document"] = "document"
    name: ShortText
    section: LongText = Field("", description='The headings above it, as in "Travel > Trains".')
    text: LongText
    position: int = Field(0, ge=0, description="The index of the passage in its document.")
    is_last: bool = Field(False, description="It is written last, and completes its version.")
    page: int | None = Field(None, ge=1, description="The page number, if it is from a PDF.")
    # Excluded from exports and responses, so that readers of a space do not see local paths.
    source_path: str | None = Field(None, exclude=True, description="The file it was read from.")

    @property
    def is_untrusted(self) -> bool:
        return True

    def build_index_fields(self) -> dict[str, Any]:
        paths = [self.source_path, *PurePath(self.source_path).parents] if self.source_path else []
        return {
            PARTITION_FIELD: Partition.DOCUMENT,
            GROUP_KEY_FIELD: self.name,
            POSITION_KEY_FIELD: [derive_path_key(str(path)) for path in paths],
            "source_path": self.source_path,
        }

    def search_text(self) -> str:
        return f"{self.name}\n{self.section}\n{self.text}"

    def get_embedding_text(self) -> str:
        # A URL takes many of the embedder's tokens, and adds little meaning.
        return _LINK_TARGET_PATTERN.sub("]", self.search_text())


def derive_path_key(path: str) -> str:
    return derive_id("path", path)
