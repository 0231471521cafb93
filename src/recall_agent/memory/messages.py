"""Stores messages as passages, and hides those that an edit or a rollback superseded."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from datetime import datetime, timedelta
from itertools import batched, count, takewhile
from weakref import WeakValueDictionary

from recall_agent.errors import InputError
from recall_agent.memory.facts.renames import redo_renames, undo_renames
from recall_agent.memory.facts.versions import delete_records, reconcile_keys
from recall_agent.memory.records import (
    UNDATED,
    BaseRecord,
    Episode,
    Fact,
    Message,
    Passage,
    clamp_to_now,
    derive_alternatives_key,
    derive_passage_id,
    derive_position_key,
)
from recall_agent.memory.records.passages import PENDING, PROCESSED
from recall_agent.memory.redaction import redact, secrets_in
from recall_agent.memory.redaction.repeats import (
    find_candidate_secrets,
    is_same_text,
    merge_cached_secrets,
)
from recall_agent.memory.repository import PAGE_SIZE, RecordRepository
from recall_agent.memory.spaces import withdraw_shared_facts
from recall_agent.text.analyzer import extract_terms
from recall_agent.text.chunking import split_passages
from recall_agent.text.reasoning import strip_reasoning_tags

# A burst is a run of consecutive user messages that one reply answers.
MAX_BURST_FOLLOW_UPS = 3
MAX_BURST_INTERVAL = timedelta(minutes=15)
# The number of a thread's last passages that are searched for the request of a reply.
MAX_REQUEST_DISTANCE = 16

_id_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
_id_locks_guard = threading.Lock()


def add_messages(repository: RecordRepository, messages: Iterable[Message]) -> int:
    """Store `messages`, overwriting any whose text changed. Return the number written.

    Raises `InputError`, before any write, if a message with no `thread` reuses an id.
    """
    messages = [_remove_reasoning(message) for message in messages]
    unthreaded = [m for m in messages if m.model_fields_set & {"id", "thread"} == {"id"}]
    with _id_locks_guard:
        lock = _id_locks.setdefault(repository.key, threading.Lock())
    with lock if unthreaded else nullcontext():
        _validate_unique_ids(repository, unthreaded)
        return sum(_add_batch(repository, batch) for batch in batched(messages, PAGE_SIZE))


def _remove_reasoning(message: Message) -> Message:
    answer = strip_reasoning_tags(message.content) if message.role == "assistant" else None
    is_changed = answer not in (None, message.content)
    return message.model_copy(update={"content": answer}) if is_changed else message


def load_passages(repository: RecordRepository, messages: Iterable[Message]) -> list[Passage]:
    """Return the stored passages that have the thread and id of one of `messages`."""
    firsts = repository.get(Passage, (derive_passage_id(m.thread, m.id) for m in messages))
    multipart = load_message_parts(repository, (first for first in firsts if first.parts > 1))
    return [first for first in firsts if first.parts == 1] + multipart


def load_message_parts(repository: RecordRepository, passages: Iterable[Passage]) -> list[Passage]:
    """Return all passages of the messages that `passages` belong to."""
    ids = (
        derive_passage_id(p.thread, p.message_id, part) for p in passages for part in range(p.parts)
    )
    return repository.get(Passage, ids)


def find_replies(repository: RecordRepository, passages: Sequence[Passage]) -> list[Passage]:
    """Return the replies to the user messages in `passages`, by `follows` or by position."""
    frontier = [passage for passage in passages if passage.role == "user"]
    keys = {derive_alternatives_key(p.thread, "assistant", p.message_id) for p in frontier}
    replies = repository.find_alternatives(keys)
    for step in count():
        previous = {
            derive_position_key(p.thread, p.position - p.part + p.parts): p for p in frontier
        }
        successors = repository.find_passages_at(previous)
        allow_user = step < MAX_BURST_FOLLOW_UPS
        frontier = [p for p in successors if _is_same_turn(previous[p.position_key], p, allow_user)]
        if not frontier:
            break
        replies += [passage for passage in frontier if passage.role == "assistant"]
    return load_message_parts(repository, replies)


def _is_same_turn(earlier: Passage, later: Passage, allow_user: bool) -> bool:
    if earlier.role != later.role:
        return later.role == "assistant"
    if later.role == "user" and later.follows not in (None, earlier.message_id):
        return False  # A reply that was not stored came between them.
    return later.at - earlier.at < MAX_BURST_INTERVAL and (allow_user or later.role == "assistant")


def _group_by_message(passages: Iterable[Passage]) -> dict[tuple[str, str], list[Passage]]:
    """Return the passages of each message in order, by thread and message id."""
    groups = defaultdict(list)
    for passage in sorted(passages, key=lambda passage: passage.part):
        groups[passage.thread, passage.message_id].append(passage)
    return groups


def _join_passages(passages: Iterable[Passage]) -> dict[tuple[str, str], str]:
    groups = _group_by_message(passages)
    return {key: "".join(passage.text for passage in parts) for key, parts in groups.items()}


def _validate_unique_ids(repository: RecordRepository, messages: Sequence[Message]) -> None:
    """Reject an id that has other text. Unrelated callers share the default thread."""
    passages = load_passages(repository, messages)
    texts = _join_passages(passages)
    masked_keys = {(passage.thread, passage.message_id) for passage in passages if passage.masked}
    for message in (m for m in messages if (m.thread, m.id) not in masked_keys):
        text = repository.sanitize_text(message.content)
        existing = texts.setdefault((message.thread, message.id), text)
        if is_same_text(existing, text):
            continue
        # The repository also redacts each passage separately.
        parts = split_passages(_redact_batch(repository, [message])[0])
        if existing != "".join(map(repository.sanitize_text, parts)):
            raise InputError(
                f"The id {repository.sanitize_text(message.id[:80])!r} belongs to a message with "
                "other text, so nothing was stored. Use a unique `id`, or set `thread`. To edit "
                f"that message, set `thread` to {message.thread!r}."
            )


def _redact_batch(repository: RecordRepository, messages: Sequence[Message]) -> list[str]:
    """Return the text of each of `messages`, without the secrets of any message in its thread."""
    texts = [repository.sanitize_text(message.content) for message in messages]
    if not repository.settings.redact:
        return texts
    indexes_by_thread = defaultdict(list)
    for index, message in enumerate(messages):
        indexes_by_thread[message.thread].append(index)
    for thread, indexes in indexes_by_thread.items():
        redacted = (messages[i] for i in indexes if texts[i] != messages[i].content)
        secrets_by_message = merge_cached_secrets(
            (repository.backend(), repository.key, thread),
            {message.id: secrets_in(message.content) for message in redacted},
        )
        secrets = {secret for values in secrets_by_message.values() for secret in values}
        replies = list(takewhile(lambda index: messages[index].role != "user", indexes))
        # Another process, or one that has exited, may have stored the request of these replies.
        request = _load_last_request(repository, thread) if replies else []
        if request and request[0].message_id not in secrets_by_message:
            [request_text] = _join_passages(request).values()
            for index in replies:
                texts[index] = redact(
                    texts[index], secrets | find_candidate_secrets(texts[index], request_text)
                )
        for index in indexes if secrets else ():
            texts[index] = redact(texts[index], secrets)
    return texts


def _load_last_request(repository: RecordRepository, thread: str) -> list[Passage]:
    requests = repository.find_last_user_passage(thread, MAX_REQUEST_DISTANCE)
    return load_message_parts(repository, requests)


def _add_batch(repository: RecordRepository, messages: Sequence[Message]) -> int:
    latest = {(message.thread, message.id): message for message in messages}
    texts = dict(
        zip(((m.thread, m.id) for m in messages), _redact_batch(repository, messages), strict=True)
    )
    stored = {passage.id: passage for passage in load_passages(repository, messages)}
    old_passages = list(stored.values())
    for key, stored_text in _join_passages(old_passages).items():
        # A resent message must not restore a secret that is no longer cached.
        if is_same_text(stored_text, texts[key]):
            texts[key] = stored_text
    last_positions = repository.load_last_positions(list({message.thread for message in messages}))
    changed, outdated_ids = [], []
    for key, message in latest.items():
        for passage in _build_passages(message, texts[key]):
            existing = stored.pop(passage.id, None)
            if not existing:
                last_positions[message.thread] += 1
                changed.append(
                    passage.model_copy(update={"position": last_positions[message.thread]})
                )
            elif existing.text != passage.text and not existing.masked:
                outdated_ids.append(existing.id)
                changed.append(passage.model_copy(update={"position": existing.position}))
    # Delete the records derived from the old text. The new text is pending extraction.
    replaced_ids = {*outdated_ids, *stored}
    for (thread, id), passages in _group_by_message(
        p for p in old_passages if p.id in replaced_ids
    ).items():
        held_ids = {message.id for message in messages if message.thread == thread}
        replies = _find_repeating_replies(repository, passages, texts[thread, id], held_ids)
        _set_hidden(repository, replies, True)
    dependents = repository.find_dependents(BaseRecord, replaced_ids)
    undo_renames(repository, [record for record in dependents if isinstance(record, Fact)])
    delete_records(repository, dependents, "its message changed")
    written = repository.add(changed, "said in a conversation", overwrite=True)
    repository.delete(list(stored.values()), "its message was shortened")
    return len({(passage.thread, passage.message_id) for passage in written})


def _build_passages(message: Message, content: str) -> list[Passage]:
    texts = split_passages(content) if content.strip() else []
    needs_extraction = message.role == "user" and not message.from_tool
    return [
        Passage(
            id=derive_passage_id(message.thread, message.id, part),
            message_id=message.id,
            position=0,
            part=part,
            parts=len(texts),
            text=text,
            status=PENDING if needs_extraction else PROCESSED,
            at=clamp_to_now(message.at),
            **message.model_dump(exclude={"id", "content", "at"}),
        )
        for part, text in enumerate(texts)
    ]


def hide_alternatives(
    repository: RecordRepository,
    messages: Iterable[Message | Passage],
    held_ids: Collection[str],
    branched_at: datetime | None,
) -> None:
    """Hide the stored alternatives of `messages`, except those whose message id is in `held_ids`.

    A lost checkpoint is indistinguishable from an edit. A user message is therefore hidden only if
    `branched_at`, the time of the checkpoint that the run branches from, is set and the message is
    not older than it.
    """
    linked = [m for m in messages if m.follows is not None and (branched_at or m.role != "user")]
    keys = {derive_alternatives_key(m.thread, m.role, m.follows) for m in linked}
    others = (p for p in repository.find_alternatives(keys) if p.message_id not in held_ids)
    superseded = [p for p in others if p.role != "user" or p.at >= (branched_at or UNDATED)]
    new_text = " ".join(
        m.content if isinstance(m, Message) else m.text for m in linked if m.role == "user"
    )
    for passages in _group_by_message(p for p in superseded if not p.hidden).values():
        superseded += _find_repeating_replies(repository, passages, new_text, held_ids)
    hide_passages(repository, superseded)


def _find_repeating_replies(
    repository: RecordRepository,
    edited: Sequence[Passage],
    new_text: str,
    held_ids: Collection[str],
) -> list[Passage]:
    """Return the later replies in the thread of `edited` that have a term that the edit removed.

    If the edit removed terms of a fact's value, only those count. A term stops counting once the
    user repeats it. Replies in `held_ids` belong to the current branch, and are excluded.
    """
    first = edited[0]
    terms = {term for p in edited for term in extract_terms(p.text)} - set(extract_terms(new_text))
    if first.role != "user" or not terms:
        return []
    facts = repository.find_dependents(Fact, [passage.id for passage in edited])
    terms = terms.intersection(t for f in facts for t in extract_terms(f.normalized_value)) or terms
    replies = []
    for passage in repository.find_passages_after(first.thread, first.position):
        if passage.hidden or passage.message_id == first.message_id:
            continue
        if passage.role == "user":
            terms.difference_update(extract_terms(passage.text))
        elif passage.message_id not in held_ids and terms.intersection(extract_terms(passage.text)):
            replies.append(passage)
    return replies


def hide_passages(repository: RecordRepository, passages: Sequence[Passage]) -> None:
    """Hide `passages`, their replies, and the facts and episodes derived from either."""
    keys = {derive_alternatives_key(p.thread, "assistant", p.message_id) for p in passages}
    _set_hidden(repository, [*passages, *repository.find_alternatives(keys)], True)


def restore_passages(
    repository: RecordRepository,
    hidden: Iterable[Passage],
    held_ids: Collection[str],
    has_branched: bool,
) -> None:
    """Unhide the `hidden` passages of the messages in `held_ids`, and hide their alternatives."""
    restored = [passage for passage in hidden if passage.message_id in held_ids]
    _set_hidden(repository, restored, False)
    hide_alternatives(repository, restored, held_ids, UNDATED if has_branched else None)
    # This comes last, since an alternative may have renamed the same entity.
    redo_renames(repository, repository.find_dependents(Fact, [p.id for p in restored]))


def _set_hidden(repository: RecordRepository, passages: Sequence[Passage], hidden: bool) -> None:
    messages = load_message_parts(repository, passages)
    ids = [passage.id for passage in messages]
    dependents = repository.find_dependents(BaseRecord, ids)
    facts = [record for record in dependents if isinstance(record, Fact)]
    episodes = [record for record in dependents if isinstance(record, Episode)]
    # An episode is restored only with its reply, which may have been regenerated since.
    affected = [episode for episode in episodes if hidden or episode.source_ids[-1] in ids]
    candidates: list[Passage | Fact | Episode] = [*messages, *facts, *affected]
    records = [record for record in candidates if record.hidden != hidden]
    reason = "left behind by its conversation" if hidden else "its conversation went back to it"
    repository.update([(r, r.model_copy(update={"hidden": hidden})) for r in records], reason)
    if hidden:
        undo_renames(repository, facts)
    versions = reconcile_keys(repository, {fact.fact_key for fact in facts})
    if hidden:
        visible_claims = {fact.claim_key for fact in versions if not fact.hidden}
        withdraw_shared_facts(repository, facts, kept_claims=visible_claims)
