"""Cursor pagination over the records of one kind, newest first."""

import uuid
from collections.abc import Sequence

from recall_agent.errors import InputError
from recall_agent.memory.records import MAX_TIMESTAMP, RECORD_TYPES, Page, parse_record
from recall_agent.memory.repository.queries import RecordReader
from recall_agent.storage.protocol import (
    PAGE_SIZE,
    Filter,
    Query,
    Range,
    ScoredPoint,
    match_any,
    scan_points,
)

# Half the resolution of `to_sort_time`, in seconds.
_TIME_TOLERANCE = 0.0005


def list_page(
    repository: RecordReader, kind: str, cursor: str | None = None, limit: int = 50
) -> Page:
    """Return up to `limit` records of `kind`, starting at `cursor`.

    A cursor is `time` or `time_id_position`. The id and position locate the next record among those
    with the same timestamp.
    """
    if kind not in RECORD_TYPES:
        raise InputError(f"kind must be one of {', '.join(RECORD_TYPES)}.")
    if not 1 <= limit <= PAGE_SIZE:
        raise InputError(f"limit must be from 1 to {PAGE_SIZE}, got {limit}.")
    kind_condition = match_any("kind", kind)
    time, start_id, position = _parse_cursor(cursor)
    if not start_id:
        conditions: Filter = [kind_condition, Range("time", up_to=time + _TIME_TOLERANCE)]
        [points] = repository.collection.query([Query(conditions, limit + 1, order_by="time")])
        if kind == "document":
            points.sort(key=lambda point: (-point.payload["time"], _get_document_order(point)))
        if len(points) <= limit:
            return _build_page(points, None)
        time = points[-1].payload["time"]
        if newer := [p for p in points if p.payload["time"] > time + _TIME_TOLERANCE]:
            return _build_page(newer, f"{time:.3f}")
    # More than a page of records share this time.
    conditions = [kind_condition, Range("time", time - _TIME_TOLERANCE, time + _TIME_TOLERANCE)]
    if kind == "document":
        points = _load_document_points(repository, conditions, position, start_id or "", limit)
        start_id = None
    else:
        points, start_id = repository.collection.scroll(conditions, start_id)
    if len(points) > limit:
        position, start_id = _get_document_order(points[limit])
    next_cursor = f"{time:.3f}_{start_id}_{position}" if start_id else f"{time - 0.001:.3f}"
    return _build_page(points[:limit], next_cursor)


def _load_document_points(
    repository: RecordReader, conditions: Filter, position: int, id: str, limit: int
) -> list[ScoredPoint]:
    """Return the passages from (`position`, `id`) on: more than `limit`, or all that remain."""
    for last_position in (position + 2 * limit, None):
        position_range = Range("position", position - 1, last_position)
        scanned = scan_points(repository.collection, [*conditions, position_range])
        points = [point for point in scanned if _get_document_order(point) >= (position, id)]
        if len(points) > limit:
            break
    return sorted(points, key=_get_document_order)


def _get_document_order(point: ScoredPoint) -> tuple[int, str]:
    return point.payload.get("position", 0), point.id


def _parse_cursor(cursor: str | None) -> tuple[float, str | None, int]:
    time, _, offset = (cursor or str(MAX_TIMESTAMP)).partition("_")
    start_id, _, position = offset.partition("_")
    try:
        id = str(uuid.UUID(start_id)) if start_id else None
        return round(float(time) * 1000) / 1000, id, round(float(position or 0))
    except ValueError, OverflowError:
        raise InputError("Invalid cursor: pass the `next` value of a previous page.") from None


def _build_page(points: Sequence[ScoredPoint], next_cursor: str | None) -> Page:
    return Page(records=[parse_record(point.payload) for point in points], next=next_cursor)
