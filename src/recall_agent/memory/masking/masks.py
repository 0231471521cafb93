"""Masks a deleted value in the agent's later output, where provenance links the two.

A reply keeps the rest of its text. A reply that has the value for another reason is not changed.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from pydantic import BaseModel

from recall_agent.memory.masking.hashes import hash_phrases
from recall_agent.memory.masking.phrases import (
    Phrase,
    PhraseMatcher,
    Span,
    build_fact_phrases,
    iter_word_phrases,
    mask_spans,
)
from recall_agent.memory.records import (
    AuditEntry,
    Bookmark,
    Episode,
    Fact,
    Passage,
    Record,
    TurnRecord,
    derive_id,
    derive_passage_id,
    get_current_time,
    is_dated,
)
from recall_agent.memory.records.audit import PRIVATE_REASON, derive_completion_id
from recall_agent.memory.records.diagnostics import RejectedClaim
from recall_agent.memory.repository import RecordRepository
from recall_agent.storage.process_local import ProcessLocal

# The hash of a common word is easy to guess, so the hashes of a long message would reveal it.
MAX_HASHED_COMMON_WORDS = 12

type Output = Passage | Episode | Bookmark
type SpanFinder = Callable[[str], list[Span]]

_mask_locks = ProcessLocal(WeakValueDictionary[str, threading.Lock])
_mask_locks_guard = ProcessLocal(threading.Lock)


@dataclass
class DeletedValues:
    """The phrases that reveal the deleted records."""

    first_times: dict[Phrase, datetime] = field(default_factory=dict)
    """When each was first stored. An earlier reply cannot have taken it from a deleted record."""
    common_words: set[Phrase] = field(default_factory=set)
    """The phrases that are masked only on a recorded link, as they may occur by chance."""
    incidental: set[Phrase] = field(default_factory=set)
    """The phrases that only a reply has, which was selected beside what the user said."""

    def add(self, phrase: Phrase, time: datetime) -> None:
        self.first_times[phrase] = min(time, self.first_times.get(phrase, time))

    def is_older(self, phrase: Phrase, time: datetime) -> bool:
        """Return whether `phrase` was stored by `time`, or `time` is unknown."""
        return self.first_times[phrase] <= time or not is_dated(time)

    def list_reported_phrases(self) -> set[Phrase]:
        """Return the phrases that make the deletion partial if a kept record has them."""
        return self.first_times.keys() - self.common_words - self.incidental

    def list_thread_phrases(self) -> set[Phrase]:
        """Return the phrases, without the common words if there are too many to hash."""
        is_long = len(self.common_words) > MAX_HASHED_COMMON_WORDS
        return self.first_times.keys() - (self.common_words if is_long else set())

    def add_facts(self, facts: Iterable[Fact]) -> None:
        for fact in facts:
            for phrase in build_fact_phrases(fact):
                self.add(phrase, fact.at)

    def add_messages(
        self,
        repository: RecordRepository,
        passages: Sequence[Passage],
        fact_source_ids: Collection[str],
        deleted_ids: Collection[str],
    ) -> None:
        """Add the words of `passages` that occur in no fact, document or request that is kept.

        Of a reply, and of a request that gave a fact, only identifiers and names count.
        """
        words, identifiers, user_phrases = DeletedValues(), set(), set(self.first_times)
        for passage in passages:
            has_no_fact = passage.role == "user" and passage.id not in fact_source_ids
            for phrase, is_identifier in iter_word_phrases(passage.text):
                if is_identifier or has_no_fact:
                    words.add(phrase, passage.at)
                if is_identifier:
                    identifiers.add(phrase)
                if passage.role == "user":
                    user_phrases.add(phrase)
        kept = _find_kept_phrases(repository, PhraseMatcher(words.first_times), deleted_ids)
        if user_phrases:
            self.incidental = words.first_times.keys() - user_phrases
            kept |= _find_earlier_phrases(repository, words, self.incidental, deleted_ids)
        for phrase in words.first_times.keys() - kept:
            if phrase not in identifiers and phrase not in self.first_times:
                self.common_words.add(phrase)
            self.add(phrase, words.first_times[phrase])


@dataclass
class Masks:
    records: list[Passage | Episode] = field(default_factory=list)
    """The masked versions of the records."""
    deleted: list[Bookmark | RejectedClaim] = field(default_factory=list)
    """The thread summaries and rejected claims that have a value. They are not worth masking."""
    thread_phrases: set[Phrase] = field(default_factory=set)
    """What to mask in threads, which also hold text that memory never stored."""


class SpaceOrigin(NamedTuple):
    """Describes a deletion in a space, as it applies to one user."""

    predates_links: bool
    """A deleted record was stored by a release that wrote no turn records."""
    is_known_reader: bool


class _Link(Enum):
    RECORDED = auto()
    UNKNOWN = auto()
    """The output has no turn record, as it was imported or stored by an earlier release."""
    NONE = auto()


def get_mask_lock(repository: RecordRepository) -> threading.Lock:
    """Hold it from `build_masks` to `apply_masks`, or one deletion can undo another's masks."""
    with _mask_locks_guard.get():
        return _mask_locks.get().setdefault(repository.key, threading.Lock())


def build_masks(
    repository: RecordRepository,
    deleted: Sequence[Record],
    values: DeletedValues,
    space_origin: SpaceOrigin | None = None,
) -> Masks:
    """Return the agent's output with `values` masked, where it descends from `deleted`."""
    matcher = PhraseMatcher(values.first_times)
    outputs = _load_outputs(repository, matcher, {record.id for record in deleted})
    threads = {parts[0].thread for parts in outputs}
    provenance = _Provenance(repository, deleted, threads, is_from_space=bool(space_origin))
    link_only_phrases = values.common_words
    if space_origin:
        threads = _find_possible_reader_threads(outputs, space_origin)
        if threads:  # The user's own records are a more likely source of a value.
            link_only_phrases = link_only_phrases | _find_kept_phrases(repository, matcher, ())
    masks = Masks(thread_phrases=values.list_thread_phrases())

    def find_spans(output: Output, link: _Link, text: str) -> list[Span]:
        matches = matcher.find_matches(text)
        if link is _Link.UNKNOWN:
            phrases = matches.keys() - link_only_phrases
            matches = {p: matches[p] for p in phrases if values.is_older(p, output.at)}
        masks.thread_phrases.update(matches)
        return [span for spans in matches.values() for span in spans]

    # In order of time, since a masked reply may itself have been shown in a later turn.
    for parts in sorted(outputs, key=lambda parts: (parts[0].at, isinstance(parts[0], Bookmark))):
        output, link = parts[0], provenance.find_link(parts[0])
        changed: Sequence[Passage | Episode] = []
        if link is _Link.NONE or (link is _Link.UNKNOWN and output.thread not in threads):
            changed = _mask_lesson(output, partial(find_spans, output, _Link.UNKNOWN))
        elif not isinstance(output, Bookmark):
            changed = _mask_output(parts, partial(find_spans, output, link))
        elif find_spans(output, link, output.search_text()):
            masks.deleted.append(output)
        masks.records += changed
        provenance.add(changed)
    # A rejected claim can repeat any fact or message that the extraction model was shown.
    reported = PhraseMatcher(values.list_reported_phrases())
    masks.deleted += (
        r for r in repository.scan(RejectedClaim) if reported.has_loose_match(r.claim)
    )
    return masks


def apply_masks(
    repository: RecordRepository, intent: AuditEntry, masks: Masks, deleted_ids: Sequence[str]
) -> None:
    """Write `masks`, delete the tombstoned `deleted_ids`, and write the entry for thread purges.

    The entry goes last, so a turn that starts after it was shown nothing that is deleted.
    """
    # A hash can be guessed, so it is kept only if a thread may need it. A private message stays
    # in its thread, and a memory that no turn has used has no threads.
    needs_hashes = intent.reason != PRIVATE_REASON and repository.count_records("turn", "episode")
    phrases = hash_phrases(repository.key, masks.thread_phrases if needs_hashes else ())
    linked_ids = {*intent.linked_ids, *deleted_ids, *(record.id for record in masks.records)}
    fields = {"linked_ids": sorted(linked_ids), "values": [*{*intent.values, *phrases}]}
    # A resumed deletion can no longer read the values from the records.
    repository.add([intent := intent.model_copy(update=fields)], intent.reason, overwrite=True)
    repository.write_masked(masks.records, intent.reason)
    # Any delete compacts the shard, which also removes the text from before the masks.
    repository.delete_tombstoned(deleted_ids or [derive_id("no record")])
    entry = AuditEntry(
        id=derive_completion_id(intent.id),
        at=get_current_time(),
        **intent.model_dump(include={"action", "actor", "reason", *fields}),
        ids=[],
    )
    repository.add([entry], intent.reason)


def _find_possible_reader_threads(
    outputs: Sequence[Sequence[Output]], origin: SpaceOrigin
) -> set[str]:
    """Return the threads in which output with no turn record can descend from the space."""
    return {
        output.thread
        for output, *_ in (outputs if origin.predates_links else ())
        if origin.is_known_reader or (isinstance(output, Passage) and "memory" in output.origins)
    }


def _find_kept_phrases(
    repository: RecordRepository, matcher: PhraseMatcher, deleted_ids: Collection[str]
) -> set[Phrase]:
    """Return the phrases that occur in a fact, document or request that is not deleted."""
    records = matcher.find_candidates(repository, ["message", "fact", "document"])
    kept = (record for record in records if record.id not in deleted_ids and not _is_reply(record))
    return {phrase for record in kept for phrase in matcher.find_matches(record.search_text())}


def _find_earlier_phrases(
    repository: RecordRepository,
    values: DeletedValues,
    phrases: set[Phrase],
    deleted_ids: Collection[str],
) -> set[Phrase]:
    """Return those of `phrases` that a kept message had first, and so have another source."""
    matcher = PhraseMatcher(phrases)
    return {
        phrase
        for record in matcher.find_candidates(repository, ["message"])
        if record.id not in deleted_ids
        for phrase in matcher.find_matches(record.search_text())
        if record.at < values.first_times[phrase]
    }


def _mask_output(parts: Sequence[Output], find_spans: SpanFinder) -> list[Passage | Episode]:
    """Return the masked version of each of `parts` that has a match."""
    if isinstance(episode := parts[0], Episode):
        return [masked] if (masked := _mask_episode(episode, find_spans)) != episode else []
    passages = [part for part in parts if isinstance(part, Passage)]
    texts = [passage.text for passage in passages]
    return [
        passage.model_copy(update={"text": text, "masked": True})
        for passage, text in zip(
            passages, mask_spans(texts, find_spans("".join(texts))), strict=True
        )
        if text != passage.text
    ]


def _is_reply(record: Record) -> bool:
    return isinstance(record, Passage) and record.role == "assistant"


def _load_outputs(
    repository: RecordRepository, matcher: PhraseMatcher, deleted_ids: Collection[str]
) -> list[Sequence[Output]]:
    """Return what the agent wrote that can have a match: each reply as all of its parts."""
    candidates = matcher.find_candidates(repository, ["message", "episode", "bookmark"])
    replies = [r for r in candidates if isinstance(r, Passage) and _is_reply(r)]
    parts_by_id: dict[str, list[Passage]] = defaultdict(list)
    part_ids = (
        derive_passage_id(r.thread, r.message_id, n) for r in replies for n in range(r.parts)
    )
    for part in sorted(repository.get(Passage, part_ids), key=lambda part: part.part):
        if part.id not in deleted_ids:
            parts_by_id[derive_passage_id(part.thread, part.message_id)].append(part)
    # The episode of a turn with no tool steps has no terms, and is found through its reply.
    episodes = repository.find_dependents(Episode, parts_by_id)
    others = {r.id: r for r in (*candidates, *episodes) if isinstance(r, Episode | Bookmark)}
    return [*parts_by_id.values(), *([r] for id, r in others.items() if id not in deleted_ids)]


class _Provenance:
    """Tracks the records that have a deleted value, and the time at which each thread saw one."""

    def __init__(
        self,
        repository: RecordRepository,
        deleted: Sequence[Record],
        threads: Iterable[str],
        is_from_space: bool,
    ) -> None:
        self._turns_by_shown_id: dict[str, list[TurnRecord]] = defaultdict(list)
        self._linked_threads: set[str] = set()
        self._turn_ids: set[tuple[str, str | None]] = set()
        self._exposure_times: dict[str, datetime] = {}
        for turn in repository.find_by_thread(TurnRecord, threads):
            self._turn_ids.add((turn.thread, turn.message_id))
            self._linked_threads.add(turn.thread)
            for id in turn.shown:
                self._turns_by_shown_id[id].append(turn)
        # The threads of a space are unrelated to the user's threads of the same name.
        own = [] if is_from_space else deleted
        self._expose(turn for r in deleted for turn in self._turns_by_shown_id.get(r.id, ()))
        self.add(own)
        # A user can agree to a value that the reply before their message proposed.
        requests = (r for r in own if isinstance(r, Passage) and r.role == "user")
        self._answered_ids = {(request.thread, request.follows) for request in requests}

    def add(self, records: Iterable[Record]) -> None:
        for record in records:
            self._expose([record] if isinstance(record, Passage | Episode) else [])
            self._expose(self._turns_by_shown_id.get(record.id, ()))

    def _expose(self, origins: Iterable[Passage | Episode | TurnRecord]) -> None:
        for origin in origins:
            earlier = self._exposure_times.get(origin.thread, origin.at)
            self._exposure_times[origin.thread] = min(earlier, origin.at)

    def find_link(self, output: Output) -> _Link:
        exposure_time = self._exposure_times.get(output.thread)
        if exposure_time and exposure_time <= output.at:
            return _Link.RECORDED
        if isinstance(output, Bookmark):
            return _Link.NONE if output.thread in self._linked_threads else _Link.UNKNOWN
        reply_id = output.message_id if isinstance(output, Passage) else output.reply_id
        if reply_id and (output.thread, reply_id) in self._answered_ids:
            return _Link.RECORDED
        request_id = output.follows if isinstance(output, Passage) else output.message_id
        return _Link.NONE if (output.thread, request_id) in self._turn_ids else _Link.UNKNOWN


def _mask_lesson(output: Output, find_spans: SpanFinder) -> list[Episode]:
    """A lesson needs no link: the extraction model sees facts that the turn was not shown."""
    if not isinstance(output, Episode) or not (spans := find_spans(output.lesson)):
        return []
    return [output.model_copy(update={"lesson": mask_spans([output.lesson], spans)[0]})]


def _mask_episode(episode: Episode, find_spans: SpanFinder) -> Episode:
    """Mask the fields that the agent wrote. `task` and `feedback` are the user's own words."""

    def mask_fields[M: BaseModel](model: M, *names: str) -> M:
        texts = {name: getattr(model, name) for name in names}
        return model.model_copy(
            update={n: mask_spans([t], find_spans(t))[0] for n, t in texts.items()}
        )

    steps = [mask_fields(step, "arguments", "error", "result") for step in episode.steps]
    return mask_fields(episode, "outcome", "lesson").model_copy(update={"steps": steps})
