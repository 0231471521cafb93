"""Reports why claims were rejected, and stores the reasons with their source messages."""

from collections.abc import Sequence

from recall_agent.memory.extraction.queue import ExtractionBatch
from recall_agent.memory.extraction.quotes import SourceMessage, find_quotes
from recall_agent.memory.extraction.schema import Claim, Rejection
from recall_agent.memory.extraction.tokens import TokenSet
from recall_agent.memory.records import derive_id
from recall_agent.memory.records.diagnostics import RejectedClaim
from recall_agent.memory.records.facts import SECRET_KEY_PATTERN, format_key, normalize_key
from recall_agent.memory.repository import RecordRepository

MAX_CLAIM_LENGTH = 200
MAX_STORED_REJECTIONS_PER_CALL = 20
OMITTED_VALUE = "…"


def build_rejection(repository: RecordRepository, claim: Claim, reason: str) -> Rejection:
    value = OMITTED_VALUE if SECRET_KEY_PATTERN.search(normalize_key(claim.key)) else claim.value
    summary = repository.sanitize_text(f"{claim.entity}, {format_key(claim.key)}: {value}")
    return Rejection(claim=summary[:MAX_CLAIM_LENGTH], reason=reason)


def store_rejections(
    repository: RecordRepository, batch: ExtractionBatch, rejected: Sequence[tuple[Claim, str]]
) -> None:
    """Store each claim of `rejected` with its reason, unless its message has been deleted."""
    records = []
    for claim, reason in rejected[:MAX_STORED_REJECTIONS_PER_CALL] if batch.messages else ():
        message = _find_source_message(claim, batch.messages)
        changes = {"value": OMITTED_VALUE} if _has_space_content(claim, message, batch) else {}
        summary = build_rejection(repository, claim.model_copy(update=changes), reason).claim
        first = message.first
        record = RejectedClaim(
            id=derive_id(RejectedClaim.get_kind(), first.id, summary, reason),
            at=first.at,
            thread=first.thread,
            message_id=first.message_id,
            parts=[passage.part for passage in message.passages],
            claim=summary,
            reason=reason,
        )
        records.append(record)
    repository.add(records, "rejected from a message", require_sources=True)


def _find_source_message(claim: Claim, messages: Sequence[SourceMessage]) -> SourceMessage:
    """Return the message with the claim's quote, or else the newest that shares most words."""
    if quote := next(find_quotes(claim.quote, messages), None):
        return quote.message
    tokens = TokenSet.from_text(f"{claim.quote} {claim.value}")
    return max(
        reversed(messages), key=lambda m: len(tokens.intersect(TokenSet.from_text(m.text)).words)
    )


def _has_space_content(claim: Claim, message: SourceMessage, batch: ExtractionBatch) -> bool:
    """Return whether the value repeats a space's fact, whose deletion would not reach this copy."""
    shared = " ".join(fact.value for fact in batch.known if fact.id in batch.space_by_fact_id)
    tokens = TokenSet.from_text(claim.value, keep_stop_words=False)
    return bool((tokens - TokenSet.from_text(message.text)).intersect(TokenSet.from_text(shared)))
