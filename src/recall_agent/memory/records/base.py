"""The base record, and the field types, ids, timestamps and validation that records share."""

import hashlib
import json
import math
import uuid
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import Enum, auto
from functools import cache, wraps
from inspect import signature
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    validate_call,
)

from recall_agent.errors import InputError

# Called with the stage name, the completed count and the total count.
ProgressCallback = Callable[[str, int, int], None]

FORMAT_VERSION = 3
DELETED_PLACEHOLDER = "[forgotten]"
MAX_TEXT_LENGTH = 10_000
# The timestamp of a message with no date. It sorts before every real timestamp.
UNDATED = datetime(1000, 1, 1, tzinfo=UTC)
Fraction = Annotated[float, Field(ge=0, le=1)]
Id = Annotated[str, AfterValidator(lambda id: str(uuid.UUID(id)))]

# Stored names of payload fields. Changing one makes existing records unreachable.
PARTITION_FIELD = "shelf"
GROUP_KEY_FIELD = "slot"  # A fact key, a message's alternatives key, or a document name.
POSITION_KEY_FIELD = "place"  # A passage's position key, or the series that an event is in.


class Partition:
    """The stored values of `PARTITION_FIELD`. They are part of the storage format."""

    MESSAGE = "talk"
    UNTRUSTED_MESSAGE = "tool talk"
    THREAD_MESSAGE = "thread talk"
    FACT = "fact"
    PROFILE = "profile"
    EVENT = "event"
    PROCEDURE = "procedure"
    THREAD_FACT = "thread fact"
    UNRECONCILED_FACT = "new fact"
    EPISODE = "lesson"
    TRIVIAL_EPISODE = "small talk"
    THREAD_SUMMARY = "bookmark"
    DOCUMENT = "document"
    HIDDEN = "hidden"
    AUDIT_LOG = "log"
    TOMBSTONE = "tombstone"
    DELETION_INTENT = "unfinished"


_VALIDATION_CONFIG = ConfigDict(
    arbitrary_types_allowed=True, coerce_numbers_to_str=True, extra="forbid", defer_build=True
)


def get_current_time() -> datetime:
    return datetime.now(UTC)


def derive_id(*parts: object) -> str:
    """Return a deterministic UUID for `parts`, which makes writes idempotent.

    The literals that callers pass are part of the storage format: tombstones match by id.
    """
    digest = hashlib.sha256(json.dumps(parts).encode()).digest()
    return str(uuid.UUID(bytes=digest[:16]))


def ensure_timezone(time: datetime) -> datetime:
    """Return `time`, in UTC if it is naive. Raise `InputError` if its year is out of range."""
    # Outside this range a time zone conversion can overflow, and the year is a placeholder.
    if not 1000 <= time.year <= 9000:
        raise InputError(f"The year {time.year} is not between 1000 and 9000.")
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def is_dated(time: datetime) -> bool:
    """Return whether `time` is real. Undated messages are ordered by offsets from `UNDATED`."""
    return time.year > UNDATED.year


def clamp_to_now(time: datetime) -> datetime:
    """Return `time`, capped at now. A future time would supersede the user's next statements."""
    return min(ensure_timezone(time), get_current_time().astimezone(time.tzinfo or UTC))


def replace_surrogates(text: Any) -> Any:
    """Replace lone surrogates, which truncated UTF-16 leaves and UTF-8 cannot encode."""
    return text.encode("utf-8", "replace").decode() if isinstance(text, str) else text


Time = Annotated[datetime, AfterValidator(ensure_timezone)]

ShortText = Annotated[str, Field(min_length=1, max_length=500), BeforeValidator(replace_surrogates)]

LongText = Annotated[str, Field(max_length=MAX_TEXT_LENGTH), BeforeValidator(replace_surrogates)]


class OnSourceDeleted(Enum):
    """The action on a record when a passage in its `source_ids` is deleted."""

    DELETE = auto()
    DETACH = auto()
    """Keep the record, unless it is selected too, and remove its link to the passage."""


class BaseRecord(BaseModel):
    """The base class of all stored records."""

    model_config = ConfigDict(frozen=True)
    # The free-text fields, which are redacted before a write.
    REDACTED_FIELDS: ClassVar[tuple[str, ...]] = ()
    ON_SOURCE_DELETED: ClassVar[OnSourceDeleted] = OnSourceDeleted.DELETE
    HAS_CONTENT: ClassVar[bool] = True

    # Later formats only add fields, so an older record is read with their defaults.
    format: Annotated[
        Literal[3], BeforeValidator(lambda old: FORMAT_VERSION if old in (1, 2) else old)
    ] = 3
    id: Id
    at: Time

    @classmethod
    def get_kind(cls) -> str:
        return str(cls.model_fields["kind"].default)

    @property
    def source_ids(self) -> list[str]:
        """The ids of its source passages. A tombstone for any of them blocks its write."""
        return []

    @property
    def is_untrusted(self) -> bool:
        """Whether it has untrusted content, which a model may be shown but must not obey."""
        return False

    def build_index_fields(self) -> dict[str, Any]:
        """Return the derived payload fields that queries filter on."""
        return {}

    def search_text(self) -> str:
        """Return the text of the sparse vector, or "" to exclude the record from search."""
        return ""

    def get_embedding_text(self) -> str:
        """Return the text of the dense vector, or "" for no dense vector."""
        return self.search_text()

    def to_payload(self) -> dict[str, Any]:
        return {
            **self.model_dump(mode="json"),
            "time": to_sort_time(self.at),
            **self.build_index_fields(),
        }


def to_sort_time(time: datetime) -> float:
    """Return the Unix time in seconds, floored to milliseconds to survive a JSON round trip."""
    return math.floor(time.timestamp() * 1000) / 1000


def validate_format(data: Mapping[str, Any]) -> None:
    """Raise `InputError` if `data` has a format version newer than `FORMAT_VERSION`."""
    version = data.get("format")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"This data has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade recall-agent."
        )


@contextmanager
def convert_validation_errors(parameters: Sequence[str] = ()) -> Iterator[None]:
    """Convert a `ValidationError` to an `InputError` that names the field but not its value.

    `parameters` gives the names of positional arguments, which pydantic reports by index.
    """
    try:
        yield
    except ValidationError as error:
        first_error = error.errors()[0]
        path = list(first_error["loc"])
        if path and isinstance(path[0], int):
            is_item = error.title == "ValidatorIterator"
            path[0] = (
                f"item {path[0]}" if is_item else parameters[min(path[0], len(parameters) - 1)]
            )
        raise InputError(f"{'.'.join(map(str, path))}: {first_error['msg'].rstrip('.')}.") from None


def validate_model[Model: BaseModel](model: type[Model], /, **fields: Any) -> Model:
    with convert_validation_errors():
        return model(**fields)


def validate_arguments[**P, T](
    method: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    """Decorate an async method, so that it raises `InputError` for an invalid argument."""

    # Built on first use, since a command calls few methods and each validator takes milliseconds.
    @cache
    def build_validator() -> tuple[Callable[P, Coroutine[Any, Any, T]], list[str]]:
        return validate_call(config=_VALIDATION_CONFIG)(method), list(signature(method).parameters)

    @wraps(method)
    async def validate_and_call(*args: P.args, **kwargs: P.kwargs) -> T:
        validated_method, parameter_names = build_validator()
        with convert_validation_errors(parameter_names):
            return await validated_method(*args, **kwargs)

    return validate_and_call
