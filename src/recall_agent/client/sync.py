"""The bridge from synchronous code to the async API.

`SyncMemory`, the commands, the middleware's sync hooks and the store's sync methods all use it.
"""

import asyncio
import threading
from collections.abc import AsyncIterable, Awaitable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from recall_agent.storage.process_local import ProcessLocal


class _EventLoopThread(threading.Thread):
    """A daemon thread that runs one event loop for the lifetime of the process."""

    def __init__(self) -> None:
        super().__init__(name="memory-event-loop", daemon=True)
        self.loop = asyncio.new_event_loop()
        # A blocking call from this thread cannot run on the loop that it blocks.
        self.nested_thread = ProcessLocal(_EventLoopThread)
        self.start()

    def run(self) -> None:
        while True:
            # A task that raises one of these stores it as its result, but also stops the loop.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()


# All callers share one loop, because a chat model's async client is bound to its first loop.
_shared_thread = ProcessLocal(_EventLoopThread)


def run_sync[T](work: Awaitable[T]) -> T:
    """Await `work` on the process's background event loop, and block until it completes.

    It is safe in any thread, in a forked process and inside a running event loop. `work` runs in
    a copy of the caller's context variables. A `KeyboardInterrupt` cancels `work`, waits for its
    cleanup and then propagates; a second one ends that wait.
    """
    caller = threading.current_thread()
    thread = caller.nested_thread if isinstance(caller, _EventLoopThread) else _shared_thread
    loop = thread.get().loop
    tasks: list[asyncio.Future[T]] = []
    finished: Future[asyncio.Future[T]] = Future()

    def start_task() -> None:
        tasks.append(asyncio.ensure_future(work))
        tasks[0].add_done_callback(finished.set_result)

    loop.call_soon_threadsafe(start_task)
    try:
        task = finished.result()
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        wait([finished])
        raise
    return task.result()


def iterate_sync[T](items: AsyncIterable[T]) -> Iterator[T]:
    """Iterate over `items` lazily, with one `run_sync` call for each item."""
    iterator = aiter(items)
    end: Any = object()
    while (item := run_sync(anext(iterator, end))) is not end:
        yield item
