"""Checks the ids that a model cites against the items that it was shown."""

import re
from collections.abc import Sequence

from pydantic import BaseModel, Field

from recall_agent.memory.retrieval.candidates import Item
from recall_agent.text.formatting import RECORD_ID_PATTERN, SHORT_ID_LENGTH

_ID = rf"\b{RECORD_ID_PATTERN.pattern}\b"
_CITATION = re.compile(rf" ?[\[【](?:{_ID}[,;，、 ]*)+[\]】]")


class Answer(BaseModel):
    """An answer from memory."""

    text: str = Field(description="Its citations are short ids in square brackets.")
    record_ids: list[str] = Field(description="The cited records, all of which were retrieved.")
    from_outside: bool = Field(description="Whether it cites untrusted content.")
    invalid_citation_count: int = Field(description="Removed citations of records never shown.")
    tokens: int


def resolve_citations(text: str, shown: Sequence[Item], token_count: int) -> Answer:
    """Expand each cited id to records, and remove from `text` the citations of unknown ids."""
    items: dict[str, list[Item]] = {}
    for item in shown:
        items.setdefault(item.id[:SHORT_ID_LENGTH], []).append(item)
    invalid_count = 0

    def filter_citation(match: re.Match[str]) -> str:
        nonlocal invalid_count
        ids = _find_short_ids(match[0])
        valid = [id for id in ids if id in items]
        invalid_count += len(ids) - len(valid)
        return f" [{', '.join(valid)}]" if valid else ""

    text = _CITATION.sub(filter_citation, text).strip()
    cited = [item for id in _find_short_ids(text) for item in items.get(id, ())]
    return Answer(
        text=text,
        record_ids=[*dict.fromkeys(id for item in cited for id in item.fact_ids or [item.id])],
        from_outside=any(item.from_outside for item in cited),
        invalid_citation_count=invalid_count,
        tokens=token_count,
    )


def _find_short_ids(text: str) -> list[str]:
    return [id[:SHORT_ID_LENGTH] for id in re.findall(_ID, text)]
