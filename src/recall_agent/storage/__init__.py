"""Qdrant backends (embedded and server), the embedder and the reranker."""
