"""LangGraph thread state, with no graph: message metadata, and purging deleted text."""
