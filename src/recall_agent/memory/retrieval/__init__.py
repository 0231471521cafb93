"""Retrieves relevant records within a token budget, without calling a chat model.

`recall.retrieve_context` runs at the start of each turn, and `search.search_records` serves
explicit searches. Both use these stages:

1. `analyze_query` finds the terms, dates and cues. A `RetrievalScope` restricts the results.
2. `fetch_candidates` runs the queries of `passages`, `facts` and `episodes` in one round trip.
3. `expand_candidates` fetches neighbouring passages and linked facts in a second one.
4. `score_candidates` multiplies feature columns by the weights in `ranking_config`, and applies the
   score threshold. The products are reported as `Item.signals`.
5. `diversify_candidates` penalizes redundant candidates.
6. `context` formats the best candidates and packs them into the token budget.

A recall starts with `sections` that are not ranked: `instructions`, `commitments` and `series`.
"""

from recall_agent.memory.retrieval.candidates import Item, Kind, Recall
from recall_agent.memory.retrieval.recall import retrieve_context
from recall_agent.memory.retrieval.search import search_records

__all__ = ["Item", "Kind", "Recall", "retrieve_context", "search_records"]
