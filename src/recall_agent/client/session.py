"""The engine calls that one turn needs. `conversation/` reaches the repository only here."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Concatenate, NamedTuple

from recall_agent.client.deletion import load_deletion_version
from recall_agent.client.user_memory import UserMemory
from recall_agent.errors import ErasedError
from recall_agent.memory.deletion.cascade import DeletionRequest
from recall_agent.memory.deletion.execution import DeletionResult, execute_deletion
from recall_agent.memory.deletion.selection import (
    DeletionCandidate,
    DeletionSelection,
    build_deletion_request,
    describe_selection,
    find_deletion_candidates,
)
from recall_agent.memory.episodes import record_episode
from recall_agent.memory.extraction.acceptance import ExtractionResult, accept_claims
from recall_agent.memory.extraction.queue import load_message_batch
from recall_agent.memory.extraction.schema import Claim, Guide
from recall_agent.memory.extraction.sharing import share_fact
from recall_agent.memory.messages import (
    add_messages,
    hide_alternatives,
    hide_passages,
    load_message_parts,
    restore_passages,
)
from recall_agent.memory.records import (
    AuditEntry,
    BaseRecord,
    Bookmark,
    Episode,
    Fact,
    Message,
    Passage,
    TurnRecord,
    derive_mask_id,
    derive_passage_id,
    derive_tombstone_id,
    derive_turn_id,
    get_current_time,
)
from recall_agent.memory.records.audit import PRIVATE_REASON
from recall_agent.memory.records.diagnostics import NearMiss, RejectedClaim
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.retrieval.candidates import Item
from recall_agent.memory.spaces import record_space_reader
from recall_agent.threads.deletions import ThreadDeletions, TombstoneIndex
from recall_agent.threads.metadata import Messages, list_thread_ids

MAX_SUMMARY_REQUESTS = 4
MAX_THREAD_FACTS = 20


class StoredThread(NamedTuple):
    """What memory holds of the end of a thread."""

    requests: list[str]
    """The text of the last few. None is private or limited to this thread."""
    thread_facts: list[Fact]
    bookmark: Bookmark | None


async def run_in_session[**P, T](
    user: UserMemory,
    thread: str,
    work: Callable[Concatenate[MemorySession, P], T],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> T:
    """Run the blocking function `work` in a worker thread, with a session as its first argument."""
    return await user._run(
        lambda repository: work(MemorySession(repository, thread), *args, **kwargs)
    )


async def load_tombstone_index(user: UserMemory) -> TombstoneIndex:
    return await user._run(TombstoneIndex)


async def load_server_purge_version(user: UserMemory) -> tuple[str, list[str]]:
    """Return the deletion version, and the ids of the intents that await the server's threads."""

    def load_version(repository: RecordRepository) -> tuple[str, list[str]]:
        intents = repository.find_deletion_intents()
        return load_deletion_version(repository), sorted(i.id for i in intents if i.awaits_server)

    return await user._run(load_version)


async def delete_server_intents(user: UserMemory, ids: Sequence[str]) -> None:
    if ids:
        await user._run(RecordRepository.delete_intents, ids)


@dataclass(frozen=True)
class MemorySession:
    """One user's memory, as one thread uses it. Every method blocks."""

    _repository: RecordRepository
    thread: str

    def with_start_time(self, time: datetime) -> MemorySession:
        """Return a session whose writes are refused if the user was erased after `time`."""
        return replace(self, _repository=replace(self._repository, started_at=time))

    # Messages and episodes.

    def add_messages(
        self, messages: Sequence[Message], held_ids: Collection[str], branched_at: datetime | None
    ) -> None:
        """Store a turn's messages, and hide those they supersede unless in `held_ids`."""
        add_messages(self._repository, messages)
        hide_alternatives(self._repository, messages, held_ids, branched_at)

    def hide_messages(self, message_ids: Iterable[str]) -> None:
        hide_passages(self._repository, self._load_passages(message_ids))

    def reject_messages(self, message_ids: Sequence[str]) -> None:
        """Write tombstones for those of another user's messages that are not stored."""
        stored_ids = {passage.message_id for passage in self._load_passages(message_ids)}
        passages = [
            Passage(
                id=derive_passage_id(self.thread, id),
                at=get_current_time(),
                message_id=id,
                thread=self.thread,
                position=0,
                role="user",
                text="",
            )
            for id in message_ids
            if id not in stored_ids
        ]
        self._repository.write_tombstones(passages, "it was another user's")

    def record_shown(
        self,
        request_id: str,
        time: datetime,
        items: Sequence[Item],
        near_misses: Sequence[NearMiss] = (),
    ) -> None:
        """Record that a turn is shown `items`. Call it before the model sees them.

        Each call writes a record of its own, so that parallel tool calls cannot lose a link.
        """
        for name in {item.space for item in items if item.space}:
            space = replace(self._repository, user_id=name, space=name)
            record_space_reader(space, self._repository.user_id)
        self.record_links(request_id, time, [item.id for item in items], near_misses)

    def record_links(
        self, request_id: str, time: datetime, ids: list[str], near_misses: Sequence[NearMiss] = ()
    ) -> None:
        """Record that a turn holds text of the records `ids`, so that their deletion reaches it."""
        id = derive_turn_id(self.thread, request_id, ids)
        turn = TurnRecord(
            id=id,
            at=time,
            thread=self.thread,
            message_id=request_id,
            shown=ids,
            near_misses=[*near_misses],
        )
        # A turn that resumes after its user's erasure is shown nothing, and must still be purged.
        with nullcontext() if ids else suppress(ErasedError):
            self._repository.add([turn], "shown in a turn")

    def record_episode(self, episode: Episode, bookmark: Bookmark | None = None) -> bool:
        return record_episode(self._repository, episode, bookmark)

    def add_bookmark(self, bookmark: Bookmark) -> None:
        self._repository.add([bookmark], "a turn ended")

    def load_stored_thread(self) -> StoredThread:
        passages, facts, bookmark = self._repository.load_thread_tail(
            self.thread, 4 * MAX_SUMMARY_REQUESTS, MAX_THREAD_FACTS
        )
        requests = [p.text for p in passages if p.role == "user" and not p.part]
        return StoredThread(requests[-MAX_SUMMARY_REQUESTS:], facts, bookmark)

    # Facts.

    def accept_claim(
        self, guide: Guide, message_id: str, claim: Claim, replaced: Fact | None
    ) -> ExtractionResult:
        """Ground `claim` in a message, and store it. `replaced` becomes known fact 1."""
        batch = load_message_batch(self._repository, self.thread, message_id)
        batch.known[:0] = [replaced] if replaced else []
        return accept_claims(self._repository, guide, batch, [claim])

    def find_facts_from(self, message_id: str) -> list[Fact]:
        parts = load_message_parts(self._repository, self._load_passages([message_id]))
        return self._repository.find_dependents(Fact, [part.id for part in parts])

    def share_fact(self, space_name: str, fact: Fact) -> Fact:
        """Contribute a copy of the user's `fact` to a space."""
        return share_fact(self._repository, space_name, fact)

    # Deletion.

    def load_thread_records(
        self, messages: Messages, *, restore_hidden: bool, has_branched: bool
    ) -> tuple[list[AuditEntry], list[Fact]]:
        """Return the thread's own tombstones, and the facts that are valid in it alone.

        With `restore_hidden`, the hidden messages among `messages` become visible again.
        """
        repository = self._repository
        records = repository.find_thread_local_records(list_thread_ids(self.thread, messages))
        if restore_hidden:
            hidden = (record for record in records if isinstance(record, Passage))
            restore_passages(repository, hidden, {str(m.id) for m in messages}, has_branched)
        tombstones = [record for record in records if isinstance(record, AuditEntry)]
        facts = [r for r in records if isinstance(r, Fact) and r.is_valid_at(get_current_time())]
        return tombstones, facts

    def load_deletion_version(self) -> str:
        return load_deletion_version(self._repository)

    def find_thread_deletions(
        self, messages: Messages, own_tombstones: Sequence[AuditEntry]
    ) -> ThreadDeletions:
        # A thread's first request has been shown nothing, so only its own tombstones can apply.
        index = TombstoneIndex(self._repository, None if messages[1:] else own_tombstones)
        return index.find(self.thread, messages)

    def has_deletions_since(self, time: datetime, shown_ids: Sequence[str]) -> bool:
        """Return whether anything that this thread held or was shown was deleted after `time`."""
        repository = self._repository
        entries = repository.scan_audit_log(time.timestamp() - 1)
        recent = [e for e in entries if e.action == "forget" and e.reason != PRIVATE_REASON]
        # `shown_ids` has neither the records of spaces nor those of earlier turns.
        if linked_ids := {id for entry in recent if entry.at > time for id in entry.linked_ids}:
            turns = repository.find_by_thread(TurnRecord, [self.thread])
            if any(linked_ids.intersection(turn.shown) for turn in turns):
                return True
        tombstones = [entry for entry in recent if entry.thread == self.thread]
        records = repository.get(
            BaseRecord,
            [*shown_ids, *map(derive_tombstone_id, shown_ids), *map(derive_mask_id, shown_ids)],
        )
        tombstones += [record for record in records if isinstance(record, AuditEntry)]
        return (
            any(tombstone.at > time for tombstone in tombstones)
            or not {record.id for record in records}.issuperset(shown_ids)
            or repository.is_erased_since(time)
        )

    def is_episode_deleted(self, episode: Episode) -> bool:
        return bool(self._repository.get(AuditEntry, [derive_tombstone_id(episode.id)]))

    def is_message_deleted(self, message_id: str) -> bool:
        tombstone_id = derive_tombstone_id(derive_passage_id(self.thread, message_id))
        return bool(self._repository.get(AuditEntry, [tombstone_id]))

    def find_deletion_candidates(
        self, texts: Sequence[str], hint: str, request_ids: Sequence[str]
    ) -> list[DeletionCandidate]:
        """Return what the last of the requests may refer to. That request itself comes last."""
        *earlier_ids, own_id = (derive_passage_id(self.thread, id) for id in request_ids)
        candidates = find_deletion_candidates(self._repository, texts, hint, earlier_ids)
        others = (candidate for candidate in candidates if candidate.id != own_id)
        return [*others, DeletionCandidate(own_id, "The last message, below")]

    def describe_selection(self, selection: DeletionSelection) -> list[DeletionCandidate]:
        return describe_selection(self._repository, selection)

    def delete_selection(
        self, selection: DeletionSelection, *, dry_run: bool = False
    ) -> DeletionResult:
        request = build_deletion_request(self._repository, selection, self.thread)
        return execute_deletion(self._repository, request, "the user asked", dry_run=dry_run)

    def delete_turn_output(
        self, episode: Episode, bookmark: Bookmark, reply_ids: Iterable[str]
    ) -> None:
        replies = load_message_parts(self._repository, self._load_passages(reply_ids))
        rejections = self._repository.find_dependents(RejectedClaim, episode.source_ids[:1])
        request = DeletionRequest([episode, bookmark, *replies, *rejections])
        execute_deletion(self._repository, request, "it may repeat what was forgotten")

    def _load_passages(self, message_ids: Iterable[str]) -> list[Passage]:
        ids = (derive_passage_id(self.thread, id) for id in message_ids)
        return self._repository.get(Passage, ids)
