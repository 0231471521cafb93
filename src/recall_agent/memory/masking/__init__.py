"""Removes a deleted value from what the agent wrote, where provenance links the two."""
