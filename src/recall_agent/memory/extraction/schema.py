"""The extraction model's output schema. A claim is untrusted until `grounding` validates it."""

from calendar import monthrange
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Annotated, Any, Literal, get_args

import regex
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    create_model,
    field_validator,
    model_validator,
)

from recall_agent.memory.extraction.quantities import parse_quantity
from recall_agent.memory.records.facts import COMMITMENT, EVENT, INSTRUCTION, CommitmentStatus

# Known facts are numbered from 1.
INVALID_FACT_NUMBER = -1

FACT_TYPES = {
    "fact": "true of someone or something",
    "preference": "a like or dislike",
    "context": "a current situation or plan",
    INSTRUCTION: "how the assistant should behave from now on",
    EVENT: "one occurrence of what can be counted or totalled",
    COMMITMENT: "what the user has to do or attend",
}
# The fields of a claim that a small model is not asked for.
DETAIL_FIELDS = ("occurred_at", "quantity", "unit", "due_at", "status", "since", "applies_to")
# Outside this range a year is a placeholder, such as 9999 for "never".
_VALID_YEARS = range(1001, 9000)
_STATUS_SYNONYMS = {"canceled": "cancelled", "completed": "done", "closed": "done"}


@dataclass(frozen=True)
class Guide:
    """Tells the extraction model which facts to extract.

    Args:
        worth_keeping: The selection criterion, which is inserted into the extraction prompt.
        types: The description of each fact type, by name.
        profile: A pydantic model of the user. The extraction model is asked to extract its fields.
    """

    worth_keeping: str = "Keep what would still help in a later conversation."
    types: Mapping[str, str] = field(default_factory=lambda: FACT_TYPES)
    profile: type[BaseModel] | None = None


def _parse_time(value: Any, *, prefer_end: bool = False) -> date | None:
    """Parse an ISO time, day, month or year. Midnight is how a model pads a day, so it is one."""
    if match := regex.fullmatch(r"(\d{4})(?:-(\d\d))?", text := str(value).strip()):
        year, month = int(match[1]), int(match[2] or (12 if prefer_end else 1))
        parsed = datetime(year, month, monthrange(year, month)[1] if prefer_end else 1, tzinfo=UTC)
    else:
        parsed = datetime.fromisoformat(text)
    if parsed.year not in _VALID_YEARS:
        return None
    return parsed.date() if parsed.time() == time.min else parsed


def _parse_quantity(value: Any) -> Decimal | None:
    """Return NaN for text that is not one number, so that its event is rejected with a reason."""
    return None if value in (None, "", "null") else parse_quantity(value)


def _parse_status(value: Any) -> str:
    status = str(value).strip().lower()
    return _STATUS_SYNONYMS.get(status, status)


def _parse_last_day(value: Any) -> date | None:
    parsed = _parse_time(value, prefer_end=True)
    return parsed.date() if isinstance(parsed, datetime) else parsed


def _format_boolean(value: Any) -> Any:
    return {True: "yes", False: "no"}[value] if isinstance(value, bool) else value


_STRING_SCHEMA = WithJsonSchema({"type": "string"})
_StartTime = Annotated[date | None, PlainValidator(_parse_time), _STRING_SCHEMA]
_EndTime = Annotated[
    date | None, PlainValidator(lambda value: _parse_time(value, prefer_end=True)), _STRING_SCHEMA
]
_Quantity = Annotated[
    Decimal | None, PlainValidator(_parse_quantity), WithJsonSchema({"type": "number"})
]
_Status = Annotated[
    CommitmentStatus | None,
    BeforeValidator(_parse_status),
    WithJsonSchema({"type": "string", "enum": [*get_args(CommitmentStatus)]}),
]


class _LenientModel(BaseModel):
    """A model that replaces an invalid field with its default.

    Few providers enforce a schema, and one invalid field should not discard the whole response.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _validate_or_default(
        cls, value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        try:
            return validate(value)
        except ValidationError:
            field_info = cls.model_fields[str(info.field_name)]
            if info.field_name == "replaces":
                return INVALID_FACT_NUMBER
            if field_info.annotation is str:
                return ""
            # Defaulting `private` would store text that the user asked to keep private.
            if field_info.is_required() or (info.field_name == "private" and value):
                raise
            return field_info.get_default()


# The prompt describes these fields, since some servers use a schema only to constrain decoding.
class Claim(_LenientModel):
    quote: str
    entity: str
    key: str
    value: Annotated[str, BeforeValidator(_format_boolean)]
    type: str = ""
    importance: int | None = None
    value_type: str = ""
    many: bool | None = None
    ended: bool = False
    temporary: bool = False
    until: Annotated[date | None, BeforeValidator(_parse_last_day)] = None
    this_thread_only: bool | None = None
    unsure: bool = False
    replaces: int | None = None
    renames: bool = False
    tags: list[str] = []
    space: str = ""
    occurred_at: _StartTime = None
    quantity: _Quantity = None
    unit: str = ""
    due_at: _EndTime = None
    status: _Status = None
    since: _StartTime = None
    applies_to: str = ""

    @model_validator(mode="before")
    @classmethod
    def _fill_required_fields(cls, data: Any) -> Any:
        """Default missing fields to "", so that only this claim is rejected, with a reason."""
        defaults = {"quote": "", "entity": "", "key": "", "value": ""}
        return defaults | data if isinstance(data, dict) else data


class Notes(_LenientModel):
    """Report what was learned. No facts is a normal result."""

    facts: list[Claim]
    private: list[str] = []
    lesson: str = ""
    feedback: Literal["none", "worked", "failed"] = "none"


def _omit_detail_fields(schema: dict[str, Any]) -> None:
    for name in DETAIL_FIELDS:
        del schema["properties"][name]


class _SmallModelClaim(Claim):
    model_config = ConfigDict(json_schema_extra=_omit_detail_fields)


# `Notes` under the same name, with no `DETAIL_FIELDS` in its JSON schema.
SmallModelNotes = create_model(
    Notes.__name__, __base__=Notes, __doc__=Notes.__doc__, facts=(list[_SmallModelClaim], ...)
)


class Rejection(BaseModel):
    claim: str
    reason: str
