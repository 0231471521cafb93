"""The routes for events and commitments."""

from typing import Literal
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Field

from recall_agent.memory.facts.events import EventAggregate, GroupBy
from recall_agent.memory.facts.periods import DateOrTime
from recall_agent.memory.records import USER, Fact, LongText, ShortText
from recall_agent.memory.records.facts import CommitmentStatus, Quantity
from recall_agent.server.identity import CurrentPrincipal, OwnedMemory, ReadableMemory
from recall_agent.server.routes import RequestBody, create_router

router = create_router()


class EventRequest(RequestBody):
    key: ShortText = Field(description="The series, general to specific: `expense_food_coffee`.")
    value: LongText
    quantity: Quantity | None = Field(None, description="A string keeps every digit.")
    unit: str = ""
    occurred_at: DateOrTime | None = None
    entity: ShortText = USER


class AggregateResponse(BaseModel):
    aggregates: list[EventAggregate]
    pending_count: int = Field(description="Messages whose events have not been extracted yet.")


class CommitmentRequest(RequestBody):
    value: LongText
    due_at: DateOrTime | None = None
    key: ShortText = "task"
    is_appointment: bool = Field(False, description="It expires instead of becoming overdue.")


class CloseRequest(RequestBody):
    status: CommitmentStatus = "done"


@router.post("/events", status_code=201)
async def add_event(user: OwnedMemory, event: EventRequest) -> Fact:
    """Store one occurrence. Every request adds an event, even an equal one."""
    return await user.add_event(**event.model_dump())


@router.get("/events/aggregate")
async def aggregate_events(
    user: ReadableMemory,
    key: str | None = None,
    since: DateOrTime | None = None,
    until: DateOrTime | None = None,
    group_by: GroupBy | None = None,
    entity: str | None = None,
    time_zone: ZoneInfo | None = None,
) -> AggregateResponse:
    """Count and sum every event whose key starts with `key`. Without `key`, list the series."""
    aggregates = await user.aggregate_events(
        key, since=since, until=until, group_by=group_by, entity=entity, time_zone=time_zone
    )
    return AggregateResponse(aggregates=aggregates, pending_count=aggregates.pending_count)


@router.post("/commitments", status_code=201)
async def add_commitment(user: OwnedMemory, commitment: CommitmentRequest) -> Fact:
    """Store an open commitment."""
    return await user.add_commitment(**commitment.model_dump())


@router.get("/commitments")
async def list_commitments(
    user: ReadableMemory,
    status: Literal[CommitmentStatus, "all"] = "open",
    due_before: DateOrTime | None = None,
) -> list[Fact]:
    """List commitments, earliest due first."""
    return await user.list_commitments(None if status == "all" else status, due_before=due_before)


@router.get("/commitments/due")
async def list_due_commitments(
    principal: CurrentPrincipal, before: DateOrTime
) -> dict[str, list[Fact]]:
    """List all users' due commitments by user id. With authentication, only the caller's."""
    if not principal.access.is_auth_enabled:
        return await principal.memory.list_due_commitments(before)
    due = await principal.user.list_commitments(due_before=before)
    return {principal.user.id: due} if due else {}


@router.post("/commitments/{id}/close")
async def close_commitment(user: OwnedMemory, id: str, body: CloseRequest | None = None) -> Fact:
    """Mark a commitment as done or cancelled. The status `open` reopens it."""
    return await user.close_commitment(id, (body or CloseRequest()).status)
