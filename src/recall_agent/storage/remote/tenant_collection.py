"""Tenant isolation: one memory's view of the collection that all memories share."""

import hashlib
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace

from qdrant_client.http import models

from recall_agent.errors import UnknownVectorError
from recall_agent.storage.protocol import (
    SPARSE_VECTOR_NAME,
    Filter,
    IsEmpty,
    Point,
    Query,
    ScoredPoint,
    VectorSpace,
    match_any,
    scan_points,
)
from recall_agent.storage.remote.collection import KEYWORD_INDEX, RemoteCollection
from recall_agent.storage.remote.connection import CollectionNotFoundError

# Payload fields for a point's tenant and its client-side id.
TENANT_FIELD, ORIGINAL_ID_FIELD = "_tenant", "_id"
# The first eight digits of the client-side id. Server ids are hashed, so a prefix scan fails.
SHORT_ID_FIELD = "_short_id"
# The reserved tenant that has one point for each other tenant.
TENANT_DIRECTORY = "roster"


@dataclass(frozen=True)
class TenantCollection(RemoteCollection):
    tenant: str

    INDEXES = {
        TENANT_FIELD: models.KeywordIndexParams(
            type=models.KeywordIndexType.KEYWORD, is_tenant=True
        ),
        SHORT_ID_FIELD: KEYWORD_INDEX,
        **RemoteCollection.INDEXES,
    }
    # A search never crosses tenants, so build one HNSW graph per tenant and no global graph.
    CREATE_OPTIONS = {"hnsw_config": models.HnswConfigDiff(m=0, payload_m=16)}

    def prepare(self, space: VectorSpace) -> None:
        super().prepare(space)
        replace(self, tenant=TENANT_DIRECTORY).upsert([Point(self.tenant, {})])

    def drop_vectors(self, space: str) -> None:
        delete = models.DeleteVectors(filter=self._build_filter([]), vector=[space])
        with suppress(CollectionNotFoundError, UnknownVectorError):
            self._apply_updates([models.DeleteVectorsOperation(delete_vectors=delete)])

    def find_ids_by_prefix(self, prefix: str) -> list[str]:
        # Release 0.2.0 stored no short ids, so all of its points are scanned.
        candidates = match_any(SHORT_ID_FIELD, prefix), IsEmpty(SHORT_ID_FIELD)
        points = (point for condition in candidates for point in scan_points(self, [condition]))
        return [point.id for point in points if point.id.startswith(prefix)]

    def drop(self) -> None:
        self._delete_matching([])
        replace(self, tenant=TENANT_DIRECTORY).delete([self.tenant])

    def _to_server_id(self, id: str) -> str:
        """Hash `id` with the tenant, so that no id can collide with another tenant's point."""
        return str(uuid.UUID(bytes=hashlib.sha256(f"{self.tenant}/{id}".encode()).digest()[:16]))

    def _to_server_point(self, point: Point) -> models.PointStruct:
        tenant_fields = {
            TENANT_FIELD: self.tenant,
            ORIGINAL_ID_FIELD: point.id,
            SHORT_ID_FIELD: point.id[:8],
        }
        return super()._to_server_point(replace(point, payload=point.payload | tenant_fields))

    def _to_scored_point(
        self, point: models.Record | models.ScoredPoint, score: float = 0.0
    ) -> ScoredPoint:
        payload = point.payload or {}
        payload.pop(TENANT_FIELD, None)
        payload.pop(SHORT_ID_FIELD, None)
        return ScoredPoint(payload.pop(ORIGINAL_ID_FIELD), payload, score)

    def _build_query_request(self, query: Query) -> models.QueryRequest:
        request = super()._build_query_request(query)
        request.with_payload = query.with_payload or [ORIGINAL_ID_FIELD]
        if request.using == SPARSE_VECTOR_NAME:
            # Servers before 1.19 ignore this, and compute IDF over all tenants.
            corpus = models.IdfCorpusParams(corpus=self._build_filter([]))
            request.params = models.SearchParams(idf=corpus)
        return request

    def _build_filter(self, conditions: Filter) -> models.Filter:
        filter = super()._build_filter(conditions)
        assert isinstance(filter.must, list)
        match = models.MatchValue(value=self.tenant)
        filter.must.append(models.FieldCondition(key=TENANT_FIELD, match=match))
        return filter
