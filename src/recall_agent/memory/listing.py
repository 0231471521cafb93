"""Gets and counts records, and reports their provenance."""

from typing import cast

from pydantic import BaseModel, Field

from recall_agent.memory.records import (
    RECORD_TYPES,
    BaseRecord,
    Episode,
    Fact,
    Passage,
    Record,
    TurnRecord,
    derive_passage_id,
)
from recall_agent.memory.records.diagnostics import NearMiss, RejectedClaim
from recall_agent.memory.repository import RecordRepository


class Why(BaseModel):
    """A record and its provenance."""

    record: Record
    message: Passage | None = Field(None, description="The source message of a fact.")
    replaced: list[Fact] = []
    episode: Episode | None = Field(None, description="The episode of a message's turn.")
    shown: list[Record] = Field([], description="The records in that turn's prompt.")
    near_misses: list[NearMiss] = Field([], description="What did not fit in that turn's context.")
    rejections: list[RejectedClaim] = Field([], description="The message's rejected claims.")


def get_record(repository: RecordRepository, id: str) -> Record:
    return cast(Record, repository.get_one(BaseRecord, id))


def count_records(repository: RecordRepository) -> dict[str, int]:
    return {kind: repository.count_records(kind) for kind in RECORD_TYPES}


def explain_record(repository: RecordRepository, id: str, *, thread: str | None = None) -> Why:
    """Return the provenance of the record `id`. If `thread` is set, `id` is a message's id."""
    record = get_record(repository, id if thread is None else derive_passage_id(thread, id))
    if isinstance(record, Fact):
        message = next(iter(repository.get(Passage, record.source_ids)), None)
        return Why(record=record, message=message, replaced=repository.get(Fact, record.replaced))
    if not isinstance(record, Passage | Episode | RejectedClaim):
        return Why(record=record)
    first_passage_id = derive_passage_id(record.thread, record.message_id)
    dependents = repository.find_dependents(BaseRecord, [first_passage_id])
    episodes = (r for r in (record, *dependents) if isinstance(r, Episode))
    episode = next(episodes, None)
    request_id = episode.message_id if episode else record.message_id
    turns = repository.find_by_thread(TurnRecord, [record.thread])
    return Why(
        record=record,
        episode=episode,
        shown=cast(list[Record], repository.get(BaseRecord, episode.shown) if episode else []),
        near_misses=[
            m for turn in turns if turn.message_id == request_id for m in turn.near_misses
        ],
        rejections=[r for r in dependents if isinstance(r, RejectedClaim)],
    )
