"""The records that only an export has: its first and last lines, and store items."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator

from recall_agent.errors import InputError
from recall_agent.memory.records import (
    UNDATED,
    BaseRecord,
    Record,
    Time,
    derive_id,
    replace_surrogates,
)
from recall_agent.memory.records.store_items import USERS, ItemFields, derive_item_id, encode_label
from recall_agent.memory.repository import RecordRepository

# The store embeds an item on the next search if its status is not the current vector's name.
_NEEDS_EMBEDDING = "imported"
_RECORD_NAMESPACES = (("facts",), ("messages",), ("episodes",))

_Text = Annotated[str, BeforeValidator(replace_surrogates)]


class ExportStart(BaseRecord):
    """The first record of an export. It has no date, so equal memories have equal exports."""

    kind: Literal["export_start"] = "export_start"


class ExportEnd(BaseRecord):
    """The last record of an export."""

    kind: Literal["export_end"] = "export_end"
    record_count: int = Field(description="The number of records since `export_start`.")


class StoreItem(BaseRecord):
    """An ordinary item of LangGraph's store. `at` is the time of its last update."""

    kind: Literal["item"] = "item"
    namespace: tuple[_Text, ...]
    key: _Text
    value_json: str = Field(description="The value as JSON text, which keeps every number exact.")
    text: _Text = Field("", description="The text that the store embeds.")
    created_at: Time

    @field_validator("namespace")
    @classmethod
    def _validate_namespace(cls, namespace: tuple[str, ...]) -> tuple[str, ...]:
        if len(namespace) < 2 or namespace[0] != USERS or namespace[2:] in _RECORD_NAMESPACES:
            raise ValueError("it must be a user's namespace for ordinary items")
        if not all(label and "." not in label for label in namespace):
            raise ValueError("a label cannot be empty or contain a dot")
        return namespace

    @field_validator("value_json")
    @classmethod
    def _validate_value(cls, value_json: str) -> str:
        try:
            if isinstance(json.loads(value_json), dict):
                return value_json
        except ValueError, RecursionError:
            pass
        raise ValueError("it must be a JSON object")

    @classmethod
    def from_payload(cls, payload: Mapping[str, Any]) -> Self:
        namespace, key, value, created_at, updated_at = ItemFields.from_payload(payload)
        # `backslashreplace` writes a lone surrogate as its JSON escape.
        value_json = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
        return cls(
            id=derive_item_id(namespace, key),
            at=updated_at,
            namespace=namespace,
            key=key,
            value_json=value_json.decode(),
            text=payload["text"],
            created_at=created_at,
        )

    def to_payload(self) -> dict[str, Any]:
        value = json.loads(self.value_json)
        fields = ItemFields(self.namespace, self.key, value, self.created_at, self.at)
        return fields.to_payload(self.text, _NEEDS_EMBEDDING)

    def move_to_user(self, user_id: str) -> Self:
        """Return this item under the namespace of `user_id`."""
        namespace = (USERS, encode_label(user_id), *self.namespace[2:])
        id = derive_item_id(namespace, self.key)
        return self.model_copy(update={"id": id, "namespace": namespace})


ExportedRecord = Record | StoreItem | ExportStart | ExportEnd
EXPORT_ONLY_TYPES: tuple[type[StoreItem | ExportStart | ExportEnd], ...] = (
    StoreItem,
    ExportStart,
    ExportEnd,
)


def add_delimiters(records: Iterable[Record | StoreItem]) -> Iterator[ExportedRecord]:
    """Yield `records` between an `ExportStart` and an `ExportEnd`, or nothing if it is empty."""
    record_count = 0
    for record_count, record in enumerate(records, 1):
        if record_count == 1:
            yield ExportStart(id=derive_id(ExportStart.get_kind()), at=UNDATED)
        yield record
    if record_count:
        yield ExportEnd(id=derive_id(ExportEnd.get_kind()), at=UNDATED, record_count=record_count)


class DelimiterValidator:
    """Checks that each export in a file is complete. Formats 1 and 2 have no delimiters."""

    def __init__(self) -> None:
        self._record_count: int | None = None

    def add_record(self, record: object) -> None:
        if isinstance(record, ExportStart):
            self.validate_closed()
            self._record_count = 0
        elif isinstance(record, ExportEnd):
            if self._record_count is None:
                raise _build_incomplete_error("it has no export_start record")
            if self._record_count != record.record_count:
                counts = f"{self._record_count:,} records, and expected {record.record_count:,}"
                raise _build_incomplete_error(f"found {counts}")
            self._record_count = None
        elif self._record_count is not None:
            self._record_count += 1

    def validate_closed(self) -> None:
        if self._record_count is not None:
            raise _build_incomplete_error("it has no export_end record")


def _build_incomplete_error(cause: str) -> InputError:
    return InputError(
        f"The export is incomplete: {cause}. Export again or, to import it as it is, "
        "delete its export_start and export_end lines."
    )


def restore_store_items(repository: RecordRepository, items: Sequence[StoreItem]) -> int:
    """Store those `items` that are newer than the stored ones, and return their count."""
    moved = [item.move_to_user(repository.user_id) for item in items]
    payloads = repository.scan_store_items([item.id for item in moved]) if moved else ()
    stored_at = {item.id: item.at for item in map(StoreItem.from_payload, payloads)}
    newer = [item for item in moved if item.id not in stored_at or item.at > stored_at[item.id]]
    return len(repository.add(newer, "imported", overwrite=True))
