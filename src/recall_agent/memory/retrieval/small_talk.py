"""Detects a greeting, thanks or farewell, which matches earlier ones but needs no memory.

No score can tell "thanks" from a keyword such as "bees", so a query is compared with examples: by
its words, and then by the embedder where that supports its script.
"""

import heapq
import tomllib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import regex

from recall_agent.storage.embedder import Embedder, compute_cosine
from recall_agent.text.analyzer import UNSPACED_SCRIPTS, extract_terms, has_question_mark

MAX_SMALL_TALK_CHARACTERS = 70
# Coverage is the fraction of the query's terms that the examples of one language have.
MIN_COVERAGE, HIGH_COVERAGE = 0.6, 0.8
# The least similarity to an example. A statement that has a whole clause of one needs less.
MIN_SIMILARITY, MIN_SIMILARITY_WITH_CLAUSE = 0.8, 0.6
COMPARED_EXAMPLE_COUNT = 3

_WORD = regex.compile(rf"[{UNSPACED_SCRIPTS}]|\w+")
_CLAUSE = regex.compile(r"[^,.!?，。！？、،؟।]+")


class Language(NamedTuple):
    examples: list[str]
    clauses: list[str]
    terms: frozenset[str]


def is_small_talk(text: str, embedder: Embedder) -> bool:
    if len(text) > MAX_SMALL_TALK_CHARACTERS:
        return False
    if (spaced_text := _space_words(text)).isspace():
        return True
    terms = set(extract_terms(spaced_text))
    language = max(_load_languages(), key=lambda language: len(language.terms & terms))
    coverage = len(language.terms & terms) / len(terms) if terms else 1
    if coverage < MIN_COVERAGE:
        return False
    is_question = has_question_mark(text)
    has_clause = any(clause in spaced_text for clause in language.clauses)
    if not embedder.supports_script(text):
        return has_clause and coverage >= (1 if is_question else HIGH_COVERAGE)
    if has_clause and not is_question and coverage >= HIGH_COVERAGE:
        return True

    def compute_overlap(example: str) -> float:
        words, example_words = set(spaced_text.split()), set(_space_words(example).split())
        return len(words & example_words) / len(words | example_words)

    threshold = MIN_SIMILARITY_WITH_CLAUSE if has_clause and not is_question else MIN_SIMILARITY
    examples = heapq.nlargest(COMPARED_EXAMPLE_COUNT, language.examples, key=compute_overlap)
    vector = embedder.embed_query(text).values
    cosines = (compute_cosine(vector, embedder.embed_query(example).values) for example in examples)
    return any(embedder.normalize_similarity(cosine) >= threshold for cosine in cosines)


def _space_words(text: str) -> str:
    """Return the lowercase words of `text` between spaces. An unspaced script's are characters."""
    return f" {' '.join(_WORD.findall(text.casefold()))} "


@cache
def _load_languages() -> list[Language]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    languages = []
    for examples in table.values():
        clauses = [_space_words(clause) for text in examples for clause in _CLAUSE.findall(text)]
        languages.append(Language(examples, clauses, frozenset(extract_terms("".join(clauses)))))
    return languages
