"""Finds deleted values by their hashes, in a thread that is purged after the values are gone."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial

import regex

from recall_agent.memory.masking.phrases import LETTER, UNSPACED, WORD_END, Phrase, Span, mask_spans
from recall_agent.memory.records.audit import HashedPhrase, hash_content
from recall_agent.text.analyzer import extract_terms

DIGEST_LENGTH = 16

# A tool's result is often JSON text, where the "n" of "\n" is not part of the next word.
_TOKEN_PATTERN = regex.compile(rf"(?V1)\\[nrt](*SKIP)(*FAIL)|{LETTER}+[+#]*|{UNSPACED}")
_WORD_END_PATTERN = regex.compile(rf"(?V1)(?<={UNSPACED})|{WORD_END}")
_NON_ASCII_ESCAPE_PATTERN = regex.compile(r"(?i)\\u(?!00[0-7]|d[89a-f])([0-9a-f]{4})")


def hash_phrases(key: str, phrases: Iterable[Phrase]) -> list[HashedPhrase]:
    """Hash the tokens of each phrase. Their case and the punctuation between them do not count."""
    return [
        HashedPhrase(
            digest=_hash_tokens(key, *tokens),
            token_count=len(tokens),
            is_capitalized=phrase.text[0].isupper(),
            context_digests=tuple(sorted(_hash_tokens(key, t) for t in phrase.context_terms)),
        )
        for phrase in phrases
        if (tokens := _TOKEN_PATTERN.findall(phrase.text)) and phrase.is_matchable
    ]


def _hash_tokens(key: str, *tokens: str) -> str:
    normalized = unicodedata.normalize("NFC", " ".join(tokens)).casefold()
    return hash_content(key, normalized)[:DIGEST_LENGTH]


class HashedPhraseMatcher:
    """Matches the results of `hash_phrases` by whole words, as `Phrase` does."""

    def __init__(self, key: str, phrases: Sequence[HashedPhrase]) -> None:
        self._hash = cache(partial(_hash_tokens, key))
        self._token_counts = {phrase.token_count for phrase in phrases}
        self._by_digest = defaultdict(list)
        for phrase in phrases:
            self._by_digest[phrase.digest].append(phrase)

    def mask_text(self, text: str) -> str:
        """Return `text` with each match masked: the same object, if there is none."""
        if not self._by_digest:
            return text
        decoded = _NON_ASCII_ESCAPE_PATTERN.sub(lambda escape: chr(int(escape[1], 16)), text)
        spans = [*self._iter_spans(decoded)]
        masked = mask_spans([decoded], spans)[0] if spans else decoded
        return text if masked == decoded else masked

    def _iter_spans(self, text: str) -> Iterator[Span]:
        matches = [*_TOKEN_PATTERN.finditer(text)]
        tokens = [match[0] for match in matches]
        load_context = cache(lambda: set(map(self._hash, extract_terms(text))))
        for count in self._token_counts:
            for index in range(len(tokens) - count + 1):
                for phrase in self._by_digest.get(self._hash(*tokens[index : index + count]), ()):
                    start, end = matches[index].start(), matches[index + count - 1].end()
                    context = phrase.context_digests
                    if (
                        (text[start].isupper() or not phrase.is_capitalized)
                        and _WORD_END_PATTERN.match(text, end)
                        and (not context or load_context().intersection(context))
                    ):
                        yield start, end
