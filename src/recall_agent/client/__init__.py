"""The public API. It is the only layer that owns threads and event loops."""
