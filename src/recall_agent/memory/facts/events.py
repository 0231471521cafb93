"""Stores events, and computes exact counts and totals over a series of them."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime, timedelta
from decimal import MAX_PREC, Decimal, localcontext
from functools import cache
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from recall_agent.errors import InputError
from recall_agent.memory.facts.entity_resolution import resolve_entity
from recall_agent.memory.facts.normalization import build_fact
from recall_agent.memory.facts.operations import add_fact
from recall_agent.memory.facts.periods import Period, localize_time
from recall_agent.memory.facts.versions import reconcile_pending
from recall_agent.memory.records import USER, Fact, normalize_name
from recall_agent.memory.records.facts import (
    EVENT,
    EventAttributes,
    format_quantity,
    list_key_prefixes,
    normalize_key,
    strip_plural,
)
from recall_agent.memory.repository import RecordRepository
from recall_agent.text.formatting import format_count

GroupBy = Literal["day", "week", "month", "key"]

_GROUP_NAMES: dict[str | None, Callable[[date, str], str | None]] = {
    None: lambda day, key: None,
    "day": lambda day, key: day.isoformat(),
    "week": lambda day, key: (day - timedelta(day.weekday())).isoformat(),
    "month": lambda day, key: day.isoformat()[:7],
    "key": lambda day, key: key,
}


class EventBatch(NamedTuple):
    """The events of one day, in the user's zone, that have the same attributes."""

    day: date
    attributes: EventAttributes
    ids: list[str]
    quantities: list[Decimal]


class EventAggregate(BaseModel):
    """The figures for the events of one group, entity and unit."""

    group: str | None = Field(description="A day, a week's Monday, a month, a key, or null.")
    entity: str
    unit: str = Field(description="Empty for events with no quantity or no unit.")
    count: int
    total: Decimal | None = Field(description="Null if no event has a quantity.")
    minimum: Decimal | None
    maximum: Decimal | None
    first_date: date
    last_date: date
    fact_ids: list[str] = Field(description="The events that were counted, in order of date.")
    undated_count: int = Field(description="Counted events that are dated by their statement.")
    unconfirmed_ids: list[str] = Field(description="Hedged events, which are in no figure.")
    from_outside: bool = Field(description="Whether any event came from untrusted content.")


class EventAggregates(list[EventAggregate]):
    """A list of aggregates that also says whether it can be incomplete."""

    pending_count: int = 0
    """The number of message passages that facts have not been extracted from yet."""


def add_event(
    repository: RecordRepository, /, key: str, value: str, *, entity: str = USER, **fields: Any
) -> Fact:
    event = build_fact(repository, entity, key, value, type=EVENT, **fields)
    return add_fact(repository, event, "set directly")


def aggregate_events(
    repository: RecordRepository,
    key: str | None,
    period: Period,
    group_by: GroupBy | None,
    entity: str | None = None,
) -> EventAggregates:
    """Aggregate every event of the series `key` in `period`. With no `key`, list the series."""
    if not key and group_by not in (None, "key"):
        raise InputError(f"group_by={group_by!r} needs a key: different series cannot be added.")
    batches = load_events(repository, key, period)
    if entity:
        name = normalize_name(resolve_entity(repository, entity))
        batches = [batch for batch in batches if normalize_name(batch.attributes.entity) == name]
    aggregates = EventAggregates(group_events(batches, group_by if key else "key"))
    aggregates.pending_count = repository.count_unprocessed_passages()
    return aggregates


def load_events(repository: RecordRepository, key: str | None, period: Period) -> list[EventBatch]:
    """Return the events in `period` whose key starts with the words of `key`, oldest first."""
    if key and not normalize_key(key):
        raise InputError("key must have a letter or a digit.")
    reconcile_pending(repository)
    series = list_key_prefixes(normalize_key(key))[-1] if key else None
    parse_attributes = cache(lambda text: EventAttributes(*json.loads(text)))
    is_bounded, time_zone = bool(period.since or period.until), period.time_zone
    batches: dict[tuple[int, str], EventBatch] = {}
    for row in repository.find_event_rows(series, *period.timestamp_bounds):
        time_text, id, quantity, attributes_text = row.split("\t")
        attributes = parse_attributes(attributes_text)
        time = localize_time(datetime.fromisoformat(time_text), attributes.all_day, time_zone)
        if is_bounded and not period.contains(time, attributes.all_day):
            continue
        if not (batch := batches.get(batch_key := (time.toordinal(), attributes_text))):
            batch = batches[batch_key] = EventBatch(time.date(), attributes, [], [])
        batch.ids.append(id)
        if quantity:
            batch.quantities.append(Decimal(quantity))
    return sorted(batches.values(), key=lambda batch: batch.day)


def group_events(batches: Iterable[EventBatch], group_by: GroupBy | None) -> list[EventAggregate]:
    """Return one aggregate for each group, entity and unit, in that order."""
    get_group_name = _GROUP_NAMES[group_by]
    fold_entity, fold_unit = cache(normalize_name), cache(_fold_unit)
    groups: dict[tuple[str | None, str, str], list[EventBatch]] = defaultdict(list)
    for batch in batches:
        attributes = batch.attributes
        name = get_group_name(batch.day, attributes.key)
        groups[name, fold_entity(attributes.entity), fold_unit(attributes.unit)].append(batch)
    return [_build_aggregate(key[0], groups[key]) for key in sorted(groups)]


def format_aggregate(aggregate: EventAggregate, label: str) -> str:
    """Format `aggregate` as one line that starts with `label`."""
    figures = [format_count("event", aggregate.count)]
    if aggregate.total is not None:
        figures.append(f"total {format_quantity(aggregate.total, aggregate.unit)}")
    if aggregate.minimum != aggregate.maximum:
        figures.append(f"each {aggregate.minimum:f} to {aggregate.maximum:f}")
    dates = dict.fromkeys(map(str, (aggregate.first_date, aggregate.last_date)))
    if [*dates] != [aggregate.group]:
        figures.append(" to ".join(dates))
    if aggregate.unconfirmed_ids:
        figures.append(f"{len(aggregate.unconfirmed_ids):,} unconfirmed left out")
    owner = "" if aggregate.entity == USER else f" of {aggregate.entity}"
    return f"{label}{owner}: {', '.join(figures)}"


def _fold_unit(unit: str) -> str:
    """Fold "Steps" and "step", or "eur" and "EUR", but not symbols such as "mW" and "MW"."""
    is_word = len(unit) > 2 and (unit.isupper() or unit.istitle())
    return strip_plural(unit.casefold() if is_word else unit)


def _build_aggregate(group: str | None, batches: Sequence[EventBatch]) -> EventAggregate:
    counted = [batch for batch in batches if batch.attributes.confirmed]
    ids = [id for batch in counted for id in batch.ids]
    quantities = [quantity for batch in counted for quantity in batch.quantities]
    with localcontext(prec=MAX_PREC):
        total = sum(quantities, Decimal(0)) if quantities else None
    return EventAggregate(
        group=group,
        entity=batches[0].attributes.entity,
        unit=batches[0].attributes.unit,
        count=len(ids),
        total=total,
        minimum=min(quantities, default=None),
        maximum=max(quantities, default=None),
        first_date=(counted or batches)[0].day,
        last_date=(counted or batches)[-1].day,
        fact_ids=ids,
        undated_count=sum(len(batch.ids) for batch in counted if not batch.attributes.is_dated),
        unconfirmed_ids=[id for b in batches if not b.attributes.confirmed for id in b.ids],
        from_outside=any(batch.attributes.is_untrusted for batch in batches),
    )
