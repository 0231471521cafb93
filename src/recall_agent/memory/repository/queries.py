"""Named queries for facts, passages, episodes and the audit log. They hide payload fields."""

from collections.abc import Iterable, Iterator, Sequence, Set
from datetime import datetime
from itertools import batched

from recall_agent.memory.records import (
    FACT_PARTITIONS,
    USER,
    AuditEntry,
    Bookmark,
    Document,
    Episode,
    Fact,
    Passage,
    Record,
    derive_bookmark_id,
    format_success_status,
    get_current_time,
    normalize_name,
    parse_record,
)
from recall_agent.memory.records.base import (
    GROUP_KEY_FIELD,
    PARTITION_FIELD,
    POSITION_KEY_FIELD,
    Partition,
)
from recall_agent.memory.records.facts import (
    ALL_FACT_PARTITIONS,
    MAX_TIMESTAMP,
    derive_author_key,
    derive_open_end,
)
from recall_agent.memory.records.passages import DEAD_LETTERED, PENDING
from recall_agent.memory.repository.item_queries import ItemReader
from recall_agent.memory.repository.name_index import upgrade_name_index
from recall_agent.memory.repository.reader import (
    NOT_EVENT,
    build_validity_filter,
    match_kind,
    parse_as,
)
from recall_agent.storage.protocol import (
    PAGE_SIZE,
    Filter,
    HasId,
    NoneOf,
    Query,
    Range,
    match_any,
    scan_points,
)
from recall_agent.text.analyzer import build_query_vector

UNRECONCILED = match_any(PARTITION_FIELD, Partition.UNRECONCILED_FACT)
_VISIBLE = NoneOf(PARTITION_FIELD, [Partition.HIDDEN])
_TOMBSTONE = match_any(PARTITION_FIELD, Partition.TOMBSTONE)
_THREAD_FACT = match_any(PARTITION_FIELD, Partition.THREAD_FACT)
_RECONCILED = match_any("status", "settled")


class RecordReader(ItemReader):
    """Every read of one user's or space's records. Each method blocks."""

    # Facts.

    def find_facts_by_key(self, fact_keys: Iterable[str]) -> list[Fact]:
        """Return every version of these keys."""
        upgrade_name_index(self.backend(), self.key)
        return self._find_by_field(Fact, GROUP_KEY_FIELD, fact_keys)

    def find_facts_by_entity(
        self, names: Iterable[str], valid_at: datetime | None = None
    ) -> list[Fact]:
        """Return the facts that have one of the normalized `names` as entity or linked value."""
        upgrade_name_index(self.backend(), self.key)
        validity = build_validity_filter(valid_at) if valid_at else []
        return self._find_by_field(Fact, "entities", names, *validity)

    def find_facts_by_type(self, type: str) -> list[Fact]:
        return self._find_by_field(Fact, "type", [type])

    def find_facts_by_author(self, user_id: str) -> list[Fact]:
        return self._find_by_field(Fact, "sources", [derive_author_key(user_id)])

    def find_valid_facts(
        self,
        time: datetime,
        *,
        entity: str | None = None,
        fact_key: str | None = None,
        type: str | None = None,
        tag: str | None = None,
        partitions: Sequence[str] = ALL_FACT_PARTITIONS,
    ) -> list[Fact]:
        """Return the facts that are valid at `time`, including unconfirmed ones."""
        fields = {"entities": entity, GROUP_KEY_FIELD: fact_key, "type": type, "tags": tag}
        conditions = [match_any(name, value) for name, value in fields.items() if value is not None]
        # A fact with `since` is valid before its statement, so the index cannot bound the start.
        unended = Range("until", time.timestamp())
        facts = self._scan(Fact, match_any(PARTITION_FIELD, *partitions), unended, *conditions)
        return [fact for fact in facts if fact.is_valid_at(time)]

    def find_versions_valid_after(
        self, fact_key: str, timestamp: float, values: Set[str] | None = None
    ) -> list[Fact]:
        """Return the reconciled versions of `fact_key` whose validity ends after `timestamp`.

        If `values` is given, return only the versions with one of these normalized values.
        """
        ranges = [Range("until", timestamp, None if values is None else MAX_TIMESTAMP + 0.5)]
        open_ends = {derive_open_end(value) for value in values or ()}
        ranges += [Range("until", end - 0.5, end + 0.5) for end in open_ends]
        conditions = match_any(GROUP_KEY_FIELD, fact_key), _RECONCILED
        facts = (fact for until in ranges for fact in self._scan(Fact, until, *conditions))
        return [fact for fact in facts if values is None or fact.normalized_value in values]

    def find_unreconciled_facts(self, fact_key: str | None = None) -> list[Fact]:
        upgrade_name_index(self.backend(), self.key)
        conditions = [match_any(GROUP_KEY_FIELD, fact_key)] if fact_key else []
        return list(self._scan(Fact, *conditions, UNRECONCILED))

    def count_versions(self, fact_keys: Iterable[str], after: float | None = None) -> int:
        """Count the versions of these keys, or only those stated after the timestamp `after`."""
        recent = [] if after is None else [Range("time", after)]
        key_filters = (match_any(GROUP_KEY_FIELD, *keys) for keys in batched(fact_keys, PAGE_SIZE))
        return sum(self.collection.count([key_filter, *recent]) for key_filter in key_filters)

    def has_entity(self, name: str) -> bool:
        upgrade_name_index(self.backend(), self.key)
        return self.collection.count([match_any("entities", normalize_name(name))]) > 0

    def search_user_facts(self, text: str, limit: int) -> list[Fact]:
        """Return the facts about the user that share most terms with `text`."""
        if not (vector := build_query_vector(text)):
            return []
        conditions = [match_kind(Fact), match_any("entities", USER), NOT_EVENT]
        return self._search(Fact, Query(conditions, limit, vector))

    def find_similar_facts(self, text: str, limit: int, min_similarity: float) -> list[Fact]:
        valid = build_validity_filter(get_current_time())
        [points] = self.query([Query(valid, limit, self.embedder.embed_query(text))])
        normalize = self.embedder.normalize_similarity
        return [
            parse_as(Fact, point) for point in points if normalize(point.score) >= min_similarity
        ]

    # Passages.

    def find_alternatives(self, keys: Iterable[str]) -> list[Passage]:
        """Return the messages that have one of these results of `derive_alternatives_key`."""
        return self._find_by_field(Passage, GROUP_KEY_FIELD, keys)

    def find_passages_at(self, position_keys: Iterable[str]) -> list[Passage]:
        return self._find_by_field(Passage, POSITION_KEY_FIELD, position_keys)

    def load_last_positions(self, threads: Sequence[str]) -> dict[str, int]:
        """Return the position of each thread's last passage, or -1 if it has none."""
        queries = [
            Query([match_kind(Passage), match_any("thread", thread)], 1, order_by="position")
            for thread in threads
        ]
        results = zip(threads, self.query(queries), strict=True)
        return {thread: last[0].payload["position"] if last else -1 for thread, last in results}

    def find_passages_after(self, thread: str, position: int) -> list[Passage]:
        """Return the passages of `thread` after `position`, in order."""
        passages = self._find_by_field(Passage, "thread", [thread], Range("position", position))
        return sorted(passages, key=lambda passage: passage.position)

    def find_last_user_passage(self, thread: str, limit: int) -> list[Passage]:
        """Return the last user passage, if any, among the last `limit` passages of `thread`."""
        conditions = [match_kind(Passage), match_any("thread", thread)]
        passages = self._search(Passage, Query(conditions, limit, order_by="position"))
        return [passage for passage in passages if passage.role == "user"][:1]

    def find_newest_pending_passages(self, limit: int) -> list[Passage]:
        pending: Filter = [match_any("status", PENDING), _VISIBLE]
        return self._search(Passage, Query(pending, limit, order_by="time"))

    def count_pending_passages(self) -> int:
        return self.collection.count([match_any("status", PENDING), _VISIBLE])

    def count_unprocessed_passages(self) -> int:
        return self.collection.count([match_any("status", PENDING, DEAD_LETTERED), _VISIBLE])

    def find_unprocessed_passages(self) -> list[Passage]:
        """Return the passages that are pending extraction or dead-lettered."""
        return self._find_by_field(Passage, "status", [PENDING, DEAD_LETTERED], _VISIBLE)

    def load_extraction_context(
        self, text: str, threads: Iterable[str], position_keys: Set[str], limit: int
    ) -> tuple[list[Fact], list[Passage]]:
        """Return the facts relevant to `text`, and the visible passages at `position_keys`."""
        now = get_current_time()
        valid = build_validity_filter(now, (*FACT_PARTITIONS, Partition.PROCEDURE))
        unexpired = Range("until", now.timestamp())
        in_thread: Filter = [match_any("thread", *threads), _THREAD_FACT, unexpired]
        fact_queries = [
            Query(valid, limit, build_query_vector(text)),
            Query(valid, limit, self.embedder.embed_query(text)),
            # Recent facts: "Sorry, a typo" has no sparse or dense match with what it corrects.
            Query(valid, limit // 2, order_by="time"),
            Query(in_thread, limit, order_by="time"),
        ]
        positions = match_any(POSITION_KEY_FIELD, *position_keys)
        at_positions = Query([positions, _VISIBLE], 2 * len(position_keys))
        results = self.query([*fact_queries, at_positions] if position_keys else fact_queries)
        passages = results.pop() if position_keys else []
        facts = {point.id: point for points in results for point in points}.values()
        return [parse_as(Fact, p) for p in facts], [parse_as(Passage, p) for p in passages]

    def find_document_passages(self, name: str) -> list[Document]:
        """Return the passages of every version of a document, oldest version first."""
        passages = self._find_by_field(Document, GROUP_KEY_FIELD, [name])
        return sorted(passages, key=lambda passage: (passage.at, passage.position))

    def find_documents_by_path(self, path_key: str) -> list[Document]:
        """Return the passages that were read from a file or directory. See `derive_path_key`."""
        return self._find_by_field(Document, POSITION_KEY_FIELD, [path_key])

    # Episodes and threads.

    def find_episodes(self, success: bool | None, tag: str | None) -> list[Episode]:
        """Return the retrievable episodes. A filter that is None matches all."""
        conditions = [match_any(PARTITION_FIELD, Partition.EPISODE)]
        if success is not None:
            conditions.append(match_any("status", format_success_status(success)))
        if tag is not None:
            conditions.append(match_any("tags", tag))
        return list(self._scan(Episode, *conditions))

    def find_episodes_with_outcome(self, threads: Iterable[str]) -> list[Episode]:
        statuses = match_any("status", *map(format_success_status, (True, False)))
        return self._find_by_field(Episode, "thread", threads, statuses)

    def find_thread_local_records(self, threads: Iterable[str]) -> list[Record]:
        """Return the tombstones, hidden records and thread-only facts of `threads`."""
        partitions = match_any(
            PARTITION_FIELD, Partition.TOMBSTONE, Partition.HIDDEN, Partition.THREAD_FACT
        )
        points = scan_points(self.collection, [match_any("thread", *threads), partitions])
        return [parse_record(point.payload) for point in points]

    def load_thread_tail(
        self, thread: str, passage_limit: int, fact_limit: int
    ) -> tuple[list[Passage], list[Fact], Bookmark | None]:
        """Return a thread's last trusted passages in order, its own facts, and its summary."""
        in_thread = match_any("thread", thread)
        trusted = match_any(PARTITION_FIELD, Partition.MESSAGE)
        passages, facts, bookmarks = self.query(
            [
                Query([in_thread, trusted], passage_limit, order_by="position"),
                Query([in_thread, _THREAD_FACT], fact_limit, order_by="time"),
                Query([HasId([derive_bookmark_id(thread)])], 1),
            ]
        )
        return (
            [parse_as(Passage, point) for point in reversed(passages)],
            [parse_as(Fact, point) for point in facts],
            parse_as(Bookmark, bookmarks[0]) if bookmarks else None,
        )

    # The audit log.

    def find_tombstones(self, thread: str | None = None) -> list[AuditEntry]:
        in_thread = [] if thread is None else [match_any("thread", thread)]
        return list(self._scan(AuditEntry, *in_thread, _TOMBSTONE))

    def count_tombstones(self) -> int:
        return self.collection.count([_TOMBSTONE])

    def find_deletion_intents(self) -> list[AuditEntry]:
        return self._find_by_field(AuditEntry, PARTITION_FIELD, [Partition.DELETION_INTENT])

    def scan_audit_log(self, after: float) -> Iterator[AuditEntry]:
        return self._scan(AuditEntry, Range("time", above=after))
