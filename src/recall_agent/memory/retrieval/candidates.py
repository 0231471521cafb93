"""The scope of a retrieval, its candidates, and its result types."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import chain
from typing import Literal

from pydantic import BaseModel, Field

from recall_agent.memory.records import (
    FACT_PARTITIONS,
    ensure_timezone,
    get_current_time,
    normalize_name,
)
from recall_agent.memory.records.base import PARTITION_FIELD, Partition
from recall_agent.memory.records.diagnostics import NearMiss
from recall_agent.memory.records.facts import ALL_FACT_PARTITIONS, EVENT, ITEM_TIME_FIELD
from recall_agent.memory.repository.reader import build_validity_filter
from recall_agent.storage.protocol import Condition, Payload, Range, match_any

Kind = Literal["message", "fact", "episode", "bookmark", "document"]

# Records in any other partition are never retrieved.
PARTITIONS_BY_KIND: dict[str, tuple[str, ...]] = {
    "bookmark": (Partition.THREAD_SUMMARY,),
    "episode": (Partition.EPISODE,),
    "fact": ALL_FACT_PARTITIONS,
    "message": (Partition.MESSAGE, Partition.UNTRUSTED_MESSAGE),
    "document": (Partition.DOCUMENT,),
}
STANDOUT_MARGIN = 0.1
IS_RETRIEVABLE = match_any(PARTITION_FIELD, *chain(*PARTITIONS_BY_KIND.values()))


class Item(BaseModel):
    id: str
    kind: Kind
    text: str = Field(description="The item's line in the context.")
    at: datetime
    score: float
    message_ids: list[str] = []
    signals: dict[str, float] = Field({}, description="The components that sum to `score`.")
    space: str | None = Field(None, description="The source space, or null for the user's memory.")
    from_outside: bool = Field(False, description="Whether `text` is untrusted content.")
    fact_ids: list[str] = Field([], description="For a computed total, the events that it counts.")


class Recall(BaseModel):
    text: str = Field("", description="The context for the model; empty if nothing matches.")
    items: list[Item] = []
    more: int = Field(0, description="Omitted results: facts in a recall, any kind in a search.")
    more_messages: int = Field(0, description="The matching messages that a recall omitted.")
    near_misses: list[NearMiss] = Field([], description="The best results that did not fit.")
    profile: str = ""
    profile_items: list[Item] = []
    prompt: str = Field("", description="`profile` and `text`, after the rules that explain them.")
    knows_user: bool = Field(False, description="Whether any record not in `skip` is stored.")


@dataclass(frozen=True)
class RetrievalScope:
    kinds: Collection[Kind] | None = None
    entity: str | None = None
    type: str | None = None
    tag: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    thread: str | None = None
    skip: Collection[str] = ()
    """The ids of the thread's messages that are already in the prompt."""
    is_first_turn: bool = False
    is_explicit_search: bool = False
    """An explicit search also ranks events and procedures, and thread summaries by their terms."""
    with_history: bool = False
    as_of: datetime | None = None

    @cached_property
    def selected_kinds(self) -> list[str]:
        """The kinds to search. Only facts have entities and a type; episodes also have tags."""
        kinds = ["episode", "fact"] if self.tag is not None else list(PARTITIONS_BY_KIND)
        if self.entity or self.type is not None or self.with_history or self.as_of:
            kinds = ["fact"]
        return [kind for kind in kinds if not self.kinds or kind in self.kinds]

    def build_filter(self, kind: str) -> list[Condition]:
        conditions: list[Condition] = [match_any(PARTITION_FIELD, *self.get_partitions(kind))]
        if kind == "fact" and self.as_of:
            # A fact with `since` is valid before its statement, so the caller checks the start.
            conditions.append(Range("until", self.as_of.timestamp()))
        elif kind == "fact" and not self.with_history:
            conditions = build_validity_filter(get_current_time(), self.get_partitions(kind))
        return [*conditions, *self.filters]

    def get_partitions(self, kind: str) -> Sequence[str]:
        is_ranked_apart = kind == "fact" and not self.is_explicit_search
        return FACT_PARTITIONS if is_ranked_apart else PARTITIONS_BY_KIND[kind]

    @cached_property
    def filters(self) -> list[Condition]:
        filters: list[Condition] = []
        field = ITEM_TIME_FIELD if self.type == EVENT else "time"
        if self.since:
            filters.append(Range(field, above=ensure_timezone(self.since).timestamp() - 0.001))
        if self.until:
            filters.append(Range(field, up_to=ensure_timezone(self.until).timestamp()))
        if self.entity:
            filters.append(match_any("entities", normalize_name(self.entity)))
        if self.type is not None:
            filters.append(match_any("type", self.type))
        if self.tag is not None:
            filters.append(match_any("tags", self.tag))
        return filters

    def is_in_prompt(self, payload: Payload) -> bool:
        return payload.get("message_id") in self.skip and self.thread in (None, payload["thread"])


@dataclass(slots=True)
class Candidate:
    """A record that may be shown. Its `payload` is shared with caches, so never mutate it."""

    id: str
    payload: Payload
    space: str | None = None
    score: float = 0.0
    signal_names: Sequence[str] = ()
    signal_values: Sequence[float] = ()
    match_score: float = 0.0
    """The dense plus sparse score of its own text, before other signals."""
    terms: frozenset[str] = frozenset()
    length_penalty: float = 0.0
    """Subtracted from `score` for packing, as a long line displaces several short ones."""
    notes: tuple[str, ...] = ()
    line: str = ""
    """Computed text, which replaces the record's own."""
    fact_ids: Sequence[str] = ()
    """The events that a computed total counts."""

    @property
    def record_key(self) -> tuple[str | None, str]:
        return self.space, self.id

    def add_signal(self, name: str, value: float) -> Candidate:
        """Add `value` to the score, under a `name` that this candidate does not have yet."""
        if value:
            self.signal_names = (*self.signal_names, name)
            self.signal_values = (*self.signal_values, value)
            self.score += value
        return self

    @property
    def signals(self) -> dict[str, float]:
        return {n: v for n, v in zip(self.signal_names, self.signal_values, strict=True) if v}

    @property
    def kind(self) -> Kind:
        kind: Kind = self.payload["kind"]
        return kind

    @property
    def time(self) -> float:
        time: float = self.payload["time"]
        return time

    @property
    def at(self) -> datetime:
        return datetime.fromisoformat(self.payload["at"])

    @property
    def is_untrusted(self) -> bool:
        """Whether the text is untrusted content. In a space, only operator facts are trusted."""
        payload = self.payload
        if self.kind == "fact":
            return bool(payload.get("adopted") or payload.get("author"))
        return bool(payload.get("from_tool") or self.space or self.kind == "document")


def sort_by_score(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Sort by descending score. The later record wins a tie."""
    return sorted(candidates, key=lambda c: (c.score, c.payload["time"], c.id), reverse=True)


def select_standouts(candidates: Iterable[Candidate], max_count: int) -> list[Candidate]:
    """Return all of up to `max_count` candidates. Of more, return those well above the rest."""
    ranked = sort_by_score(candidates)
    if len(ranked) <= max_count:
        return ranked
    return [c for c in ranked if c.score > ranked[max_count].score + STANDOUT_MARGIN]


def sort_for_packing(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(
        candidates,
        key=lambda c: (c.score - c.length_penalty, c.payload["time"], c.id),
        reverse=True,
    )
