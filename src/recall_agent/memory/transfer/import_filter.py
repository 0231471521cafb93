"""Compares imported entries with stored messages and tombstones, to decide what is stored."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property

from recall_agent.memory.messages import load_message_parts
from recall_agent.memory.records import (
    AuditEntry,
    BaseRecord,
    Message,
    Passage,
    derive_id,
    derive_passage_id,
    derive_tombstone_id,
)
from recall_agent.memory.records.audit import format_message_content, list_content_variants
from recall_agent.memory.redaction import KnownSecrets
from recall_agent.memory.redaction.repeats import is_same_text
from recall_agent.memory.redaction.rule import MARKER_PREFIX
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.transfer.apps import CITATION_PATTERN
from recall_agent.memory.transfer.input_models import SkipReason, SkipReport
from recall_agent.text.chunking import split_passages

# The reason that is stored in audit entries.
IMPORT_REASON = "imported"

_MARKER_PATTERN = re.compile(rf"{re.escape(MARKER_PREFIX)}[^\]]*\]")


class ImportFilter:
    """Filters the batches of one import, in file order."""

    def __init__(self, repository: RecordRepository, report: SkipReport) -> None:
        self._repository, self._report = repository, report
        self._threads_with_deleted_request: set[str] = set()
        self._deleted_ids: set[str] = set()

    def filter_messages(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Yield the messages to store. None of them overwrites a stored message."""
        repository = self._repository
        ids = [derive_passage_id(message.thread, message.id) for message in messages]
        stored = self._load_stored_parts(ids)
        entries = repository.get(AuditEntry, map(derive_tombstone_id, ids))
        id_tombstones = {id: entry for entry in entries for id in entry.ids}
        texts = [repository.sanitize_text(message.content) for message in messages]
        # The repository also redacts each passage separately.
        parts = [list(map(repository.sanitize_text, split_passages(text))) for text in texts]
        contents = [
            [format_message_content(message.role, part, message.at) for part in message_parts]
            for message, message_parts in zip(messages, parts, strict=True)
        ]
        tombstones = repository.find_tombstones_by_content(c for cs in contents for c in cs)
        for index, (message, id) in enumerate(zip(messages, ids, strict=True)):
            if message.role == "user":
                self._threads_with_deleted_request.discard(message.thread)
            if id in stored and _is_same_message(stored[id], "".join(parts[index])):
                if len(stored[id]) < stored[id][0].parts:
                    yield message  # An interrupted import stored only its first passages.
            elif message.thread in self._threads_with_deleted_request:
                continue
            elif all(self._is_deleted(tombstones, c, message.at) for c in contents[index]):
                if message.role == "user":
                    self._threads_with_deleted_request.add(message.thread)
            elif id in id_tombstones:
                if id_tombstones[id].content_hash:
                    self._report.add_skip(SkipReason.SUPERSEDED)
            elif id not in stored:
                yield message
            elif self._write_counts[id] > 1:
                self._report.add_skip(SkipReason.SUPERSEDED)
            else:
                # Another log uses the same ids. This derivation is stored: tombstones match by id.
                yield message.model_copy(update={"id": derive_id(message.id, texts[index])})

    def filter_records[R: BaseRecord](self, records: Sequence[R]) -> Iterator[R]:
        """Yield `records`, except new ones with deleted content and those derived from them."""
        variants = [list_content_variants(record) for record in records]
        tombstones = self._repository.find_tombstones_by_content(c for v in variants for c in v)
        matching_ids = {
            record.id
            for record, contents in zip(records, variants, strict=True)
            if any(self._is_deleted(tombstones, content, record.at) for content in contents)
        }
        stored_ids = {record.id for record in self._repository.get(BaseRecord, matching_ids)}
        self._deleted_ids |= matching_ids - stored_ids
        return (r for r in records if self._deleted_ids.isdisjoint([r.id, *r.source_ids]))

    def _is_deleted(
        self, tombstones: Mapping[str, list[AuditEntry]], content: str, at: datetime
    ) -> bool:
        """Return whether `content` was deleted, and was not said again afterwards at `at`."""
        now = self._repository.started_at
        return any(not tombstone.at < at <= now for tombstone in tombstones.get(content, ()))

    def _load_stored_parts(self, first_ids: Sequence[str]) -> dict[str, list[Passage]]:
        """Return the passages of each stored message, by the id of its first passage."""
        passages = load_message_parts(self._repository, self._repository.get(Passage, first_ids))
        parts = defaultdict(list)
        for passage in sorted(passages, key=lambda passage: passage.part):
            parts[derive_passage_id(passage.thread, passage.message_id)].append(passage)
        return dict(parts)

    @cached_property
    def _write_counts(self) -> Counter[str]:
        """The number of writes of each record, not counting restores. An edit adds one."""
        entries = self._repository.scan(AuditEntry)
        writes = (e for e in entries if e.action == "add" and e.reason != IMPORT_REASON)
        return Counter(id for entry in writes for id in entry.ids)


def _is_same_message(stored: Sequence[Passage], text: str) -> bool:
    """Return whether `stored` has the words of `text`. A redacted word matches any word."""
    stored_text = "".join(passage.text for passage in stored)
    if len(stored) < stored[0].parts:
        return text.startswith(stored_text)
    # An earlier release may have redacted other secrets, and it kept ChatGPT's citations.
    texts = (CITATION_PATTERN.sub("", t) for t in (stored_text, text))
    return is_same_text(*(_MARKER_PATTERN.sub(KnownSecrets.marker, t) for t in texts))
