"""A user's or a space's memory over HTTP. Each route calls `UserMemory`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Depends, Query, Request
from fastapi.dependencies.models import Dependant
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from recall_agent.client.access import SpaceMember
from recall_agent.client.jobs import extract_messages
from recall_agent.client.user_memory import UserMemory
from recall_agent.errors import InputError, ModelError, SettingsError
from recall_agent.memory.documents import DocumentInfo
from recall_agent.memory.extraction.acceptance import ExtractionResult
from recall_agent.memory.facts.graph import Graph
from recall_agent.memory.facts.periods import DateOrTime
from recall_agent.memory.listing import Why
from recall_agent.memory.records import (
    RECORD_TYPES,
    USER,
    Episode,
    Fact,
    Fraction,
    LongText,
    Message,
    Page,
    Record,
    ShortText,
    Time,
    derive_passage_id,
    derive_tombstone_id,
    extract_text,
    get_current_time,
)
from recall_agent.memory.records.facts import Quantity
from recall_agent.memory.retrieval.candidates import Recall
from recall_agent.memory.retrieval.citations import Answer
from recall_agent.server.identity import (
    Caller,
    CurrentPrincipal,
    OwnedMemory,
    ReadableMemory,
    WritableMemory,
)

# A fork's routes take the caller from here.
__all__ = ["Caller", "router"]

MAX_BODY_BYTES = 100_000
MAX_PAGE_SIZE = 200
SYSTEM_ROLES = ("system", "developer")


Limit = Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)]


class IncomingMessage(BaseModel):
    """A message in the usual chat format. Other fields, such as `tool_calls`, are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    role: Literal["user", "assistant", "tool", "system", "developer"]
    content: Annotated[str | None, BeforeValidator(extract_text)]
    id: ShortText | None = Field(None, description="Makes resending the message idempotent.")
    thread: ShortText | None = None
    name: ShortText | None = None
    at: Time | None = None
    from_tool: bool = Field(False, description="Its role is `user`, but no person wrote it.")

    def to_message(self, thread: str | None, origin: str) -> Message:
        """Convert to a `Message`. Assistant text is untrusted, since its inputs are unknown."""
        is_untrusted = self.from_tool or self.role != "user"
        fields: dict[str, Any] = {
            "id": self.id,
            "name": self.name,
            "at": self.at,
            "thread": self.thread or thread,
        }
        return Message(
            **{name: value for name, value in fields.items() if value is not None},
            role="user" if self.role == "user" else "assistant",
            content=self.content or "",
            from_tool=is_untrusted,
            origins=[(self.role == "tool" and self.name) or origin] if is_untrusted else [],
        )


class IngestResult(BaseModel):
    added: int = Field(description="The number of new messages.")
    skipped: int = Field(0, description="The number of system messages, which are not stored.")
    tombstoned: int = Field(0, description="The number not stored because their id was forgotten.")
    facts: list[Fact] = []
    rejected: int = Field(0, description="The number of claims that failed grounding.")
    learning_error: str | None = Field(None, description="A later call retries the extraction.")


async def ingest_messages(
    user: UserMemory,
    incoming: list[IncomingMessage],
    thread: str | None,
    origin: str,
    *,
    learn: bool,
) -> IngestResult:
    """Store `incoming` except system messages and, if `learn`, extract facts from them."""
    messages = [m.to_message(thread, origin) for m in incoming if m.role not in SYSTEM_ROLES]
    user = user.with_start_time(get_current_time())
    added_count, result, failure = await user.add_messages(messages), ExtractionResult(), None
    tombstones = await user.load_records(
        [derive_tombstone_id(derive_passage_id(message.thread, message.id)) for message in messages]
    )
    try:
        async for batch_result in extract_messages(user, messages if learn else []):
            result += batch_result
    except (ModelError, SettingsError) as error:
        failure = str(error)
    return IngestResult(
        added=added_count,
        skipped=len(incoming) - len(messages),
        tombstoned=len(tombstones),
        facts=result.facts,
        rejected=len(result.rejected),
        learning_error=failure,
    )


async def reject_unknown_parameters(request: Request) -> None:
    """Reject unknown query parameters, so that a misplaced `dry_run` cannot cause a deletion."""
    declared = set(_iter_query_parameters(request.scope["route"].dependant))
    if unknown := request.query_params.keys() - declared:
        raise InputError(f"This route has no query parameter {min(unknown)[:80]!r}.")


def _iter_query_parameters(route: Dependant) -> Iterator[str]:
    yield from (field.alias for field in route.query_params)
    for dependency in route.dependencies:
        yield from _iter_query_parameters(dependency)


def create_router() -> APIRouter:
    return APIRouter(
        prefix="/memory",
        tags=["Memory"],
        dependencies=[Depends(reject_unknown_parameters)],
        max_body_size=MAX_BODY_BYTES,
    )


router = create_router()


class RequestBody(BaseModel):
    # A misspelt `dry_run` must not cause a deletion.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class RetrievalRequest(RequestBody):
    spaces: list[ShortText] = Field([], max_length=20, description="Search these as well.")
    time_zone: ZoneInfo | None = Field(None, description="The user's, such as Europe/Lisbon.")


class QuestionRequest(RetrievalRequest):
    question: LongText


class SearchRequest(RetrievalRequest):
    query: LongText
    max_tokens: int = Field(1_000, ge=1, description="Capped by RECALL_MAX_RECALL_TOKENS.")
    history: bool = Field(False, description="Search facts, including their past values.")
    as_of: Time | None = Field(None, description="Search the facts that were valid at this time.")


class MessagesRequest(RequestBody):
    messages: list[IncomingMessage]
    thread: ShortText = Field("default", description="For messages without a `thread`.")
    learn: bool = Field(True, description="Have the extraction model extract facts from them now.")


class CorrectionRequest(RequestBody):
    """Give `value`, or the fields of an event or a commitment that change."""

    value: LongText | None = None
    quantity: Quantity | None = None
    unit: str | None = None
    occurred_at: DateOrTime | None = None
    due_at: DateOrTime | None = None


class FactRequest(RequestBody):
    value: LongText
    entity: ShortText = USER
    key: ShortText
    type: ShortText = "fact"
    importance: Fraction = 0.5
    tags: list[ShortText] = Field([], max_length=20)
    many: bool = False
    value_type: str = Field("", max_length=100)
    at: Time | None = None
    expires_at: Time | None = None
    since: Time | None = Field(None, description="When it became true.")
    applies_to: LongText = Field("", description="The task that an instruction is for.")


class FeedbackRequest(RequestBody):
    success: bool | None = None
    text: LongText = ""


class ForgetRequest(RequestBody):
    """Give exactly one of `id`, `about`, `type`, `entity` and `thread`."""

    id: ShortText | None = None
    about: LongText | None = None
    type: ShortText | None = None
    entity: ShortText | None = None
    thread: ShortText | None = None
    dry_run: bool = False


class ForgetResponse(BaseModel):
    dry_run: bool
    counts: dict[str, int]
    records: list[Record] = Field(description=f"The first {MAX_PAGE_SIZE}.")
    skipped_threads: list[str] = Field(description="Threads that were not read or fully purged.")


class Overview(BaseModel):
    user: str = Field(description="The user's id, or the space's name.")
    counts: dict[str, int]
    profile: list[Fact] = Field(description=f"The {MAX_PAGE_SIZE} most important profile facts.")


@router.get("")
async def get_counts_and_profile(user: ReadableMemory) -> Overview:
    """Return the count of each kind of record, and the profile."""
    profile = await user.profile()
    return Overview(user=user.id, counts=await user.counts(), profile=profile[:MAX_PAGE_SIZE])


@router.get("/users")
async def list_users(
    principal: CurrentPrincipal, after: str = "", limit: Limit = MAX_PAGE_SIZE
) -> list[str]:
    """List user ids in ascending order. With authentication, only the caller's."""
    access = principal.access
    user_ids = [principal.user.id] if access.is_auth_enabled else await principal.memory.users()
    return [id for id in user_ids if id > after][:limit]


@router.get("/spaces")
async def list_spaces(
    principal: CurrentPrincipal, after: str = "", limit: Limit = MAX_PAGE_SIZE
) -> list[str]:
    """List space names in ascending order. With authentication, only those in the token."""
    access = principal.access
    names = access.claimed_spaces if access.is_auth_enabled else await principal.memory.spaces()
    return [name for name in names if name > after][:limit]


@router.delete("/space")
async def erase_space(space: OwnedMemory, confirm: str) -> dict[str, int]:
    """Delete all records of a space. `confirm` must equal its name."""
    if confirm != space.space:
        raise InputError("Nothing was erased: `space` and `confirm` must both name the space.")
    return await space.erase()


@router.get("/documents")
async def list_documents(
    user: ReadableMemory, after: str = "", limit: Limit = MAX_PAGE_SIZE
) -> list[DocumentInfo]:
    return [document for document in await user.documents() if document.name > after][:limit]


@router.delete("/documents")
async def forget_document(user: OwnedMemory, name: str) -> dict[str, int]:
    return (await user.forget_document(name)).counts


@router.get("/records")
async def list_records(
    user: ReadableMemory,
    kind: Literal[*RECORD_TYPES] = "fact",  # type: ignore[valid-type]
    cursor: str | None = None,
    limit: Limit = 50,
) -> Page:
    """List records newest first, including invalidated facts.

    Pass `next` as `cursor` until it is null.
    """
    return await user.page(kind, cursor, limit)


@router.post("/search")
async def search_memory(
    principal: CurrentPrincipal, user: ReadableMemory, body: SearchRequest
) -> Recall:
    """Return the context that the model would get for `query` in a new thread."""
    settings = user.memory.settings
    options: dict[str, Any] = {
        "max_tokens": min(body.max_tokens, settings.max_recall_tokens),
        "at": _get_local_time(body.time_zone),
        "spaces": [principal.get_readable_memory(name) for name in body.spaces],
    }
    if body.history or body.as_of:
        return await user.search(body.query, history=body.history, as_of=body.as_of, **options)
    return await user.recall(body.query, profile_tokens=settings.profile_tokens, **options)


@router.post("/answer")
async def answer_question(
    principal: CurrentPrincipal, user: ReadableMemory, body: QuestionRequest
) -> Answer:
    """Have the chat model answer from memory, with citations. It stores nothing."""
    spaces = [principal.get_readable_memory(name) for name in body.spaces]
    now = _get_local_time(body.time_zone)
    return await user.answer_question(body.question, at=now, spaces=spaces)


@router.get("/overview")
async def get_overview(
    user: ReadableMemory,
    max_tokens: Annotated[int, Query(ge=1)] = 1_000,
    time_zone: ZoneInfo | None = None,
) -> Recall:
    """Return the open commitments, the total of each series, and the most important facts."""
    max_tokens = min(max_tokens, user.memory.settings.max_recall_tokens)
    return await user.overview(max_tokens=max_tokens, at=_get_local_time(time_zone))


def _get_local_time(time_zone: ZoneInfo | None) -> datetime:
    return get_current_time().astimezone(time_zone or UTC)


@router.post("/messages")
async def add_messages(user: OwnedMemory, body: MessagesRequest) -> IngestResult:
    """Store messages, and extract facts from the user's. A model failure loses no message."""
    thread = body.thread if "thread" in body.model_fields_set else None
    return await ingest_messages(user, body.messages, thread, "another assistant", learn=body.learn)


@router.post("/facts", status_code=201)
async def add_fact(user: WritableMemory, fact: FactRequest) -> Fact:
    return await user.set_fact(
        fact.entity, **fact.model_dump(exclude={"entity"}, exclude_unset=True)
    )


@router.patch("/facts/{id}")
async def correct_fact(user: WritableMemory, id: str, correction: CorrectionRequest) -> Fact:
    """Replace a fact's value. The previous version stays in the history."""
    if not (changes := correction.model_dump(exclude_none=True)):
        raise InputError("Give `value`, `quantity`, `unit`, `occurred_at` or `due_at`.")
    if isinstance(user, SpaceMember) and changes.keys() != {"value"}:
        raise InputError("In a space, a member can correct only a fact's `value`.")
    return await user.correct(id, **changes)


@router.get("/history")
async def get_history(
    user: ReadableMemory, key: str, entity: str = USER, limit: Limit = 50
) -> list[Fact]:
    """Return the latest `limit` versions of a fact key, oldest first."""
    return (await user.history(entity, key))[-limit:]


@router.get("/why")
async def get_provenance(user: ReadableMemory, id: str, thread: str | None = None) -> Why:
    """Return a fact's source or a turn's retrieved records. With `thread`, `id` is a message id."""
    return await user.why(id, thread=thread)


@router.get("/graph")
async def get_knowledge_graph(
    user: ReadableMemory, entity: str = USER, depth: int = 2, limit: Limit = 50
) -> Graph:
    """Return the nearest `limit` entities, their relations and each one's latest `limit` facts."""
    graph = await user.neighbourhood(entity, depth)
    entities = {
        e.name: e.model_copy(update={"facts": e.facts[-limit:]}) for e in graph.entities[:limit]
    }
    relations = [r for r in graph.relations if r.source in entities and r.target in entities]
    return Graph(entities=list(entities.values()), relations=relations[-5 * limit :])


@router.post("/episodes/{id}/feedback")
async def add_feedback(user: OwnedMemory, id: str, body: FeedbackRequest) -> Episode:
    return await user.feedback(id, **body.model_dump())


@router.post("/forget")
async def forget(user: WritableMemory, body: ForgetRequest) -> ForgetResponse:
    """Delete the matching records permanently. Preview with `dry_run`."""
    result = await user.forget(**body.model_dump())
    return ForgetResponse(
        dry_run=body.dry_run,
        counts=result.counts,
        records=result.records[:MAX_PAGE_SIZE],
        skipped_threads=result.skipped_threads,
    )


@router.get("/export", response_class=StreamingResponse)
async def export(user: ReadableMemory) -> StreamingResponse:
    """Stream every record as JSON Lines, which `recall-agent import` reads."""
    await user.counts()  # Once the stream has begun, a failure can no longer set the status.
    lines = (f"{record.model_dump_json()}\n" async for record in user.export())
    return StreamingResponse(lines, media_type="application/jsonl")
