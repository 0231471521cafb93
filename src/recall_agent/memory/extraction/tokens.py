"""Compares the words and numbers of two texts, in any language and inflection."""

import unicodedata
from dataclasses import dataclass
from typing import Self

import regex

from recall_agent.memory.extraction.quantities import normalize_digits
from recall_agent.text.analyzer import extract_terms

MIN_STEM_LENGTH = 3
MAX_SUFFIX_LENGTH = 2

_THOUSANDS_SEPARATOR = regex.compile(r"(?<=\d)[,. '](?=\d{3}(?!\d))")
_DIGITS_PATTERN = regex.compile(r"\d+")
_LETTERS_PATTERN = regex.compile(r"[\p{L}\p{M}]+")
# These scripts attach articles and prepositions to a word as prefixes.
_PREFIXING_SCRIPT_PATTERN = regex.compile(r"[\p{Arabic}\p{Hebrew}]")


@dataclass(frozen=True)
class TokenSet:
    words: frozenset[str]
    numbers: frozenset[str]

    @classmethod
    def from_text(cls, text: str, *, keep_stop_words: bool = True) -> Self:
        """Tokenize `text`. Unless `keep_stop_words`, keep those only if it has no other tokens."""
        normalized = unicodedata.normalize("NFKC", text)
        ungrouped = _THOUSANDS_SEPARATOR.sub("", normalized)
        numbers = {normalize_digits(d).lstrip("0") for d in _DIGITS_PATTERN.findall(ungrouped)}
        words = set(extract_terms(_DIGITS_PATTERN.sub(" ", normalized)))
        if keep_stop_words or not (words or numbers):
            words |= set(_LETTERS_PATTERN.findall(normalized.casefold()))
        return cls(frozenset(words), frozenset(numbers))

    def __bool__(self) -> bool:
        return bool(self.words or self.numbers)

    def intersect(self, other: TokenSet) -> TokenSet:
        """Return the tokens that are also in `other`. Words are compared by stem."""
        words = (w for w in self.words if any(_has_same_stem(w, o) for o in other.words))
        return TokenSet(frozenset(words), self.numbers & other.numbers)

    def __sub__(self, other: TokenSet) -> TokenSet:
        return TokenSet(self.words - self.intersect(other).words, self.numbers - other.numbers)


def _has_same_stem(word: str, other: str) -> bool:
    if word == other:
        return True
    if _PREFIXING_SCRIPT_PATTERN.match(word):
        starts = range(len(word) - MIN_STEM_LENGTH + 1)
        return any(word[start : start + MIN_STEM_LENGTH] in other for start in starts)
    stem_length = max(MIN_STEM_LENGTH, min(len(word), len(other)) - MAX_SUFFIX_LENGTH)
    return word[:stem_length] == other[:stem_length]
