"""Decodes what scoring needs from a payload, and caches it between retrievals."""

import zlib
from collections import OrderedDict
from dataclasses import dataclass
from functools import lru_cache
from struct import Struct
from typing import NamedTuple

import regex

from recall_agent.memory.records import parse_record
from recall_agent.memory.records.passages import FIRST_PERSON_TYPE
from recall_agent.storage.protocol import Payload
from recall_agent.text.analyzer import QUESTION_MARKS, build_term_weights, has_question_mark

# About 25 MB, for all users together.
RECORD_CACHE_SIZE = 8_192
# With a 32-bit hash of the thread, a sort key is still exact as a double.
THREAD_STRIDE = 2**20

_CAPITAL_IN_SENTENCE = regex.compile(r" (?<=[\p{Ll},] )\p{Lu}\p{Ll}")


class PassageAttributes(NamedTuple):
    """The numeric attributes of a message passage, which become columns."""

    sort_key: int
    """Consecutive for consecutive passages of a thread, and far apart for different threads."""
    position: int
    time: float
    length: int
    part: int
    parts: int
    is_user: bool
    is_assistant: bool
    is_first_person: bool
    has_question: bool
    ends_in_question: bool
    has_name: bool


@dataclass(slots=True)
class DecodedRecord:
    id: str
    payload: Payload
    terms: frozenset[str]
    term_weights: dict[str, float]
    """The BM25 weight of each term, as in the stored sparse vector."""
    attributes: bytes
    """A message's `PassageAttributes` as doubles, which NumPy reads without conversion."""
    speaker: str | None
    """The name of a message's speaker, unless the message is untrusted."""


_pack_attributes = Struct(f"{len(PassageAttributes._fields)}d").pack
_cache: OrderedDict[str, DecodedRecord] = OrderedDict()


def decode_record(id: str, payload: Payload) -> DecodedRecord:
    """Return the decoded form of a `payload` that storage has just returned.

    A cache entry is used only if its payload equals `payload`. It therefore never shows a record
    that was since changed or deleted, or another user's record with the same id.
    """
    record = _cache.get(id)
    if record and (record.payload is payload or record.payload == payload):
        return record
    terms, weights = _analyze_text(_get_search_text(payload))
    attributes, speaker = b"", None
    if payload["kind"] == "message":
        attributes = _pack_attributes(*_build_attributes(payload))
        speaker = None if payload["from_tool"] else payload["name"]
    record = DecodedRecord(id, payload, terms, weights, attributes, speaker)
    _cache[id] = record
    if len(_cache) > RECORD_CACHE_SIZE:
        _cache.popitem(last=False)
    return record


@lru_cache(maxsize=RECORD_CACHE_SIZE)
def _analyze_text(text: str) -> tuple[frozenset[str], dict[str, float]]:
    """Cached by text, which repeats between records and outlasts most changes to a payload."""
    weights = build_term_weights(text)
    return frozenset(weights), weights


def _get_search_text(payload: Payload) -> str:
    """Return the indexed text, without the cost of parsing a message or a fact."""
    if payload["kind"] == "message":
        return str(payload["text"])
    if payload["kind"] == "fact":
        return f"{payload['text']}. {payload['quote']}"
    return parse_record(payload).search_text()


def _build_attributes(passage: Payload) -> PassageAttributes:
    text = passage["text"]
    return PassageAttributes(
        zlib.crc32(passage["thread"].encode()) * THREAD_STRIDE + passage["position"],
        passage["position"],
        passage["time"],
        len(text),
        passage["part"],
        passage["parts"],
        is_user=passage["role"] == "user" and not passage["from_tool"],
        is_assistant=passage["role"] == "assistant",
        is_first_person=passage["type"] == FIRST_PERSON_TYPE,
        has_question=has_question_mark(text),
        ends_in_question=text.rstrip().endswith(QUESTION_MARKS),
        has_name=bool(_CAPITAL_IN_SENTENCE.search(text)),
    )
