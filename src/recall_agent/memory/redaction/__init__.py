"""Replaces secrets in text with markers such as `[redacted card number]`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from recall_agent.memory.redaction.credentials import CREDENTIAL_RULES
from recall_agent.memory.redaction.numbers import NUMBER_RULES
from recall_agent.memory.redaction.rule import MARKER_PREFIX, Rule, SecretSpan, to_lowercase

__all__ = ["redact", "secrets_in"]

# Also the minimum length of a known value: a shorter one would match unrelated text by chance.
_PREFIX_LENGTH = 3
_WORD_OR_NUMBER_PATTERN = re.compile(r"[a-z ]+|[0-9]+")
_SAME_CLASS_PATTERN = re.compile(r"[a-z]{2}|[0-9]{2}")

_RULES = (*CREDENTIAL_RULES, *NUMBER_RULES)
_MAX_PASSES = 5
# A substring, and its replacement marker if it is a secret.
_Segment = tuple[str, str | None]


class KnownSecrets:
    """A detector for literal values, indexed by prefix so that lookup time ignores their count."""

    marker = f"{MARKER_PREFIX} secret]"

    def __init__(self, values: Iterable[str]) -> None:
        self._values = {to_lowercase(value) for value in values}
        self._prefix_lengths: dict[str, set[int]] = defaultdict(set)
        for value in self._values:
            if len(value) >= _PREFIX_LENGTH:
                self._prefix_lengths[value[:_PREFIX_LENGTH]].add(len(value))

    def find_secrets(self, text: str, lowercase: str) -> list[SecretSpan]:
        if not self._prefix_lengths:
            return []
        return [
            SecretSpan(start, start + length, self.marker)
            for start in range(len(text))
            for length in self._prefix_lengths.get(lowercase[start : start + _PREFIX_LENGTH], ())
            if self._matches_span(lowercase, start, start + length)
        ]

    def _matches_span(self, text: str, start: int, end: int) -> bool:
        value = text[start:end]
        if value not in self._values:
            return False
        # The PIN 123 must not match in the order number 41234, nor the password "art" in "start".
        boundaries = (text[max(start - 1, 0) : start + 1], text[end - 1 : end + 1])
        is_word = _WORD_OR_NUMBER_PATTERN.fullmatch(value)
        return not (is_word and any(map(_SAME_CLASS_PATTERN.fullmatch, boundaries)))


_MARKERS = sorted({KnownSecrets.marker, *(rule.marker for rule in _RULES)})

_MARKER_PATTERN = re.compile(f"({'|'.join(map(re.escape, _MARKERS))})")


_Detectors = Sequence[Rule | KnownSecrets]


def redact(text: str, known: Iterable[str] = ()) -> str:
    """Replace each secret in `text` with a marker. Pure, idempotent and linear in `len(text)`.

    Args:
        text: The text to redact.
        known: Secrets from another text (see `secrets_in`). They are redacted even without a
            label, as in a reply that repeats the user's password.

    Returns:
        The redacted text.
    """
    segments = _split_at_markers(text, [*_RULES, KnownSecrets(known)])
    return "".join(segment if marker is None else marker for segment, marker in segments)


def secrets_in(text: str) -> set[str]:
    """Find the secrets in `text`.

    Args:
        text: The text to scan.

    Returns:
        The values that `redact` would replace.
    """
    return {segment for segment, marker in _split_at_markers(text, _RULES) if marker is not None}


def _split_at_markers(text: str, detectors: _Detectors) -> Iterator[_Segment]:
    for segment in _MARKER_PATTERN.split(text):
        if segment in _MARKERS:
            yield segment, None
        else:
            yield from _split_at_secrets(segment, detectors, _MAX_PASSES)


def _split_at_secrets(text: str, detectors: _Detectors, passes_left: int) -> Iterator[_Segment]:
    """Yield the segments of `text`. Removing a secret can expose an adjacent one, so recurse."""
    lowercase = to_lowercase(text)
    spans = [span for detector in detectors for span in detector.find_secrets(text, lowercase)]
    if not spans or not passes_left:
        # Only crafted chains of secrets exceed `_MAX_PASSES`. Redacting all keeps the time linear.
        yield text, spans[0].marker if spans else None
        return
    position = 0
    for start, end, marker in sorted(spans, key=lambda span: span.start):
        if start >= position:
            yield from _split_at_secrets(text[position:start], detectors, passes_left - 1)
            yield text[start:end], marker
        elif end > position:
            yield text[start:end], ""  # It overlaps the previous span, and shares its marker.
        position = max(position, end)
    yield from _split_at_secrets(text[position:], detectors, passes_left - 1)
