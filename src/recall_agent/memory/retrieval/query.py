"""Analyzes a query: its terms, date ranges, language and English cues."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from difflib import get_close_matches
from functools import cached_property
from typing import NamedTuple

from recall_agent.memory.records import ensure_timezone, get_current_time
from recall_agent.memory.records.base import PARTITION_FIELD, Partition
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.retrieval.small_talk import is_small_talk
from recall_agent.storage.embedder import Embedder
from recall_agent.storage.protocol import DenseVector, Query, SparseVector, match_any
from recall_agent.telemetry import trace_stage
from recall_agent.text.analyzer import STOP_WORDS, derive_term_id, extract_terms, has_question_mark
from recall_agent.text.date_ranges import find_date_ranges
from recall_agent.text.localized_dates import find_non_english_date_ranges

_ENGLISH_QUESTION = re.compile(
    r"(?i)\b(what|how|why|who|when|which|the|to|of|is|into)\b|^(define|explain|\d)"
)
_FIRST_PERSON = re.compile(r"(?i)\b(I|Im|my|(?<!tell )me|mine|we|our|us)\b")
_REQUEST = re.compile(r"(?i)\b(what|how|why|who|when|where|which|you|me)\b")
_PAST_TENSE = re.compile(r"(?i)\b(did|was|were|had|said|told|have (I|we|you)|\w{3,}ed)\b")
_ADVICE = re.compile(
    r"(?i)\b(recommend\w*|suggest\w*|advi[cs]e|ideas?|tips?|best|good|options|for (me|us)|"
    r"(give|find|help) me|(should|can|could) (I|we)|I (should|can|could))\b"
)
_ABOUT_ASSISTANT = re.compile(
    r"(?i)\b(did|have|had) you\b|\byou(['’]ve)? (\w+ly )?(\w{3,}ed|said|told|gave|wrote|made)\b|"
    r"\byour (\w+ )?(answer|advice|suggestion|recommendation|idea)"
)
_ABOUT_USER = re.compile(r"(?i)\b(know|remember|learned|tell me) about (me|myself)\b|\bwho am I\b")
_RESUME = re.compile(
    r"(?i)\b(left|leave) off\b|\bwhere (were|was) (we|I)\W*$|\blast (time|chat|conversation)\W*$"
)
_ANAPHORA = re.compile(
    r"(?i)^\W*(and|but|also|what about|how about)\b|"
    r"\b(he|him|his|she|hers?|they|them|their|it|its|that|those|there|one|ones|again)\b"
)

MAX_QUERY_CHARACTERS = 800
MAX_TERMS = 96
# A shorter text that asks nothing is taken to be keywords.
MIN_STATEMENT_CHARACTERS = 16
MAX_DATE_RANGES = 4
MAX_SPEAKER_NAME_LENGTH = 40
# The weight of the recent turns for a short query, with and without anaphora.
FOLLOW_UP_WEIGHT, SHORT_QUERY_WEIGHT = 0.8, 0.3
# People often report an event a few days after it.
REPORTING_DELAY_SECONDS, DELAYED_REPORT_WEIGHT = 3 * 86_400, 0.6
MIN_NAME_SIMILARITY = 0.7
# A text with fewer words, or with this share of English stop words, is taken to be English.
MIN_SENTENCE_WORDS, ENGLISH_STOP_WORD_SHARE = 4, 0.25

_WORD = re.compile(r"(\w+)(['’]s\b)?")
# Japanese stop words: verb endings, "I" and question words. Nearly any two sentences share one.
_JAPANESE_STOP_WORDS = re.compile(
    r"([てで]い)?(です|でした|でしょう|ます|ました|ましょう|ません)[かねよ]?|[てで](いる|ください)|"
    r"(私|僕|わたし)[はのがもをに]|どこ|どれ|どの|どう|どんな|いつ|なに|なぜ|だれ"
)

MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LANGUAGE_SAMPLE_SIZE = 30
# Language detection is unreliable on shorter texts.
MIN_SAMPLE_BYTES = 30


class QueryCues(NamedTuple):
    general: bool = False
    """The query asks for general knowledge and has no first-person pronoun."""
    statement: bool = False
    """The query is a sentence that asks nothing."""
    past: bool = False
    advice: bool = False
    about_assistant: bool = False
    about_user: bool = False
    resume: bool = False
    """The query asks where the last conversation stopped."""
    has_anaphora: bool = False
    """The query has a word such as "her" or "that", which refers to an earlier turn."""


def detect_cues(text: str) -> QueryCues:
    return QueryCues(
        general=bool(_ENGLISH_QUESTION.search(text)) and not _FIRST_PERSON.search(text),
        statement=len(text) >= MIN_STATEMENT_CHARACTERS
        and not (has_question_mark(text) or _REQUEST.search(text)),
        past=bool(_PAST_TENSE.search(text)),
        advice=bool(_ADVICE.search(text)),
        about_assistant=bool(_ABOUT_ASSISTANT.search(text)),
        about_user=bool(_ABOUT_USER.search(text)),
        resume=bool(_RESUME.search(text)),
        has_anaphora=bool(_ANAPHORA.search(text)),
    )


@dataclass(frozen=True)
class AnalyzedQuery:
    text: str
    history: str
    """The recent turns, weighted by `history_weight` relative to `text`."""
    history_weight: float
    terms: dict[str, float]
    date_ranges: list[tuple[float, float]]
    readable_fraction: float
    """The fraction of the text that is in scripts that the embedder supports."""
    cues: QueryCues
    embedder: Embedder
    time_zone: tzinfo | None
    """The zone in which dates are shown. With None, each keeps the zone that it was stored in."""
    speakers: frozenset[str] = frozenset()
    """The speakers that the query names."""

    @cached_property
    def sparse_vector(self) -> SparseVector:
        return {derive_term_id(term): weight for term, weight in self.terms.items()}

    @cached_property
    def dense_vector(self) -> DenseVector | None:
        """The embedding of `text` and `history`, or None if `text` is blank."""
        if not self.text.strip():
            return None
        with trace_stage("retrieval.embed_query"):
            vector = self.embedder.embed_query(self.text)
            if not self.history_weight:
                return vector
            history_vector = self.embedder.embed_query(self.history)
        pairs = zip(vector.values, history_vector.values, strict=True)
        return DenseVector(vector.name, [a + self.history_weight * b for a, b in pairs])

    @cached_property
    def is_small_talk(self) -> bool:
        if self.speakers or self.cues.about_user or self.cues.resume:
            return False
        return is_small_talk(self.text, self.embedder)

    @cached_property
    def is_foreign(self) -> bool:
        """Whether it is a sentence in another language, and the embedder knows only English."""
        words = self.text.casefold().split()
        stop_word_count = sum(word in STOP_WORDS for word in words)
        if len(words) < MIN_SENTENCE_WORDS or stop_word_count >= ENGLISH_STOP_WORD_SHARE * len(
            words
        ):
            return False
        from py3langid import classify

        return classify(self.text)[0] != "en" and not self.embedder.is_multilingual

    def resolve_speakers(self, speakers: Collection[str]) -> AnalyzedQuery:
        """Rewrite mentions of `speakers` in the first person, as in their own messages."""
        if not speakers or not (mentions := _find_speaker_mentions(speakers, self.text)):
            return self
        words = set().union(*mentions.values())
        name_terms = extract_terms(" ".join(mentions))

        def rewrite_in_first_person(word: re.Match[str]) -> str:
            return ("my" if word[2] else "I") if word[1] in words else word[0]

        return replace(
            self,
            text=_WORD.sub(rewrite_in_first_person, self.text),
            terms={term: weight for term, weight in self.terms.items() if term not in name_terms},
            cues=self.cues._replace(general=False),
            speakers=frozenset(mentions),
        )

    def score_date_match(self, timestamp: float) -> float:
        """Return 1 if `timestamp` is in a date range, less if shortly after one, otherwise 0."""
        if any(start <= timestamp < end for start, end in self.date_ranges):
            return 1
        return DELAYED_REPORT_WEIGHT * any(
            0 <= timestamp - end < REPORTING_DELAY_SECONDS for _, end in self.date_ranges
        )


def analyze_query(
    repository: RecordRepository, query: str, recent: Sequence[str], at: datetime | None
) -> AnalyzedQuery:
    now = ensure_timezone(at or get_current_time())
    text = _elide_middle(repository.sanitize_text(query), MAX_QUERY_CHARACTERS)
    query_terms, cues = _build_term_weights(text, 1.0), detect_cues(text)
    weight = _get_history_weight(len(query_terms), cues) if recent else 0
    turns = recent[-2:] if weight else ()
    max_length = MAX_QUERY_CHARACTERS // 3
    history = "\n".join(_elide_middle(repository.sanitize_text(turn), max_length) for turn in turns)
    intervals = find_non_english_date_ranges(text, query_terms, now) or [
        (date_range.start, date_range.end)
        for date_range in find_date_ranges(text, now)
        # "What should I cook today?" does not ask what was said today.
        if date_range.end <= now or cues.past
    ]
    if cues.statement:  # "I saw the doctor today" does not ask what else was said today.
        intervals = [(start, end) for start, end in intervals if end <= now]
    return AnalyzedQuery(
        text=text,
        history=history,
        history_weight=weight,
        terms=_build_term_weights(history, weight / 2) | query_terms,
        embedder=repository.embedder,
        time_zone=at.tzinfo if at else None,
        date_ranges=[
            (start.timestamp(), end.timestamp()) for start, end in intervals[:MAX_DATE_RANGES]
        ],
        readable_fraction=repository.embedder.get_readable_fraction(text + history),
        cues=cues._replace(general=cues.general and weight < FOLLOW_UP_WEIGHT),
    )


def _find_speaker_mentions(speakers: Iterable[str], text: str) -> dict[str, set[str]]:
    """Map each speaker to the words of `text` that name them.

    Only a capitalized word may match fuzzily, or match a name that is a stop word, such as Will.
    """
    words = [word for word, _ in _WORD.findall(text)]
    folded_words = [(word, word.casefold()) for word in words]
    names = {speaker: speaker[:MAX_SPEAKER_NAME_LENGTH].casefold().split() for speaker in speakers}
    mentions = {
        speaker: {word for word, folded in folded_words if folded in parts and extract_terms(word)}
        for speaker, parts in names.items()
    }
    unmatched = set(words[1:]).difference(*mentions.values())
    capitalized = {word.casefold(): word for word in unmatched if word.istitle()}
    for speaker, parts in names.items():
        if capitalized and not mentions[speaker]:
            similar = (
                get_close_matches(part, capitalized, 1, MIN_NAME_SIMILARITY) for part in parts
            )
            mentions[speaker] = {capitalized[word] for matches in similar for word in matches}
    return {speaker: matches for speaker, matches in mentions.items() if matches}


def _build_term_weights(text: str, weight: float) -> dict[str, float]:
    terms = list(dict.fromkeys(extract_terms(_JAPANESE_STOP_WORDS.sub(" ", text))))
    return dict.fromkeys(terms[: MAX_TERMS // 2] + terms[-MAX_TERMS // 2 :], weight)


def _get_history_weight(term_count: int, cues: QueryCues) -> float:
    """Return the weight of the recent turns for a query of `term_count` terms."""
    if term_count <= 6 and cues.has_anaphora:
        return FOLLOW_UP_WEIGHT
    return SHORT_QUERY_WEIGHT if term_count <= 3 else 0.0


def _elide_middle(text: str, max_length: int) -> str:
    """Keep both ends of `text`, since a question precedes or follows a long paste."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}\n{text[-max_length // 2 :]}"


def needs_multilingual_embedder(repositories: Iterable[RecordRepository]) -> bool:
    """Return whether the embedder is English-only and some repository is mostly not English."""
    from py3langid import classify

    for repository in repositories:
        if repository.embedder.is_multilingual:
            return False
        is_passage = match_any(PARTITION_FIELD, Partition.MESSAGE, Partition.DOCUMENT)
        [points] = repository.collection.query([Query([is_passage], LANGUAGE_SAMPLE_SIZE)])
        texts = [t for p in points if len((t := p.payload["text"]).encode()) >= MIN_SAMPLE_BYTES]
        if sum(classify(text)[0] != "en" for text in texts) > len(texts) / 2:
            return True
    return False
