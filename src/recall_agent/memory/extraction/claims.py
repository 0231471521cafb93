"""Completes a claim from the fact that it replaces, and converts it to fact versions."""

from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from typing import Any

from recall_agent.errors import InputError
from recall_agent.memory.extraction.grounding import Grounding, format_date_range
from recall_agent.memory.extraction.profile_fields import ProfileField
from recall_agent.memory.extraction.quotes import SourceMessage
from recall_agent.memory.extraction.schema import Claim, Guide
from recall_agent.memory.facts.normalization import (
    build_fact,
    get_appointment_end,
    normalize_entity,
    to_datetime,
)
from recall_agent.memory.facts.operations import list_facts
from recall_agent.memory.records import (
    USER,
    Fact,
    Source,
    derive_fact_key,
    derive_id,
    normalize_name,
)
from recall_agent.memory.records.facts import (
    COMMITMENT,
    EVENT,
    INSTRUCTION,
    KEY_TOPICS,
    MULTI_VALUED_KEYS,
    PROFILE_KEYS,
    get_canonical_key,
    is_instruction_key,
    normalize_key,
)
from recall_agent.memory.redaction.rule import MARKER_PREFIX
from recall_agent.memory.repository import RecordRepository

TEMPORARY_FACT_LIFETIME = timedelta(days=7)
IMPORTANCE_BY_LEVEL = {1: 0.1, 2: 0.3, 3: 0.5, 4: 0.8, 5: 1.0}
CONFIRMED_CONFIDENCE, UNCONFIRMED_CONFIDENCE = 0.9, 0.4

# Hashed into stored ids. A change would break tombstones.
_INVALIDATION_ID_PREFIX = "ending"


def find_replaced_fact(claim: Claim, shown: Sequence[Fact], known: Sequence[Fact]) -> Fact | None:
    """Return fact number `claim.replaces` of `shown`, or the one of `known` that it means.

    A claim that ends a fact, or restates or closes a commitment, can name it by its value.
    """
    if claim.replaces:
        return dict(enumerate(shown, 1)).get(claim.replaces)
    entity = normalize_name(normalize_entity(claim.entity) or USER)
    latest = {fact.item_id or fact.id: fact for fact in known}.values()
    facts = [fact for fact in latest if normalize_name(fact.entity) == entity]
    same_value = [fact for fact in facts if fact.normalized_value == normalize_name(claim.value)]
    same_key = [fact for fact in facts if fact.key == normalize_key(claim.key)]
    matches: list[Fact] = []
    if claim.ended:
        matches = [fact for fact in same_value if fact.commitment_status in (None, "open")]
    elif claim.status in ("done", "cancelled"):
        matches = [f for f in (same_value if claim.value else same_key) if f.is_open_commitment]
        matches = matches if claim.value or len(matches) == 1 else []
    elif claim.type == COMMITMENT or claim.due_at or claim.status:
        matches = [f for f in same_value if f.is_open_commitment and _has_same_due_date(claim, f)]
    return next(iter(matches), None)


def _has_same_due_date(claim: Claim, fact: Fact) -> bool:
    if not (claim.due_at and fact.due_at):
        return True
    return to_datetime(claim.due_at, fact.due_at.tzinfo) == fact.due_at


def complete_claim(
    claim: Claim, guide: Guide, replaced: Fact | None, known: Sequence[Fact]
) -> Claim:
    """Return `claim` with its type resolved, and with what it omits of an event or commitment."""
    if claim.quantity == 0 and not claim.unit:  # A model that fills every field gives 0 for none.
        claim = claim.model_copy(update={"quantity": None})
    type = _resolve_type(claim, guide, replaced, known)
    changes: dict[str, Any] = {"type": type, "quantity": claim.quantity if type == EVENT else None}
    if type in (EVENT, COMMITMENT):
        item = replaced if replaced and replaced.item_id else None
        changes |= {
            "entity": claim.entity or (item.entity if item else USER),
            "key": claim.key or (item.key if item else type),
            "value": claim.value or (item.value if item else claim.quote),
        }
    if type == COMMITMENT:
        # That the user did the task is often reported as an event that replaces it.
        is_done = claim.ended or (replaced is not None and claim.type == EVENT)
        status = "done" if is_done and claim.status != "cancelled" else claim.status or "open"
        changes |= {"status": status, "ended": False}
        if status != "open" and replaced and replaced.item_id:
            changes |= replaced.model_dump(include={"entity", "key", "value"})
    elif type == EVENT and claim.status == "cancelled" and replaced:
        changes["ended"] = True
    if claim.ended and replaced and not claim.value:
        changes["value"] = replaced.value
    return claim.model_copy(update=changes)


def _resolve_type(claim: Claim, guide: Guide, replaced: Fact | None, known: Sequence[Fact]) -> str:
    """Return the type that `claim` states or, if that is missing or generic, its fields imply."""
    if replaced and (replaced.item_id or (claim.ended and replaced.type in guide.types)):
        return replaced.type
    stated = claim.type if claim.type in guide.types else claim.type.lower()
    stated = stated if stated in guide.types else ""
    if stated in (EVENT, COMMITMENT, INSTRUCTION):
        return stated
    fact_key = derive_fact_key(normalize_entity(claim.entity), normalize_key(claim.key))
    # A salary or a budget has an amount too, but a new one must replace the old one.
    is_attribute = bool(
        replaced
        or get_canonical_key(claim.key) in KEY_TOPICS
        or any(fact.fact_key == fact_key for fact in known)
        or ProfileField.find(guide.profile, claim.key)
    )
    event_fields = [claim.occurred_at is not None, claim.quantity is not None]
    implied = {
        INSTRUCTION: claim.applies_to and stated in ("", "preference"),
        EVENT: not is_attribute and (all(event_fields) if stated else any(event_fields)),
        COMMITMENT: claim.due_at or (claim.status and not (stated or is_attribute)),
    }
    default = stated or (replaced.type if replaced else "fact")
    return next((name for name, holds in implied.items() if holds and name in guide.types), default)


def build_fact_versions(
    repository: RecordRepository,
    claim: Claim,
    grounding: Grounding,
    replaced: Fact | None,
    known: Sequence[Fact],
    occurrence: int = 0,
) -> list[Fact]:
    """Return the fact and, if `replaced` has another fact key, the version that invalidates it.

    `claim` is a result of `complete_claim`. `occurrence` numbers equal events in one message.
    """
    passage, entity = grounding.quote.passage, _resolve_entity(claim, grounding.quote.message)
    key, value = get_canonical_key(claim.key), claim.value
    if claim.ended and replaced:
        entity, key = replaced.entity, replaced.key
        value = replaced.retracts if replaced.negative else replaced.value
    same_key = [fact for fact in known if fact.fact_key == derive_fact_key(entity, key)]
    fields: dict[str, Any] = {
        "at": passage.at,
        "source": Source(passage_id=passage.id, **passage.model_dump()),
        "quote": grounding.quote.text,
        "negative": claim.ended,
        "retracts": replaced.value if replaced else "",
        "expires_at": _compute_expiry(claim, grounding, replaced),
        "adopted": grounding.is_untrusted,
        "this_thread_only": _is_thread_scoped(claim, replaced),
        **_resolve_attributes(claim, key, replaced, same_key),
    }
    details = _get_details(claim, passage.at)
    fact = build_fact(
        repository, entity, key, value, previous=replaced, occurrence=occurrence, **fields | details
    )
    if MARKER_PREFIX in fact.value:
        raise InputError("It holds a secret.")
    if fact.adopted and fact.type == INSTRUCTION:
        raise InputError("It is an instruction in words that came from outside.")

    is_unconfirmed = claim.unsure
    if grounding.is_agreement_only or grounding.is_untrusted:
        valid_facts = [] if fact.item_id else list_facts(repository, entity=entity, key=key)
        if grounding.is_agreement_only and _is_known(fact, replaced, valid_facts, known):
            raise InputError("It is known already, and the user did not say it again.")
        superseded = [*([] if fact.many else valid_facts), *([replaced] if replaced else [])]
        is_unconfirmed |= fact.adopted and any(not other.adopted for other in superseded)
    confidence_fields = build_confidence_fields(is_confirmed=not is_unconfirmed)
    text = fact.text + ("" if fact.format_details() else _format_date_suffix(claim, grounding))
    fact = fact.model_copy(update=confidence_fields | {"text": text})
    is_thread_override = fact.this_thread_only and not (replaced and replaced.this_thread_only)
    if not replaced or replaced.fact_key == fact.fact_key or is_thread_override:
        return [fact]
    end_fields: dict[str, Any] = fields | confidence_fields | {"moved": True, "many": True}
    end_fields["this_thread_only"] = replaced.this_thread_only
    if fact.item_id:  # An event or a commitment would have a fact key of its own.
        end_fields |= {"type": "fact", "expires_at": None}
    invalidation = build_fact(repository, replaced.entity, replaced.key, value, **end_fields)
    # A thread-scoped rule that becomes global keeps its key, so the two ids would collide.
    invalidation_id = derive_id(_INVALIDATION_ID_PREFIX, invalidation.id)
    return [fact, invalidation.model_copy(update={"id": invalidation_id})]


def build_confidence_fields(*, is_confirmed: bool) -> dict[str, Any]:
    confidence = CONFIRMED_CONFIDENCE if is_confirmed else UNCONFIRMED_CONFIDENCE
    return {"confirmed": is_confirmed, "confidence": confidence}


def _is_known(
    fact: Fact, replaced: Fact | None, valid_facts: Sequence[Fact], known: Sequence[Fact]
) -> bool:
    if not fact.item_id:
        return any(other.claim_key == fact.claim_key for other in valid_facts)
    items = [replaced] if replaced else known
    details = fact.key, fact.format_details(), fact.negative
    return any(
        item.confirmed
        and (item.key, item.format_details(), item.negative) == details
        and (fact.quantity is not None or item.normalized_value == fact.normalized_value)
        for item in items
    )


def _get_details(claim: Claim, message_time: datetime) -> dict[str, Any]:
    """Return the optional fields of `claim` as arguments of `build_fact`, in the message's zone."""

    def localize(value: date | None) -> date | None:
        if isinstance(value, datetime) and value.tzinfo:
            return value.astimezone(message_time.tzinfo)
        return value

    is_past = claim.since and to_datetime(claim.since, message_time.tzinfo) <= message_time
    return {
        "occurred_at": localize(claim.occurred_at),
        "quantity": claim.quantity,
        "unit": claim.unit.strip(),
        "due_at": localize(claim.due_at or claim.until),
        "commitment_status": claim.status,
        "since": localize(claim.since) if is_past else None,
        "applies_to": claim.applies_to.strip(),
    }


def _resolve_entity(claim: Claim, message: SourceMessage) -> str:
    """Return the claim's entity. In a thread with several speakers, the user is the author."""
    entity, speaker = normalize_entity(claim.entity), message.first.name
    speakers = {m.first.name for m in message.history if m.first.role == "user"}
    return speaker if entity == USER and speaker and speakers - {speaker, None} else entity


def _is_thread_scoped(claim: Claim, replaced: Fact | None) -> bool:
    """Inherit the scope of `replaced` if `claim` invalidates it or sets no scope of its own."""
    inherits = claim.ended or claim.this_thread_only is None
    return bool((replaced and replaced.this_thread_only and inherits) or claim.this_thread_only)


def _resolve_attributes(
    claim: Claim, key: str, replaced: Fact | None, same_key: Sequence[Fact]
) -> dict[str, Any]:
    """Return the fact's attributes. Those that `claim` omits are inherited from `replaced`."""
    importance = replaced.importance if replaced else IMPORTANCE_BY_LEVEL[3]
    if claim.importance is not None:
        importance = IMPORTANCE_BY_LEVEL[min(max(claim.importance, 1), 5)]
    default_many = (
        key in MULTI_VALUED_KEYS
        or is_instruction_key(key)
        or any(fact.many for fact in same_key)
        or (claim.type == INSTRUCTION and bool(claim.applies_to))
    )
    is_multi_valued = default_many if claim.many is None else claim.many
    tags = [tag for tag in map(normalize_key, claim.tags) if tag]
    return {
        "type": claim.type,
        "importance": 1.0 if key in PROFILE_KEYS else importance,
        "value_type": normalize_key(claim.value_type) or (replaced.value_type if replaced else ""),
        # Replacing one value of a multi-valued key keeps the other values.
        "many": bool(replaced and replaced.many) or is_multi_valued,
        "tags": tags or (replaced.tags if replaced else []),
    }


def _compute_expiry(claim: Claim, grounding: Grounding, replaced: Fact | None) -> datetime | None:
    message_time = grounding.quote.passage.at
    if claim.type == EVENT:
        return None
    if claim.type == COMMITMENT:  # Only an appointment expires. Anything else becomes overdue.
        if claim.until:
            days = (
                to_datetime(day, message_time.tzinfo) for day in (claim.until, claim.due_at) if day
            )
            return get_appointment_end(max(days))
        return replaced.expires_at if replaced and replaced.item_id else None
    if claim.until:
        return datetime.combine(claim.until, time(23, 59, 59), message_time.tzinfo)
    if claim.temporary:
        ends = (r.end for r in grounding.date_ranges if r.end > message_time)
        return max(ends, default=message_time + TEMPORARY_FACT_LIFETIME)
    return None


def _format_date_suffix(claim: Claim, grounding: Grounding) -> str:
    """Format the absolute date of each phrase such as "tomorrow", unless the value is a name."""
    relative = (
        r for r in grounding.date_ranges if r.is_relative and r.phrase in grounding.quote.text
    )
    ranges = (r for r in relative if format_date_range(r) not in claim.value)
    return "".join(f" ({r.phrase}: {format_date_range(r)})" for r in ranges if not claim.value_type)
