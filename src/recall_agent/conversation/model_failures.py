"""Detects a failed model call whose exception inner middleware replaced with a notice."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook


class ModelCallObserver(BaseCallbackHandler):
    """Holds whether the last model call raised."""

    run_inline = True
    has_failed = False

    def on_llm_end(self, *args: Any, **kwargs: Any) -> None:
        self.has_failed = False

    def on_llm_error(self, *args: Any, **kwargs: Any) -> None:
        self.has_failed = True


_observer = ContextVar[ModelCallObserver | None]("model_call_observer", default=None)
register_configure_hook(_observer, inheritable=False)


@contextmanager
def observe_model_calls() -> Iterator[ModelCallObserver]:
    """Observe the calls of any model inside the block."""
    with _observer.set(observer := ModelCallObserver()):
        yield observer
