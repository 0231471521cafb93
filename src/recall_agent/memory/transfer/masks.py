"""Applies the masks in an export to the copies of its replies and episodes that are stored."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

from pydantic import BaseModel

from recall_agent.memory.records import DELETED_PLACEHOLDER, BaseRecord, Episode, Passage
from recall_agent.memory.repository import RecordRepository

_REASON = "forgotten before an export"
# The placeholder, a word of a script with spaces, or any other character.
_TOKEN_PATTERN = re.compile(rf"{re.escape(DELETED_PLACEHOLDER)}|[0-9A-Za-zÀ-ӿ]+|.", re.DOTALL)


def apply_exported_masks(repository: RecordRepository, records: Sequence[BaseRecord]) -> None:
    """Mask each span of a stored record that its copy in `records` has masked."""
    exported = {
        record.id: record
        for record in records
        if (isinstance(record, Passage) and record.masked)
        or (isinstance(record, Episode) and DELETED_PLACEHOLDER in record.model_dump_json())
    }
    changed: list[Passage | Episode] = []
    for stored in repository.get(BaseRecord, exported):
        match stored, exported[stored.id]:
            case Passage() as passage, Passage(text=text):
                if (merged := _merge_texts(passage.text, text)) != passage.text:
                    changed.append(passage.model_copy(update={"text": merged, "masked": True}))
            case Episode() as episode, Episode() as copy:
                if (masked := _merge_fields(episode, copy)) != episode:
                    changed.append(masked)
    if changed:
        repository.write_masked(changed, _REASON)


def _merge_fields(stored: Any, exported: Any) -> Any:
    match stored, exported:
        case BaseModel(), BaseModel():
            fields = {name: _merge_fields(value, getattr(exported, name)) for name, value in stored}
            return stored.model_copy(update=fields)
        case list(), list() if len(stored) == len(exported):
            return list(map(_merge_fields, stored, exported, strict=True))
        case str(), str() if DELETED_PLACEHOLDER in exported:
            return _merge_texts(stored, exported)
    return stored


def _merge_texts(stored: str, exported: str) -> str:
    """Return `stored` with the masks of both texts, or unchanged if they differ in other ways."""
    old, new = _TOKEN_PATTERN.findall(stored), _TOKEN_PATTERN.findall(exported)
    pieces = []
    for tag, start, end, new_start, new_end in SequenceMatcher(None, old, new, False).get_opcodes():
        if DELETED_PLACEHOLDER in new[new_start:new_end] and tag == "replace":
            pieces.append(DELETED_PLACEHOLDER)
        elif tag == "equal" or DELETED_PLACEHOLDER in old[start:end]:
            pieces += old[start:end]
        # A mask that continues from the previous passage leaves no placeholder.
        elif tag == "replace" or (tag == "insert" and start and DELETED_PLACEHOLDER not in stored):
            return stored
    return "".join(pieces)
