"""Ids for a whole series of events in a deletion. A thread keeps them, so they hold no key.

An id names one event, and how many words of that event's key make up the series.
"""

from collections.abc import Iterable, Sequence

from recall_agent.memory.records import Fact
from recall_agent.memory.records.facts import list_key_prefixes
from recall_agent.memory.repository import RecordRepository

SERIES_SEPARATOR = "/"
MAX_SERIES = 12


def list_series_ids(facts: Iterable[Fact]) -> list[str]:
    """Return the ids of the series that the trusted events among `facts` are in."""
    ids: dict[str, str] = {}
    for event in (fact for fact in facts if fact.is_event and not fact.is_untrusted):
        for word_count, series in enumerate(list_key_prefixes(event.key), 1):
            ids.setdefault(series, f"{event.id}{SERIES_SEPARATOR}{word_count}")
    return [*ids.values()][:MAX_SERIES]


def resolve_series_ids(repository: RecordRepository, ids: Sequence[str]) -> dict[str, str]:
    """Map each of `ids` to its series, unless its event has been deleted."""
    parts = {id: id.split(SERIES_SEPARATOR) for id in ids}
    keys = {e.id: e.key for e in repository.get(Fact, (event_id for event_id, _ in parts.values()))}
    return {
        id: list_key_prefixes(keys[event_id])[: int(word_count)][-1]
        for id, (event_id, word_count) in parts.items()
        if event_id in keys
    }
