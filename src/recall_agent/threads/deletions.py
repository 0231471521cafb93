"""Finds the deletions that apply to one thread, from its turn records and the user's tombstones."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from langchain_core.messages import AnyMessage

from recall_agent.memory.masking.hashes import HashedPhraseMatcher
from recall_agent.memory.records import (
    UNDATED,
    AuditEntry,
    Bookmark,
    Episode,
    TurnRecord,
    derive_bookmark_id,
    derive_episode_id,
    derive_id,
)
from recall_agent.memory.records.audit import PRIVATE_REASON, HashedPhrase
from recall_agent.memory.repository import RecordRepository
from recall_agent.threads.metadata import (
    Messages,
    TurnMetadata,
    get_message_time,
    list_thread_ids,
    split_turns,
)


class Exposure(NamedTuple):
    """The period in which a thread's turns could repeat the records of one deletion."""

    start: datetime
    """When the thread first held or was shown one of them."""
    end: datetime
    """When they were deleted. The user can say the same thing again afterwards."""
    values: Sequence[HashedPhrase]


@dataclass(frozen=True)
class ThreadDeletions:
    """The deletions that apply to one thread."""

    watermark: str = ""
    """Identifies them: any further deletion changes it. It is empty if there is none."""
    deleted_ids: frozenset[str] = frozenset()
    deleted_output_ids: frozenset[str] = frozenset()
    """Requests that stay, while the rest of their turn is erased."""
    private_ids: frozenset[str] = frozenset()
    """Messages that are deleted from memory, but stay in their thread."""
    exposures: Sequence[Exposure] = ()
    hash_key: str = ""
    erased_at: float | None = None
    """When the user was erased, if the thread is older than that."""
    open_steps: Sequence[str] = ()
    """The steps of the thread's plan that no deletion concerns."""

    @property
    def has_deleted_text(self) -> bool:
        """False if the thread was shown nothing deleted, and so keeps its history."""
        return bool(self.exposures or self.erased_at)

    def is_erased(self, time: datetime | None) -> bool:
        return bool(time and self.erased_at and time.timestamp() <= self.erased_at)

    def list_exposures(self, time: datetime | None) -> list[Exposure]:
        """Return the exposures of a turn that began at `time`: all, if that is unknown."""
        return [e for e in self.exposures if not time or e.start <= time <= e.end]

    def is_after_deletions(self, time: datetime | None) -> bool:
        return all(time and exposure.end < time for exposure in self.exposures)

    def build_matcher(self, time: datetime | None) -> HashedPhraseMatcher:
        values = [value for exposure in self.list_exposures(time) for value in exposure.values]
        return HashedPhraseMatcher(self.hash_key, values)


class TombstoneIndex:
    """One user's tombstones, loaded once for all threads. The constructor and `find` block."""

    def __init__(
        self, repository: RecordRepository, tombstones: Sequence[AuditEntry] | None = None
    ) -> None:
        self._repository = repository
        self._erased_at = repository.get_erasure_time()
        self._by_thread: dict[str | None, list[AuditEntry]] = defaultdict(list)
        self._by_record: dict[str, list[AuditEntry]] = defaultdict(list)
        for entry in repository.find_tombstones() if tombstones is None else tombstones:
            self._by_thread[entry.thread].append(entry)
            for id in (*entry.ids, *entry.linked_ids) if entry.reason != PRIVATE_REASON else ():
                self._by_record[id].append(entry)

    def find(self, thread: str, messages: Messages) -> ThreadDeletions:
        """Return the deletions that apply to `thread`, whose latest state has `messages`."""
        threads, turns = list_thread_ids(thread, messages), split_turns(messages)
        own = [entry for id in threads for entry in self._by_thread.get(id, ())]
        exposures: dict[str, Exposure] = {}
        for time, record_id in self._iter_links(threads, turns, own) if self._by_record else ():
            for entry in self._by_record.get(record_id, ()):
                earlier = exposures.get(entry.id)
                if time <= (earlier.start if earlier else entry.at):
                    exposures[entry.id] = Exposure(time, entry.at, entry.values)
        deleted = [entry for entry in own if entry.message_id and not entry.masked]
        episodes = [entry for entry in deleted if _is_episode_tombstone(entry)]
        passages = [entry for entry in deleted if not _is_episode_tombstone(entry)]
        private_ids = _get_message_ids(passages, is_private=True)
        erased_at = self._erased_at if self._predates_erasure(turns) else None
        versions = sorted(f"{id} {exposure.end}" for id, exposure in exposures.items())
        if not (versions or private_ids or erased_at):
            return ThreadDeletions()
        bookmarks = self._repository.get(Bookmark, [derive_bookmark_id(thread)])
        return ThreadDeletions(
            watermark=derive_id("purge", versions, sorted(private_ids), erased_at)[:13],
            deleted_ids=_get_message_ids(passages) - private_ids,
            deleted_output_ids=_get_message_ids(episodes) | self._find_legacy_repeats(turns),
            private_ids=private_ids,
            exposures=[*exposures.values()],
            hash_key=self._repository.key,
            erased_at=erased_at,
            open_steps=[step for bookmark in bookmarks for step in bookmark.unfinished],
        )

    def _iter_links(
        self, threads: set[str], turns: Sequence[Messages], own: Sequence[AuditEntry]
    ) -> Iterator[tuple[datetime, str]]:
        """Yield the id of each record that the thread held or was shown, with the turn's time."""
        times = {message.id: _get_start_time(turn) for turn in turns for message in turn}
        for entry in own:  # A message that the state lacks was summarized, or is in another branch.
            time = times.get(entry.message_id, UNDATED) if entry.message_id else entry.at
            yield min(time, entry.at), entry.ids[0]
        records: list[TurnRecord | Episode] = [
            *self._repository.find_by_thread(TurnRecord, threads)
        ]
        if _list_unrecorded_turns(turns, records):  # Earlier releases kept the links in episodes.
            records += self._repository.find_by_thread(Episode, threads)
        yield from ((record.at, id) for record in records for id in record.shown)
        for turn in turns:
            yield from ((_get_start_time(turn), id) for id in TurnMetadata(turn[0]).repeated_ids)
        # A turn with no links may have been shown anything that the user's erasure did not remove.
        starts = map(_get_start_time, _list_unrecorded_turns(turns, records))
        if start := min((t for t in starts if not self._is_erased(t)), default=None):
            yield from ((start, id) for id in self._by_record)

    def _find_legacy_repeats(self, turns: Sequence[Messages]) -> frozenset[str]:
        """Return the unstored turns that repeat a record which release 0.3 deleted.

        It kept no hashes of the values, so their output cannot be masked.
        """

        def is_unhashed(record_id: str, request: AnyMessage) -> bool:
            time = get_message_time(request) or UNDATED
            entries = [entry for entry in self._by_record.get(record_id, ()) if entry.at > time]
            return bool(entries) and not any(entry.linked_ids for entry in entries)

        return frozenset(
            str(request.id)
            for request, *_ in turns
            if TurnMetadata(request).is_private
            and any(is_unhashed(id, request) for id in TurnMetadata(request).repeated_ids)
        )

    def _predates_erasure(self, turns: Sequence[Messages]) -> bool:
        """Release 0.2 wrote no times, so a finished turn without one may predate it too."""
        times = (get_message_time(turn[0]) or (UNDATED if turn[1:] else None) for turn in turns)
        return bool(self._erased_at) and any(t == UNDATED or self._is_erased(t) for t in times if t)

    def _is_erased(self, time: datetime) -> bool:
        return time != UNDATED and time.timestamp() <= (self._erased_at or 0)


def _list_unrecorded_turns(
    turns: Sequence[Messages], records: Sequence[TurnRecord | Episode]
) -> list[Messages]:
    """Return the turns that have output and could read memory, but have none of `records`."""
    recorded_ids = {record.message_id for record in records}
    return [
        turn
        for turn in turns
        if turn[1:] and turn[0].id not in recorded_ids and not TurnMetadata(turn[0]).is_incognito
    ]


def _get_start_time(turn: Messages) -> datetime:
    return get_message_time(turn[0]) or UNDATED


def _is_episode_tombstone(entry: AuditEntry) -> bool:
    return entry.ids == [derive_episode_id(entry.thread or "", entry.message_id or "")]


def _get_message_ids(entries: Sequence[AuditEntry], *, is_private: bool = False) -> frozenset[str]:
    matches = (entry for entry in entries if (entry.reason == PRIVATE_REASON) == is_private)
    return frozenset(str(entry.message_id) for entry in matches)
