"""Runs at the start of each Python process that the tests launch.

Most objects in such a process are imports, which never become garbage. With the default threshold,
cycle collection takes over a quarter of the CPU time of importing the agent.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
