"""The memory engine, which is independent of the graph and of HTTP."""
