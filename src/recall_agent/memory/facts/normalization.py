"""Builds and renames facts in normal form, without storing them."""

import uuid
from datetime import UTC, date, datetime, time, tzinfo
from typing import Any

import regex

from recall_agent.errors import InputError
from recall_agent.memory.records import (
    MAX_TEXT_LENGTH,
    USER,
    Fact,
    Source,
    clamp_to_now,
    derive_id,
    get_current_time,
    normalize_name,
    validate_model,
)
from recall_agent.memory.records.facts import (
    ALWAYS_MULTI_VALUED_KEYS,
    COMMITMENT,
    EVENT,
    INSTRUCTION,
    KEY_SYNONYMS,
    ROLE_PATTERN,
    SECRET_KEY_PATTERN,
    fold_name,
    format_key,
    get_canonical_key,
    normalize_key,
)
from recall_agent.memory.repository import RecordRepository

# Both strings are stored in facts, and other code matches on them.
USER_POSSESSIVE_PREFIX = "The user's "
REDACTED_PASSWORD = "[redacted password]"

_USER_ALIASES = {"user", "the user", "i", "me", "myself"}
# The optional fields that apply to each type of fact. Any type can have `since`.
FIELDS_BY_TYPE = {
    EVENT: ("occurred_at", "quantity", "unit"),
    COMMITMENT: ("due_at", "commitment_status"),
    INSTRUCTION: ("applies_to",),
}
_POSSESSIVE_PATTERN = regex.compile(r"(?i)^(?:my|(?:the )?user['’]s)[ _]")


def build_fact(
    repository: RecordRepository,
    entity: str,
    key: str,
    value: str,
    *,
    at: datetime | None = None,
    source: Source | None = None,
    text: str = "",
    negative: bool = False,
    previous: Fact | None = None,
    occurrence: int = 0,
    **fields: Any,
) -> Fact:
    """Return a normalized and redacted fact, unstored. If `negative`, it retracts `value`.

    A new version of the event, commitment or procedure `previous` inherits each of its optional
    fields that `fields` omits. `occurrence` numbers equal events in one `source`. `occurred_at`,
    `due_at` and `since` can be dates; those, and naive times, are in the zone of `at`.
    """
    entity = normalize_entity(repository.sanitize_text(entity))
    key = normalize_key(repository.sanitize_text(key))
    # Redaction detects a PIN or password by the preceding word, so prepend the key.
    label = f"{format_key(key)}: "
    value = repository.sanitize_text(label + value.strip()).removeprefix(label)
    if repository.settings.redact and SECRET_KEY_PATTERN.search(key):
        value = REDACTED_PASSWORD
    if not (entity and key and value):
        raise InputError("A fact needs an entity, a key and a value.")
    at = clamp_to_now(at or get_current_time())
    if get_canonical_key(key) in ALWAYS_MULTI_VALUED_KEYS:
        fields["many"] = True
    if negative:
        fields["retracts"], value = value, f"no longer {value}"
    origin = source.passage_id if source else at.timestamp()
    fact = validate_model(
        Fact,
        id=derive_id("fact", fold_name(entity), key, fold_name(value), origin),
        entity=entity,
        key=key,
        value=value,
        text=text,
        at=at,
        source=source,
        negative=negative,
        **_resolve_optional_fields(fields, previous, at),
    )
    default_text = format_fact_text(entity, key, value) + fact.format_details()
    changes: dict[str, Any] = {"text": text or default_text[:MAX_TEXT_LENGTH]}
    if fact.type in (EVENT, COMMITMENT):
        id = _derive_item_version_id(fact, occurrence)
        item_id = fact.item_id or (previous and previous.item_id) or id
        changes |= {"id": id, "item_id": item_id, "many": False, "this_thread_only": False}
    elif fact.applies_to:
        changes["id"] = derive_id("procedure", fact.id, fold_name(fact.applies_to))
    return fact.model_copy(update=changes)


def _resolve_optional_fields(
    fields: dict[str, Any], previous: Fact | None, at: datetime
) -> dict[str, Any]:
    """Inherit from `previous`, drop the fields of other types, and convert dates to times."""
    fields = {name: value for name, value in fields.items() if value not in (None, "")}
    if previous and previous.item_id:
        fields["type"] = previous.type
    for type, names in FIELDS_BY_TYPE.items():
        if fields.get("type") != type:
            fields = {name: value for name, value in fields.items() if name not in names}
        elif previous and previous.type == type:
            inherited = previous.model_dump(include={*names, "all_day"}, exclude_defaults=True)
            if previous.is_event:  # A correction must not move an undated event to its own day.
                inherited.setdefault("occurred_at", previous.at)
            fields = inherited | _mark_all_day(fields)
        else:
            fields = _mark_all_day(fields)
    for name in fields.keys() & {"occurred_at", "due_at", "since"}:
        fields[name] = to_datetime(fields[name], at.tzinfo)
    if fields.get("commitment_status", "open") != "open":
        fields.pop("expires_at", None)  # Only an open appointment can lapse.
    elif previous and previous.commitment_status and previous.expires_at and "due_at" in fields:
        fields["expires_at"] = get_appointment_end(fields["due_at"])
    if fields.get("since", at) > at:
        raise InputError("`since` must not be later than the time of the statement.")
    return {"commitment_status": "open"} | fields if fields.get("type") == COMMITMENT else fields


def _mark_all_day(fields: dict[str, Any]) -> dict[str, Any]:
    item_time = fields.get("occurred_at") or fields.get("due_at")
    return {"all_day": not isinstance(item_time, datetime)} | fields if item_time else fields


def get_appointment_end(due_at: datetime) -> datetime:
    """Return when an appointment expires: at the end of its day, so that it is never overdue."""
    return to_datetime(due_at.date(), due_at.tzinfo, time.max)


def to_datetime(value: date, time_zone: tzinfo | None, time_of_day: time = time.min) -> datetime:
    """Return `value` as an aware time. A date is taken at `time_of_day`."""
    if not isinstance(value, datetime):
        value = datetime.combine(value, time_of_day)
    return value if value.tzinfo else value.replace(tzinfo=time_zone or UTC)


def _derive_item_version_id(fact: Fact, occurrence: int) -> str:
    """Return an id that is new for each direct write, and stable for each source message."""
    if not fact.source:
        return str(uuid.uuid4())
    # A second extraction of the message may describe the same quantity in other words.
    value = fold_name(fact.value) if fact.quantity is None or fact.negative else ""
    identity = fold_name(fact.entity), fact.key, value, fact.format_details(), occurrence
    return derive_id(fact.type, fact.source.passage_id, *identity)


def normalize_entity(name: str) -> str:
    name = _POSSESSIVE_PATTERN.sub("", " ".join(name.split()))
    if normalize_name(name) in _USER_ALIASES:
        return USER
    return KEY_SYNONYMS.get(normalize_name(name), name) if ROLE_PATTERN.fullmatch(name) else name


def format_fact_text(entity: str, key: str, value: str) -> str:
    if entity == USER or ROLE_PATTERN.fullmatch(entity):
        entity = "The user" if entity == USER else USER_POSSESSIVE_PREFIX + entity
    return f"{entity}'s {format_key(key)}: {value}"


def rename_fact(fact: Fact, **changes: str) -> Fact:
    """Return `fact` with `changes` applied to its fields and its `text`. The id is unchanged."""
    new = fact.model_copy(update=changes)
    before, after = (format_fact_text(f.entity, f.key, f.value) for f in (fact, new))
    return new.model_copy(update={"text": fact.text.replace(before, after)})
