"""Deletion: what a request selects, what cascades from it, and its execution."""
