"""Matches a name or a value in running text, by whole words as written.

There is no stemming and no stop list: "Mark" does not match "marked", and "Don" is a name.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import regex

from recall_agent.memory.records import CONTENT_TYPES, DELETED_PLACEHOLDER, Fact, Record
from recall_agent.memory.records.facts import format_key, format_quantity, get_topic_terms
from recall_agent.memory.repository import RecordRepository
from recall_agent.text.analyzer import UNSPACED_SCRIPTS, extract_terms

MAX_NAME_WORDS = 4
MIN_WORD_LENGTH = 3

Span = tuple[int, int]

LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED_SCRIPTS}]]"
UNSPACED = rf"[{UNSPACED_SCRIPTS}]"
# "C" does not match "C++", nor "Don" "Don't". A possessive or an elided article may adjoin a word.
WORD_END = rf"(?!{LETTER}|[+#]|['’](?!s\b){LETTER})"
_WORD_PATTERN = regex.compile(rf"(?V1){LETTER}+(?:[-_.@/]{LETTER}+)*[+#]*|{UNSPACED}+")
_BOOLEAN_PATTERN = regex.compile(r"(?i)yes|no|true|false")
_SHORT_NUMBER_PATTERN = regex.compile(r"\d{1,3}")
_DIGIT_SEPARATOR = r"(?<=\d)[-\s.()/]+(?=\d)"


@dataclass(frozen=True)
class Phrase:
    """Text to find as written. If it starts with a capital, a match must too."""

    text: str
    context_terms: frozenset[str] = frozenset()
    """If set, the phrase matches only in a text that also has one of these terms."""

    @cached_property
    def terms(self) -> frozenset[str]:
        return frozenset(extract_terms(self.text))

    @cached_property
    def _pattern(self) -> regex.Pattern[str]:
        forms = {unicodedata.normalize(form, self.text.strip()) for form in ("NFC", "NFD")}
        body = "|".join(map(_build_literal_pattern, forms))
        start = f"(?<!{LETTER})" if regex.match(f"(?V1){LETTER}", self.text) else ""
        end = "" if regex.match(UNSPACED, self.text[-1]) else WORD_END
        capital = r"(?=\p{Lu})" if self.text[0].isupper() else ""
        return regex.compile(f"(?V1){start}{capital}(?i:{body}){end}")

    @property
    def is_matchable(self) -> bool:
        """False for one character of an unspaced script, which is usually part of another word."""
        return not regex.fullmatch(UNSPACED, self.text)

    def find_spans(self, text: str) -> list[Span]:
        if not self.is_matchable:
            return []
        if self.context_terms and self.context_terms.isdisjoint(extract_terms(text)):
            return []
        return [match.span() for match in self._pattern.finditer(text)]


def _build_literal_pattern(text: str) -> str:
    """Escape `text`, allowing any whitespace between words and any separator between digits."""
    groups = (map(regex.escape, group.split()) for group in regex.split(_DIGIT_SEPARATOR, text))
    return r"[-\s.()/]+".join(r"\s+".join(words) for words in groups)


def build_value_phrase(fact: Fact) -> Phrase:
    """Return the phrase that reveals `fact`. A yes or a short number reveals nothing by itself."""
    value = (fact.retracts if fact.negative else fact.value).strip().rstrip(".")
    if not value or _BOOLEAN_PATTERN.fullmatch(value):
        return Phrase(format_key(fact.key))
    return _build_keyed_phrase(value, fact.key)


def _build_keyed_phrase(text: str, key: str) -> Phrase:
    is_short_number = _SHORT_NUMBER_PATTERN.fullmatch(text)
    return Phrase(text, get_topic_terms(key) if is_short_number else frozenset())


def build_fact_phrases(fact: Fact) -> list[Phrase]:
    """Return the value's phrase, each word of a name, and an event's quantity with its unit."""
    phrase = build_value_phrase(fact)
    words = list_words(phrase.text)
    is_name = phrase.text.istitle() and 1 < len(words) <= MAX_NAME_WORDS
    names = (word for word in words if is_name and word.isalpha() and extract_terms(word))
    phrases = [phrase, *(Phrase(name) for name in names if len(name) >= MIN_WORD_LENGTH)]
    if fact.quantity is not None:
        phrases.append(_build_keyed_phrase(format_quantity(fact.quantity, fact.unit), fact.key))
    return phrases


def mask_spans(texts: Sequence[str], spans: Iterable[Span]) -> list[str]:
    """Replace `spans`, which index the concatenation of `texts`, and return each text."""
    joined = "".join(texts)
    placeholders = [m.span() for m in regex.finditer(regex.escape(DELETED_PLACEHOLDER), joined)]
    characters = list(joined)
    covered = {index for start, end in (*spans, *placeholders) for index in range(start, end)}
    for index in covered:
        characters[index] = "" if index - 1 in covered else DELETED_PLACEHOLDER
    offsets = [0, *accumulate(map(len, texts))]
    return ["".join(characters[start:end]) for start, end in pairwise(offsets)]


def list_words(text: str) -> list[str]:
    return _WORD_PATTERN.findall(text)


def iter_word_phrases(text: str) -> Iterator[tuple[Phrase, bool]]:
    """Yield each content word of `text`, and whether it is an identifier or a name."""
    for match in _WORD_PATTERN.finditer(text):
        word, before = match[0], text[max(match.start() - 4, 0) : match.start()].rstrip()
        if regex.match(UNSPACED, word):
            yield from ((Phrase(term), False) for term in extract_terms(word) if len(term) > 1)
        elif len(word) >= MIN_WORD_LENGTH and extract_terms(word):
            starts_sentence = not before or before[-1] in ".!?"
            has_digit = len(word) > MIN_WORD_LENGTH and any(map(str.isdigit, word))
            is_identifier = has_digit or (word[0].isupper() and not starts_sentence)
            yield Phrase(word if is_identifier else word.lower()), is_identifier


class PhraseMatcher:
    """Matches many phrases at once. Each is indexed by one term, so time grows with the matches."""

    def __init__(self, phrases: Iterable[Phrase]) -> None:
        self._by_term: dict[str, list[Phrase]] = defaultdict(list)
        for phrase in dict.fromkeys(phrase for phrase in phrases if phrase.text.strip()):
            # A phrase of stop words has no term, and is indexed by the empty string.
            self._by_term[max(sorted(phrase.terms), key=len, default="")].append(phrase)

    def find_matches(self, text: str) -> dict[Phrase, list[Span]]:
        candidates = self._list_phrases({"", *extract_terms(text)})
        return {phrase: spans for phrase in candidates if (spans := phrase.find_spans(text))}

    def has_loose_match(self, text: str) -> bool:
        """Return whether `text` has a phrase, or all of its terms in any case and inflection."""
        terms = set(extract_terms(text))
        return any(
            phrase.terms <= terms
            and not (phrase.context_terms and not phrase.context_terms & terms)
            if phrase.terms
            else phrase.find_spans(text)
            for phrase in self._list_phrases({"", *terms})
        )

    def find_candidates(
        self, repository: RecordRepository, kinds: Sequence[str] = ()
    ) -> list[Record]:
        """Return the records, of `kinds` if given, that can match. The caller checks them."""
        if "" not in self._by_term:
            return repository.find_by_terms(self._by_term, kinds)
        types = (type for type in CONTENT_TYPES if not kinds or type.get_kind() in kinds)
        return [record for type in types for record in repository.scan(type)]

    def _list_phrases(self, terms: Iterable[str]) -> list[Phrase]:
        return [phrase for term in terms for phrase in self._by_term.get(term, ())]
