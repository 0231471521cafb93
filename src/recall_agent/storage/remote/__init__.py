"""The Qdrant server backend, with one collection per memory or one shared collection."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

from recall_agent.storage.protocol import (
    HEADER_ID,
    Owner,
    Point,
    ScoredPoint,
    match_any,
    parse_owner,
    scan_points,
)
from recall_agent.storage.remote.collection import (
    RemoteCollection,
    count_majority,
    describe_collection_overflow,
)
from recall_agent.storage.remote.connection import CollectionExistsError, Connection
from recall_agent.storage.remote.tenant_collection import (
    SHORT_ID_FIELD,
    TENANT_DIRECTORY,
    TenantCollection,
)

# Stored name: the suffix of the collection of erasure times.
ERASURES_SUFFIX = ".erased"


class RemoteBackend(Connection):
    @property
    def is_shared(self) -> bool:
        return self.settings.qdrant_layout == "shared"

    def get_collection(self, key: str) -> RemoteCollection:
        prefix = self.settings.qdrant_prefix
        if self.is_shared:
            return TenantCollection(self, prefix, tenant=key)
        return RemoteCollection(self, f"{prefix}-{key}")

    def list_keys(self, prefix: str = "") -> list[str]:
        if self.is_shared:
            conditions = [match_any(SHORT_ID_FIELD, prefix)] if prefix else []
            tenants = scan_points(self.get_collection(TENANT_DIRECTORY), conditions)
            return sorted(tenant.id for tenant in tenants)
        stem = f"{self.settings.qdrant_prefix}-"
        names = self.list_collection_names()
        return sorted(name.removeprefix(stem) for name in names if name.startswith(stem + prefix))

    def list_owners(self, key_prefix: str = "") -> list[Owner]:
        headers: Iterable[ScoredPoint]
        if self.is_shared and not key_prefix:
            all_tenants = RemoteCollection(self, self.settings.qdrant_prefix)
            headers = scan_points(all_tenants, [match_any("kind", "header")])
        else:
            collections = map(self.get_collection, self.list_keys(key_prefix))
            headers = chain.from_iterable(collection.get([HEADER_ID]) for collection in collections)
        return [parse_owner(header.payload) for header in headers]

    def record_erasure_time(self, key: str, time: float) -> None:
        with suppress(CollectionExistsError):
            replicas = self.settings.qdrant_replicas
            self.call(
                self.client.create_collection,
                self._erasures.name,
                replication_factor=replicas,
                write_consistency_factor=count_majority(replicas),
            )
        self._erasures.upsert([Point(key, {"time": time})])

    def get_erasure_time(self, key: str) -> float | None:
        return next((point.payload["time"] for point in self._erasures.get([key])), None)

    def check(self) -> str:
        warning = describe_collection_overflow(self)
        return f"Qdrant at {self.address}, {self.settings.qdrant_layout} layout{warning}"

    @property
    def _erasures(self) -> RemoteCollection:
        return RemoteCollection(self, self.settings.qdrant_prefix + ERASURES_SUFFIX)
