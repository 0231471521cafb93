"""Locates a quote in the user's messages, and tells their own text from pasted text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import regex

from recall_agent.memory.extraction.quantities import NUMBER_PATTERN
from recall_agent.memory.records import Passage

MAX_QUOTE_LENGTH = 1_000
# A shorter text in quotation marks is a title or a name.
MIN_PASTED_WORDS = 8

_WORD_PATTERN = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_SENTENCE_PATTERN = regex.compile(r"(?:[^.!?。！？\n]|[.!?](?!\s))++")
_PASTE_PATTERN = regex.compile(
    r"(?ms)```.*?(?:```|\Z)|\"\"\".*?(?:\"\"\"|\Z)|^[ \t]*+>[^\n]*"
    r"|(?:^From: |^-{3,12} ?\w+ \w+ ?-{3}).*"
    r"|[\"“«](?P<quoted>[^\"“”«»]*+)[\"”»]"
)
# What can scale a number that ends a quote, such as "k", " million" or "%".
_SUFFIX_PATTERN = regex.compile(r"(?<=\d) ?[^\s\d]{1,12}")


@dataclass(frozen=True)
class StoredMessage:
    """Consecutive passages of one message."""

    passages: Sequence[Passage]

    @cached_property
    def text(self) -> str:
        return "".join(passage.text for passage in self.passages)

    @property
    def first(self) -> Passage:
        return self.passages[0]


@dataclass(frozen=True)
class SourceMessage(StoredMessage):
    """A user message to extract from, with its context."""

    history: Sequence[StoredMessage] = ()
    """The preceding messages of its thread, oldest first."""
    preceding_text: str = ""
    """The text of the same message before `passages`, in which a pasted block may start."""

    @cached_property
    def masked_text(self) -> str:
        """`text` with pasted blocks replaced by spaces, so that offsets are unchanged."""
        return mask_pasted_text(self.preceding_text + self.text)[len(self.preceding_text) :]

    @property
    def preceding_replies(self) -> list[StoredMessage]:
        """The assistant messages that directly precede this message."""
        start = len(self.history)
        while start and self.history[start - 1].first.role == "assistant":
            start -= 1
        return list(self.history[start:])


@dataclass(frozen=True)
class Quote:
    message: SourceMessage
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.message.text[self.start : self.end]

    @property
    def text_with_numbers(self) -> str:
        """`text` with the rest of any number that it cuts, as "paid 4" does in "paid 4.20"."""
        start, end = self.start, self.end
        for match in NUMBER_PATTERN.finditer(self.message.text):
            if match.start() < self.end and match.end() > self.start:
                start, end = min(start, match.start()), max(end, match.end())
        suffix = _SUFFIX_PATTERN.match(self.message.text, end)
        return self.message.text[start : suffix.end() if suffix else end]

    @property
    def passage(self) -> Passage:
        ends = accumulate(len(passage.text) for passage in self.message.passages)
        return next(
            p for p, end in zip(self.message.passages, ends, strict=True) if end > self.start
        )

    @property
    def own_text(self) -> str:
        """`text` without any pasted block."""
        return self.message.masked_text[self.start : self.end]

    @property
    def is_pasted(self) -> bool:
        return not self.own_text.strip()

    @property
    def sentences(self) -> Quote:
        """The quote, extended to the boundaries of the sentences that it overlaps."""
        spans = (match.span() for match in _SENTENCE_PATTERN.finditer(self.message.text))
        covered = [(start, end) for start, end in spans if start < self.end and end > self.start]
        return Quote(self.message, covered[0][0], covered[-1][1])

    def overlaps(self, other: Quote) -> bool:
        return self.message is other.message and self.start < other.end and other.start < self.end


def find_quotes(quote: str, messages: Sequence[SourceMessage]) -> Iterator[Quote]:
    """Yield the matches of `quote` in `messages`, newest first, ignoring case and punctuation."""
    words = [regex.escape(word) for word in _WORD_PATTERN.findall(quote[:MAX_QUOTE_LENGTH])]
    # Include a closing "]": a truncated redaction marker would be detected as another secret.
    pattern = regex.compile(r"[\W_]*+".join(words) + r"\]?", regex.I, cache_pattern=False)
    for message in reversed(messages) if words else ():
        if match := pattern.search(message.masked_text) or pattern.search(message.text):
            yield Quote(message, *match.span())


def mask_pasted_text(text: str) -> str:
    """Replace code blocks, `>` lines, forwarded email and long quotations in `text` with spaces."""

    def mask_match(match: regex.Match[str]) -> str:
        is_title = match["quoted"] is not None and len(match[0].split()) < MIN_PASTED_WORDS
        return match[0] if is_title else " " * len(match[0])

    return _PASTE_PATTERN.sub(mask_match, text)


def is_long_quotation(text: str, quote: Quote) -> bool:
    """Return whether `text` is the whole of a masked quotation in the user's own sentence."""
    sentences, words = quote.sentences, _WORD_PATTERN.findall(text.casefold())
    quotations = (
        match["quoted"]
        for match in _PASTE_PATTERN.finditer(sentences.text)
        if match["quoted"] and not mask_pasted_text(match[0]).strip()
    )
    is_whole = any(_WORD_PATTERN.findall(quoted.casefold()) == words for quoted in quotations)
    return is_whole and not sentences.is_pasted
