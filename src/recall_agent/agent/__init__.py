"""The agent. A fork reads the files here, starting with `graph.py`."""
