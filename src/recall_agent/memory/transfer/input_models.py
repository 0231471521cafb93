"""The input models, rows, timestamps and skip counts that all readers share."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter, model_validator

from recall_agent.errors import InputError
from recall_agent.memory.records import ensure_timezone, extract_text
from recall_agent.memory.redaction import redact

if TYPE_CHECKING:
    from dateparser.date import DateDataParser


_MAX_TIMESTAMP_LENGTH = 80
_EPOCH_PATTERN = re.compile(r"[0-9]{9,13}(?:\.[0-9]+)?")
_YEAR_FIRST_PATTERN = re.compile(r"\d{4}\D")
_DATE_ORDERS = {True: ("DMY",), False: ("MDY",), None: ("DMY", "MDY")}
_DATETIME_ADAPTER = TypeAdapter(datetime)

Role = Literal["user", "assistant", "tool", "system"]

_REASONING_BLOCK_TYPES = ("think", "thinking", "redacted_thinking", "reasoning")


def parse_time(value: object, day_first: bool | None) -> datetime | None:
    if value is None or not (text := str(value).strip()):
        return None
    time = _parse_timestamp(text, day_first) if len(text) <= _MAX_TIMESTAMP_LENGTH else None
    if time is None:
        excerpt = redact(text[:1000])[:_MAX_TIMESTAMP_LENGTH]
        raise InputError(f"{excerpt!r} is not a full date. Use ISO 8601: 2024-03-01T09:30:00Z.")
    return ensure_timezone(time)


def _parse_timestamp(text: str, day_first: bool | None) -> datetime | None:
    if _EPOCH_PATTERN.fullmatch(text):
        return _DATETIME_ADAPTER.validate_python(text)
    with suppress(ValueError):  # Fast path: ISO 8601 is most common, and 1,000 times faster here.
        return datetime.fromisoformat(text)
    orders = ("YMD",) if _YEAR_FIRST_PATTERN.match(text) else _DATE_ORDERS[day_first]
    candidates = {_get_date_parser(o).get_date_data(text).date_obj for o in orders} - {None}
    if len(candidates) > 1:
        raise InputError(
            f"the order of day and month in the date {text!r} is ambiguous. "
            "Pass --day-first or --month-first."
        )
    return next(iter(candidates), None)


@cache
def _get_date_parser(order: Literal["YMD", "DMY", "MDY"]) -> DateDataParser:
    from dateparser.date import DateDataParser  # Slow to import, and rarely needed.

    return DateDataParser(
        settings={"DATE_ORDER": order, "STRICT_PARSING": True, "PARSERS": ["absolute-time"]}
    )


OptionalTime = Annotated[
    datetime | None, BeforeValidator(lambda v, info: parse_time(v, **info.context))
]


class MalformedEntryError(InputError):
    """One conversation, memory or document is invalid. The others may still be importable."""


class SkipReason(StrEnum):
    """Why an item is not imported. The values are the keys of `ImportResult.left_out`."""

    SYSTEM = "system messages"
    TOOL = "tool calls and results"
    ATTACHMENT = "images and attachments"
    REASONING = "reasoning"
    EMPTY = "empty or hidden entries"
    BRANCH = "messages that were edited away or regenerated"
    PRIVATE = "conversations marked as not to be remembered"
    OTHER_USER = "entries of other users"
    OTHER_FILE = "other files"
    HIDDEN_FILE = "hidden files and links"
    GRAPH = "relations of mem0's graph"
    INSTRUCTION = "instructions from outside text"
    STORE_ITEM = "store items, which a space cannot hold"
    SUPERSEDED = "other text under the id of an edited or forgotten message"
    BLANK_PAGE = "PDF pages with no text"
    ASSISTANT_MEMORY = "memories of what the assistant said"
    EXCLUDED_TURN = "messages of private, incognito or forgotten turns"
    DELETED_PASSAGE = "passages that were forgotten"


@dataclass
class SkipReport:
    """The skipped items of one pass: counts by reason, and the errors of malformed entries."""

    skip_broken: bool
    counts: Counter[str] = field(default_factory=Counter)
    errors: list[str] = field(default_factory=list)

    def add_skip(self, reason: SkipReason, count: int = 1) -> None:
        if count:
            self.counts[reason.value] += count

    @contextmanager
    def skip_malformed(self) -> Iterator[None]:
        """Record an `InputError` if `skip_broken`, else raise it as `MalformedEntryError`."""
        try:
            yield
        except InputError as error:
            if not self.skip_broken:
                raise MalformedEntryError(str(error)) from None
            self.errors.append(str(error))


def format_skip_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{reason} ({count:,})" for reason, count in counts.items())


@lru_cache(maxsize=1024)
def normalize_field_name(key: str) -> str:
    """Lowercase `key` and strip separators: `Thread ID` and `thread_id` become `threadid`."""
    return re.sub(r"[\W_]", "", key.lower())


def normalize_field_names(data: Mapping[str, Any]) -> dict[str, Any]:
    return {normalize_field_name(key): value for key, value in data.items()}


class InputModel(BaseModel):
    """An object in an input file. Keys are normalized, and empty values count as missing."""

    model_config = ConfigDict(
        alias_generator=normalize_field_name, loc_by_alias=False, coerce_numbers_to_str=True
    )

    @classmethod
    def parse(cls, data: Any, day_first: bool | None = None) -> Self:
        return cls.model_validate(data, context={"day_first": day_first})

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            key: value
            for key, value in normalize_field_names(data).items()
            if value not in (None, "", [])
        }


@dataclass(slots=True)
class Row:
    """A message in any input format, with a skip reason for each block removed from it."""

    role: Role
    text: str
    id: str | None = None
    time: datetime | None = None
    skip_reasons: Sequence[SkipReason] = ()
    cites_sources: bool = False
    name: Any = None
    thread: str | None = None
    owner: str | None = None
    tool_names: Sequence[str] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """What this project's agent recorded on a LangChain message."""

    @property
    def has_untrusted_content(self) -> bool:
        untrusted = {SkipReason.TOOL, SkipReason.ATTACHMENT}.intersection(self.skip_reasons)
        return self.role == "tool" or self.cites_sources or bool(untrusted)


@dataclass(eq=False)
class ConversationHeader:
    """The default thread id, time and owner for the rows of a conversation."""

    id: str | None = None
    time: datetime | None = None
    owner: str | None = None


def split_content(content: Any) -> tuple[str, list[SkipReason]]:
    """Return the text of `content`, and a skip reason for each non-text block."""
    if isinstance(content, str):
        return content, []
    if not isinstance(content, list):
        raise InputError("its content must be text, or a list of blocks.")
    blocks = [
        normalize_field_names(block) if isinstance(block, dict) else block for block in content
    ]
    non_text = (b for b in blocks if isinstance(b, dict) and not extract_text([b]))
    return extract_text(blocks), [_classify_block(b) for b in non_text if b.get("text") != ""]


def _classify_block(block: dict[str, Any]) -> SkipReason:
    # Gemini's and Bedrock's blocks have no `type`. Their key identifies them.
    block_type = str(block.get("type") or " ".join(block))
    if block_type in _REASONING_BLOCK_TYPES:
        return SkipReason.REASONING
    is_tool = any(word in block_type for word in ("tool", "function", "_call"))
    return SkipReason.TOOL if is_tool else SkipReason.ATTACHMENT
