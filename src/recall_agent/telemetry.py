"""Spans and metrics, through the OpenTelemetry API. See docs/telemetry.md.

An attribute is a count, or a name from the code or the settings. It is never a user's text, an id
or an exception's message, since deletion cannot reach a telemetry backend.
"""

import inspect
import os
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.metrics import Histogram
    from opentelemetry.trace import Span

type Attributes = dict[str, str | int]

# The public methods, by their `gen_ai.operation.name` in the GenAI semantic conventions.
METHODS_BY_OPERATION = {
    "search_memory": """aggregate_events answer_question counts documents episodes export facts get
        history list_commitments list_due_commitments neighbourhood overview page profile
        profile_as recall search spaces users why""",
    "create_memory": "add_commitment add_event",
    "upsert_memory": "add_document add_messages consolidate contribute import_file learn set_fact",
    "update_memory": "close_commitment correct feedback reembed retract",
    "delete_memory": "forget forget_document",
    "delete_memory_store": "erase",
}
_DURATION_BUCKETS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]
_COUNT_BUCKETS = [0, 1, 4, 16, 64, 256, 1024, 4096, 16384, 65536]
_HAS_PROVIDER_VARIABLE = any(
    f"OTEL_PYTHON_{signal}_PROVIDER" in os.environ for signal in ("TRACER", "METER")
)


class _Instruments:
    """The tracer and the metric instruments. They also follow an SDK that is configured later."""

    def __init__(self) -> None:
        from opentelemetry import metrics, trace

        self.trace, self.metrics = trace, metrics
        self.tracer, meter = trace.get_tracer("recall_agent"), metrics.get_meter("recall_agent")

        def create_duration_histogram(name: str, description: str) -> Histogram:
            return meter.create_histogram(
                name, "s", description, explicit_bucket_boundaries_advisory=_DURATION_BUCKETS
            )

        self.call_duration = create_duration_histogram(
            "gen_ai.client.operation.duration", "GenAI operation duration."
        )
        self.model_duration = create_duration_histogram(
            "gen_ai.client.inference.duration", "GenAI client inference operation duration."
        )
        self.stage_duration = create_duration_histogram(
            "recall_agent.stage.duration", "The duration of a stage of retrieval or of a turn."
        )
        self.failures = meter.create_counter(
            "recall_agent.failures", "{failure}", "Failed public calls, stages and model calls."
        )
        self.pending_messages = meter.create_histogram(
            "recall_agent.pending_messages",
            "{message}",
            "The length of one user's extraction queue, after a write or an extraction.",
            explicit_bucket_boundaries_advisory=_COUNT_BUCKETS,
        )
        self.tokens = {
            direction: meter.create_counter(
                f"gen_ai.client.inference.usage.{direction}_tokens",
                "{token}",
                f"The number of {direction} tokens used.",
            )
            for direction in ("input", "output")
        }

    @contextmanager
    def measure_operation(
        self, name: str, attributes: Attributes, duration: Histogram, *, is_parent: bool = True
    ) -> Iterator[Span]:
        """Record a span and its `duration`. Of an exception, only the type is recorded."""
        trace = self.trace
        is_client = "gen_ai.operation.name" in attributes
        kind = trace.SpanKind.CLIENT if is_client else trace.SpanKind.INTERNAL
        span = self.tracer.start_span(name, kind=kind, attributes=attributes)
        scope = (
            trace.use_span(span, record_exception=False, set_status_on_exception=False)
            if is_parent and span is not trace.INVALID_SPAN
            else nullcontext()
        )
        start_time = time.perf_counter()
        try:
            with scope:
                yield span
        except Exception as error:
            attributes = attributes | {"error.type": type(error).__name__}
            span.set_attributes(attributes)
            span.set_status(trace.StatusCode.ERROR)
            self.failures.add(1, attributes)
            raise
        finally:
            duration.record(time.perf_counter() - start_time, attributes)
            span.end()


_create_instruments = cache(_Instruments)


def _get_instruments() -> _Instruments | None:
    """Return None while no SDK can be configured, which saves commands the API's 20 ms import."""
    is_api_in_use = "opentelemetry.context" in sys.modules or _HAS_PROVIDER_VARIABLE
    return _create_instruments() if is_api_in_use else None


def trace_stage(name: str) -> AbstractContextManager[object]:
    """Record a block as the stage `name`, which must be a constant such as "retrieval.fetch"."""
    if not (instruments := _get_instruments()):
        return nullcontext()
    attributes: Attributes = {"recall_agent.stage": name}
    return instruments.measure_operation(name, attributes, instruments.stage_duration)


def trace_public_methods[Class: type](cls: Class) -> Class:
    """Record each call of the async methods of `cls` that `METHODS_BY_OPERATION` lists."""
    for operation, names in METHODS_BY_OPERATION.items():
        for name in vars(cls).keys() & names.split():
            setattr(cls, name, _trace_method(vars(cls)[name], operation))
    return cls


def _trace_method(method: Callable[..., Any], operation: str) -> Callable[..., Any]:
    attributes: Attributes = {
        "gen_ai.operation.name": operation,
        "recall_agent.method": method.__name__,
    }

    def measure_call(*, is_parent: bool) -> AbstractContextManager[object]:
        if not (instruments := _get_instruments()):
            return nullcontext()
        duration = instruments.call_duration
        return instruments.measure_operation(operation, attributes, duration, is_parent=is_parent)

    async def call_method(*args: Any, **kwargs: Any) -> Any:
        with measure_call(is_parent=True):
            return await method(*args, **kwargs)

    async def iterate_method(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        # A generator shares its caller's context, so its span must not become the current one.
        with measure_call(is_parent=False):
            async for item in method(*args, **kwargs):
                yield item

    return wraps(method)(iterate_method if inspect.isasyncgenfunction(method) else call_method)


@contextmanager
def trace_inference(job: str, provider: str, model: str) -> Iterator[Callable[[int, int], None]]:
    """Record a chat model call. Yields a function that takes its input and output token counts."""
    if not (instruments := _get_instruments()):
        yield lambda input_count, output_count: None
        return
    attributes: Attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
        "recall_agent.job": job,
    }

    def record_tokens(input_count: int, output_count: int) -> None:
        for direction, count in (("input", input_count), ("output", output_count)):
            span.set_attribute(f"gen_ai.usage.{direction}_tokens", count)
            if count > 0:
                modality = {"gen_ai.token.modality": "unknown"}
                instruments.tokens[direction].add(count, attributes | modality)

    duration = instruments.model_duration
    with instruments.measure_operation(f"chat {model}", attributes, duration) as span:
        yield record_tokens


def are_metrics_enabled() -> bool:
    """Return whether an SDK collects metrics, for a measurement that costs a query."""
    if not (instruments := _get_instruments()):
        return False
    # The API's own providers record nothing, and its proxy class is private.
    provider_module = type(instruments.metrics.get_meter_provider()).__module__
    return not provider_module.startswith("opentelemetry.metrics")


def record_pending_messages(count: int) -> None:
    if instruments := _get_instruments():
        instruments.pending_messages.record(count)
