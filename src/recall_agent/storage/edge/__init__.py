"""The `Collection` protocol on Qdrant Edge, with one shard per user in the data directory."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import qdrant_edge as edge
from qdrant_edge import UpdateOperation

from recall_agent.errors import StorageError, UnknownVectorError
from recall_agent.storage.edge.directory import DataDirectory
from recall_agent.storage.edge.payload_cache import load_payloads
from recall_agent.storage.edge.shard import Shard
from recall_agent.storage.protocol import (
    HEADER_ID,
    PAGE_SIZE,
    SPARSE_VECTOR_NAME,
    Collection,
    Condition,
    DenseVector,
    Filter,
    HasId,
    IsEmpty,
    NoneOf,
    Payload,
    Point,
    Query,
    Range,
    ScoredPoint,
    SparseVector,
    VectorSpace,
    load_all_facets,
)


class EdgeBackend(DataDirectory):
    def get_collection(self, key: str) -> EdgeCollection:
        return EdgeCollection(self, key)


@dataclass(frozen=True)
class EdgeCollection(Collection):
    directory: DataDirectory
    key: str

    def prepare(self, space: VectorSpace) -> None:
        with self.directory.open_shard(self.key, create=True) as shard:
            assert shard
            shard.add_vector_space(space)

    def upsert(self, points: Sequence[Point]) -> None:
        with self.directory.open_shard(self.key) as shard:
            if not shard:
                raise StorageError("This user's memory was erased during the write.")
            shard.validate_vectors([point.dense for point in points if point.dense])
            shard.update(UpdateOperation.upsert_points([_to_edge_point(point) for point in points]))
            if any(point.id == HEADER_ID for point in points):
                shard.write_owner()
            # The maintenance thread also adds indexes, but a busy writer can starve it.
            while shard.add_next_index():
                pass

    def patch(self, changes: Mapping[str, Payload]) -> None:
        with self.directory.open_shard(self.key) as shard:
            if shard:
                for id, payload in changes.items():
                    id_filter = _build_filter([HasId([id])])
                    shard.update(UpdateOperation.set_payload_by_filter(id_filter, payload))

    def set_vectors(self, vectors: Mapping[str, DenseVector]) -> None:
        with self.directory.open_shard(self.key) as shard:
            if shard:
                shard.validate_vectors(list(vectors.values()))
                shard.abort_compaction()
                points = [
                    edge.PointVectors(point.id, dict([vectors[point.id]]))
                    for point in self.get(list(vectors))
                ]
                shard.update(UpdateOperation.update_vectors(points))

    def drop_vectors(self, space: str) -> None:
        with self.directory.open_shard(self.key) as shard:
            if shard:
                shard.drop_vector_space(space)

    def delete(self, ids: Sequence[str], *, compact: bool = True) -> None:
        with self.directory.open_shard(self.key) as shard:
            if shard and compact:
                is_watched = self.directory.watchdog.start()
                shard.delete_points(ids)
                if not is_watched:
                    shard.compact_if_small()
            elif shard:
                shard.update(UpdateOperation.delete_points(list(ids)))

    def get(self, ids: Sequence[str]) -> list[ScoredPoint]:
        with self.directory.open_shard(self.key) as shard:
            records = shard.live.retrieve(list(ids), True, False) if shard else []
        return [ScoredPoint(str(record.id), record.payload or {}) for record in records]

    def query(self, queries: Sequence[Query]) -> list[list[ScoredPoint]]:
        with self.directory.open_shard(self.key) as shard:
            return _run_queries(shard, queries) if shard else [[] for _ in queries]

    def scroll(self, conditions: Filter, start: str | None) -> tuple[list[ScoredPoint], str | None]:
        request = edge.ScrollRequest(start, PAGE_SIZE, _build_filter(conditions), with_payload=True)
        with self.directory.open_shard(self.key) as shard:
            records, next_id = shard.live.scroll(request) if shard else ([], None)
        points = [ScoredPoint(str(record.id), record.payload or {}) for record in records]
        return points, None if next_id is None else str(next_id)

    def count(self, conditions: Filter) -> int:
        with self.directory.open_shard(self.key) as shard:
            request = edge.CountRequest(filter=_build_filter(conditions))
            return shard.live.count(request) if shard else 0

    def list_field_values(self, field: str) -> set[str] | None:
        with self.directory.open_shard(self.key) as shard:
            if not shard or field not in shard.indexed_fields:
                return None
            facets = shard.live.facet(edge.FacetRequest(field, PAGE_SIZE))
        return {str(facet.value) for facet in facets.hits}

    def find_keywords(self, field: str, conditions: Filter) -> list[str]:
        with self.directory.open_shard(self.key) as shard:
            if not shard or field not in shard.indexed_fields:
                return super().find_keywords(field, conditions)
            request = partial(edge.FacetRequest, field, filter=_build_filter(conditions))
            return load_all_facets(
                lambda limit: shard.live.facet(request(limit)).hits, shard.point_count
            )

    def drop(self) -> None:
        self.directory.erase(self.key)


def _to_edge_point(point: Point) -> edge.Point:
    vectors: dict[str, edge.NamedVector] = dict([point.dense]) if point.dense else {}
    if point.sparse:
        vectors[SPARSE_VECTOR_NAME] = _to_edge_sparse_vector(point.sparse)
    return edge.Point(point.id, vectors, point.payload)


def _to_edge_sparse_vector(weights: SparseVector) -> edge.SparseVector:
    # Lists of different lengths would corrupt the shard; one mapping rules that out.
    return edge.SparseVector(list(weights), list(weights.values()))


def _run_queries(shard: Shard, queries: Sequence[Query]) -> list[list[ScoredPoint]]:
    searches = [query for query in queries if query.vector is not None]
    for query in searches:
        if isinstance(query.vector, DenseVector) and query.vector.name not in shard.vector_sizes:
            raise UnknownVectorError("This memory has no vectors from the current embedder.")
    batch = edge.QueryBatchRequest([_build_query_request(query) for query in searches])
    results = iter(shard.live.query_batch(batch) if searches else [])
    # Only a vector search returns the version that the payload cache needs.
    return [
        _list_points(shard, query)
        if query.vector is None
        else load_payloads(shard.live, next(results))
        for query in queries
    ]


def _list_points(shard: Shard, query: Query) -> list[ScoredPoint]:
    """Run a `query` that has no vector."""
    points: Sequence[edge.Record | edge.ScoredPoint]
    match query:
        case Query(filter=[HasId([id])], order_by=None, offset=0, limit=1):
            points = shard.live.retrieve([id], True, False)
        case Query(order_by=str(field)) if field not in shard.indexed_fields:
            # Edge needs an index for `order_by`. Only a small shard lacks one, so sort in Python.
            has_field = [*query.filter, Range(field, -sys.float_info.max)]
            matches = _list_points(shard, Query(has_field, shard.point_count + 1))
            matches.sort(key=lambda point: point.payload[field], reverse=True)
            return matches[query.offset :][: query.limit]
        case _:
            points = shard.live.query(_build_query_request(query))
    return [ScoredPoint(str(point.id), point.payload or {}) for point in points]


def _build_query_request(query: Query) -> edge.QueryRequest:
    order: edge.Query | edge.OrderBy | None = None
    if isinstance(query.vector, DenseVector):
        order = edge.Query.Nearest(query.vector.values, query.vector.name)
    elif query.vector is not None:
        order = edge.Query.Nearest(_to_edge_sparse_vector(query.vector), SPARSE_VECTOR_NAME)
    elif query.order_by:
        order = edge.OrderBy(query.order_by, edge.Direction.Desc)
    filter = _build_filter(query.filter) if query.filter else None
    with_payload = query.with_payload and query.vector is None
    return edge.QueryRequest(
        query.limit, query.offset, order, filter=filter, with_payload=with_payload
    )


def _build_filter(conditions: Filter) -> edge.Filter:
    return edge.Filter(
        must=[_build_condition(c) for c in conditions if not isinstance(c, NoneOf)],
        must_not=[_build_condition(c) for c in conditions if isinstance(c, NoneOf)],
    )


def _build_condition(
    condition: Condition,
) -> edge.FieldCondition | edge.HasIdCondition | edge.IsEmptyCondition:
    if isinstance(condition, IsEmpty):
        return edge.IsEmptyCondition(condition.field)
    if isinstance(condition, HasId):
        return edge.HasIdCondition(set(condition.ids))
    if isinstance(condition, Range):
        bounds = edge.RangeFloat(gt=condition.above, lte=condition.up_to)
        return edge.FieldCondition(condition.field, range=bounds)
    field, values = condition
    # `MatchAny` deduplicates all matches even for one value, so `MatchValue` is faster.
    match = edge.MatchValue(values[0]) if len(values) == 1 else edge.MatchAny(list(values))
    return edge.FieldCondition(field, match=match)
