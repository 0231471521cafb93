"""The `Collection` protocol on a Qdrant server, with one collection per memory."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, cast

from qdrant_client.http import models

from recall_agent.errors import UnknownVectorError
from recall_agent.storage.process_local import ProcessLocal
from recall_agent.storage.protocol import (
    KEYWORD_FIELDS,
    NUMBER_FIELDS,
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
from recall_agent.storage.remote.connection import (
    CollectionExistsError,
    CollectionNotFoundError,
    Connection,
    MissingIndexError,
    ReplicaUnavailableError,
    split_requests,
)

logger = logging.getLogger(__name__)

# A server slows down at a few hundred collections, and Qdrant Cloud stops at 1,000.
COLLECTION_WARNING_COUNT = 200
KEYWORD_INDEX = models.KeywordIndexParams(type=models.KeywordIndexType.KEYWORD, enable_hnsw=False)
NUMBER_INDEX = models.FloatIndexParams(type=models.FloatIndexType.FLOAT, enable_hnsw=False)

# The server serializes collection changes, so a burst of new users would time out there.
_creation_semaphore = ProcessLocal(lambda: threading.Semaphore(2))


@dataclass(frozen=True)
class RemoteCollection(Collection):
    server: Connection
    name: str

    INDEXES: ClassVar[dict[str, models.PayloadSchemaParams]] = {
        **dict.fromkeys(KEYWORD_FIELDS, KEYWORD_INDEX),
        **dict.fromkeys(NUMBER_FIELDS, NUMBER_INDEX),
    }
    # Each segment costs the server 140 memory maps, and Linux allows 65,530 by default.
    CREATE_OPTIONS: ClassVar[dict[str, Any]] = {
        "optimizers_config": models.OptimizersConfigDiff(default_segment_number=1)
    }

    def prepare(self, space: VectorSpace) -> None:
        try:
            info = self._ensure_indexes()
        except CollectionNotFoundError:
            with _creation_semaphore.get():
                self.create(space)
                info = self._ensure_indexes()
        if space.name not in dict(info.config.params.vectors or {}):
            dense = models.DenseVectorConfig(size=space.size, distance=models.Distance.COSINE)
            config = models.DenseVectorNameConfig(dense=dense)
            self._call(self.server.client.create_vector_name, space.name, config)

    def create(self, space: VectorSpace) -> None:
        settings = self.server.settings
        with suppress(CollectionExistsError):
            self._call(
                self.server.client.create_collection,
                {space.name: models.VectorParams(size=space.size, distance=models.Distance.COSINE)},
                {SPARSE_VECTOR_NAME: models.SparseVectorParams(modifier=models.Modifier.IDF)},
                shard_number=settings.qdrant_shards,
                replication_factor=settings.qdrant_replicas,
                write_consistency_factor=count_majority(settings.qdrant_replicas),
                # With a node down, the response blocks although the collection is already usable.
                timeout=settings.qdrant_timeout // 2 or 1,
                **self.CREATE_OPTIONS,
            )
        if warning := describe_collection_overflow(self.server):
            logger.warning("Qdrant at %s%s", self.server.address, warning)

    def upsert(self, points: Sequence[Point]) -> None:
        for batch in split_requests(points):
            structs = [self._to_server_point(point) for point in batch]
            self._apply_updates([models.UpsertOperation(upsert=models.PointsList(points=structs))])

    def patch(self, changes: Mapping[str, Payload]) -> None:
        with suppress(CollectionNotFoundError):
            for batch in split_requests(list(changes.items())):
                patches = (
                    models.SetPayload(payload=payload, filter=self._build_filter([HasId([id])]))
                    for id, payload in batch
                )
                self._apply_updates([models.SetPayloadOperation(set_payload=p) for p in patches])

    def set_vectors(self, vectors: Mapping[str, DenseVector]) -> None:
        existing = [(point.id, vectors[point.id]) for point in self.get(list(vectors))]
        for batch in split_requests(existing):
            points = [
                models.PointVectors(id=self._to_server_id(id), vector=dict([v])) for id, v in batch
            ]
            update = models.UpdateVectors(points=points)
            self._apply_updates([models.UpdateVectorsOperation(update_vectors=update)])

    def drop_vectors(self, space: str) -> None:
        with suppress(CollectionNotFoundError, UnknownVectorError):
            self._call(self.server.client.delete_vector_name, space)

    def delete(self, ids: Sequence[str], *, compact: bool = True) -> None:
        for batch in split_requests(ids):
            self._delete_matching([HasId(batch)])

    def get(self, ids: Sequence[str]) -> list[ScoredPoint]:
        server_ids = [self._to_server_id(id) for id in ids]
        records = self._read(self.server.client.retrieve, [], server_ids)
        return [self._to_scored_point(record) for record in records]

    def query(self, queries: Sequence[Query]) -> list[list[ScoredPoint]]:
        if not self._is_replicated:
            return self._query_replica(queries)
        # Replicas break ties differently, and a consistent read drops the points that they rank
        # differently. So one replica ranks, and a majority read confirms each point and returns its
        # payload.
        rankings = self._query_replica([replace(query, with_payload=False) for query in queries])
        ids = {point.id for points in rankings for point in points}
        payloads = {point.id: point.payload for point in self.get([*ids])} if ids else {}
        return [
            [point._replace(payload=payloads[point.id]) for point in points if point.id in payloads]
            for points in rankings
        ]

    def scroll(self, conditions: Filter, start: str | None) -> tuple[list[ScoredPoint], str | None]:
        # Fetch one extra point: its client-side id is the cursor of the next page.
        records, _ = self._read(
            self.server.client.scroll,
            ([], None),
            self._build_filter(conditions),
            PAGE_SIZE + 1,
            offset=start and self._to_server_id(start),
        )
        points = [self._to_scored_point(record) for record in records]
        return points[:PAGE_SIZE], points[-1].id if len(points) > PAGE_SIZE else None

    def count(self, conditions: Filter) -> int:
        # `QdrantClient.count` takes no `consistency`.
        count_points = self.server.client.http.points_api.count_points
        request = models.CountRequest(filter=self._build_filter(conditions), exact=True)
        response = self._read(count_points, None, count_request=request)
        return response.result.count if response and response.result else 0

    def list_field_values(self, field: str) -> None:
        return None

    def find_keywords(self, field: str, conditions: Filter) -> list[str]:
        def load_facets(limit: int) -> list[models.FacetValueHit]:
            facet, filter = self.server.client.facet, self._build_filter(conditions)
            return self._read(facet, models.FacetResponse(hits=[]), field, filter, limit).hits

        return load_all_facets(load_facets, self.count(conditions))

    def drop(self) -> None:
        self._call(self.server.client.delete_collection)

    def _call[T](self, request: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        try:
            return self.server.call(request, self.name, *args, **kwargs)
        except MissingIndexError:
            # The process that created the collection is still indexing it, or was killed.
            self._ensure_indexes()
            return self.server.call(request, self.name, *args, **kwargs)

    @property
    def _is_replicated(self) -> bool:
        return self.server.settings.qdrant_replicas > 1

    def _query_replica(self, queries: Sequence[Query]) -> list[list[ScoredPoint]]:
        requests = [self._build_query_request(query) for query in queries]
        try:
            responses = self._call(self.server.client.query_batch_points, requests)
        except CollectionNotFoundError:
            return [[] for _ in queries]
        return [
            [self._to_scored_point(point, point.score) for point in response.points]
            for response in responses
        ]

    def _read[T](self, request: Callable[..., T], default: Any, *args: Any, **kwargs: Any) -> T:
        """Return the result of a consistent read, or `default` if the collection is missing."""
        read = partial(self._call, request, *args, **kwargs)
        with suppress(CollectionNotFoundError):
            if not self._is_replicated:
                return read()
            # `MAJORITY` needs every replica to respond. `QUORUM` needs only most of them, but
            # omits a point while a write to it is in flight.
            with suppress(ReplicaUnavailableError):
                return read(consistency=models.ReadConsistencyType.MAJORITY)
            return read(consistency=models.ReadConsistencyType.QUORUM)
        return cast(T, default)

    def _apply_updates(self, operations: Sequence[models.UpdateOperation]) -> None:
        self._ensure_majority_writes()
        # Write through one leader, so that all replicas apply concurrent writes in the same order.
        ordering = models.WriteOrdering.MEDIUM
        self._call(self.server.client.batch_update_points, operations, ordering=ordering)

    def _ensure_majority_writes(self) -> None:
        """Raise the write consistency of an existing collection, once in each process."""
        if not self._is_replicated or self.name in self.server.majority_write_collections:
            return
        params = self._call(self.server.client.get_collection).config.params
        majority = count_majority(params.replication_factor or 1)
        if (params.write_consistency_factor or 1) < majority:
            change = models.CollectionParamsDiff(write_consistency_factor=majority)
            self._call(self.server.client.update_collection, collection_params=change)
        self.server.majority_write_collections.add(self.name)

    def _delete_matching(self, conditions: Filter) -> None:
        selector = models.FilterSelector(filter=self._build_filter(conditions))
        with suppress(CollectionNotFoundError):
            self._apply_updates([models.DeleteOperation(delete=selector)])

    def _ensure_indexes(self) -> models.CollectionInfo:
        """Create the missing payload indexes, and return the collection's info."""
        info = self._call(self.server.client.get_collection)
        for field, schema in self.INDEXES.items():
            if field not in info.payload_schema:
                self._call(self.server.client.create_payload_index, field, schema)
        return info

    def _to_server_id(self, id: str) -> str:
        return id

    def _to_server_point(self, point: Point) -> models.PointStruct:
        vectors: dict[str, Any] = dict([point.dense]) if point.dense else {}
        if point.sparse:
            vectors[SPARSE_VECTOR_NAME] = _to_sparse_vector(point.sparse)
        return models.PointStruct(
            id=self._to_server_id(point.id), vector=vectors, payload=point.payload
        )

    def _to_scored_point(
        self, point: models.Record | models.ScoredPoint, score: float = 0.0
    ) -> ScoredPoint:
        return ScoredPoint(str(point.id), point.payload or {}, score)

    def _build_query_request(self, query: Query) -> models.QueryRequest:
        request = models.QueryRequest(
            filter=self._build_filter(query.filter),
            limit=query.limit,
            offset=query.offset,
            with_payload=query.with_payload,
        )
        if isinstance(query.vector, DenseVector):
            request.using, request.query = query.vector
        elif query.vector is not None:
            request.using, request.query = SPARSE_VECTOR_NAME, _to_sparse_vector(query.vector)
        elif query.order_by:
            order = models.OrderBy(key=query.order_by, direction=models.Direction.DESC)
            request.query = models.OrderByQuery(order_by=order)
        return request

    def _build_filter(self, conditions: Filter) -> models.Filter:
        return models.Filter(
            must=[self._build_condition(c) for c in conditions if not isinstance(c, NoneOf)],
            must_not=[self._build_condition(c) for c in conditions if isinstance(c, NoneOf)],
        )

    def _build_condition(self, condition: Condition) -> models.Condition:
        if isinstance(condition, HasId):
            return models.HasIdCondition(has_id=[self._to_server_id(id) for id in condition.ids])
        if isinstance(condition, IsEmpty):
            return models.IsEmptyCondition(is_empty=models.PayloadField(key=condition.field))
        if isinstance(condition, Range):
            bounds = models.Range(gt=condition.above, lte=condition.up_to)
            return models.FieldCondition(key=condition.field, range=bounds)
        match = models.MatchAny(any=list(condition.values))
        return models.FieldCondition(key=condition.field, match=match)


def count_majority(replica_count: int) -> int:
    return replica_count // 2 + 1


def describe_collection_overflow(server: Connection) -> str:
    """Return a warning suffix if `server` has `COLLECTION_WARNING_COUNT` collections, else ""."""
    count = len(server.list_collection_names())
    if server.settings.qdrant_layout == "shared" or count < COLLECTION_WARNING_COUNT:
        return ""
    return (
        f" holds {count} collections, and Qdrant Cloud stops at 1,000. "
        "Move to RECALL_QDRANT_LAYOUT=shared; see docs/deployment.md."
    )


def _to_sparse_vector(weights: SparseVector) -> models.SparseVector:
    return models.SparseVector(indices=list(weights), values=list(weights.values()))
