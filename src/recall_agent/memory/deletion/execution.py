"""Executes a deletion: writes the tombstones, then deletes the records and their dependents."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

from cachetools import TTLCache
from pydantic import BaseModel, Field, computed_field

from recall_agent.errors import InputError
from recall_agent.memory.deletion.cascade import (
    DeletionPlan,
    DeletionRequest,
    add_masks,
    build_deletion_plan,
    find_late_dependents,
    find_remaining_records,
)
from recall_agent.memory.deletion.selection import (
    select_all,
    select_by_description,
    select_by_entity,
    select_messages,
)
from recall_agent.memory.deletion.withdrawal import hash_facts, retry_withdrawal, withdraw_copies
from recall_agent.memory.facts.renames import undo_renames
from recall_agent.memory.facts.versions import reconcile_keys
from recall_agent.memory.listing import get_record
from recall_agent.memory.masking.masks import apply_masks, get_mask_lock
from recall_agent.memory.masking.readers import mask_space_readers
from recall_agent.memory.messages import load_message_parts
from recall_agent.memory.records import (
    AuditEntry,
    BaseRecord,
    Bookmark,
    Episode,
    Fact,
    Passage,
    Record,
    derive_passage_id,
    derive_tombstone_id,
    get_current_time,
)
from recall_agent.memory.records.audit import PRIVATE_REASON, derive_completion_id
from recall_agent.memory.records.diagnostics import RejectedClaim
from recall_agent.memory.repository import RecordRepository
from recall_agent.storage.process_local import ProcessLocal
from recall_agent.text.analyzer import extract_terms

MAX_REQUEST_LENGTH = 2_000
MAX_SIMILAR_FACTS = 3
MIN_SIMILARITY = 0.2
MAX_NARROW_KEYS = 2
MAX_NARROW_RECORDS = 12

_recent_intent_checks: TTLCache[object, bool] = TTLCache(maxsize=10_000, ttl=10)
_intent_check_lock = ProcessLocal(threading.Lock)


class DeletionResult(BaseModel):
    """The records that were deleted or, if `dry_run`, would be."""

    records: list[Record] = []
    dry_run: bool = False
    broad: bool = Field(False, description="The deletion should be confirmed first.")
    similar: list[Fact] = Field([], description="If nothing matched: the most similar facts.")
    masked: list[Record] = Field([], description="Replies and episodes that lost only a value.")
    remaining: list[Record] = Field(
        [], description="Kept records that have a deleted value, or that nearly matched."
    )
    skipped_threads: list[str] = Field(
        [], description="Threads on the server that could not be read or fully purged."
    )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(record.kind for record in self.records))


def delete_by_selector(
    repository: RecordRepository, selectors: Mapping[str, str | None], *, dry_run: bool
) -> DeletionResult:
    """Delete by the one of `selectors` that is set: id, description, type, entity or thread."""
    given = [(selector, value) for selector, value in selectors.items() if value is not None]
    if len(given) != 1 or not given[0][1].strip():
        raise InputError("Say what to forget by one of: id, about, type, entity, thread.")
    [(selector, value)] = given
    if len(value) > MAX_REQUEST_LENGTH:
        raise InputError(f"Say what to forget in up to {MAX_REQUEST_LENGTH:,} characters.")
    request = _select_records(repository, selector, value)
    result = execute_deletion(
        repository, request, f"asked to forget by {selector}", dry_run=dry_run
    )
    if selector == "description" and not result.records:
        result.similar = repository.find_similar_facts(
            repository.sanitize_text(value), MAX_SIMILAR_FACTS, MIN_SIMILARITY
        )
    return result


def delete_private_messages(
    repository: RecordRepository, passages: Sequence[Passage], kept_facts: Sequence[Fact]
) -> None:
    """Delete `passages`, their replies and their facts, except the facts in `kept_facts`."""
    messages = load_message_parts(repository, passages)
    kept_ids = {fact.id for fact in kept_facts}
    derived_facts = repository.find_dependents(Fact, [passage.id for passage in messages])
    facts = [fact for fact in derived_facts if fact.id not in kept_ids]
    request = DeletionRequest([*messages, *facts], keeps_other_threads=True)
    execute_deletion(repository, request, PRIVATE_REASON)


def execute_deletion(
    repository: RecordRepository, request: DeletionRequest, reason: str, *, dry_run: bool = False
) -> DeletionResult:
    plan = build_deletion_plan(repository, request)
    broad = bool(plan.records) and _is_broad(request, plan)
    if dry_run or not plan.records:
        add_masks(repository, request, plan)
    if not dry_run and (plan.records or plan.masks.records):
        intent = repository.write_deletion_intent(
            [*plan.records.values()],
            reason,
            value_source_ids=[passage.id for passage in request.value_sources],
            related_ids=plan.related_ids,
        )
        with recheck_intents_on_error():
            plan = _apply_plan(repository, request, plan, intent)
    return DeletionResult(
        records=[*plan.records.values()],
        dry_run=dry_run,
        broad=broad,
        masked=[*plan.masks.records],
        remaining=find_remaining_records(repository, request, plan),
    )


@contextmanager
def recheck_intents_on_error() -> Iterator[None]:
    """If the block fails, make the next operation resume the deletion without waiting."""
    try:
        yield
    except BaseException:
        with _intent_check_lock.get():
            _recent_intent_checks.clear()
        raise


def resume_interrupted_deletions(repository: RecordRepository) -> list[AuditEntry]:
    """Resume unfinished deletions, and return their intents. Checks at most once per cache TTL."""
    key = repository.backend(), repository.key
    with _intent_check_lock.get():
        if key in _recent_intent_checks:
            return []
        _recent_intent_checks[key] = True
    intents = repository.find_deletion_intents()
    for intent in intents:
        if not repository.get(AuditEntry, [derive_completion_id(intent.id)]):
            records = cast(list[Record], repository.get(BaseRecord, intent.ids))
            sources = repository.get(Passage, intent.value_source_ids)
            # The intent lists the whole plan, so the full cascade need not run again.
            request = DeletionRequest(records, value_sources=sources, keeps_other_threads=True)
            _apply_plan(repository, request, build_deletion_plan(repository, request), intent)
        elif not intent.awaits_server:
            _finish_intent(repository, intent, [])
    return intents


def _apply_plan(
    repository: RecordRepository, request: DeletionRequest, plan: DeletionPlan, intent: AuditEntry
) -> DeletionPlan:
    """Apply `plan` in repeatable steps. Records go last, as the other steps need their values."""
    tombstoned = dict(plan.records)
    repository.write_tombstones([*tombstoned.values()], intent.reason)
    # A write may have occurred between planning and the tombstones, which block later ones.
    if late := find_late_dependents(repository, plan):
        plan = build_deletion_plan(repository, replace(request, records=[*request.records, *late]))
        plan.add(tombstoned.values())
    facts = plan.filter_by_kind(Fact)
    # This can mask the user's own replies, as a reader of the space, so it precedes their masks.
    if not withdraw_copies(repository, facts):
        intent = intent.model_copy(update={"shared_hashes": hash_facts(repository, facts)})
    repository.add(plan.amended, "its message was forgotten", overwrite=True)
    undo_renames(repository, facts)
    with get_mask_lock(repository):
        add_masks(repository, request, plan)
        added = [record for id, record in plan.records.items() if id not in tombstoned]
        repository.write_tombstones(added, intent.reason)
        if repository.space is not None:
            mask_space_readers(repository, [*plan.records.values()], plan.values)
        apply_masks(repository, intent, plan.masks, [*plan.records])
    repository.add(build_purged_bookmarks(request, plan), "its open steps stay")
    _finish_intent(repository, intent, facts)
    return plan


def _finish_intent(repository: RecordRepository, intent: AuditEntry, facts: Sequence[Fact]) -> None:
    """Do the steps that need no deleted record. `facts` are those that this process deleted."""
    related = [*facts, *repository.get(Fact, intent.related_ids)]
    reconcile_keys(repository, {fact.fact_key for fact in related})
    if repository.space is not None:
        repository.delete_intents([intent.id])
        return
    is_withdrawn = not intent.shared_hashes or (not facts and retry_withdrawal(repository, intent))
    finished_ids = repository.pending_purges.setdefault(repository.user_id, [])
    finished_ids += [intent.id] if is_withdrawn else []


def _is_broad(request: DeletionRequest, plan: DeletionPlan) -> bool:
    facts = plan.filter_by_kind(Fact)
    selected_values = {r.normalized_value for r in request.records if isinstance(r, Fact)}
    selected_keys = {r.fact_key for r in request.records if isinstance(r, Fact)}
    has_other_value = any(
        fact.fact_key in selected_keys and fact.normalized_value not in selected_values
        for fact in facts
    )
    # These go with their turn, unless they were selected themselves.
    derived_types = Fact | Episode | Bookmark | RejectedClaim
    passages = (r for r in plan.records.values() if not isinstance(r, derived_types))
    counted_ids = {r.id for r in (*passages, *request.records) if not isinstance(r, Fact)}
    is_large = (
        len({f.fact_key for f in facts}) > MAX_NARROW_KEYS or len(counted_ids) > MAX_NARROW_RECORDS
    )
    return request.is_ambiguous or has_other_value or is_large


def _select_records(repository: RecordRepository, selector: str, value: str) -> DeletionRequest:
    match selector:
        case "id" if repository.get(AuditEntry, [derive_tombstone_id(value)]):
            return DeletionRequest([])  # It is already deleted.
        case "id":
            return _select_record(repository, get_record(repository, value))
        case "description":
            return select_by_description(repository, repository.sanitize_text(value))
        case "type":
            return DeletionRequest(repository.find_facts_by_type(value))
        case "entity":
            return select_by_entity(repository, value)
    return select_all(repository, value)


def _select_record(repository: RecordRepository, record: Record) -> DeletionRequest:
    if not record.HAS_CONTENT:
        raise InputError("An audit entry has no content, and is deleted only by erasing its user.")
    if isinstance(record, Passage):
        return select_messages(repository, [record])
    return DeletionRequest([record])


def build_purged_bookmarks(request: DeletionRequest, plan: DeletionPlan) -> Iterator[Bookmark]:
    """Yield the thread summaries in `plan`, purged to the steps unrelated to the deleted records.

    A step is kept if it comes from no deleted turn and has no deleted term.
    """
    selected_ids = {record.id for record in request.records}
    deleted_terms = {term for phrase in plan.values.first_times for term in phrase.terms}
    for fact in plan.filter_by_kind(Fact):
        deleted_terms.update(extract_terms(f"{fact.entity} {fact.normalized_value}"))
    for passage in plan.filter_by_kind(Passage):
        deleted_terms.update(extract_terms(passage.text) if passage.role == "user" else ())
    for bookmark in plan.filter_by_kind(Bookmark):
        source_ids = {derive_passage_id(bookmark.thread, id) for id in bookmark.planned_in}
        if bookmark.id in selected_ids or not source_ids or not source_ids.isdisjoint(plan.records):
            continue
        if steps := [s for s in bookmark.unfinished if deleted_terms.isdisjoint(extract_terms(s))]:
            changes = {"summary": "", "request": "", "unfinished": steps}
            yield bookmark.model_copy(update={**changes, "cleared_at": get_current_time()})
