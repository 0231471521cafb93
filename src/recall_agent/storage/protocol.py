"""The storage interface that the embedded and server Qdrant backends implement.

It is synchronous: callers run each operation in one worker thread.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol
from uuid import UUID

from recall_agent.errors import StorageError

# Qdrant Cloud rejects a filter on an unindexed field, so filters use only these stored names.
KEYWORD_FIELDS = (
    "kind",
    "shelf",
    "status",
    "type",
    "tags",
    "thread",
    "place",
    "slot",
    "entities",
    "sources",
)
NUMBER_FIELDS = ("time", "until", "position", "importance")

SPARSE_VECTOR_NAME = "keywords"
PAGE_SIZE = 256
# The id of each collection's header point, which stores its owner and its embedder.
HEADER_ID = "9cb2a6c3-9128-7d83-997f-abb8a18bc3fc"

Payload = dict[str, Any]


SparseVector = dict[int, float]


class Owner(NamedTuple):
    kind: str
    """Either "user" or "space"."""
    name: str


def parse_owner(header: Payload) -> Owner:
    kind = "space" if "space" in header else "user"
    return Owner(kind, header[kind])


class VectorSpace(NamedTuple):
    """A named dense vector's name and size. Each embedder has its own, so none are mixed."""

    name: str
    size: int


class DenseVector(NamedTuple):
    name: str
    """The name of its `VectorSpace`."""
    values: list[float]


@dataclass(frozen=True, slots=True)
class Point:
    id: str
    payload: Payload
    dense: DenseVector | None = None
    sparse: SparseVector = field(default_factory=dict)


class ScoredPoint(NamedTuple):
    id: str
    payload: Payload
    score: float = 0.0


class OneOf(NamedTuple):
    field: str
    values: Sequence[str]


class NoneOf(NamedTuple):
    field: str
    values: Sequence[str]


class Range(NamedTuple):
    """The condition `above < value <= up_to`. A bound of None is open."""

    field: str
    above: float | None = None
    up_to: float | None = None


class HasId(NamedTuple):
    ids: Sequence[str]


class IsEmpty(NamedTuple):
    field: str


Condition = OneOf | NoneOf | Range | HasId | IsEmpty

Filter = Sequence[Condition]


def match_any(field: str, *values: str) -> OneOf:
    return OneOf(field, values)


@dataclass(frozen=True, slots=True)
class Query:
    """A search for points that match `filter`, ranked by `vector` or by descending `order_by`."""

    filter: Filter
    limit: int
    vector: DenseVector | SparseVector | None = None
    order_by: str | None = None
    offset: int = 0
    with_payload: bool = True
    """False lets a server omit payloads that the caller does not read."""


class Collection(Protocol):
    """One memory's points. Before `prepare`, reads return nothing and create nothing."""

    def prepare(self, space: VectorSpace) -> None:
        """Create the collection and the dense vector `space`, if either is missing."""

    def upsert(self, points: Sequence[Point]) -> None: ...

    def patch(self, changes: Mapping[str, Payload]) -> None:
        """Set payload fields by point id, in order. Missing points are skipped."""

    def set_vectors(self, vectors: Mapping[str, DenseVector]) -> None:
        """Set dense vectors by point id. Missing points are skipped."""

    def drop_vectors(self, space: str) -> None: ...

    def delete(self, ids: Sequence[str], *, compact: bool = True) -> None:
        """Delete points. With `compact`, an embedded shard removes their bytes in seconds."""

    def get(self, ids: Sequence[str]) -> list[ScoredPoint]: ...

    def query(self, queries: Sequence[Query]) -> list[list[ScoredPoint]]:
        """Run all `queries` in one round trip, and return the results of each."""

    def scroll(self, conditions: Filter, start: str | None) -> tuple[list[ScoredPoint], str | None]:
        """Return up to `PAGE_SIZE` points in a stable order, and the next page's `start`."""

    def find_ids_by_prefix(self, prefix: str) -> list[str]:
        """Return the ids that start with `prefix`, which is eight hexadecimal digits."""
        points, _ = self.scroll([], str(UUID(prefix.ljust(32, "0"))))
        return [point.id for point in points if point.id.startswith(prefix)]

    def count(self, conditions: Filter) -> int: ...

    def list_field_values(self, field: str) -> set[str] | None:
        """Return a superset of a low-cardinality `field`'s values, or None if that is costly."""

    def find_keywords(self, field: str, conditions: Filter) -> list[str]:
        """Return each distinct value of the list `field` among the points that match."""
        points = scan_points(self, conditions)
        return list({value for point in points for value in point.payload.get(field, ())})

    def drop(self) -> None: ...


class Backend(Protocol):
    def get_collection(self, key: str) -> Collection: ...

    def list_keys(self, prefix: str = "") -> list[str]:
        """Return the collection keys that start with `prefix`, which is empty or eight digits."""

    def list_owners(self, key_prefix: str = "") -> list[Owner]:
        """Return the owners of the collections whose keys start with `key_prefix`."""

    def record_erasure_time(self, key: str, time: float) -> None:
        """Record the `time` at which collection `key` was erased. The record outlives it."""

    def get_erasure_time(self, key: str) -> float | None: ...

    def check(self) -> str:
        """Return a description of the data's location. Raise `StorageError` if it is unusable."""

    def close(self) -> None: ...


def check_collections(backend: Backend) -> str:
    """Open every collection, and raise one `StorageError` for all that cannot be read."""
    keys, failures = backend.list_keys(), []
    for key in keys:
        try:
            backend.get_collection(key).get([HEADER_ID])
        except StorageError as error:
            failures.append(str(error))
    if failures:
        raise StorageError("\n".join(dict.fromkeys(failures)))
    return f"every memory opens ({len(keys):,})"


def load_all_facets(load_facets: Callable[[int], Sequence[Any]], point_count: int) -> list[str]:
    """Return all values of a facet request, which takes a limit and has no paging."""
    limit = 2 * point_count + PAGE_SIZE
    while len(hits := load_facets(limit)) == limit:
        limit *= 8
    # The index keeps the values of deleted points, with a count of 0.
    return [hit.value for hit in hits if hit.count]


def scan_points(collection: Collection, conditions: Filter) -> Iterator[ScoredPoint]:
    start = None
    while True:
        points, start = collection.scroll(conditions, start)
        yield from points
        if start is None:
            return
