"""The state and the context that memory adds to a graph."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_type_hints
from zoneinfo import ZoneInfo

from langchain_core.messages import AnyMessage
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel
from langgraph.graph import MessagesState, add_messages
from pydantic import BaseModel, ConfigDict, Field, field_validator
from typing_extensions import TypedDict

from recall_agent.langgraph_compat import get_messages_delta_reducer
from recall_agent.threads.metadata import PlanStep

Update = dict[str, Any]

MAX_SPACES = 20


def _replace_plan(old: list[PlanStep], new: list[PlanStep]) -> list[PlanStep]:
    """Keep `new`. Without a reducer, two updates of the plan in one step would be an error."""
    return new


class _MessagesChannel(DeltaChannel[list[AnyMessage]]):
    """A `DeltaChannel` that can stand in for the `messages` channel of `MessagesState`."""

    def __eq__(self, other: object) -> bool:
        """Equal that channel too, or `StateGraph` rejects a node annotated with `MessagesState`."""
        if isinstance(other, BinaryOperatorAggregate):
            return other.operator is add_messages
        return super().__eq__(other)

    @property
    def UpdateType(self) -> Any:
        """The type in the server's state schema. `DeltaChannel` drops the item type."""
        return list[AnyMessage]


class _DeltaMessagesState(MessagesState):
    # A checkpoint stores its step's writes, not the whole list, which would grow quadratically.
    messages: Annotated[list[AnyMessage], _MessagesChannel(get_messages_delta_reducer())]


class MemoryState(_DeltaMessagesState, total=False):
    """The base class of a graph's state. Only memory's own steps write these fields."""

    # Kept from turn to turn. The messages' metadata has these too, for a parent that drops them.
    user_id: str
    thread_id: str
    incognito: bool
    summary: str
    plan: Annotated[list[PlanStep], _replace_plan]
    saw_tool_output: bool
    """Whether the thread holds untrusted content, or the turn was shown some."""
    tombstones_seen: int
    unstored: dict[str, str]
    """Only in threads of release 0.2: the time of each pending message, by id."""

    # Reset in each turn.
    started_at: str
    memory_status: Literal["recalled", "nothing found", "unavailable", "off"]
    knows_user: bool
    memory_errors: list[str]
    failed_stages: list[str]
    """The stage of each of `memory_errors`, such as "Storing"."""
    profile: str
    recalled: str
    recall_ms: float
    shown_ids: list[str]
    untrusted_items: list[str]
    """The untrusted part of `recalled`, until the turn ends."""
    learned: list[str]
    rejected: list[str]
    lesson: str
    tokens: dict[str, int]
    prompt_budget: int
    """The token budget of the last prompt, which sets the page size of a tool result."""


def input_of(state: type[MemoryState]) -> Any:
    """Build a graph's input schema, so that a client cannot set memory's fields.

    Args:
        state: The graph's state class.

    Returns:
        A `TypedDict` of `messages` and the fields that `state` adds to `MemoryState`.
    """
    fields = get_type_hints(state, include_extras=True)
    memory_fields = MemoryState.__annotations__.keys() - {"messages"}
    own = {name: hint for name, hint in fields.items() if name not in memory_fields}
    return TypedDict("Input", own, total=False)  # type: ignore[operator]


class RunOptions(BaseModel):
    """The memory options of one run, and the base class of a graph's context."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    user_id: str | None = Field(
        None, description="Whose memory to use. Ignored with authentication."
    )
    spaces: list[str] = Field(
        [], max_length=MAX_SPACES, description="Shared memories to recall from, such as a team's."
    )
    write_spaces: list[str] | None = Field(
        None,
        description="The spaces that the user may add facts to. Unset: none, or as the token says.",
    )
    timezone: str = Field("UTC", description="The user's time zone, such as Europe/Lisbon.")
    memory_model: str | None = Field(None, description="The model that learns and summarizes.")
    recall_tokens: int = Field(
        1_000, ge=0, description="How much to recall a turn, up to RECALL_MAX_RECALL_TOKENS."
    )
    incognito: bool = Field(
        False, description="From now on, this thread neither reads nor writes memory."
    )
    learn_in_background: bool = Field(
        False, description="End the run without waiting for facts to be extracted."
    )

    @classmethod
    def of(cls, context: object, defaults: Mapping[str, Any] | None = None) -> Self:
        """Read the options from a run's context, which a parent graph may have defined.

        Args:
            context: A mapping or an object. Unless it is an instance of this class, only the
                fields of `RunOptions` are read, since others may mean something else.
            defaults: Values for the fields that `context` lacks.

        Returns:
            The validated options.
        """
        if isinstance(context, cls) and not defaults:
            return context

        def get_field(name: str) -> Any:
            return (
                context.get(name) if isinstance(context, Mapping) else getattr(context, name, None)
            )

        given = {
            name: value
            for name in RunOptions.model_fields
            if (value := get_field(name)) is not None
        }
        return cls(**{**(defaults or {}), **given})

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except KeyError, ValueError, OSError:
            raise ValueError("Not a time zone. Use a name such as Europe/Lisbon.") from None
        return name
