"""Stores the extraction model's valid claims as facts, and reports why the others are rejected.

A model is shown the rejection reasons, so their wording is part of the prompt.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

from pydantic import BaseModel, Field

from recall_agent.errors import InputError
from recall_agent.memory.deletion.execution import delete_private_messages
from recall_agent.memory.extraction.claims import (
    build_confidence_fields,
    build_fact_versions,
    complete_claim,
    find_replaced_fact,
)
from recall_agent.memory.extraction.grounding import OVERRIDE_PATTERN, Grounding, ground_claim
from recall_agent.memory.extraction.profile_fields import ProfileField
from recall_agent.memory.extraction.queue import ExtractionBatch, mark_processed
from recall_agent.memory.extraction.quotes import Quote, SourceMessage, find_quotes
from recall_agent.memory.extraction.rejections import build_rejection, store_rejections
from recall_agent.memory.extraction.schema import Claim, Guide, Notes, Rejection
from recall_agent.memory.extraction.sharing import (
    end_shared_copy,
    find_shared_copies,
    load_shared_fact,
    share_fact,
)
from recall_agent.memory.facts.normalization import normalize_entity
from recall_agent.memory.facts.renames import rename_entity
from recall_agent.memory.facts.versions import add_facts
from recall_agent.memory.messages import find_replies, hide_passages, load_message_parts
from recall_agent.memory.records import USER, Fact, Passage
from recall_agent.memory.records.facts import EVENT
from recall_agent.memory.repository import RecordRepository

MAX_LESSON_LENGTH = 300
UNKNOWN_REPLACES_REASON = "It was kept, but replaces nothing: that fact was never shown."

ClaimReviewer = Callable[[Claim, Quote], Claim]
"""A hook that may modify a claim before grounding, or raise `InputError` to reject it."""


class ExtractionResult(BaseModel):
    """The facts that an extraction stored, the claims that it rejected, and its counts."""

    facts: list[Fact] = []
    rejected: list[Rejection] = []
    read: int = Field(0, description="The number of messages processed.")
    failed: int = Field(0, description="The number of messages with no valid model output.")
    tokens: int = 0
    lesson: str = ""
    previous_task_worked: bool | None = None
    to_share: list[tuple[str, Fact]] = Field([], description="Facts to copy, by space name.")
    shared: list[tuple[str, Fact]] = Field([], description="Facts that were copied, by space name.")
    passages: list[Passage] = Field([], exclude=True, repr=False, description="The input passages.")

    def __add__(self, other: ExtractionResult) -> ExtractionResult:
        names = ("facts", "rejected", "read", "failed", "tokens")
        sums = {name: getattr(self, name) + getattr(other, name) for name in names}
        return ExtractionResult(**sums)


def accept_notes(
    repository: RecordRepository,
    guide: Guide,
    batch: ExtractionBatch,
    notes: Notes,
    reviewer: ClaimReviewer | None,
) -> ExtractionResult:
    """Store the valid claims in `notes`, and delete the messages that it quotes as private.

    `batch` is marked as processed last, so that a crash only causes it to be processed again.
    """
    private_quotes = [
        quote.sentences
        for text in notes.private
        for quote in list(find_quotes(repository.sanitize_text(text), batch.messages))[:1]
        if not quote.is_pasted
    ]
    result = accept_claims(repository, guide, batch, notes.facts, private_quotes, reviewer)
    if private_quotes:
        passages = [quote.passage for quote in private_quotes]
        delete_private_messages(repository, passages, kept_facts=result.facts)
    mark_processed(repository, batch)
    result.read, result.passages = len(batch.messages), batch.passages
    if private_quotes:  # Feedback and a lesson would be stored with their source text.
        return result
    result.previous_task_worked = {"worked": True, "failed": False}.get(notes.feedback)
    if not OVERRIDE_PATTERN.search(notes.lesson):
        result.lesson = repository.sanitize_text(notes.lesson)[:MAX_LESSON_LENGTH]
    return result


def accept_claims(
    repository: RecordRepository,
    guide: Guide,
    batch: ExtractionBatch,
    claims: Sequence[Claim],
    private_quotes: Sequence[Quote] = (),
    reviewer: ClaimReviewer | None = None,
) -> ExtractionResult:
    """Ground `claims` in `batch`, and store those that do not overlap `private_quotes`."""
    result, accepted, rejected = ExtractionResult(), list[_AcceptedClaim](), []
    # A batch can both state and invalidate a fact, so later claims see the earlier ones.
    for raw_claim in sorted(claims, key=lambda claim: claim.ended):
        claim = raw_claim.model_copy(update={"quote": repository.sanitize_text(raw_claim.quote)})
        quotes = list(find_quotes(claim.quote, batch.messages))
        is_private = any(quote.overlaps(private) for quote in quotes for private in private_quotes)
        if is_private or (private_quotes and not quotes):
            result.rejected.append(Rejection(claim="A claim", reason="It is private."))
            continue
        try:
            claim = reviewer(claim, quotes[0]) if reviewer and quotes else claim
            accepted.append(_accept_claim(repository, guide, batch, claim, accepted))
        except InputError as error:
            rejected.append((claim, str(error)))
            continue
        if claim.replaces and not accepted[-1].replaced:
            rejected.append((claim, UNKNOWN_REPLACES_REASON))
    stored = _store_claims(repository, _omit_stored_items(repository, accepted))
    result.facts = [fact for fact in stored if not fact.moved]
    rejected += _share_claims(repository, batch, accepted, stored, result)
    result.rejected += [build_rejection(repository, claim, reason) for claim, reason in rejected]
    if not private_quotes:  # Any claim of the batch may have words of the private message.
        store_rejections(repository, batch, rejected)
    return result


@dataclass(frozen=True)
class _AcceptedClaim:
    claim: Claim
    grounding: Grounding
    replaced: Fact | None
    fact: Fact
    invalidations: Sequence[Fact]


def _accept_claim(
    repository: RecordRepository,
    guide: Guide,
    batch: ExtractionBatch,
    claim: Claim,
    accepted: Sequence[_AcceptedClaim],
) -> _AcceptedClaim:
    """Return the unstored versions for `claim`, or raise `InputError` with the reason."""
    earlier = [other.fact for other in accepted]
    own_facts = [fact for fact in batch.known if fact.id not in batch.space_by_fact_id] + earlier
    space_facts = [fact for fact in batch.known if fact.id in batch.space_by_fact_id]
    replaced = find_replaced_fact(claim, batch.known, own_facts)
    replaced = replaced or find_replaced_fact(claim, batch.known, space_facts)
    claim = complete_claim(claim, guide, replaced, own_facts)
    is_about_user = normalize_entity(claim.entity) == USER
    profile_field = ProfileField.find(guide.profile, claim.key) if is_about_user else None
    untrusted_texts = batch.list_untrusted_texts(replaced)
    messages = _rank_sources(claim, batch.messages, accepted)
    grounding = ground_claim(claim, messages, replaced, untrusted_texts, profile_field)
    earlier_ids = {fact.id for fact in earlier}
    for occurrence in count():
        fact, *invalidations = build_fact_versions(
            repository, claim, grounding, replaced, own_facts, occurrence
        )
        is_new_event = fact.is_event and not replaced
        if fact.id not in earlier_ids or not is_new_event:
            break
    if replaced and replaced.id in batch.space_by_fact_id:
        # The replaced fact is in the space, so there is nothing to invalidate here.
        changes = build_confidence_fields(
            is_confirmed=not (claim.unsure or grounding.is_from_untrusted_context)
        )
        changes["retracts"] = fact.retracts if fact.negative else ""
        fact, invalidations = fact.model_copy(update=changes), []
    return _AcceptedClaim(claim, grounding, replaced, fact, invalidations)


def _rank_sources(
    claim: Claim, messages: Sequence[SourceMessage], accepted: Sequence[_AcceptedClaim]
) -> Sequence[SourceMessage]:
    """Return `messages` with the likeliest source last, since equal events have equal quotes."""
    if claim.type != EVENT:
        return messages
    same_quote = (other for other in accepted if other.claim.quote == claim.quote)
    use_counts = Counter(other.grounding.quote.message.first.id for other in same_quote)
    day = claim.occurred_at and claim.occurred_at.toordinal()
    return sorted(messages, key=lambda m: (m.first.at.toordinal() == day, -use_counts[m.first.id]))


def _omit_stored_items(
    repository: RecordRepository, accepted: Sequence[_AcceptedClaim]
) -> list[_AcceptedClaim]:
    """Omit the events and commitments that an earlier extraction of their message stored.

    Their ids can differ, since a model does not answer twice in the same words.
    """
    new_items = [new for new in accepted if new.fact.item_id == new.fact.id]
    source_ids = {id for new in new_items for id in new.fact.source_ids}
    accepted_ids = {new.fact.id for new in accepted}
    stored = repository.find_dependents(Fact, source_ids)

    def get_signature(fact: Fact) -> tuple[object, ...]:
        amount = fact.key if fact.quantity is None else fact.quantity
        return *fact.source_ids, fact.type, amount

    unmatched = Counter(get_signature(f) for f in stored if f.item_id and f.id not in accepted_ids)
    stored_ids, omitted_ids = {fact.id for fact in stored}, set[str]()
    for fact in (new.fact for new in new_items if new.fact.id not in stored_ids):
        if unmatched[get_signature(fact)]:
            unmatched[get_signature(fact)] -= 1
            omitted_ids.add(fact.id)
    return [new for new in accepted if new.fact.id not in omitted_ids]


def _store_claims(repository: RecordRepository, accepted: Sequence[_AcceptedClaim]) -> list[Fact]:
    """Store the versions of `accepted`, and return them as they are after reconciliation."""
    versions = [fact for new in accepted for fact in (new.fact, *new.invalidations)]
    stored = add_facts(repository, versions, "learned from a message", require_sources=True)
    for new in accepted:
        is_trusted = new.fact.confirmed and not new.fact.adopted
        if new.replaced and new.claim.renames and is_trusted and not new.fact.negative:
            rename_entity(repository, new.fact)
    sources = repository.get(Passage, (id for fact in stored for id in fact.source_ids))
    # The user may have replaced a message by editing it during the model call.
    hide_passages(repository, [passage for passage in sources if passage.hidden])
    scoped = (fact for fact in stored if fact.this_thread_only and not fact.moved)
    scoped_ids = {id for fact in scoped for id in fact.source_ids}
    _restrict_to_thread(repository, [passage for passage in sources if passage.id in scoped_ids])
    return stored


def _share_claims(
    repository: RecordRepository,
    batch: ExtractionBatch,
    accepted: Sequence[_AcceptedClaim],
    stored: Sequence[Fact],
    result: ExtractionResult,
) -> list[tuple[Claim, str]]:
    """Update the shared facts that `accepted` supersede, and list new shares in `result`.

    Returns the claims that a space refused, each with the reason.
    """
    stored_by_id, refused = {fact.id: fact for fact in stored}, []
    for new in (new for new in accepted if new.fact.id in stored_by_id):
        versions = (stored_by_id.get(fact.id) for fact in (new.fact, *new.invalidations))
        targets = find_shared_copies(repository, [id for f in versions if f for id in f.replaced])
        if new.replaced and (space := batch.space_by_fact_id.get(new.replaced.id)):
            targets += load_shared_fact(repository, space, new.replaced.id)
        is_shareable = not (new.grounding.is_from_untrusted_context or new.fact.this_thread_only)
        for space, copy in targets:
            try:
                if is_shareable and batch.turn.can_share(space, new.fact):
                    result.shared.append((space, share_fact(repository, space, new.fact, copy)))
                elif copy.id not in batch.space_by_fact_id:
                    end_shared_copy(repository, space, new.fact, copy)
            except InputError as error:
                refused.append((new.claim, f"It was not shared. {error}"))
        is_new_share = new.claim.space and all(space != new.claim.space for space, _ in targets)
        if is_new_share and not (new.fact.adopted or new.fact.negative):
            result.to_share.append((new.claim.space, new.fact))
    return refused


def _restrict_to_thread(repository: RecordRepository, sources: Sequence[Passage]) -> None:
    """Scope `sources` and their replies to their thread, so retrieval cannot leak their rule."""
    parts = load_message_parts(repository, sources)
    passages = [*parts, *find_replies(repository, parts)]
    changes = [(p, p.model_copy(update={"this_thread_only": True})) for p in passages]
    repository.update(changes, "it holds in its thread alone")
