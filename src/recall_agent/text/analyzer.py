"""Term extraction for any script, and BM25 sparse vectors. Qdrant supplies the IDF.

Terms and their ids are stored in sparse vectors and tombstones, so they must not change.
"""

import os
import re
import threading
import unicodedata
import zlib
from collections import Counter
from functools import lru_cache
from itertools import filterfalse

import regex
import Stemmer

BM25_K1 = 1.2  # BM25's k1
BM25_B = 0.5  # BM25's b
AVERAGE_TERM_COUNT = 20

STOP_WORDS = frozenset(
    """
    a about above after again against all also am an and any are aren as at be because been before
    being below between both but by can cannot could couldn d did didn do does doesn doing don down
    during each few for from further had hadn has hasn have haven having he her here hers herself
    him himself his how i if in into is isn it its itself just ll m me might more most must my
    myself no nor not of off on once only or other our ours ourselves out over own re s same shall
    she should shouldn so some such t than that the their theirs them themselves then there these
    they this those through to too under until up us ve very was wasn we were weren what when where
    which while who whom whose why will with would wouldn you your yours yourself yourselves
    """.split()  # noqa: SIM905
)

# Korean uses spaces, but attaches particles to the preceding word.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_TOKEN = regex.compile(
    rf"(?V1)([{UNSPACED_SCRIPTS}]+)|([[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED_SCRIPTS}]]{{1,64}})"
)
QUESTION_MARKS = ("?", "？", "؟")
_ASCII_TOKEN = re.compile(r"[a-z0-9]{1,64}")
# In other scripts, such as Devanagari or kana, a combining mark makes a different letter.
_ACCENT = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Cyrillic}\p{Arabic}\p{Hebrew}])\p{Mn}+")
_UNIGRAM_CHARACTER = regex.compile(r"[\p{Han}\p{Hangul}]")
_STROKED_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"})

_stemmer = Stemmer.Stemmer("english", 0)
_stemmer_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # Otherwise a child can inherit the lock while it is held.
    os.register_at_fork(
        before=_stemmer_lock.acquire,
        after_in_parent=_stemmer_lock.release,
        after_in_child=_stemmer_lock.release,
    )


def extract_terms(text: str) -> list[str]:
    """Return the stemmed terms of `text` in order, without stop words."""
    if text.isascii():
        words = _ASCII_TOKEN.findall(text.lower())
        return list(map(_stem_word, filterfalse(STOP_WORDS.__contains__, words)))
    terms: list[str] = []
    for unsegmented, word in _TOKEN.findall(_fold_text(text)):
        if unsegmented:
            terms += _build_character_ngrams(unsegmented)
        elif word not in STOP_WORDS:
            terms.append(_stem_word(word))
    return terms


def has_question_mark(text: str) -> bool:
    return any(map(text.__contains__, QUESTION_MARKS))


def build_document_vector(text: str) -> dict[int, float]:
    """Return the sparse vector of a stored `text`: the BM25 weight of each term id."""
    counts = Counter(map(derive_term_id, extract_terms(text)))
    term_count = counts.total()
    return {term_id: compute_term_weight(count, term_count) for term_id, count in counts.items()}


def build_term_weights(text: str) -> dict[str, float]:
    """Return the weights of `build_document_vector`, by term instead of by term id."""
    terms = extract_terms(text)
    weights = dict.fromkeys(terms, compute_term_weight(1, len(terms)))
    if len(weights) < len(terms):
        for term, count in Counter(terms).items():
            if count > 1:
                weights[term] = compute_term_weight(count, len(terms))
    return weights


def compute_term_weight(frequency: int, term_count: int) -> float:
    """Return the BM25 weight of a term that occurs `frequency` times in `term_count` terms."""
    saturation = BM25_K1 * (1 + BM25_B * (term_count / AVERAGE_TERM_COUNT - 1))
    return frequency * (BM25_K1 + 1) / (frequency + saturation)


def build_query_vector(text: str) -> dict[int, float]:
    return dict.fromkeys(map(derive_term_id, extract_terms(text)), 1.0)


def derive_term_id(term: str) -> int:
    return zlib.crc32(term.encode())


def _fold_text(text: str) -> str:
    unaccented = _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", unaccented.translate(_STROKED_LETTERS))


def _build_character_ngrams(text: str) -> list[str]:
    """Return the bigrams of unsegmented `text`, and its Han and Hangul unigrams."""
    if len(text) == 1:
        return [text]
    ngrams = []
    for start, character in enumerate(text):
        if _UNIGRAM_CHARACTER.match(character):
            ngrams.append(character)
        if start + 1 < len(text):
            ngrams.append(text[start : start + 2])
    return ngrams


@lru_cache(maxsize=20_000)
def _stem_word(word: str) -> str:
    with _stemmer_lock:
        return str(_stemmer.stemWord(word))
