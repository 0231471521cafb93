"""Queries and scoring for message passages and document passages."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from recall_agent.memory.records import derive_position_key
from recall_agent.memory.records.base import PARTITION_FIELD, POSITION_KEY_FIELD, Partition
from recall_agent.memory.records.passages import FIRST_PERSON_TYPE
from recall_agent.memory.retrieval.candidates import Candidate
from recall_agent.memory.retrieval.decoding import DecodedRecord, PassageAttributes
from recall_agent.memory.retrieval.matching import (
    CollectionSearch,
    Column,
    Features,
    Mask,
    Matches,
    NamedQuery,
)
from recall_agent.memory.retrieval.query import REPORTING_DELAY_SECONDS
from recall_agent.storage.protocol import Filter, Query, Range, ScoredPoint, match_any

# The dense query limit for each speaker type, as a multiple of the search limit. The types are
# queried separately, or long assistant replies would displace short user messages.
DENSE_LIMIT_RATIOS = {FIRST_PERSON_TYPE: 1.2, "user": 0.3, "assistant": 0.3}
UNTRUSTED_LIMIT_RATIO, SPARSE_LIMIT_RATIO = 0.2, 0.6
LATEST_PASSAGE_COUNT = 10

# The number of following and preceding passages to which a match propagates.
FORWARD_WINDOW, BACKWARD_WINDOW = 3, 2
NEAR_WINDOW, WIDE_WINDOW = 6, 20
# The position in a thread at which the boost for its opening, which states its topic, is halved.
HALF_BOOST_POSITION = 3
# A dense score adds less above this value, where it often marks a repeat of the question.
DENSE_SCORE_KNEE = 0.35
# Added to the dense score when seeds are chosen, so that fetching needs no fitted weights.
SEED_SPARSE_BOOST, SEED_USER_BOOST, SEED_SPEAKER_BOOST, SEED_DATE_BOOST = 0.2, 0.1, 0.2, 0.3
# The fractions of `follows` and `precedes` that count towards the score threshold.
FOLLOWS_CREDIT, PRECEDES_CREDIT = 0.6, 0.3
DECAY_CHARACTERS = 300
SEED_CHARACTERS_PER_CANDIDATE = 50
# The characters that a speaker name and a line break add to a passage.
LINE_OVERHEAD_CHARACTERS = 20


def build_document_queries(search: CollectionSearch) -> list[NamedQuery]:
    conditions, limit = search.scope.build_filter("document"), search.limit // 2
    return [
        ("document", Query(conditions, limit, vector))
        for vector in (search.query.sparse_vector, search.query.dense_vector)
    ]


def score_documents(search: CollectionSearch) -> list[Candidate]:
    matches, config = search.match_points(search.results["document"]), search.config
    # A query with no first-person pronoun may be about a document, so lower its threshold.
    threshold = (search.get_score_threshold(about_user=False) + config.score_threshold) / 2
    passages = search.select_matches(matches, (matches.score >= threshold) | matches.has_every_term)
    return [passage.add_signal("document", config.document_weight) for passage in passages]


def build_passage_queries(search: CollectionSearch) -> list[NamedQuery]:
    query, scope, limit = search.query, search.scope, search.limit
    conditions, vector = _build_passage_filter(search), query.dense_vector
    # More if the embedder does not support the query's script.
    sparse_limit = int(limit * (SPARSE_LIMIT_RATIO + 1 - query.readable_fraction))
    queries = [Query(conditions, sparse_limit, query.sparse_vector)]
    for speaker_type, ratio in DENSE_LIMIT_RATIOS.items():
        is_speaker_type = match_any("type", speaker_type)
        queries.append(Query([is_speaker_type, *scope.filters], int(limit * ratio), vector))
    if search.may_have(Partition.UNTRUSTED_MESSAGE):
        untrusted = [match_any(PARTITION_FIELD, Partition.UNTRUSTED_MESSAGE), *scope.filters]
        queries.append(Query(untrusted, int(limit * UNTRUSTED_LIMIT_RATIO), vector))
    for start, end in query.date_ranges:
        in_range = Range("time", start - 1, end + REPORTING_DELAY_SECONDS)
        queries.append(Query([*conditions, in_range], limit // 2, vector))
    latest_limit = LATEST_PASSAGE_COUNT if search.is_primary and query.cues.resume else 0
    return [
        *(("message", passage_query) for passage_query in queries),
        ("latest message", Query(conditions, latest_limit, order_by="time")),
    ]


def build_neighbour_query(search: CollectionSearch) -> NamedQuery:
    """Build the query for the unfetched neighbours of the best passages.

    These seeds are budgeted in characters, since short messages need their neighbours most.
    """
    points = _list_passage_points(search)
    payloads, query = {point.id: point.payload for point in points}, search.query
    # An estimate of the match score: the sparse results have no dense scores yet.
    cosine_weight = query.readable_fraction / (1 - query.embedder.baseline)
    cosines = search.cosines
    lowest_cosine = min((cosines[id] for id in payloads if id in cosines), default=0)
    scores = {id: cosine_weight * cosines.get(id, lowest_cosine) for id in payloads}
    sparse_points = [point for point in search.sparse_points if point.id in payloads]
    for point in sparse_points:
        scores[point.id] += SEED_SPARSE_BOOST * point.score / sparse_points[0].score
    for id, passage in payloads.items():
        if passage["role"] == "user":
            scores[id] += SEED_USER_BOOST + SEED_SPEAKER_BOOST * (passage["name"] in query.speakers)
        if query.date_ranges:
            scores[id] += SEED_DATE_BOOST * query.score_date_match(passage["time"])

    positions: dict[str, set[int]] = defaultdict(set)
    remaining_characters = search.limit * SEED_CHARACTERS_PER_CANDIDATE
    for id in sorted(scores, key=scores.__getitem__, reverse=True):
        seed = payloads[id]
        remaining_characters -= len(seed["text"]) + LINE_OVERHEAD_CHARACTERS
        if remaining_characters <= 0:
            break
        start = max(seed["position"] - BACKWARD_WINDOW, 0)
        positions[seed["thread"]].update(range(start, seed["position"] + FORWARD_WINDOW + 1))
    keys = {derive_position_key(thread, n) for thread in positions for n in positions[thread]}
    keys.difference_update([passage[POSITION_KEY_FIELD] for passage in payloads.values()])
    conditions = [*_build_passage_filter(search), match_any(POSITION_KEY_FIELD, *keys)]
    return "message", Query(conditions, len(keys), search.query.dense_vector)


def match_passages(search: CollectionSearch) -> Matches:
    return search.match_points(_list_passage_points(search))


def _list_passage_points(search: CollectionSearch) -> list[ScoredPoint]:
    points, scope = search.results["message"] + search.results["latest message"], search.scope
    if scope.skip:
        points = [point for point in points if not scope.is_in_prompt(point.payload)]
    # A fact's `type` is free text, so it may equal a speaker type.
    return [point for point in points if point.payload["kind"] == "message"]


def score_passages(search: CollectionSearch) -> list[Candidate]:
    """Return the passages that reach the score threshold, directly or through a neighbour."""
    if not (matches := match_passages(search)).records:
        return []
    config, features = search.config, build_passage_features(search, matches)
    is_relevant = select_relevant_passages(search, matches, features)
    if latest_ids := {point.id for point in search.results["latest message"]}:
        features["latest"] = np.array([record.id in latest_ids for record in matches.records])
        is_relevant |= features["latest"] > 0
    weights = {**config.passage_weights, "latest": config.latest_passage_weight}
    passages = search.build_candidates(matches, features, weights, is_relevant)
    # The feature "length" is the negated logarithm of the length.
    penalties = -config.packing_length_weight * features["length"][is_relevant]
    for passage, penalty in zip(passages, penalties.tolist(), strict=True):
        passage.length_penalty = penalty
    return passages


def select_relevant_passages(
    search: CollectionSearch, matches: Matches, features: Features
) -> Mask:
    thresholds = np.where(
        features["user/first person"],
        search.get_score_threshold(about_user=True),
        search.get_score_threshold(about_user=False),
    )
    query = search.query
    if not (query.speakers or query.cues.advice or search.scope.is_explicit_search):
        relative_threshold = search.config.relative_score_threshold * matches.score.max()
        thresholds = np.maximum(thresholds, relative_threshold * query.readable_fraction)
    # An answer may match only through the question that precedes it.
    scores = (
        matches.score
        + FOLLOWS_CREDIT * features["follows"]
        + PRECEDES_CREDIT * features["precedes"]
    )
    return (scores >= thresholds) | matches.has_every_term | (features["date"] > 0)


def build_passage_features(search: CollectionSearch, matches: Matches) -> Features:
    """Return the columns that `RankingConfig.passage_weights` weights, for at least one match.

    Each is oriented so that more is better, and its weight is never negative.
    """
    query, columns = search.query, _build_attribute_columns(matches.records)
    score, dense, sparse = matches.score, matches.dense, matches.sparse
    date = _score_dates(search, columns.time)
    unreadable_sparse = sparse * (1 - query.readable_fraction)
    return {
        "meaning": dense,
        "meaning/capped": np.minimum(dense, DENSE_SCORE_KNEE),
        "keywords": sparse,
        "keywords/no dense score": unreadable_sparse / (sparse.max() or 1),
        **_build_neighbour_features(matches, columns),
        "conversation/opening": HALF_BOOST_POSITION / (HALF_BOOST_POSITION + columns.position),
        "user": columns.is_user,
        "user/match": columns.is_user * score,
        "user/first person": columns.is_first_person,
        "assistant": columns.is_assistant * query.cues.about_assistant * (1 + score),
        "speaker": np.array([record.speaker in query.speakers for record in matches.records]),
        "date": date,
        "date/exact": date == 1,
        "date/match": date * score.clip(0),
        "length": -np.log1p(columns.length / LINE_OVERHEAD_CHARACTERS),
        # The more passages a message has, the more likely one is to match by chance.
        "long message": -np.log(columns.parts),
        "long message/continuation": -np.sign(columns.part),
        "new words": np.log1p(_count_new_terms(matches.records, columns)),
        "new words/name": columns.has_name,
        "new words/question": -columns.ends_in_question,
    }


def find_speakers(points: Iterable[ScoredPoint]) -> set[str]:
    names = {p.payload["name"] for p in points if p.payload[PARTITION_FIELD] == Partition.MESSAGE}
    return set(filter(None, names))


def _build_passage_filter(search: CollectionSearch) -> Filter:
    # A filter on one partition is faster than on two.
    partitions = filter(search.may_have, (Partition.MESSAGE, Partition.UNTRUSTED_MESSAGE))
    return [match_any(PARTITION_FIELD, *partitions), *search.scope.filters]


def _build_attribute_columns(records: Sequence[DecodedRecord]) -> SimpleNamespace:
    names = PassageAttributes._fields
    matrix = np.frombuffer(b"".join([record.attributes for record in records])).reshape(
        -1, len(names)
    )
    return SimpleNamespace(**dict(zip(names, matrix.T, strict=True)))


def _score_dates(search: CollectionSearch, times: Column) -> Column:
    if not search.query.date_ranges:
        return np.zeros(len(times))
    return np.array([search.query.score_date_match(time) for time in times.tolist()])


def _build_neighbour_features(matches: Matches, columns: SimpleNamespace) -> Features:
    """Return the features that depend on the match scores of nearby passages."""
    order = columns.sort_key.argsort()
    keys, scores = columns.sort_key[order], matches.score[order]
    # A match decays by length, since consecutive short messages form one statement.
    decays = np.exp(-(columns.length[order] + LINE_OVERHEAD_CHARACTERS) / DECAY_CHARACTERS)
    is_adjacent = keys[1:] - keys[:-1] == 1
    follows_question = is_adjacent * (columns.has_question[order] * scores.clip(0))[:-1]
    best_score, near = scores.max(), _find_windows(keys, NEAR_WINDOW)
    features = {
        "follows": _propagate_scores(scores, decays, is_adjacent, FORWARD_WINDOW),
        "follows/question": np.concatenate(([0], follows_question)),
        "precedes": _propagate_scores(
            scores[::-1], decays[::-1], is_adjacent[::-1], BACKWARD_WINDOW
        )[::-1],
        "conversation": _compute_maxima(scores, near) - best_score,
        "conversation/wide": _compute_maxima(scores, _find_windows(keys, WIDE_WINDOW)) - best_score,
        "conversation/keywords": _compute_maxima(matches.sparse[order], near),
    }
    original_order = order.argsort()
    return {name: column[original_order] for name, column in features.items()}


def _propagate_scores(scores: Column, decays: Column, is_adjacent: Mask, window: int) -> Column:
    """Return each passage's largest decayed deficit to the `window` contiguous ones before it."""
    gains, weights = np.zeros(len(scores)), is_adjacent.astype(np.float64)
    for distance in range(1, min(window + 1, len(scores))):
        deficits = scores[:-distance] - scores[distance:]
        np.maximum(gains[distance:], weights * deficits, out=gains[distance:])
        weights = weights[1:] * decays[1:-distance] * is_adjacent[:-distance]
    return gains


def _find_windows(keys: Column, radius: int) -> NDArray[np.intp]:
    """Return the interleaved start and end indexes of a window around each sorted key."""
    return keys.searchsorted(np.add.outer(keys, (-radius, radius + 1)).ravel())


def _compute_maxima(scores: Column, windows: NDArray[np.intp]) -> Column:
    # The extra element makes the end of the last window a valid index.
    return np.maximum.reduceat(np.concatenate((scores, [0])), windows)[::2]


def _count_new_terms(records: Sequence[DecodedRecord], columns: SimpleNamespace) -> Column:
    """Count the terms that each passage introduces, as a first mention is the most detailed."""
    seen_terms: set[str] = set()
    # Passages with identical terms get the same count, so that the later one wins the tie.
    counts: dict[frozenset[str], int] = {}
    for index in np.lexsort((columns.position, columns.time)).tolist():
        record, seen_count = records[index], len(seen_terms)
        seen_terms.update(record.term_weights)
        counts.setdefault(record.terms, len(seen_terms) - seen_count)
    return np.array([counts[record.terms] for record in records], np.float64)
