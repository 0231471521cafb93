"""Values that a forked process must not inherit: thread pools, locks and network clients."""

import os
import threading
from collections.abc import Callable


class ProcessLocal[T]:
    """A value that `factory` creates on first use in each process. Thread-safe.

    A child keeps a reference to its parent's value, whose finalizer could close shared connections.
    """

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        self._values: dict[int, T] = {}
        self._locks: dict[int, threading.Lock] = {}

    def get(self) -> T:
        if (pid := os.getpid()) not in self._values:
            with self._locks.setdefault(pid, threading.Lock()):
                if pid not in self._values:
                    self._values[pid] = self._factory()
        return self._values[pid]
