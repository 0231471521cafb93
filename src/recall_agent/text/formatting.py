"""Formatting of ids and counts, for both user output and model input."""

import re
from collections.abc import Mapping

SHORT_ID_LENGTH = 8
"""The length of the id prefix shown in tables and in search results."""

RECORD_ID_PATTERN = re.compile(rf"[0-9a-f]{{{SHORT_ID_LENGTH}}}(?:-[0-9a-f-]{{27}})?")
"""A short id or a full one."""

_NOUNS_BY_KIND = {"audit": "audit record", "document": "document passage"}


def format_count(noun: str, count: int) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}" if count else "nothing"


def format_counts(counts: Mapping[str, int]) -> str:
    """Format record `counts` by kind, such as "1 fact, 3 messages"."""
    parts = [
        format_count(_NOUNS_BY_KIND.get(kind, kind), count)
        for kind, count in counts.items()
        if count
    ]
    return ", ".join(parts) or "nothing"
