"""Lists, sets, corrects and retracts facts, and fills a typed profile from them."""

import logging
from collections.abc import Iterator
from datetime import date, datetime
from enum import EnumType
from typing import Any, Unpack, get_args, get_origin

from pydantic import BaseModel, ValidationError
from typing_extensions import TypedDict

from recall_agent.errors import InputError
from recall_agent.memory.facts.entity_resolution import resolve_entity
from recall_agent.memory.facts.normalization import FIELDS_BY_TYPE, build_fact
from recall_agent.memory.facts.reconciliation import get_fact_order
from recall_agent.memory.facts.versions import add_facts, reconcile_keys, reconcile_pending
from recall_agent.memory.records import (
    USER,
    Fact,
    LongText,
    ShortText,
    derive_fact_key,
    ensure_timezone,
    get_current_time,
    normalize_name,
)
from recall_agent.memory.records.base import Partition
from recall_agent.memory.records.facts import (
    FACT_PARTITIONS,
    INSTRUCTION,
    MULTI_VALUED_KEYS,
    PROFILE_KEYS,
    get_canonical_key,
    is_instruction_key,
    normalize_key,
    split_key,
    strip_plural,
)
from recall_agent.memory.repository import RecordRepository

_FORMAT_HINTS = {int: "digits only", float: "digits only", bool: "yes or no", date: "YYYY-MM-DD"}

logger = logging.getLogger(__name__)


def list_facts(
    repository: RecordRepository,
    as_of: datetime | None = None,
    *,
    entity: ShortText | None = None,
    key: ShortText | None = None,
    type: ShortText | None = None,
    tag: ShortText | None = None,
    confirmed: bool = True,
) -> list[Fact]:
    """Return the facts valid at `as_of` (default: now), oldest first.

    If `key` is set and `entity` is not, the entity is the user.
    """
    reconcile_pending(repository)
    name = entity and normalize_name(resolve_entity(repository, entity))
    fact_key = key and derive_fact_key(name or USER, normalize_key(key))
    time = ensure_timezone(as_of or get_current_time())
    facts = repository.find_valid_facts(time, entity=name, fact_key=fact_key, type=type, tag=tag)
    if key:
        facts += [
            item
            for item in _find_items(repository, name or USER, key)
            if item.is_valid_at(time) and type in (None, item.type) and tag in (None, *item.tags)
        ]
    return sorted((fact for fact in facts if fact.confirmed == confirmed), key=get_fact_order)


def _find_items(repository: RecordRepository, entity: str, key: str) -> list[Fact]:
    items = repository.find_items_by_key(normalize_key(key))
    return [item for item in items if normalize_name(item.entity) == normalize_name(entity)]


def list_profile_facts(repository: RecordRepository) -> list[Fact]:
    """Return the user's important facts and standing instructions, most important first."""
    reconcile_pending(repository)
    facts = repository.find_valid_facts(get_current_time(), partitions=[Partition.PROFILE])
    return sorted(facts, key=lambda fact: (-fact.importance, get_fact_order(fact)))


def list_fact_history(
    repository: RecordRepository, entity: ShortText, key: ShortText
) -> list[Fact]:
    """Return the versions of `key` for `entity`, oldest first, except repeats and hidden ones."""
    entity = resolve_entity(repository, entity)
    item_keys = {item.fact_key for item in _find_items(repository, entity, key)}
    fact_keys = [derive_fact_key(entity, normalize_key(key)), *item_keys]
    versions = sorted(reconcile_keys(repository, fact_keys), key=get_fact_order)
    return [fact for fact in versions if fact.status != "repeat" and not fact.hidden]


class FactOptions(TypedDict, total=False):
    """The optional arguments of `set_fact`. Each sets the `Fact` field of the same name."""

    at: datetime | None
    text: str
    type: str
    importance: float
    confidence: float
    tags: list[str]
    many: bool
    value_type: str
    confirmed: bool
    expires_at: datetime | None
    since: datetime | date | None
    applies_to: str


def set_fact(
    repository: RecordRepository,
    /,
    entity: ShortText,
    key: ShortText,
    value: LongText,
    **options: Unpack[FactOptions],
) -> Fact:
    """Store a fact. If it is a repeat, return the first version with `mentions` incremented."""
    if get_canonical_key(key) in PROFILE_KEYS:
        options.setdefault("importance", 1.0)
    if options.get("applies_to") and options.setdefault("type", INSTRUCTION) != INSTRUCTION:
        raise InputError(f'applies_to needs type="{INSTRUCTION}", got {options["type"]!r}.')
    fact = build_fact(repository, entity, key, value, **options)
    return add_fact(repository, fact, "set directly")


def retract_fact(
    repository: RecordRepository,
    entity: ShortText,
    key: ShortText,
    value: LongText,
    at: datetime | None = None,
) -> Fact:
    """Invalidate `value` from `at` (default: now). It remains in the history."""
    items = [
        item
        for item in list_facts(repository, entity=entity, key=key)
        if item.item_id and not item.negative and item.normalized_value == normalize_name(value)
    ]
    previous = items[-1] if items else None
    fact = build_fact(repository, entity, key, value, at=at, negative=True, previous=previous)
    return add_fact(repository, fact, "retracted")


def correct_fact(
    repository: RecordRepository,
    /,
    fact_id: str,
    value: LongText | None,
    reason: str = "corrected",
    **fields: Any,
) -> Fact:
    """Replace the value or optional `fields` of `fact_id`. With no change, confirm the fact."""
    old = repository.get_one(Fact, fact_id)
    if old.item_id:  # The caller may hold the id of an earlier version.
        versions = reconcile_keys(repository, [old.fact_key])
        old = next((fact for fact in reversed(versions) if fact.status == "settled"), old)
    fields = {name: field for name, field in fields.items() if field is not None}
    if invalid := fields.keys() - set(FIELDS_BY_TYPE.get(old.type, ()) if old.item_id else ()):
        raise InputError(f"A fact of type {old.type!r} has no {' or '.join(sorted(invalid))}.")
    inherited = old.model_dump(include={"type", "importance", "tags", "many", "value_type"})
    if old.is_valid_at(get_current_time()) or old.item_id:
        inherited["expires_at"] = old.expires_at
    retracts = old.retracts if old.negative else old.value
    fields |= inherited | {"retracts": retracts, "previous": old}
    # Untrusted words stay untrusted in a version that changes only other fields.
    fields["adopted"] = value is None and old.is_untrusted
    new = build_fact(
        repository, old.entity, old.key, retracts if value is None else value, **fields
    )
    return add_fact(repository, new, reason)


def add_fact(repository: RecordRepository, fact: Fact, reason: str) -> Fact:
    """Store `fact` and return it reconciled. If it is a repeat, return the version it repeats."""
    for stored in add_facts(repository, [fact], reason):
        if stored.status != "repeat":
            return stored
        valid = repository.find_versions_valid_after(
            stored.fact_key, stored.at.timestamp() - 0.001, {stored.normalized_value}
        )
        if earlier := [version for version in valid if version.at <= stored.at]:
            return max(earlier, key=get_fact_order)
    repository.require_not_erased()
    raise InputError("A fact with this value and time was deleted. Set it with a later `at`.")


def build_untrusted_fact(
    repository: RecordRepository,
    entity: str,
    key: str,
    value: str,
    type: str = "fact",
    **fields: Any,
) -> Fact:
    """Return a fact without storing it. Raise `InputError` if it is an instruction."""
    if is_instruction_key(normalize_key(key)) or normalize_key(type) == INSTRUCTION:
        raise InputError("Facts can be added this way, but no instruction for the assistant.")
    fields["many"] = fields.get("many") or strip_plural(get_canonical_key(key)) in MULTI_VALUED_KEYS
    return build_fact(repository, entity, key, value, type=type, **fields)


def add_untrusted_fact(
    repository: RecordRepository, entity: str, key: str, value: str, many: bool
) -> Fact:
    """Store a fact as untrusted content, and as unconfirmed if it contradicts a trusted fact."""
    fact = build_untrusted_fact(repository, entity, key, value, many=many, adopted=True)
    valid_facts = [] if fact.many else list_facts(repository, entity=fact.entity, key=fact.key)
    trusted_values = {f.normalized_value for f in valid_facts if not f.adopted}
    is_consistent = not trusted_values or fact.normalized_value in trusted_values
    fact = fact.model_copy(update={"confirmed": is_consistent})
    return add_fact(repository, fact, "relayed by a client")


def describe_fields(model: type[BaseModel]) -> str:
    """Return the extraction prompt lines that specify the keys and value formats of `model`."""
    lines = ["For these facts about the user, use exactly these keys:"]
    for name, field in model.model_fields.items():
        parts = list(flatten_annotation(field.annotation))
        choices = [part for part in parts if isinstance(part, str)]
        choices += [str(m.value) for part in parts if isinstance(part, EnumType) for m in part]  # type: ignore[var-annotated]
        hints = [
            field.description,
            *(hint for value_type, hint in _FORMAT_HINTS.items() if value_type in parts),
            choices and f"one of {', '.join(choices)}",
            is_collection(field.annotation) and "many, one fact for each value",
        ]
        lines.append(f"- {name}: {'; '.join(str(hint) for hint in hints if hint)}".rstrip(": "))
    return "\n".join(lines)


def build_typed_profile[Profile: BaseModel](
    repository: RecordRepository, model: type[Profile]
) -> Profile:
    """Fill `model` from the user's valid trusted facts, skipping values that fail validation."""
    list_fields = {
        name for name, field in model.model_fields.items() if is_collection(field.annotation)
    }
    field_names = {normalize_field_name(name): name for name in model.model_fields}
    facts_by_field: dict[str, list[Fact]] = {}
    reconcile_pending(repository)
    facts = repository.find_valid_facts(get_current_time(), entity=USER, partitions=FACT_PARTITIONS)
    for fact in sorted((f for f in facts if f.confirmed and not f.item_id), key=get_fact_order):
        name = field_names.get(normalize_field_name(fact.key))
        if name and fact.entity == USER and not (fact.negative or fact.is_untrusted):
            facts_by_field[name] = (
                [*facts_by_field.get(name, []), fact] if name in list_fields else [fact]
            )
    while True:
        values = {
            name: [fact.value for fact in facts] if name in list_fields else facts[0].value
            for name, facts in facts_by_field.items()
            if facts
        }
        try:
            return model.model_validate(values, strict=False, by_name=True, by_alias=False)
        except ValidationError as error:
            _drop_invalid_fact(facts_by_field, error)


def _drop_invalid_fact(facts_by_field: dict[str, list[Fact]], error: ValidationError) -> None:
    """Remove the fact that caused `error`, or raise `InputError` if no fact caused it."""
    detail = error.errors()[0]
    name, *subpath = detail["loc"] or [""]
    if not (facts := facts_by_field.get(str(name))):
        raise InputError(f"Cannot fill {error.title}.{name}: {detail['msg']}.")
    invalid = facts.pop(next((part for part in subpath if isinstance(part, int)), 0))
    logger.warning("Fact %s does not fit %s.%s: %s", invalid.id, error.title, name, detail["type"])


def normalize_field_name(key: str) -> tuple[str, ...]:
    return split_key(get_canonical_key(key))


def is_collection(annotation: Any) -> bool:
    return any(part in (list, set, frozenset, tuple) for part in flatten_annotation(annotation))


def flatten_annotation(annotation: Any) -> Iterator[Any]:
    """Yield `annotation` flattened: `list[int] | None` includes `list`, `int` and `NoneType`."""
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation):
        yield from flatten_annotation(argument)
