"""Splits long text into passages, each short enough to be represented by one dense vector."""

from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from itertools import pairwise
from typing import NamedTuple

import regex

MAX_PASSAGE_LENGTH = 400
MIN_PASSAGE_LENGTH = 100
MAX_SEGMENTS_PER_PASSAGE = 24
# A dot after one or two digits ends the number of a list item, not a sentence.
SENTENCE_END = r"(?<!\b\d)(?<!\b\d\d)[.!?…।؟][\"'”’)]*+|[。！？]"

# In order of preference. (?r) searches backwards, to find the last boundary.
_BOUNDARY_PATTERNS = [
    regex.compile(r"(?r)\n\s*\n"),
    regex.compile(r"(?r)(?<!\b\d\d?)[.!?…।؟][\"'”’)]*\s+(?!\s)|[。！？]|\n"),
    regex.compile(r"(?r)[,;:]\s|[、，；]"),
    regex.compile(r"(?r)\s"),
]

_FENCE_OR_HEADING_PATTERN = regex.compile(r"(?m)^(?:(?P<fence>```(?!.*```)|~~~)|#{1,6}(?: |$))")


class Boundary(IntEnum):
    """A position between two segments. A passage ends at the highest one in reach."""

    WORD = auto()
    LINE = auto()
    SENTENCE = auto()
    ITEM = auto()
    BLOCK = auto()


class Segment(NamedTuple):
    """A sentence, line or table row of a document, with the whitespace after it."""

    text: str
    start: int
    end: int
    """`start` and `end` are its offsets in the source."""
    boundary: Boundary
    """The boundary before it."""
    section: str
    header: str
    """For a table row, the header of its table."""


def split_passages(text: str) -> list[str]:
    """Split `text` into passages whose concatenation is exactly `text`."""
    passages = []
    start = 0
    while len(text) - start > MAX_PASSAGE_LENGTH:
        end = _find_passage_end(text, start)
        passages.append(text[start:end])
        start = end
    return [*passages, text[start:]] if text else []


def _find_passage_end(text: str, start: int) -> int:
    max_end = min(start + MAX_PASSAGE_LENGTH, len(text) - MIN_PASSAGE_LENGTH)
    for pattern in _BOUNDARY_PATTERNS:
        if match := pattern.search(text, start + MIN_PASSAGE_LENGTH, max_end):
            return match.end()
    return max_end


def group_segments(segments: Sequence[Segment]) -> Iterator[Sequence[Segment]]:
    """Yield the segments of each passage. Appending to a document changes only its last ones."""
    start = 0
    while start < len(segments):
        lengths = dict(iter_passage_ends(segments, start))
        end = max(lengths)
        ends_section = end == len(segments) or segments[end].section != segments[start].section
        # A section's last passage may be longer, so that no short remainder follows it.
        if not (ends_section and lengths[end] <= MAX_PASSAGE_LENGTH + MIN_PASSAGE_LENGTH):
            ends = [e for e, n in lengths.items() if MIN_PASSAGE_LENGTH <= n <= MAX_PASSAGE_LENGTH]
            end = max(reversed(ends), key=lambda e: segments[e].boundary, default=end)
        yield segments[start:end]
        start = end


def iter_passage_ends(segments: Sequence[Segment], start: int) -> Iterator[tuple[int, int]]:
    """Yield the end index and the length of each passage that can begin at `segments[start]`."""
    length, previous = 0, segments[start]
    for end, segment in enumerate(segments[start : start + MAX_SEGMENTS_PER_PASSAGE], start + 1):
        if length > MAX_PASSAGE_LENGTH or segment.section != previous.section:
            return
        length += len(segment.text) + len(segment.header) * (segment.header != previous.header)
        previous = segment
        yield end, length


def join_segments(segments: Sequence[Segment]) -> str:
    """Return the text of a passage, with a table's header before its first row."""
    pieces, header = [], ""
    for segment in segments:
        pieces += [segment.header * (segment.header != header), segment.text]
        header = segment.header
    return "".join(pieces).lstrip("\n").rstrip()


def split_as_format_2(text: str) -> Iterator[str]:
    """Yield the passages that stored formats 1 and 2 have for the document `text`."""
    text = regex.sub(r"\n{3,}", "\n\n", regex.sub(r"(?m)(?<! ) ++$", "", text))
    starts, open_fence = [0], None
    for match in _FENCE_OR_HEADING_PATTERN.finditer(text):
        if not (match["fence"] or open_fence):
            starts.append(match.start())
        elif open_fence in (None, match["fence"]):
            open_fence = None if open_fence else match["fence"]
    for start, end in pairwise([*starts, len(text)]):
        yield from split_passages(text[start:end].strip("\n"))
