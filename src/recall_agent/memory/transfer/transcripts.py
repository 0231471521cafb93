"""Stores the transcripts that programs hold: LangChain messages, and OpenAI's dicts and objects.

A program posts its whole transcript after each turn, and most of its messages have no id. Such a
message gets an id from its content and from the id of the message before it, so posting it again
is idempotent, and the same words at another position are another message.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, takewhile
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from recall_agent.errors import InputError
from recall_agent.memory.messages import add_messages
from recall_agent.memory.records import (
    BaseRecord,
    Message,
    convert_validation_errors,
    derive_alternatives_key,
    derive_id,
    derive_passage_id,
    derive_tombstone_id,
)
from recall_agent.memory.repository import RecordRepository

if TYPE_CHECKING:
    from recall_agent.memory.transfer.input_models import Row

type MessageLike = Message | BaseModel | Mapping[str, Any] | tuple[str, Any]
"""A `Message`, a message of LangChain or of OpenAI's SDK, a dict, or a (role, content) pair."""

# A transcript whose start was trimmed is aligned with this many of its thread's last passages.
MAX_ALIGNMENT_DISTANCE = 256

# Part of stored message ids. A change would break tombstones.
_ID_PREFIX = "transcript"


def add_transcript(
    repository: RecordRepository, items: Iterable[MessageLike], thread: str | None = None
) -> int:
    """Store the user's and the assistant's texts in `items`. Return the number written."""
    if isinstance(items, str | Mapping | BaseModel) or not isinstance(items, Iterable):
        raise InputError(f"messages must be a list, and is a {type(items).__name__}.")
    messages, is_converted = _convert_items(items, thread)
    indexes_by_thread = defaultdict(list)
    for index, message in enumerate(messages):
        indexes_by_thread[message.thread].append(index)
    for indexes in indexes_by_thread.values():
        previous = request = None
        for index in indexes:
            message = messages[index]
            if is_converted[index] and "id" not in message.model_fields_set:
                if previous is None:
                    id = _choose_first_id(repository, [messages[i] for i in indexes])
                else:
                    id = _derive_next_id(repository, previous.id, message)
                message = message.model_copy(update={"id": id, "thread": message.thread})
            if is_converted[index] and request and message.role == "assistant":
                # The link lets a deletion find the reply, also if it is posted later.
                follows = request.id if message.follows is None else message.follows
                message = message.model_copy(update={"follows": follows})
            messages[index] = previous = message
            request = message if message.role == "user" else request
    return add_messages(repository, messages)


def _convert_items(
    items: Iterable[MessageLike], thread: str | None
) -> tuple[list[Message], list[bool]]:
    """Return the messages to store, and for each whether it was converted from another type."""
    # The parser is slow to import, and most commands do not need it.
    from recall_agent.memory.transfer.chat_log import parse_row
    from recall_agent.memory.transfer.input_models import normalize_field_names

    messages, is_converted = [], []
    # A model sees every earlier result, so each later reply in the thread can repeat one.
    origins_by_thread: dict[str | None, dict[str, None]] = {}
    for index, item in enumerate(items):
        if isinstance(item, Message):
            has_thread = thread is None or "thread" in item.model_fields_set
            messages.append(item if has_thread else item.model_copy(update={"thread": thread}))
            is_converted.append(False)
            continue
        try:
            with convert_validation_errors():
                fields = _dump_item(item)
                row = parse_row(normalize_field_names(fields), day_first=None)
                row.thread = row.thread or thread
                if row.has_untrusted_content:
                    names = dict.fromkeys(row.tool_names)
                    origins_by_thread.setdefault(row.thread, {}).update(names)
                if row.role in ("user", "assistant") and row.text.strip():
                    messages.append(_build_message(row, fields, origins_by_thread.get(row.thread)))
                    is_converted.append(True)
        except InputError as error:
            raise InputError(f"messages, item {index}: {error}") from None
    return messages, is_converted


def _dump_item(item: object) -> Mapping[str, Any]:
    match item:
        case BaseModel():
            return item.model_dump(warnings=False)
        case Mapping():
            return {str(key): value for key, value in item.items()}
        case (str(role), content):
            return {"role": role, "content": content}
    raise InputError(f"expected a message or a dict, and got a {type(item).__name__}.")


def _build_message(row: Row, fields: Mapping[str, Any], origins: Iterable[str] | None) -> Message:
    values = {"id": row.id, "thread": row.thread, "name": row.name, "at": row.time}
    values |= {name: fields.get(name) for name in ("from_tool", "origins", "follows")}
    if row.role == "assistant" and origins is not None:
        values |= {"from_tool": True, "origins": values["origins"] or list(origins)}
    given = {name: value for name, value in values.items() if value is not None}
    return Message.model_validate({"role": row.role, "content": row.text, **given})


def _derive_next_id(repository: RecordRepository, previous_id: str, message: Message) -> str:
    """Return the id that `message` has if it follows the message `previous_id`."""
    if "id" in message.model_fields_set:
        return message.id
    return derive_id(_ID_PREFIX, previous_id, _derive_digest(repository, message))


def _derive_digest(repository: RecordRepository, message: Message) -> str:
    at = message.at.timestamp() if "at" in message.model_fields_set else None
    # A hash of the original text would let a short secret be recovered by brute force.
    return derive_id(message.role, at, repository.sanitize_text(message.content))


def _choose_first_id(repository: RecordRepository, messages: Sequence[Message]) -> str:
    """Return the id of the first of `messages`, which are one thread's transcript.

    Many transcripts start with the same words, so the second message decides which one this is.
    """
    first, thread = messages[0], messages[0].thread
    lone_id = _derive_next_id(repository, "", first)
    if len(messages) == 1:
        return lone_id

    def is_known(message_id: str) -> bool:
        id = derive_passage_id(thread, message_id)
        return bool(repository.get(BaseRecord, [id, derive_tombstone_id(id)]))

    second = messages[1]
    pair_id = _derive_next_id(repository, _derive_next_id(repository, "", second), first)
    if is_known(pair_id):
        return pair_id
    if is_known(lone_id):
        replies = repository.find_alternatives(
            [derive_alternatives_key(thread, "assistant", lone_id)]
        )
        second_id = _derive_next_id(repository, lone_id, second)
        if not replies or any(reply.message_id == second_id for reply in replies):
            return lone_id
    return _find_continued_id(repository, messages) or pair_id


def _find_continued_id(repository: RecordRepository, messages: Sequence[Message]) -> str | None:
    """Return the id of the first of `messages`, if it was posted after messages now trimmed off.

    At least two messages must match. The longest match wins, and then the latest.
    """
    thread, digest = messages[0].thread, _derive_digest(repository, messages[0])
    start = repository.load_last_positions([thread])[thread] - MAX_ALIGNMENT_DISTANCE
    known_ids = dict.fromkeys(entry.message_id for entry in repository.find_tombstones(thread))
    known_ids |= dict.fromkeys(p.message_id for p in repository.find_passages_after(thread, start))

    def count_matches(first_id: str) -> int:
        ids = accumulate(messages[1:], partial(_derive_next_id, repository), initial=first_id)
        return sum(1 for _ in takewhile(known_ids.__contains__, ids))

    candidates = (derive_id(_ID_PREFIX, id, digest) for id in reversed(known_ids))
    return max((id for id in candidates if count_matches(id) > 1), key=count_matches, default=None)
