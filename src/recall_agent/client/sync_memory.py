"""The blocking API. Each method takes its signature and its docstring from the async one."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import CancelledError
from functools import wraps
from typing import Any, Concatenate, Self

from recall_agent.client.memory import Memory
from recall_agent.client.sync import iterate_sync, run_sync
from recall_agent.client.user_memory import UserMemory
from recall_agent.client.user_memory.base import BaseUserMemory
from recall_agent.settings import Settings

type Method[**P, T] = Callable[Concatenate[Any, P], T]


def _delegate[**P, T](method: Method[P, Any], convert_result: Callable[[Any], T]) -> Method[P, T]:
    """Return a method that calls `method` on the instance's async counterpart."""

    @wraps(method)
    def call_method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return convert_result(method(self.aio, *args, **kwargs))

    return call_method


def _make_blocking[**P, T](method: Method[P, Awaitable[T]]) -> Method[P, T]:
    return _delegate(method, run_sync)


def _make_iterator[**P, T](method: Method[P, AsyncIterator[T]]) -> Method[P, Iterator[T]]:
    return _delegate(method, iterate_sync)


def _make_interruptible[**P, T](method: Method[P, Awaitable[T]]) -> Method[P, T]:
    """Like `_make_blocking`, for a long job that has an `on_progress` parameter.

    Cancellation cannot stop a worker thread, so after Ctrl-C the next progress report raises.
    """

    @wraps(method)
    def call_method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = inspect.signature(method).bind(self.aio, *args, **kwargs)
        on_progress, has_ended = call.arguments.get("on_progress"), False

        def report_progress(*progress: Any) -> None:
            if has_ended:
                raise CancelledError
            if on_progress:
                on_progress(*progress)

        # An invalid value is passed on, so that `method` reports it.
        if on_progress is None or callable(on_progress):
            call.arguments["on_progress"] = report_progress
        try:
            return run_sync(method(*call.args, **call.kwargs))
        finally:
            has_ended = True

    return call_method


def _make_factory[**P](open_memory: Callable[P, Memory]) -> Callable[P, SyncMemory]:
    @wraps(open_memory)
    def open_sync_memory(*args: P.args, **kwargs: P.kwargs) -> SyncMemory:
        return SyncMemory(open_memory(*args, **kwargs))

    return open_sync_memory


class SyncUserMemory(BaseUserMemory):
    """`UserMemory` with blocking methods. Get one from `SyncMemory.user` or `SyncMemory.space`.

    A progress callback runs in another thread, in a copy of the caller's context variables.
    """

    @property
    def aio(self) -> UserMemory:
        """The same memory, with async methods."""
        return UserMemory(**vars(self))

    add_messages = _make_blocking(UserMemory.add_messages)
    recall = _make_blocking(UserMemory.recall)
    search = _make_blocking(UserMemory.search)

    overview = _make_blocking(UserMemory.overview)
    answer_question = _make_blocking(UserMemory.answer_question)
    set_fact = _make_blocking(UserMemory.set_fact)
    contribute = _make_blocking(UserMemory.contribute)
    correct = _make_blocking(UserMemory.correct)
    retract = _make_blocking(UserMemory.retract)
    facts = _make_blocking(UserMemory.facts)
    profile = _make_blocking(UserMemory.profile)
    profile_as = _make_blocking(UserMemory.profile_as)
    history = _make_blocking(UserMemory.history)
    neighbourhood = _make_blocking(UserMemory.neighbourhood)

    add_event = _make_blocking(UserMemory.add_event)
    aggregate_events = _make_blocking(UserMemory.aggregate_events)
    add_commitment = _make_blocking(UserMemory.add_commitment)
    list_commitments = _make_blocking(UserMemory.list_commitments)
    close_commitment = _make_blocking(UserMemory.close_commitment)
    add_document = _make_interruptible(UserMemory.add_document)
    documents = _make_blocking(UserMemory.documents)
    forget_document = _make_blocking(UserMemory.forget_document)

    feedback = _make_blocking(UserMemory.feedback)
    episodes = _make_blocking(UserMemory.episodes)

    get = _make_blocking(UserMemory.get)
    page = _make_blocking(UserMemory.page)
    counts = _make_blocking(UserMemory.counts)
    why = _make_blocking(UserMemory.why)

    forget = _make_blocking(UserMemory.forget)
    erase = _make_blocking(UserMemory.erase)
    consolidate = _make_blocking(UserMemory.consolidate)

    export = _make_iterator(UserMemory.export)
    import_file = _make_interruptible(UserMemory.import_file)
    reembed = _make_interruptible(UserMemory.reembed)

    learn = _make_blocking(UserMemory.learn)


def _convert_user(user: UserMemory) -> SyncUserMemory:
    return SyncUserMemory(**vars(user))


class SyncMemory:
    """`Memory` with blocking methods, for scripts and for frameworks such as Flask and Django.

    One instance serves all threads, and the processes that are forked from them. It also works
    inside a running event loop, which it blocks. Ctrl-C cancels the current call.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    @property
    def aio(self) -> Memory:
        """The same memory, with async methods. `MemoryMiddleware` and `build_graph` take this."""
        return self._memory

    @property
    def settings(self) -> Settings:
        """The settings in use."""
        return self._memory.settings

    def __enter__(self) -> Self:
        run_sync(self._memory.__aenter__())
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    open = staticmethod(_make_factory(Memory.open))
    user = _delegate(Memory.user, _convert_user)
    space = _delegate(Memory.space, _convert_user)
    list_due_commitments = _make_blocking(Memory.list_due_commitments)
    users = _make_blocking(Memory.users)
    spaces = _make_blocking(Memory.spaces)
    chat_model = _make_blocking(Memory.chat_model)
    close = _make_blocking(Memory.close)
