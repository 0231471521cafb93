"""Runs the queries on one collection, and scores their results as NumPy columns."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain, repeat
from math import nan
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recall_agent.memory.records.base import PARTITION_FIELD
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.repository.queries import UNRECONCILED
from recall_agent.memory.retrieval.candidates import Candidate, RetrievalScope
from recall_agent.memory.retrieval.decoding import DecodedRecord, decode_record
from recall_agent.memory.retrieval.query import AnalyzedQuery
from recall_agent.memory.retrieval.ranking_config import RankingConfig
from recall_agent.storage.embedder import MIN_READABLE_FRACTION
from recall_agent.storage.protocol import DenseVector, HasId, Query, ScoredPoint

Column = NDArray[np.float64]
Mask = NDArray[np.bool_]
Features = dict[str, Column | Mask]
# A query, and the name under which `CollectionSearch.results` collects its points.
NamedQuery = tuple[str, Query]

DENSE_FALLBACK_WEIGHT = 2
# The IDF of a term that no sparse result has, as a fraction of the highest IDF in the query.
UNKNOWN_TERM_WEIGHT = 0.7
# Keeps the IDF equations solvable if two terms always occur together.
IDF_REGULARIZATION = 1e-6
# In a language with spaces, most shorter words are function words.
MIN_CONTENT_TERM_LENGTH = 6
# A longer statement has several topics, so that even a relevant record matches it weakly.
MAX_STATEMENT_TERMS = 10


class Matches(NamedTuple):
    """Distinct records, and how well the text of each matches the query."""

    records: list[DecodedRecord]
    dense: Column
    sparse: Column
    has_every_term: Mask

    @property
    def score(self) -> Column:
        return self.dense + self.sparse


@dataclass
class CollectionSearch:
    """One query's round trips to the collection of a user or a space."""

    repository: RecordRepository
    query: AnalyzedQuery
    scope: RetrievalScope
    config: RankingConfig
    limit: int
    """The approximate number of records that each query fetches."""
    is_primary: bool
    """False for a space that is searched in addition to the user's memory."""
    results: dict[str, list[ScoredPoint]] = field(default_factory=lambda: defaultdict(list))
    """The points of all round trips so far, by the name of their queries."""
    followed_entities: set[str] = field(default_factory=set)
    cosines: dict[str, float] = field(default_factory=dict)
    """The score of each point that a dense query returned."""
    sparse_points: list[ScoredPoint] = field(default_factory=list)

    @cached_property
    def stored_partitions(self) -> set[str] | None:
        """A superset of the partitions that have records, or None if it is unknown."""
        partitions = self.repository.collection.list_field_values(PARTITION_FIELD)
        return None if partitions and partitions.intersection(UNRECONCILED.values) else partitions

    def may_have(self, *partitions: str) -> bool:
        """Return whether `partitions` are worth querying. An import, for one, has no facts."""
        return self.stored_partitions is None or not self.stored_partitions.isdisjoint(partitions)

    @cached_property
    def kinds(self) -> list[str]:
        """The kinds of record to search for."""
        return [k for k in self.selected_kinds if self.may_have(*self.scope.get_partitions(k))]

    @property
    def selected_kinds(self) -> list[str]:
        if not self.query.dense_vector:
            return []
        if self.query.is_small_talk and not self.scope.is_explicit_search:
            # A greeting still resumes the last thread.
            return [kind for kind in self.scope.selected_kinds if kind == "bookmark"]
        return self.scope.selected_kinds

    def count_unfetched(self, name: str, query: Query) -> int:
        """Count the matches of `query`, which has run as `name`, that were past its limit."""
        if not query.limit or len(self.results[name]) < query.limit:
            return 0
        return max(self.repository.collection.count(query.filter) - query.limit, 0)

    def run_queries(self, queries: Iterable[NamedQuery]) -> None:
        """Run `queries` in one round trip, except those with a zero limit or an empty vector."""
        if not (sent := [(name, q) for name, q in queries if q.limit and q.vector != {}]):
            return
        # The repository also checks the stored embedder, which one round trip is enough for.
        reader = self.repository.collection if self.cosines else self.repository
        results = reader.query([query for _, query in sent])
        for (name, query), points in zip(sent, results, strict=True):
            self.results[name] += points
            if isinstance(query.vector, DenseVector):
                self.cosines.update({point.id: point.score for point in points})
            elif query.vector:
                self.sparse_points += points

    def build_dense_score_query(self) -> NamedQuery:
        """Build the query for the dense scores that the sparse results lack."""
        ids = [point.id for point in self.sparse_points if point.id not in self.cosines]
        query = Query([HasId(ids)], len(ids), self.query.dense_vector, with_payload=False)
        return "dense scores", query

    def list_candidates(self, name: str) -> list[Candidate]:
        """Return the results of the queries called `name`, in order and with no score."""
        space = self.repository.space
        return [Candidate(id, payload, space) for id, payload, _ in self.results[name]]

    def match_points(self, points: Iterable[ScoredPoint]) -> Matches:
        """Score the distinct `points`, except those that the prompt already has."""
        payloads = {point.id: point.payload for point in points}
        records = list(map(decode_record, payloads, payloads.values(), strict=True))
        if self.scope.skip:
            records = [record for record in records if not self.scope.is_in_prompt(record.payload)]
        term_weights = _build_term_matrix(records, list(self.query.terms))
        sparse = term_weights @ self._query_term_weights
        cosines = np.array([self.cosines.get(record.id, nan) for record in records], np.float64)
        # Fall back on the sparse score if a record has no dense vector, or to the extent that the
        # embedder does not support the query's script.
        fallback = DENSE_FALLBACK_WEIGHT * sparse
        gain = self.repository.embedder.normalize_similarity(cosines) - fallback
        dense = fallback + self.query.readable_fraction * np.where(np.isnan(gain), 0, gain)
        return Matches(records, dense, sparse, term_weights.all(axis=1) & bool(self.query.terms))

    def build_candidates(
        self,
        matches: Matches,
        features: Features,
        weights: Mapping[str, float],
        is_selected: Mask,
    ) -> list[Candidate]:
        """Return the selected `matches`, each scored by its `features` times their `weights`."""
        names, grouping = _group_by_signal(tuple(features))
        matrix = np.array([*features.values()], np.float64).T[is_selected]
        signals = (matrix * np.array([weights[name] for name in features])) @ grouping
        space = self.repository.space
        rows = zip(
            map(matches.records.__getitem__, np.flatnonzero(is_selected).tolist()),
            np.sum(signals, axis=1).tolist(),
            signals.tolist(),
            matches.score[is_selected].tolist(),
            strict=True,
        )
        return [
            Candidate(record.id, record.payload, space, score, names, values, match, record.terms)
            for record, score, values, match in rows
        ]

    def select_matches(self, matches: Matches, is_selected: Mask) -> list[Candidate]:
        """Return the selected `matches`, scored by their dense and sparse scores alone."""
        features: Features = {"meaning": matches.dense, "keywords": matches.sparse}
        return self.build_candidates(matches, features, dict.fromkeys(features, 1), is_selected)

    def get_score_threshold(self, *, about_user: bool) -> float:
        query, config = self.query, self.config
        if self._is_chance_match:
            return config.chance_score_threshold
        if query.readable_fraction < MIN_READABLE_FRACTION:
            return config.sparse_score_threshold
        if query.speakers:
            return config.speaker_score_threshold
        if query.cues.advice and about_user:
            return config.advice_score_threshold
        if query.cues.general:
            return config.general_score_threshold
        is_short_statement = query.cues.statement and len(query.terms) <= MAX_STATEMENT_TERMS
        return config.statement_score_threshold if is_short_statement else config.score_threshold

    @cached_property
    def _is_chance_match(self) -> bool:
        """Whether a query that the embedder cannot judge shares only incidental terms with memory.

        To an English-only embedder, any two texts in another language are similar, and their
        function words are terms.
        """
        query, config = self.query, self.config
        if query.speakers or self.scope.is_explicit_search:
            return False
        if query.readable_fraction < MIN_READABLE_FRACTION:
            best_bm25 = max((point.score for point in self.sparse_points), default=0)
            terms = _build_term_matrix(self._sparse_records, list(query.terms))
            best_sparse = (terms @ self._query_term_weights).max(initial=0)
            return bool(
                best_bm25 < config.chance_bm25_score and best_sparse < config.chance_sparse_score
            )
        weights = zip(query.terms, self._query_term_weights.tolist(), strict=True)
        long_weights = [weight for term, weight in weights if len(term) >= MIN_CONTENT_TERM_LENGTH]
        return bool(long_weights) and not any(long_weights) and query.is_foreign

    @cached_property
    def _sparse_records(self) -> list[DecodedRecord]:
        return [decode_record(point.id, point.payload) for point in self.sparse_points]

    @cached_property
    def _query_term_weights(self) -> Column:
        """The query's terms weighted by IDF, normalized so that none outweighs the dense score."""
        idfs = self._solve_idfs()
        if not idfs.any():
            return idfs
        norm = np.linalg.norm(np.where(idfs, idfs, UNKNOWN_TERM_WEIGHT * idfs.max()))
        return self.config.sparse_weight / norm * idfs

    def _solve_idfs(self) -> Column:
        """Return the IDF of each query term times its weight in the query.

        Qdrant does not report IDFs. But each sparse result's score is the sum of its BM25 term
        weights times these values, so least squares recovers them without a query for each term.
        """
        terms = list(self.query.terms)
        matrix = _build_term_matrix(self._sparse_records, terms)
        scores = np.array([point.score for point in self.sparse_points])
        gram = matrix.T @ matrix + IDF_REGULARIZATION * np.eye(len(terms))
        idfs: Column = np.linalg.solve(gram, scores @ matrix)
        return idfs.clip(0)


def _build_term_matrix(records: Sequence[DecodedRecord], terms: Sequence[str]) -> Column:
    """Return the BM25 weight of each of `terms` (columns) in each of `records` (rows)."""
    weights = [record.term_weights for record in records]
    columns = (map(dict.get, weights, repeat(term), repeat(0.0)) for term in terms)
    return np.fromiter(chain(*columns), np.float64).reshape(len(terms), len(records)).T


@cache
def _group_by_signal(feature_names: tuple[str, ...]) -> tuple[tuple[str, ...], Column]:
    """Return the signal names, and the matrix that sums feature columns into signal columns."""
    signals = [name.partition("/")[0] for name in feature_names]
    names = tuple(dict.fromkeys(signals))
    return names, np.array([[signal == name for name in names] for signal in signals], np.float64)
