"""Caches decoded payloads, since decoding one takes longer than finding it.

Each write increments a point's version, and a search returns only the points that exist. So an
entry is never stale. `clear` is called whenever a shard is closed, after which another process may
change it and versions may restart.
"""

import sys
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import qdrant_edge as edge

from recall_agent.storage.protocol import Payload, ScoredPoint

# About 15 MB, for all users together.
PAYLOAD_CACHE_SIZE = 8_192

# The key is the shard, the point's id and its version.
_cache: OrderedDict[tuple[edge.EdgeShard, int, int], tuple[str, Payload]] = OrderedDict()


def load_payloads(shard: edge.EdgeShard, points: Sequence[edge.ScoredPoint]) -> list[ScoredPoint]:
    """Return `points` with their payloads. These are shared, so callers must not mutate them."""
    ids: list[Any] = [point.id for point in points]
    keys = [(shard, id.int, point.version) for id, point in zip(ids, points, strict=True)]
    entries: list[Any] = list(map(_cache.get, keys))
    if missing := {keys[n][1]: n for n, entry in enumerate(entries) if not entry}:
        records: list[Any] = shard.retrieve([ids[n] for n in missing.values()], True, False)
        for record in records:
            id = record.id
            index = missing[id.int]
            entries[index] = _cache[keys[index]] = str(id), _intern_keys(record.payload or {})
        with suppress(KeyError):  # Another thread cleared the cache.
            while len(_cache) > PAYLOAD_CACHE_SIZE:
                _cache.popitem(last=False)
    return [
        ScoredPoint(id, payload, point.score)
        for (id, payload), point in zip(entries, points, strict=True)
    ]


def _intern_keys(payload: Payload) -> Payload:
    """Share the keys between payloads, so that a lookup compares pointers instead of text."""
    return dict(zip(map(sys.intern, payload), payload.values(), strict=True))


def clear() -> None:
    _cache.clear()
