"""The record types, and their registry. A record's model is also its line in an export.

A payload holds the model's fields and those of `build_index_fields`. `PARTITION_FIELD` names the
record's partition, which determines the searches that can find it.
"""

from collections.abc import Mapping
from typing import Annotated, Any, get_args

from pydantic import BaseModel, Field, TypeAdapter

from recall_agent.memory.records.audit import AuditEntry, derive_mask_id, derive_tombstone_id
from recall_agent.memory.records.base import (
    DELETED_PLACEHOLDER,
    FORMAT_VERSION,
    MAX_TEXT_LENGTH,
    UNDATED,
    BaseRecord,
    Fraction,
    LongText,
    OnSourceDeleted,
    ShortText,
    Time,
    clamp_to_now,
    convert_validation_errors,
    derive_id,
    ensure_timezone,
    get_current_time,
    is_dated,
    replace_surrogates,
    to_sort_time,
    validate_arguments,
    validate_format,
    validate_model,
)
from recall_agent.memory.records.diagnostics import RejectedClaim
from recall_agent.memory.records.episodes import (
    Bookmark,
    Episode,
    Step,
    TurnRecord,
    derive_bookmark_id,
    derive_episode_id,
    derive_turn_id,
    format_success_status,
)
from recall_agent.memory.records.facts import (
    FACT_PARTITIONS,
    MAX_TIMESTAMP,
    PROFILE_IMPORTANCE,
    USER,
    Fact,
    Source,
    derive_fact_key,
    normalize_name,
)
from recall_agent.memory.records.passages import (
    FIRST_PERSON_PATTERN,
    MAX_MESSAGE_LENGTH,
    SUMMARY_THREAD,
    Document,
    Message,
    Passage,
    derive_alternatives_key,
    derive_passage_id,
    derive_position_key,
    extract_text,
)

# The only list of record types. `AuditEntry` is last, as the export order requires.
Record = Passage | Fact | Episode | Bookmark | Document | RejectedClaim | AuditEntry
RECORD_TYPES: dict[str, type[Record]] = {t.get_kind(): t for t in get_args(Record)}
CONTENT_TYPES = [record_type for record_type in RECORD_TYPES.values() if record_type.HAS_CONTENT]
# The `kind` of a LangGraph store item, which is stored in the collection of its user.
STORE_ITEM = "item"

# A `TurnRecord` is bookkeeping: it is parsed, but never counted, listed or exported.
_RECORD_ADAPTER: TypeAdapter[Any] = TypeAdapter(
    Annotated[Record | TurnRecord, Field(discriminator="kind")]
)


def parse_record(data: Mapping[str, Any]) -> Record:
    validate_format(data)
    record: Record = _RECORD_ADAPTER.validate_python(data)
    return record


class Page(BaseModel):
    """One page of records, newest first."""

    records: list[Record]
    next: str | None = Field(description="The cursor of the next page, or null on the last.")
