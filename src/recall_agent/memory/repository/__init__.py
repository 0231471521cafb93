"""The repository: every read, write and deletion of one user's or space's records.

A write is redacted, checked against tombstones and erasure, embedded, and logged.
"""

import secrets
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import batched, chain
from typing import Any, Literal

from recall_agent.errors import ErasedError, StorageError
from recall_agent.memory.records import (
    FORMAT_VERSION,
    MAX_TEXT_LENGTH,
    RECORD_TYPES,
    STORE_ITEM,
    AuditEntry,
    BaseRecord,
    Bookmark,
    Episode,
    Fact,
    Passage,
    Record,
    Step,
    derive_mask_id,
    derive_tombstone_id,
    get_current_time,
    parse_record,
)
from recall_agent.memory.records.audit import (
    CONTENT_KEY_TAG,
    DOCUMENT_DELETION_REASON,
    hash_content,
    list_content_variants,
)
from recall_agent.memory.repository.links import (
    link_commitments,
    mark_links_complete,
    unlink_commitments,
)
from recall_agent.memory.repository.queries import RecordReader
from recall_agent.storage.embedder import Embedder, derive_vector_name
from recall_agent.storage.protocol import (
    HEADER_ID,
    PAGE_SIZE,
    DenseVector,
    Filter,
    HasId,
    NoneOf,
    Payload,
    Point,
    match_any,
    scan_points,
)
from recall_agent.text.analyzer import build_document_vector

__all__ = ["HEADER_ID", "PAGE_SIZE", "RecordRepository"]

WRITE_BATCH_SIZE = 64
ERASED_ERROR = "This memory was erased during the operation, so the write was rejected."


@dataclass(frozen=True)
class RecordRepository(RecordReader):
    """Adds the writes to `RecordReader`. One instance serves one operation."""

    actor: str = "api"
    """The actor that the audit log records for its writes."""
    started_at: datetime = field(default_factory=get_current_time)
    """The start time of the operation. An erasure after this time rejects its writes."""
    tombstoned_ids: list[str] = field(default_factory=list, compare=False)
    """The ids that this operation has written tombstones for."""

    pending_purges: dict[str, list[str]] = field(default_factory=dict, compare=False)
    """By user id, the intents that this operation has applied, and that await a thread purge."""

    def require_not_erased(self) -> None:
        if self.is_erased_since(self.started_at):
            raise ErasedError(ERASED_ERROR)

    def add[R: BaseRecord](
        self,
        records: Iterable[R],
        reason: str,
        *,
        overwrite: bool = False,
        require_sources: bool = False,
    ) -> list[R]:
        """Store `records`, and return those that were written.

        A record is skipped if it or a source has a tombstone, if it exists and `overwrite` is
        false, or if `require_sources` is true and its first source passage does not exist.
        """
        written = []
        for batch in batched({record.id: record for record in records}.values(), WRITE_BATCH_SIZE):
            stored = self._load_write_state(batch)
            writable = [
                self._redact_record(record)
                for record in batch
                if _is_writable(record, stored, require_sources)
                and (overwrite or record.id not in stored)
            ]
            if writable:
                written += self._write_batch(
                    writable, reason, stored.get(HEADER_ID), require_sources
                )
        return written

    def update(self, changes: Sequence[tuple[BaseRecord, BaseRecord]], reason: str | None) -> None:
        """Apply (before, after) pairs as payload patches, without recomputing vectors.

        The pairs must not differ in searchable text. If `reason` is None, nothing is logged.
        """
        patches = {}
        for before, after in changes:
            old = before.to_payload()
            patches[after.id] = {k: v for k, v in after.to_payload().items() if v != old[k]}
        if patches:
            self.collection.patch(patches)
            self._link_if_committed(after for _, after in changes)
            if reason:
                self._write_audit_log("change", reason, list(patches))

    def delete(self, records: Sequence[BaseRecord], reason: str) -> None:
        """Delete with no tombstone, so the same records can be written again."""
        if ids := [record.id for record in records]:
            self._write_audit_log("delete", reason, ids)
            self.collection.delete(ids)

    def write_deletion_intent(
        self, records: Sequence[Record], reason: str, **fields: list[str]
    ) -> AuditEntry:
        """List `records` in one write, so that any process can resume an interrupted deletion."""
        intent = self._build_entry(
            "forget", reason, [r.id for r in records], unfinished=True, **fields
        )
        self.add([intent], reason)
        return intent

    def delete_intents(self, ids: Sequence[str]) -> None:
        """Delete finished intents. They hold no content, so the shard needs no compaction."""
        self.collection.delete(ids, compact=False)

    def write_masked(self, records: Sequence[Passage | Episode], reason: str) -> None:
        """Overwrite records with their masked versions. Each gets an entry for the thread purge."""
        # An import must recognize the original text, also after a second value is masked.
        hashes = self.hash_records(self.get(Passage, (record.id for record in records)), reason)
        earlier = self.get(AuditEntry, (derive_mask_id(record.id) for record in records))
        hashes |= {entry.ids[0]: entry.content_hash for entry in earlier if entry.content_hash}
        pairs = (
            (
                record,
                self._build_entry(
                    "forget",
                    reason,
                    [record.id],
                    id=derive_mask_id(record.id),
                    thread=record.thread,
                    message_id=record.message_id,
                    content_hash=hashes.get(record.id),
                    masked=True,
                ),
            )
            for record in records
        )
        self.add(chain.from_iterable(pairs), reason, overwrite=True)
        self.tombstoned_ids.extend(record.id for record in records)

    def write_tombstones(self, records: Sequence[Record], reason: str) -> None:
        """Write a tombstone for each of `records`, after which `add` skips them."""
        hashes = self.hash_records(records, reason)
        for batch in batched(records, PAGE_SIZE):
            tombstones = [
                self._build_entry(
                    "forget",
                    reason,
                    [record.id],
                    id=derive_tombstone_id(record.id),
                    content_hash=hashes.get(record.id),
                    thread=getattr(record, "thread", None),
                    # A thread purge erases the message, or its turn's output, that this names.
                    message_id=record.message_id if isinstance(record, Passage | Episode) else None,
                )
                for record in batch
            ]
            self.add(tombstones, reason, overwrite=True)
            self.tombstoned_ids.extend(record.id for record in batch)

    def hash_records(self, records: Sequence[BaseRecord], reason: str) -> dict[str, str]:
        """Return the `content_hash` for each record's tombstone, by id. Create a key if needed."""
        index = -1 if reason == DOCUMENT_DELETION_REASON else 0
        contents = {r.id: v[index] for r in records if (v := list_content_variants(r)) and v[index]}
        if not contents:
            return {}
        if not (key := next(iter(self._list_content_keys()), None)):
            key, key_reason = secrets.token_hex(), "created the key for content hashes"
            self.add([self._build_entry("add", key_reason, [], content_key=key)], key_reason)
        return {id: hash_content(key, content) for id, content in contents.items()}

    def find_tombstones_by_content(self, contents: Iterable[str]) -> dict[str, list[AuditEntry]]:
        """Return the tombstones of each of `contents` that has any. See `list_content_variants`."""
        keys = self._list_content_keys()
        by_hash = {hash_content(key, content): content for content in contents for key in keys}
        tombstones: dict[str, list[AuditEntry]] = {}
        for entry in self._find_by_field(AuditEntry, "tags", by_hash):
            tombstones.setdefault(by_hash[str(entry.content_hash)], []).append(entry)
        return tombstones

    def _list_content_keys(self) -> list[str]:
        """Return every key. An import or a race between first deletions can add another."""
        entries = self._find_by_field(AuditEntry, "tags", [CONTENT_KEY_TAG])
        return [entry.content_key for entry in entries if entry.content_key]

    def delete_tombstoned(self, ids: Sequence[str]) -> None:
        """Delete the records `ids` without logging: their tombstones are the audit entries."""
        self.collection.delete(ids)

    def delete_with_tombstones(self, records: Sequence[Record], reason: str) -> None:
        """Write tombstones for `records` and delete them, with no cascade."""
        self.write_tombstones(records, reason)
        self.delete_tombstoned([record.id for record in records])

    def erase(self) -> dict[str, int]:
        """Drop the collection, record the erasure, and return the count of each kind."""
        # A collection that is too corrupt to count must still be dropped.
        counts = {"unreadable collection": 1}
        with suppress(StorageError):
            counts = {kind: self.count_records(kind) for kind in (*RECORD_TYPES, STORE_ITEM)}
        # A full disk can prevent the first marker. The second also rejects the operations that
        # started during the drop.
        with suppress(StorageError):
            self.backend().record_erasure_time(self.key, get_current_time().timestamp())
        self.collection.drop()
        self.backend().record_erasure_time(self.key, get_current_time().timestamp())
        return counts

    def scan_store_items(self, ids: Sequence[str] | None = None) -> Iterator[Payload]:
        """Yield the payloads of the ordinary store items: all, or those among `ids`."""
        kind = match_any("kind", STORE_ITEM)
        conditions: Filter = [kind] if ids is None else [kind, HasId(ids)]
        return (point.payload for point in scan_points(self.collection, conditions))

    def refresh_commitment_link(self) -> None:
        """Remove the link for `find_keys_with_commitments` if no commitment is open."""
        if not self.find_open_commitments():
            unlink_commitments(self)
            # A writer links before its write and after reconciling it, so none can be missed.
            self._link_if_committed(
                [*self.find_unreconciled_facts(), *self.find_open_commitments()]
            )

    def update_header(self, **fields: Any) -> None:
        self.collection.patch({HEADER_ID: fields})

    def prepare_vectors(self) -> None:
        """Add the configured embedder's vector to the collection."""
        self.collection.prepare(self.configured_embedder.vector_space)

    def add_vectors(self, records: Iterable[BaseRecord]) -> int:
        """Embed `records` with the configured embedder, and return the number embedded."""
        if vectors := _embed_records(self.configured_embedder, records):
            self.collection.set_vectors(vectors)
        return len(vectors)

    def drop_vectors(self, embedder_name: str) -> None:
        self.collection.drop_vectors(derive_vector_name(embedder_name))

    def build_points(self, records: Sequence[BaseRecord]) -> list[Point]:
        dense = _embed_records(self.embedder, records)
        return [
            Point(r.id, r.to_payload(), dense.get(r.id), build_document_vector(r.search_text()))
            for r in records
        ]

    def build_header(self) -> Point:
        owner = "user" if self.space is None else "space"
        fields = {"format": FORMAT_VERSION, owner: self.user_id, "embedder": self.embedder.name}
        created_at = get_current_time().timestamp()
        return Point(HEADER_ID, {"kind": "header", "created": created_at, **fields})

    def _link_if_committed(self, records: Iterable[BaseRecord]) -> None:
        facts = (record for record in records if isinstance(record, Fact))
        if self.space is None and any(f.is_open_commitment and not f.valid_until for f in facts):
            link_commitments(self)

    def _write_batch[R: BaseRecord](
        self, records: list[R], reason: str, header: Payload | None, require_sources: bool
    ) -> list[R]:
        ids = [record.id for record in records if record.HAS_CONTENT]
        entries = [self._build_entry("add", reason, ids)] if ids else []
        points = self.build_points([*records, *entries])
        # Erasure deletes the header, so a header older than `started_at` makes this check
        # redundant.
        if not header or header.get("created", 0) > self.started_at.timestamp():
            self.require_not_erased()
        with self._roll_back_if_erased(points):
            if not header:
                self.collection.prepare(self.embedder.vector_space)
                if self.space is not None:
                    mark_links_complete(self)
            elif header["format"] < FORMAT_VERSION:
                # An earlier release would treat hidden or adopted records as ordinary ones.
                self.update_header(format=FORMAT_VERSION)
            self._link_if_committed(records)
            self.collection.upsert(points if header else [self.build_header(), *points])
            # A tombstone or an erasure may have been written between the check and the write.
            stored = self._load_write_state(records)
            if HEADER_ID not in stored:
                raise ErasedError(ERASED_ERROR)
        rejected_ids = {
            record.id for record in records if not _is_writable(record, stored, require_sources)
        }
        if rejected_ids:
            self.collection.delete(list(rejected_ids))
        return [record for record in records if record.id not in rejected_ids]

    @contextmanager
    def _roll_back_if_erased(self, written: Sequence[Point]) -> Iterator[None]:
        try:
            try:
                yield
            finally:
                self.require_not_erased()
        except ErasedError:
            self.collection.delete([point.id for point in written])
            if not self.collection.count([NoneOf("kind", ["header"])]):
                self.collection.drop()
            raise

    def _load_write_state(self, records: Sequence[BaseRecord]) -> dict[str, Payload]:
        """Return, by id, the stored header, `records`, their sources, and their tombstones."""
        ids = {id for record in records for id in (record.id, *record.source_ids)}
        points = self.collection.get([HEADER_ID, *ids, *map(derive_tombstone_id, ids)])
        stored = {point.id: point.payload for point in points}
        if HEADER_ID in stored:
            self._require_same_embedder(stored[HEADER_ID])
        return stored

    def _redact_record[R: BaseRecord](self, record: R) -> R:
        def sanitize(value: Any) -> Any:
            if isinstance(value, list):
                return [sanitize(item) for item in value]
            if isinstance(value, Step):
                texts = value.model_dump(include={"arguments", "error", "result"})
                return value.model_copy(update={k: sanitize(text) for k, text in texts.items()})
            # A redaction marker can be longer than the secret that it replaces.
            return value and self.sanitize_text(value)[:MAX_TEXT_LENGTH]

        return record.model_copy(
            update={name: sanitize(getattr(record, name)) for name in record.REDACTED_FIELDS}
        )

    def _write_audit_log(
        self, action: Literal["change", "delete"], reason: str, ids: list[str]
    ) -> None:
        entries = [self._build_entry(action, reason, [*batch]) for batch in batched(ids, PAGE_SIZE)]
        points = self.build_points(entries)
        with self._roll_back_if_erased(points):
            self.collection.upsert(points)

    def _build_entry(self, action: Any, reason: str, ids: list[str], **fields: Any) -> AuditEntry:
        fields.setdefault("id", str(uuid.uuid4()))
        return AuditEntry(
            at=get_current_time(), action=action, actor=self.actor, reason=reason, ids=ids, **fields
        )


def _is_writable(record: BaseRecord, stored: dict[str, Payload], require_sources: bool) -> bool:
    if isinstance(record, Bookmark) and (tombstone := stored.get(derive_tombstone_id(record.id))):
        # A thread summary reuses its id, so only versions older than the tombstone are rejected.
        return record.written_at > parse_record(tombstone).at
    if any(derive_tombstone_id(id) in stored for id in (record.id, *record.source_ids)):
        return False
    return not require_sources or all(id in stored for id in record.source_ids[:1])


def _embed_records(embedder: Embedder, records: Iterable[BaseRecord]) -> dict[str, DenseVector]:
    texts = {record.id: text for record in records if (text := record.get_embedding_text())}
    return dict(zip(texts, embedder.embed_documents(list(texts.values())), strict=True))
