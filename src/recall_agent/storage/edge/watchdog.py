"""A child process that completes pending compactions if its parent is killed."""

import subprocess
import sys
import threading
from pathlib import Path

# It blocks on its standard input, which closes when the parent ends, and imports nothing before.
_SCRIPT = """
import sys
sys.stdin.buffer.read()
sys.path[:] = sys.argv[2:]
from pathlib import Path
from recall_agent.storage.edge.directory import compact_data_directory
compact_data_directory(Path(sys.argv[1]))
"""


class CompactionWatchdog:
    """The watchdog of the data directory `root`. Thread-safe."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> bool:
        """Start the process unless it is running. Return False if it cannot be started."""
        with self._lock:
            if self._process and self._process.poll() is None:
                return True
            self.close_pipe()
            # In a frozen or embedded interpreter, `sys.executable` is the host application.
            if not Path(sys.executable or "").name.lower().startswith("python"):
                return False
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _SCRIPT, self._root, *sys.path],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    # A signal to the parent's process group must not end it too.
                    start_new_session=True,
                )
            except OSError:
                return False
            return True

    def stop(self) -> None:
        with self._lock:
            if self._process:
                self._process.kill()
                self._process.wait()
            self.close_pipe()

    def close_pipe(self) -> None:
        """Close this process's end of the pipe. A forked child must, or it delays the watchdog."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
