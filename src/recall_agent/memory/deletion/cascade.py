"""Plans a deletion: the selected records, those linked to them, and the replies to mask."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

from recall_agent.memory.masking.masks import DeletedValues, Masks, build_masks
from recall_agent.memory.masking.phrases import Phrase, PhraseMatcher, build_value_phrase
from recall_agent.memory.messages import find_replies
from recall_agent.memory.records import (
    UNDATED,
    BaseRecord,
    Bookmark,
    Episode,
    Fact,
    OnSourceDeleted,
    Passage,
    Record,
    derive_alternatives_key,
    derive_bookmark_id,
    derive_fact_key,
    derive_passage_id,
    normalize_name,
)
from recall_agent.memory.records.facts import get_related_keys
from recall_agent.memory.repository import RecordRepository

FEEDBACK_PREFIX_LENGTH = 30


@dataclass(frozen=True)
class DeletionRequest:
    """What a selector matched."""

    records: Sequence[Record]
    phrases: Sequence[Phrase] = ()
    """What the request itself names. It is masked like a deleted fact's value."""
    value_sources: Sequence[Passage] = ()
    """The selected messages, whose distinctive words are masked as well."""
    near_matches: Sequence[Record] = ()
    """Records that match only loosely. They are kept, and reported."""
    keeps_other_threads: bool = False
    """If true, statements of the same facts in other threads are kept."""
    is_ambiguous: bool = False


@dataclass
class DeletionPlan:
    """What a request deletes and changes."""

    records: dict[str, Record] = field(default_factory=dict)
    amended: list[Fact] = field(default_factory=list)
    """The facts that are kept, with the deleted content removed."""
    related_ids: list[str] = field(default_factory=list)
    """The other versions of the deleted facts' keys, which can become valid again."""
    values: DeletedValues = field(default_factory=DeletedValues)
    masks: Masks = field(default_factory=Masks)

    def add(self, records: Iterable[Record]) -> None:
        self.records |= {record.id: record for record in records}

    def filter_by_kind[R: BaseRecord](self, kind: type[R]) -> list[R]:
        return [record for record in self.records.values() if isinstance(record, kind)]


def build_deletion_plan(repository: RecordRepository, request: DeletionRequest) -> DeletionPlan:
    """Add what is linked to the selection: versions, source messages, replies and episodes."""
    plan = DeletionPlan()
    plan.add(request.records)
    if not request.keeps_other_threads:
        plan.add(_find_related_key_facts(repository, plan.filter_by_kind(Fact)))
        plan.add(expand_versions(repository, plan.filter_by_kind(Fact)))
        source_ids = (id for fact in plan.filter_by_kind(Fact) for id in fact.source_ids)
        plan.add(repository.get(Passage, source_ids))
        plan.add(expand_versions(repository, _find_restated_facts(repository, plan)))
    _add_turn_output(repository, plan)
    versions = _load_versions_by_id(repository, plan.filter_by_kind(Fact))
    kept = {id: fact for id, fact in versions.items() if id not in plan.records}
    plan.related_ids = list({fact.fact_key: id for id, fact in kept.items()}.values())
    # A value that a kept version also has was stated in another thread, and is not deleted.
    kept_values = {(fact.fact_key, fact.normalized_value) for fact in kept.values()}
    plan.values.add_facts(
        f for f in plan.filter_by_kind(Fact) if (f.fact_key, f.normalized_value) not in kept_values
    )
    for phrase in request.phrases:
        plan.values.add(phrase, UNDATED)
    plan.amended = _build_amended_facts(repository, plan, kept)
    return plan


def find_late_dependents(repository: RecordRepository, plan: DeletionPlan) -> list[Record]:
    """Return the facts, replies and episodes that were derived from `plan` after it was built."""
    passages = plan.filter_by_kind(Passage)
    dependents = repository.find_dependents(BaseRecord, [passage.id for passage in passages])
    keys = {derive_alternatives_key(p.thread, "assistant", p.message_id) for p in passages}
    planned_ids = {*plan.records, *(fact.id for fact in plan.amended)}
    found = cast(list[Record], [*dependents, *repository.find_alternatives(keys)])
    return [record for record in found if record.id not in planned_ids]


def add_masks(repository: RecordRepository, request: DeletionRequest, plan: DeletionPlan) -> None:
    """Add to `plan` the replies and episodes that repeat its values, and their thread summaries."""
    fact_source_ids = {id for fact in plan.filter_by_kind(Fact) for id in fact.source_ids}
    plan.values.add_messages(repository, request.value_sources, fact_source_ids, plan.records)
    plan.masks = build_masks(repository, [*plan.records.values()], plan.values)
    plan.add(plan.masks.deleted)


def find_remaining_records(
    repository: RecordRepository, request: DeletionRequest, plan: DeletionPlan
) -> list[Record]:
    """Return the records that `plan` keeps, though they have the terms of a deleted value."""
    matcher = PhraseMatcher(plan.values.list_reported_phrases())
    changed: dict[str, Record] = {
        record.id: record for record in (*plan.masks.records, *plan.amended)
    }
    candidates = (changed.get(r.id, r) for r in matcher.find_candidates(repository))
    matches = (record for record in candidates if matcher.has_loose_match(record.search_text()))
    remaining = {record.id: record for record in (*request.near_matches, *matches)}
    return [record for id, record in remaining.items() if id not in plan.records]


def expand_versions(repository: RecordRepository, facts: Sequence[Fact]) -> list[Fact]:
    """Return `facts` with their repeats, retractions and predecessors.

    Deleting `facts` alone would make those valid again.
    """
    versions = _load_versions_by_id(repository, facts)
    by_subject = defaultdict(list)
    for fact in versions.values():
        by_subject[fact.fact_key, fact.normalized_value].append(fact)
    expanded, pending = [], list(facts)
    while pending:
        fact = pending.pop()
        same_value = by_subject.pop((fact.fact_key, fact.normalized_value), [])
        expanded += same_value
        pending += [versions[id] for f in same_value for id in f.replaced if id in versions]
    return expanded


def _add_turn_output(repository: RecordRepository, plan: DeletionPlan) -> None:
    """Add the replies, episodes and thread summaries of the passages in `plan`."""
    plan.add(find_replies(repository, plan.filter_by_kind(Passage)))
    first_part_ids = {
        derive_passage_id(p.thread, p.message_id) for p in plan.filter_by_kind(Passage)
    }
    dependents = cast(list[Record], repository.find_dependents(BaseRecord, first_part_ids))
    plan.add(r for r in dependents if r.ON_SOURCE_DELETED is OnSourceDeleted.DELETE)
    plan.add(_find_feedback_episodes(repository, plan.filter_by_kind(Passage)))
    threads = {r.thread for r in plan.records.values() if isinstance(r, Passage | Episode)}
    plan.add(repository.get(Bookmark, map(derive_bookmark_id, threads)))


def _load_versions_by_id(repository: RecordRepository, facts: Sequence[Fact]) -> dict[str, Fact]:
    return {f.id: f for f in repository.find_facts_by_key({fact.fact_key for fact in facts})}


def _find_related_key_facts(repository: RecordRepository, facts: Sequence[Fact]) -> list[Fact]:
    """Return the facts with the same value under a related key, such as company and employer."""
    key_value_pairs = {
        (derive_fact_key(fact.entity, key), fact.normalized_value)
        for fact in facts
        for key in get_related_keys(fact.key) - {fact.key}
    }
    found = repository.find_facts_by_key({key for key, _ in key_value_pairs})
    return [fact for fact in found if (fact.fact_key, fact.normalized_value) in key_value_pairs]


def _find_restated_facts(repository: RecordRepository, plan: DeletionPlan) -> list[Fact]:
    """Return the facts from the passages in `plan` that repeat its values under another key."""
    siblings = repository.find_dependents(Fact, [p.id for p in plan.filter_by_kind(Passage)])
    entities = {fact.entity for fact in plan.filter_by_kind(Fact)}
    matcher = PhraseMatcher(map(build_value_phrase, plan.filter_by_kind(Fact)))
    return [
        fact
        for fact in siblings
        if fact.id not in plan.records
        and not fact.item_id  # An equal event or commitment is a separate one.
        and fact.entity in entities
        and matcher.has_loose_match(fact.value)
    ]


def _find_feedback_episodes(
    repository: RecordRepository, passages: Sequence[Passage]
) -> list[Episode]:
    """Return the episodes whose `feedback` is one of `passages`."""
    first_parts = [passage for passage in passages if passage.role == "user" and not passage.part]
    prefixes = {
        (passage.thread, passage.text[:FEEDBACK_PREFIX_LENGTH].strip()) for passage in first_parts
    }
    episodes = repository.find_episodes_with_outcome({thread for thread, _ in prefixes})
    return [
        e for e in episodes if (e.thread, e.feedback[:FEEDBACK_PREFIX_LENGTH].strip()) in prefixes
    ]


def _build_amended_facts(
    repository: RecordRepository, plan: DeletionPlan, versions: dict[str, Fact]
) -> list[Fact]:
    siblings = repository.find_dependents(Fact, [p.id for p in plan.filter_by_kind(Passage)])
    matcher = PhraseMatcher(plan.values.first_times)
    related = {fact.id: fact for fact in siblings} | versions
    deleted_values = {(fact.fact_key, fact.normalized_value) for fact in plan.filter_by_kind(Fact)}
    amended = []
    for fact in (fact for id, fact in related.items() if id not in plan.records):
        changes: dict[str, object] = {
            "tags": [t for t in fact.tags if not matcher.has_loose_match(t)]
        }
        if (fact.fact_key, normalize_name(fact.retracts)) in deleted_values and not fact.negative:
            changes["retracts"] = ""
        if fact.source and fact.source.passage_id in plan.records:
            changes["source"] = fact.source.model_copy(update={"forgotten": True})
            changes["quote"] = "" if matcher.has_loose_match(fact.quote) else fact.quote
        if (changed := fact.model_copy(update=changes)) != fact:
            amended.append(changed)
    return amended
