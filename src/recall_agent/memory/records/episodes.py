"""The episode and thread summary records."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from recall_agent.memory.records.base import (
    PARTITION_FIELD,
    BaseRecord,
    Id,
    LongText,
    Partition,
    ShortText,
    Time,
    derive_id,
    replace_surrogates,
)
from recall_agent.memory.records.diagnostics import NearMiss
from recall_agent.memory.records.passages import derive_passage_id

MIN_TASK_LENGTH = 20


class Step(BaseModel):
    """One tool call."""

    tool: ShortText
    arguments: LongText = ""
    ok: bool = True
    error: LongText = ""
    result: LongText = Field("", description="The start of the result, if the tool is trusted.")


class Episode(BaseRecord):
    """The task, tool calls and outcome of one turn."""

    REDACTED_FIELDS = ("task", "steps", "outcome", "feedback", "lesson")

    kind: Literal["episode"] = "episode"
    thread: ShortText
    message_id: ShortText = Field(description="The user message that set the task.")
    reply_id: ShortText | None = None
    task: LongText
    steps: list[Step] = []
    outcome: LongText = Field("", description="The text of the agent's reply.")
    success: bool | None = None
    gave_up: bool = Field(False, description="A limit or an error ended the turn with no reply.")
    feedback: LongText = ""
    lesson: LongText = ""
    seconds: float = 0.0
    tags: list[ShortText] = []
    shown: list[Id] = Field([], description="The ids of the records in the turn's prompt.")
    from_tool: bool = Field(False, description="All but `task` may hold untrusted content.")
    hidden: bool = Field(False, description="Its request or its reply is hidden.")

    @property
    def source_ids(self) -> list[str]:
        return [derive_passage_id(self.thread, id) for id in (self.message_id, self.reply_id) if id]

    @property
    def is_retrievable(self) -> bool:
        # Feedback on a very short task, such as a greeting, does not make it retrievable.
        is_rated_task = self.success is not None and len(self.task) >= MIN_TASK_LENGTH
        return bool(self.steps or self.lesson or is_rated_task or self.gave_up)

    @property
    def is_untrusted(self) -> bool:
        return self.from_tool

    def build_index_fields(self) -> dict[str, Any]:
        partition = Partition.EPISODE if self.is_retrievable else Partition.TRIVIAL_EPISODE
        return {
            PARTITION_FIELD: Partition.HIDDEN if self.hidden else partition,
            "status": format_success_status(self.success),
            "sources": self.source_ids,
        }

    def search_text(self) -> str:
        steps = (f"{step.arguments} {step.error} {step.result}" for step in self.steps)
        texts = (self.task, *steps, self.outcome, self.feedback, self.lesson)
        return "\n".join(texts) if self.is_retrievable else ""

    def get_embedding_text(self) -> str:
        return self.task if self.is_retrievable else ""


def derive_episode_id(thread: str, message_id: str) -> str:
    return derive_id("episode", thread, message_id)


def format_success_status(success: bool | None) -> str:
    return {True: "succeeded", False: "failed", None: "unknown"}[success]


class Bookmark(BaseRecord):
    """A thread's summary and unfinished steps, for resuming it in another thread."""

    REDACTED_FIELDS = ("summary", "request", "unfinished")

    kind: Literal["bookmark"] = "bookmark"
    thread: ShortText
    summary: Annotated[str, BeforeValidator(replace_surrogates)] = ""
    request: LongText = ""
    unfinished: list[LongText] = []
    from_tool: bool = Field(False, description="It may hold untrusted content.")
    planned_in: list[ShortText] = Field([], description="The requests whose turns wrote its steps.")
    cleared_at: Time | None = Field(None, description="When a deletion last purged text from it.")

    @property
    def written_at(self) -> datetime:
        return self.cleared_at or self.at

    @property
    def is_untrusted(self) -> bool:
        return self.from_tool

    def build_index_fields(self) -> dict[str, Any]:
        return {PARTITION_FIELD: Partition.THREAD_SUMMARY}

    def search_text(self) -> str:
        return "\n".join((self.summary, self.request, *self.unfinished))

    def get_embedding_text(self) -> str:
        return ""


def derive_bookmark_id(thread: str) -> str:
    return derive_id("bookmark", thread)


class TurnRecord(BaseRecord):
    """The ids of the records that a turn was shown, from spaces too. It has no content.

    A deletion follows these links to the replies that may repeat a deleted value.
    """

    HAS_CONTENT = False

    kind: Literal["turn"] = "turn"
    thread: ShortText
    message_id: ShortText
    shown: list[Id] = []
    near_misses: list[NearMiss] = []


def derive_turn_id(thread: str, message_id: str, shown_ids: list[str]) -> str:
    return derive_id("turn", thread, message_id, shown_ids)
