"""Extraction: a model reads pending messages, and code grounds its claims."""
