import subprocess
import sys
import textwrap
import time
from pathlib import Path


def start_process(root, code, *, has_watchdog=False):
    """Run `code` in a subprocess, with `collection` open on the data directory `root`."""
    preamble = f"""
        import os, pathlib, signal
        from recall_agent.storage.edge import shard
        from recall_agent.storage.edge import EdgeBackend
        from tests.storage.points import *
        def kill_process(*_, **__): os.kill(os.getpid(), signal.SIGKILL)
        backend = EdgeBackend(pathlib.Path({str(root)!r}))
        backend.watchdog.start = backend.watchdog.start if {has_watchdog} else lambda: True
        collection = backend.get_collection(KIM)
    """
    script = textwrap.dedent(preamble) + textwrap.dedent(code)
    return subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2])


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
