"""The named queries for events and commitments."""

from recall_agent.memory.records import Fact, get_current_time
from recall_agent.memory.records.base import PARTITION_FIELD, POSITION_KEY_FIELD
from recall_agent.memory.records.facts import (
    ALL_FACT_PARTITIONS,
    COMMITMENT,
    EVENT,
    ITEM_TIME_FIELD,
    MAX_TIMESTAMP,
    derive_exact_key,
)
from recall_agent.memory.repository.reader import IS_EVENT, BaseReader, build_validity_filter
from recall_agent.storage.protocol import Condition, NoneOf, Query, Range, match_any
from recall_agent.text.analyzer import build_query_vector

SERIES_SAMPLE_SIZE = 32


class ItemReader(BaseReader):
    def find_items_by_key(self, key: str) -> list[Fact]:
        """Return every version of the events and commitments that have exactly this key."""
        return self._find_by_field(Fact, POSITION_KEY_FIELD, [derive_exact_key(key)])

    def find_event_rows(self, series: str | None, start: float, end: float) -> list[str]:
        """Return the sorted rows of the events in `series`, or in all, between two timestamps."""
        conditions = [*_build_event_filter(), Range(ITEM_TIME_FIELD, start, end)]
        if series:
            conditions.insert(0, match_any(POSITION_KEY_FIELD, series))
        keywords = self.collection.find_keywords(POSITION_KEY_FIELD, conditions)
        return sorted(keyword for keyword in keywords if "\t" in keyword)

    def find_events_by_series(self, series: str) -> list[Fact]:
        """Return every version of the events whose key starts with the words of `series`."""
        return self._find_by_field(Fact, POSITION_KEY_FIELD, [series], match_any("type", EVENT))

    def count_events(self, series: str) -> int:
        return self.collection.count(
            [match_any(POSITION_KEY_FIELD, series), *_build_event_filter()]
        )

    def list_series_keys(self, limit: int) -> list[str]:
        """Return up to `limit` keys of events, most recently used first."""
        keys: dict[str, None] = {}
        # Each query excludes the series found so far, so the cost is independent of their length.
        for _ in range(limit):
            known = [NoneOf(POSITION_KEY_FIELD, [*map(derive_exact_key, keys)])] if keys else []
            query = Query([*_build_event_filter(), *known], SERIES_SAMPLE_SIZE, order_by="time")
            [points] = self.query([query])
            keys |= dict.fromkeys(point.payload["key"] for point in points)
            if len(points) < SERIES_SAMPLE_SIZE or len(keys) >= limit:
                break
        return [*keys][:limit]

    def find_open_commitments(self, due_before: float = MAX_TIMESTAMP) -> list[Fact]:
        """Return the open commitments due by that timestamp. The default includes undated ones."""
        return list(self._scan(Fact, *build_open_commitment_filter(due_before)))

    def find_latest_items(self, type: str, limit: int) -> list[Fact]:
        """Return the last stated events or commitments that no version replaced, newest first.

        Past appointments are among them, since a user can still cancel or move one.
        """
        conditions = [match_any("type", type), match_any(PARTITION_FIELD, *ALL_FACT_PARTITIONS)]
        items = self._search(Fact, Query(conditions, 2 * limit, order_by="time"))
        return [item for item in items if item.valid_until in (None, item.expires_at)][:limit]

    def search_events(self, text: str, limit: int) -> list[Fact]:
        """Return the current events that share most terms with `text`."""
        vector = build_query_vector(text)
        return self._search(Fact, Query(_build_event_filter(), limit, vector)) if vector else []


def _build_event_filter() -> list[Condition]:
    unended = Range("until", get_current_time().timestamp())
    return [IS_EVENT, unended]


def build_open_commitment_filter(due_before: float = MAX_TIMESTAMP) -> list[Condition]:
    is_due = Range(ITEM_TIME_FIELD, up_to=due_before)
    return [match_any("type", COMMITMENT), is_due, *build_validity_filter(get_current_time())]
