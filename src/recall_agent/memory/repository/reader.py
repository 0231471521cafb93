"""Opens one memory's collection, and reads records of any type."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import batched
from typing import cast

from recall_agent.errors import NotFoundError, SettingsError, UnknownVectorError
from recall_agent.memory.records import (
    FACT_PARTITIONS,
    RECORD_TYPES,
    BaseRecord,
    Fact,
    Record,
    ensure_timezone,
    parse_record,
    replace_surrogates,
    validate_format,
)
from recall_agent.memory.records.base import PARTITION_FIELD, Partition
from recall_agent.memory.redaction import redact
from recall_agent.settings import SPACE_KEY_PREFIX, Settings, derive_space_key, derive_user_key
from recall_agent.storage.embedder import Embedder
from recall_agent.storage.protocol import (
    HEADER_ID,
    PAGE_SIZE,
    Backend,
    Collection,
    Condition,
    Filter,
    HasId,
    NoneOf,
    Payload,
    Query,
    Range,
    ScoredPoint,
    match_any,
    scan_points,
)
from recall_agent.text.analyzer import build_query_vector, derive_term_id

IS_EVENT = match_any(PARTITION_FIELD, Partition.EVENT)
NOT_EVENT = NoneOf(PARTITION_FIELD, [Partition.EVENT])


@dataclass(frozen=True)
class BaseReader:
    """Reads the records of one user or space. Every method blocks."""

    user_id: str
    backend: Callable[[], Backend]
    configured_embedder: Embedder
    settings: Settings
    space: str | None = None
    """The name of the space, which `user_id` repeats. None for a user."""

    @cached_property
    def key(self) -> str:
        return derive_user_key(self.user_id) if self.space is None else derive_space_key(self.space)

    @cached_property
    def collection(self) -> Collection:
        return self.backend().get_collection(self.key)

    @cached_property
    def embedder(self) -> Embedder:
        """The embedder of the stored vectors, which may omit prefixes until `reembed` runs."""
        unprefixed = self.configured_embedder.unprefixed
        if unprefixed and self.load_header().get("embedder") == unprefixed.name:
            return unprefixed
        return self.configured_embedder

    def get_erasure_time(self) -> float | None:
        return self.backend().get_erasure_time(self.key)

    def is_erased_since(self, time: datetime) -> bool:
        return (self.get_erasure_time() or 0) > time.timestamp()

    def sanitize_text(self, text: str) -> str:
        """Return `text` without lone surrogates, and redacted if `settings.redact` is set."""
        encodable: str = replace_surrogates(text)
        return redact(encodable) if self.settings.redact else str(encodable)

    def query(self, queries: Sequence[Query]) -> list[list[ScoredPoint]]:
        """Run `queries` in one round trip. Raise `SettingsError` if the stored embedder differs."""
        try:
            header, *results = self.collection.query([Query([HasId([HEADER_ID])], 1), *queries])
        except UnknownVectorError:
            header, results = self.collection.get([HEADER_ID]), [[] for _ in queries]
            if header and header[0].payload["embedder"] == self.embedder.name:
                raise
        for point in header:
            self._require_same_embedder(point.payload)
        return results

    def get[R: BaseRecord](self, kind: type[R], ids: Iterable[str]) -> list[R]:
        """Return the records of type `kind` among `ids`, skipping ids that do not exist."""
        points = (
            point
            for batch in batched(set(ids) - {HEADER_ID}, PAGE_SIZE)
            for point in self.collection.get(batch)
        )
        return [record for p in points if isinstance(record := parse_record(p.payload), kind)]

    def get_one[R: BaseRecord](self, kind: type[R], id: str) -> R:
        """Return the record of type `kind` with this `id`, or raise `NotFoundError`."""
        try:
            return self.get(kind, [str(uuid.UUID(id))])[0]
        except ValueError, IndexError:
            noun = "record" if kind is BaseRecord else kind.__name__.lower()
            raise NotFoundError(f"No {noun} has the id {self.sanitize_text(id[:80])!r}.") from None

    def list_space_names(self) -> list[str]:
        return list_space_names(self.backend())

    def load_header(self) -> Payload:
        """Return the collection's owner, format and embedder, or `{}` if nothing is stored."""
        return next((point.payload for point in self.collection.get([HEADER_ID])), {})

    def scan[R: BaseRecord](self, kind: type[R]) -> Iterator[R]:
        return self._scan(kind)

    def count_records(self, *kinds: str) -> int:
        return self.collection.count([match_any("kind", *kinds)])

    def find_ids_by_prefix(self, prefix: str) -> list[str]:
        return self.collection.find_ids_by_prefix(prefix)

    def find_by_thread[R: BaseRecord](self, kind: type[R], threads: Iterable[str]) -> list[R]:
        return self._find_by_field(kind, "thread", threads)

    def find_dependents[R: BaseRecord](self, kind: type[R], ids: Iterable[str]) -> list[R]:
        """Return the records of type `kind`, or of any for `BaseRecord`, derived from `ids`."""
        return self._find_by_field(kind, "sources", ids)

    def find_by_terms(self, terms: Iterable[str], kinds: Sequence[str] = ()) -> list[Record]:
        """Return every record, of one of `kinds` if given, that has at least one of `terms`."""
        points: dict[str, ScoredPoint] = {}
        conditions = [match_any("kind", *kinds)] if kinds else []
        for batch in batched(terms, PAGE_SIZE):
            vector, limit = dict.fromkeys(map(derive_term_id, batch), 1.0), PAGE_SIZE
            # Equal scores have no stable order, so paging could skip a point. Grow `limit`.
            while (
                len(page := self.collection.query([Query(conditions, limit, vector)])[0]) == limit
            ):
                limit *= 8
            points |= {point.id: point for point in page}
        return [parse_record(point.payload) for point in points.values()]

    def search_by_kind(self, texts: Iterable[str], limits: Mapping[str, int]) -> list[Record]:
        """Return the best sparse and dense matches of each text, up to `limits` for each kind.

        Events have a limit of their own, since a long series would displace all other facts.
        """
        groups: Filter = [NOT_EVENT, IS_EVENT]
        queries = [
            Query([match_any("kind", kind), group], limit, vector)
            for text in texts
            for vector in (build_query_vector(text), self.embedder.embed_query(text))
            for kind, limit in limits.items()
            for group in (groups if kind == Fact.get_kind() else groups[:1])
        ]
        points = {point.id: point for points in self.query(queries) for point in points}
        return [parse_record(point.payload) for point in points.values()]

    def _scan[R: BaseRecord](self, kind: type[R], *conditions: Condition) -> Iterator[R]:
        for point in scan_points(self.collection, [match_kind(kind), *conditions]):
            yield parse_as(kind, point)

    def _find_by_field[R: BaseRecord](
        self, kind: type[R], field: str, values: Iterable[str], *conditions: Condition
    ) -> list[R]:
        filters = ([match_any(field, *batch), *conditions] for batch in batched(values, PAGE_SIZE))
        return [record for batch_filter in filters for record in self._scan(kind, *batch_filter)]

    def _search[R: BaseRecord](self, kind: type[R], query: Query) -> list[R]:
        return [parse_as(kind, point) for point in self.query([query])[0]]

    def _require_same_embedder(self, header: Payload) -> None:
        validate_format(header)
        if header["embedder"] != self.embedder.name:
            raise SettingsError(
                f"This memory was embedded with {header['embedder']}, but the embedder is now "
                f"{self.embedder.name}. Change it back, or run `recall-agent reembed`."
            )


def list_space_names(backend: Backend) -> list[str]:
    return sorted(name for kind, name in backend.list_owners(SPACE_KEY_PREFIX) if kind == "space")


def build_validity_filter(
    time: datetime, partitions: Sequence[str] = FACT_PARTITIONS
) -> list[Condition]:
    """Return the filter for the facts stated by and valid at `time`, with unconfirmed ones."""
    timestamp = ensure_timezone(time).timestamp()
    in_partitions = match_any(PARTITION_FIELD, *partitions)
    return [in_partitions, Range("time", up_to=timestamp), Range("until", timestamp)]


def parse_as[R: BaseRecord](kind: type[R], point: ScoredPoint) -> R:
    if kind is BaseRecord:
        return cast(R, parse_record(point.payload))
    validate_format(point.payload)
    return kind.model_validate(point.payload)


def match_kind(kind: type[BaseRecord]) -> Condition:
    return match_any("kind", *(RECORD_TYPES if kind is BaseRecord else [kind.get_kind()]))
