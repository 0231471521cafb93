"""The contents of a store namespace: ordinary items, or one kind of memory record."""

import json
import operator
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched, islice
from math import ceil
from typing import Any

from langgraph.store.base import PutOp, SearchItem, get_text_at_path
from pydantic_core import to_jsonable_python

from recall_agent.client.access import SpaceMember
from recall_agent.client.user_memory import UserMemory
from recall_agent.errors import InputError, NotFoundError
from recall_agent.memory.records import (
    STORE_ITEM,
    USER,
    BaseRecord,
    Fact,
    derive_id,
    get_current_time,
    replace_surrogates,
)
from recall_agent.memory.records.base import POSITION_KEY_FIELD
from recall_agent.memory.records.facts import get_canonical_key, normalize_name
from recall_agent.memory.records.store_items import NOT_EMBEDDED, ItemFields, derive_item_id
from recall_agent.memory.retrieval.candidates import Kind
from recall_agent.storage.embedder import Embedder
from recall_agent.storage.protocol import (
    PAGE_SIZE,
    Collection,
    DenseVector,
    Filter,
    NoneOf,
    Payload,
    Point,
    Query,
    ScoredPoint,
    match_any,
    scan_points,
)

MAX_ITEM_LENGTH = 1_000_000
MAX_EMBEDDED_LENGTH = 4_000
MAX_ITEM_VECTORS = 128

# Stored names: changing one makes existing items unreachable.
# An item's point has its first indexed text's vector. Each other text has a point of this kind.
ITEM_FIELD_KIND = "item field"
# Separates the indexed texts in an item's `text`. Formats 1 and 2 have one text.
TEXT_SEPARATOR = "\x1e"

COMPARATORS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}

Namespace = tuple[str, ...]
ItemFilter = dict[str, Any]

FACT_OPTIONS = ("text", "type", "importance", "tags", "many", "value_type", "expires_at")


@dataclass(frozen=True)
class ItemCollection:
    collection: Collection
    embedder: Embedder

    def get(self, namespace: Namespace, key: str) -> SearchItem | None:
        points = self.collection.get([derive_item_id(namespace, key)])
        return next(map(_parse_item, points), None)

    def put(self, op: PutOp) -> None:
        id, time = derive_item_id(op.namespace, op.key), get_current_time()
        if op.value is None:
            self.collection.delete([*self._list_field_ids(id), id], compact=False)
            return
        existing = self.get(op.namespace, op.key)
        value = json.loads(json.dumps(dict(op.value), default=to_jsonable_python))
        fields = ItemFields(
            op.namespace, op.key, value, existing.created_at if existing else time, time
        )
        if len(json.dumps(fields, ensure_ascii=False, default=str)) > MAX_ITEM_LENGTH:
            raise InputError(f"An item can hold up to {MAX_ITEM_LENGTH:,} characters of JSON.")
        texts = _list_indexed_texts(value, ["$"] if op.index is None else op.index or [])
        payload = fields.to_payload(TEXT_SEPARATOR.join(texts), self.embedder.vector_name)
        dense, field_points = self._embed_item(id, payload)
        self.collection.prepare(self.embedder.vector_space)
        self.collection.upsert([Point(id, payload, dense), *field_points])
        if existing:
            self._delete_other_fields(id, field_points)

    def search(self, prefix: Namespace, query: str | None, limit: int) -> Iterator[SearchItem]:
        """Yield items by their best field's score, then unscored ones newest first.

        `limit` sizes the first page.
        """
        filter, scored_ids = _build_prefix_filter(prefix), set()
        if query and self.collection.count([*filter, NoneOf("status", [NOT_EMBEDDED])]):
            self._reembed_stale_items(filter)
            vector = self.embedder.embed_query(replace_surrogates(query[:MAX_EMBEDDED_LENGTH]))
            with_fields = _build_prefix_filter(prefix, ITEM_FIELD_KIND)
            for point in self._iter_points(with_fields, limit, vector=vector):
                [id] = point.payload.get("sources", [point.id])
                if id not in scored_ids and (item := self._load_matching_item(id, point)):
                    scored_ids.add(id)
                    yield _parse_item(item, point.score)
        newest = self._iter_points(filter, limit, order_by="time")
        yield from (_parse_item(point) for point in newest if point.id not in scored_ids)

    def list_namespaces(self, prefix: Namespace) -> set[Namespace]:
        points = scan_points(self.collection, _build_prefix_filter(prefix))
        return {_parse_item(point).namespace for point in points}

    def _iter_points(self, filter: Filter, limit: int, **order: Any) -> Iterator[ScoredPoint]:
        offset, limit = 0, min(limit, PAGE_SIZE)
        while True:
            [points] = self.collection.query([Query(filter, limit, offset=offset, **order)])
            yield from points
            if len(points) < limit:
                return
            # A query ranks `offset + limit` points, so only geometric growth keeps the sum linear.
            offset += limit
            limit = max(PAGE_SIZE, 3 * offset)

    def _reembed_stale_items(self, filter: Filter) -> None:
        """Re-embed the items matching `filter` whose vectors came from another embedder."""
        vector_name = self.embedder.vector_name
        stale_filter = [*filter, NoneOf("status", [vector_name, NOT_EMBEDDED])]
        for point in list(scan_points(self.collection, stale_filter)):
            dense, field_points = self._embed_item(point.id, point.payload)
            self.collection.prepare(self.embedder.vector_space)
            self.collection.set_vectors({point.id: dense} if dense else {})
            if field_points:
                self.collection.upsert(field_points)
            self._delete_other_fields(point.id, field_points)
            self.collection.patch({point.id: {"status": vector_name}})

    def _embed_item(self, id: str, payload: Payload) -> tuple[DenseVector | None, list[Point]]:
        """Return the vector of the item's first indexed text, and a point for each other text."""
        texts = payload["text"].split(TEXT_SEPARATOR) if payload["text"] else []
        vectors = self.embedder.embed_documents(texts)
        field_payload = {
            "kind": ITEM_FIELD_KIND,
            "sources": [id],
            "time": payload["time"],
            POSITION_KEY_FIELD: payload[POSITION_KEY_FIELD],
        }
        field_points = [
            Point(derive_id(ITEM_FIELD_KIND, id, index), field_payload, vector)
            for index, vector in enumerate(vectors[1:])
        ]
        return next(iter(vectors), None), field_points

    def _load_matching_item(self, id: str, match: ScoredPoint) -> ScoredPoint | None:
        """Return the item `id`, unless `match` is a field of another version of it."""
        items = [match] if match.id == id else self.collection.get([id])
        return next((i for i in items if i.payload["time"] == match.payload["time"]), None)

    def _list_field_ids(self, id: str) -> list[str]:
        filter = [match_any("kind", ITEM_FIELD_KIND), match_any("sources", id)]
        return [point.id for point in scan_points(self.collection, filter)]

    def _delete_other_fields(self, id: str, kept: list[Point]) -> None:
        if ids := set(self._list_field_ids(id)) - {point.id for point in kept}:
            self.collection.delete([*ids], compact=False)


def _list_indexed_texts(value: Any, paths: list[str]) -> list[str]:
    """Return the texts at `paths`. Past `MAX_ITEM_VECTORS`, consecutive texts are joined."""
    texts = [text for path in paths for text in get_text_at_path(value, path) if text]
    groups = batched(texts, ceil(len(texts) / MAX_ITEM_VECTORS) or 1)
    joined = ("\n".join(group)[:MAX_EMBEDDED_LENGTH] for group in groups)
    return [replace_surrogates(text).replace(TEXT_SEPARATOR, " ") for text in joined]


def filter_items(items: Iterable[SearchItem], filter: Any, limit: int) -> list[SearchItem]:
    """Return the first `limit` items that match `filter`, in the syntax of LangGraph's store."""
    return list(islice((item for item in items if _matches_filter(item.value, filter)), limit))


def _matches_filter(value: Any, expected: Any) -> bool:
    if not isinstance(expected, dict):
        return bool(value == (list(expected) if isinstance(expected, tuple) else expected))
    return all(_matches_condition(value, name, operand) for name, operand in expected.items())


def _matches_condition(value: Any, name: str, operand: Any) -> bool:
    if name in ("$eq", "$ne"):
        return bool(value == operand) == (name == "$eq")
    if name in COMPARATORS:
        comparable_types = str if isinstance(operand, str) else (int, float)
        return (
            isinstance(value, comparable_types)
            and isinstance(operand, comparable_types)
            and COMPARATORS[name](value, operand)
        )
    if name.startswith("$"):
        supported = ", ".join(["$eq", "$ne", *COMPARATORS])
        raise InputError(f"Unsupported filter operator {name}. Use one of {supported}.")
    if not isinstance(value, dict):
        return False
    if name not in value and "." in name:  # A path, as in `user.role`.
        name, _, subpath = name.partition(".")
        operand = {subpath: operand}
    return _matches_filter(value.get(name), operand)


def _has_key(fact: Fact, key: str) -> bool:
    return normalize_name(get_canonical_key(fact.key)) == normalize_name(get_canonical_key(key))


def _build_prefix_filter(prefix: Namespace, *other_kinds: str) -> Filter:
    kinds = match_any("kind", STORE_ITEM, *other_kinds)
    return [kinds, match_any(POSITION_KEY_FIELD, json.dumps(prefix))]


def _parse_item(point: ScoredPoint, score: float | None = None) -> SearchItem:
    return SearchItem(*ItemFields.from_payload(point.payload), score)


@dataclass(frozen=True)
class RecordNamespaces:
    """A user's or a space's memory, under the prefix `root`. An item's key is its record's id."""

    owner: UserMemory
    root: Namespace

    @property
    def kinds(self) -> dict[Namespace, Kind]:
        """The record kind of each namespace. A user's `documents` holds ordinary items."""
        kinds: list[Kind] = ["fact", "message", "episode"]
        if self.owner.space:
            kinds.append("document")
        return {(*self.root, f"{kind}s"): kind for kind in kinds}

    async def list_namespaces(self) -> set[Namespace]:
        counts = await self.owner.counts()
        return {namespace for namespace, kind in self.kinds.items() if counts[kind]}

    async def get(self, kind: Kind, key: str) -> SearchItem | None:
        """Return the record with the id `key`, or the user's fact with that key, such as `city`."""
        if record := await self._load_record(kind, key):
            return self._build_item(record)
        facts = await self.owner.facts(key=key) if kind == "fact" and key else []
        matching = [fact for fact in facts if _has_key(fact, key)]
        return self._build_item(matching[-1]) if matching else None

    async def put(self, kind: Kind, op: PutOp, writer: UserMemory | SpaceMember) -> None:
        stored = await self._load_record(kind, op.key)
        if op.value is None:
            if stored:
                await writer.forget(stored.id)
            elif kind == "fact" and op.key:
                await self._delete_key(op.key, writer)
        elif kind != "fact" or not isinstance(op.value.get("value"), str | int | float):
            raise InputError('Only facts can be put into memory, as in {"value": "Porto"}.')
        elif stored:
            await writer.correct(op.key, op.value["value"])
        else:
            entity, key = str(op.value.get("entity", USER)), str(op.value.get("key", op.key))
            options = {name: op.value[name] for name in FACT_OPTIONS if name in op.value}
            await writer.set_fact(entity, key, op.value["value"], **options)

    async def search(
        self, prefix: Namespace, query: str | None, filter: ItemFilter, limit: int
    ) -> list[SearchItem]:
        kinds = [kind for path, kind in self.kinds.items() if path[: len(prefix)] == prefix]
        if not (kinds and query):
            return [item for kind in kinds for item in await self._list_newest(kind, filter, limit)]
        max_tokens = self.owner.memory.settings.max_recall_tokens
        recalled = await self.owner.recall(query, max_tokens=max_tokens, kinds=kinds)
        ranked = sorted(recalled.items, key=lambda item: (item.score, item.at), reverse=True)
        scores = {item.id: item.score for item in ranked if item.kind in kinds}
        ids = list(scores)[: None if filter else limit]
        records = await self.owner.load_records(ids)
        by_id = {record.id: record for record in records}
        items = (self._build_item(by_id[id], scores[id]) for id in ids if id in by_id)
        return await self._filter_in_executor(items, filter, limit)

    async def _load_record(self, kind: Kind, id: str) -> BaseRecord | None:
        with suppress(NotFoundError):
            record = await self.owner.get(id)
            return record if record.kind == kind else None
        return None

    async def _delete_key(self, key: str, writer: UserMemory | SpaceMember) -> None:
        """Delete every version of the user's `key` or, for a member, of their own."""
        author = writer.id if isinstance(writer, SpaceMember) else None
        versions, now = await self.owner.history(author or USER, key), get_current_time()
        # `likes` and `dislikes` share a history, and a deletion cascades to the same value.
        kept = {f.normalized_value for f in versions if f.is_valid_at(now) and not _has_key(f, key)}
        for fact in reversed(versions):
            is_own = author in (None, fact.author)
            if is_own and _has_key(fact, key) and fact.normalized_value not in kept:
                with suppress(NotFoundError):  # It was deleted with a later version.
                    await writer.forget(fact.id)

    async def _list_newest(self, kind: Kind, filter: ItemFilter, limit: int) -> list[SearchItem]:
        if kind == "fact":
            current = reversed(await self.owner.facts())
            return await self._filter_in_executor(map(self._build_item, current), filter, limit)
        items: list[SearchItem] = []
        cursor = None
        while len(items) < limit:
            page = await self.owner.page(kind, cursor, PAGE_SIZE)
            candidates = map(self._build_item, page.records)
            items += await self._filter_in_executor(candidates, filter, limit)
            if not (cursor := page.next):
                break
        return items

    async def _filter_in_executor(
        self, items: Iterable[SearchItem], filter: ItemFilter, limit: int
    ) -> list[SearchItem]:
        """Consume the lazy `items` only up to `limit` matches, off the event loop."""
        return await self.owner.memory.run_in_executor(filter_items, items, filter, limit)

    def _build_item(self, record: BaseRecord, score: float | None = None) -> SearchItem:
        value = record.model_dump(mode="json")
        namespace = (*self.root, f"{value['kind']}s")
        return SearchItem(namespace, record.id, value, record.at, record.at, score)
