import subprocess
import sys
from collections import Counter

import pytest
from langchain.agents import create_agent
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from recall_agent import Memory, MemoryMiddleware, Message, SyncMemory, UserMemory, telemetry
from recall_agent.errors import ModelError, NotFoundError
from recall_agent.memory.repository import RecordRepository
from recall_agent.testing import call, calls, claim, notes, picks
from tests.agent.conftest import Agent
from tests.client.helpers import list_public_methods

MARKER = "zorblax"
INPUT_TOKENS = "gen_ai.client.inference.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.client.inference.usage.output_tokens"


class Collector:
    """The SDK's providers, with in-memory exporters."""

    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracer_provider = TracerProvider(shutdown_on_exit=False)
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.meter_provider = MeterProvider([self.reader], shutdown_on_exit=False)

    def find_spans(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def find_points(self, name):
        [resource] = self.reader.get_metrics_data().resource_metrics
        all_metrics = (metric for scope in resource.scope_metrics for metric in scope.metrics)
        return [point for m in all_metrics if m.name == name for point in m.data.data_points]

    def sum_counter(self, name, attribute):
        totals = Counter()
        for point in self.find_points(name):
            totals[point.attributes.get(attribute)] += point.value
        return totals

    def serialize(self):
        spans = (span.to_json() for span in self.exporter.get_finished_spans())
        return "\n".join([*spans, self.reader.get_metrics_data().to_json()])


@pytest.fixture
def collector(monkeypatch):
    """The global providers can be set only once, so this replaces the functions that read them."""
    collector = Collector()
    monkeypatch.setattr(trace, "get_tracer", collector.tracer_provider.get_tracer)
    monkeypatch.setattr(metrics, "get_meter", collector.meter_provider.get_meter)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: collector.meter_provider)
    telemetry._create_instruments.cache_clear()
    yield collector
    telemetry._create_instruments.cache_clear()


def test_every_public_call_has_an_operation_name():
    public_methods = {*list_public_methods(Memory), *list_public_methods(UserMemory)}
    traced_methods = " ".join(telemetry.METHODS_BY_OPERATION.values()).split()

    untraced_methods = {"open", "close", "user", "space", "chat_model"}
    assert sorted(traced_methods) == sorted(public_methods - untraced_methods)


def test_a_sync_call_continues_the_callers_trace_down_to_the_retrieval_stages(collector, memory):
    dana = SyncMemory(memory).user("dana")
    dana.add_messages([Message(role="user", content="I keep bees.")])

    with trace.get_tracer("service").start_as_current_span("request") as request_span:
        dana.recall("Where are my bees?")

    [span] = collector.find_spans("search_memory")
    stages = [s for s in collector.exporter.get_finished_spans() if s.parent == span.context]
    assert span.parent == request_span.get_span_context()
    assert span.attributes["recall_agent.method"] == "recall"
    assert {"retrieval.fetch_candidates", "retrieval.render_context"} <= {s.name for s in stages}
    durations = collector.find_points("gen_ai.client.operation.duration")
    assert {p.attributes["recall_agent.method"] for p in durations} == {"add_messages", "recall"}


async def test_an_export_has_one_span_that_is_not_the_parent_of_the_consumers(collector, user):
    await user.set_fact("user", "city", "Porto")

    async for _ in user.export():
        assert trace.get_current_span() is trace.INVALID_SPAN

    assert len(collector.find_spans("search_memory")) == 1


async def test_pending_messages_are_sampled_after_a_write_and_an_extraction(collector, user, model):
    model.will("notes", notes())

    await user.add_messages([Message(role="user", content=text) for text in ("Tea", "Bees")])
    await user.learn()

    [point] = collector.find_points("recall_agent.pending_messages")
    assert (point.count, point.min, point.max) == (2, 0, 2)


async def test_tokens_are_counted_by_job_and_direction(collector, memory, user, model):
    model.will("reply", "Noted.", "Yes.")
    model.will("notes", notes(), notes())

    await Agent(memory, user).send("I live in Porto.", learn_in_background=True)
    await memory.wait_for_background_tasks()
    host_agent = create_agent(model, middleware=[MemoryMiddleware(memory, user_id=user.id)])
    await host_agent.ainvoke({"messages": "I keep bees."})

    assert collector.sum_counter(INPUT_TOKENS, "recall_agent.job") == {
        "reply": 14,
        "extraction": 14,
    }
    assert collector.sum_counter(OUTPUT_TOKENS, "recall_agent.job") == {"reply": 6, "extraction": 6}
    spans = collector.find_spans("chat ScriptedModel")
    assert [span.attributes["gen_ai.usage.output_tokens"] for span in spans] == [3] * 4


async def test_no_text_id_or_error_message_is_exported(collector, memory, model):
    user = memory.user(f"{MARKER}@example.org")
    agent, statement = Agent(memory, user), f"My cat is called {MARKER}"
    model.will("reply", f"Hello, {MARKER}.", "Noted.", calls(call("forget", what=MARKER)))
    model.always("reply", "Done.")
    model.will("notes", notes(claim(statement, "cat", MARKER)), *[RuntimeError(MARKER)] * 2)
    model.always("notes", notes())
    model.always("forget", picks(MARKER))

    await agent.send(statement, thread=MARKER)
    await agent.send(f"{MARKER} likes fish.", thread=MARKER)
    with pytest.raises(ModelError, match=MARKER):
        await user.learn()
    await memory.space(MARKER).add_document(MARKER, MARKER)
    await user.recall(MARKER, spaces=[memory.space(MARKER)])
    with pytest.raises(NotFoundError):
        await user.forget_document(MARKER)
    await agent.send(f"Forget {MARKER}.", thread=MARKER)

    assert MARKER not in collector.serialize().lower()
    assert "deletion" in collector.sum_counter(INPUT_TOKENS, "recall_agent.job")
    failures = "recall_agent.failures"
    assert collector.sum_counter(failures, "recall_agent.job")["extraction"] == 2
    assert collector.sum_counter(failures, "recall_agent.stage")["turn.extraction"] == 1
    assert collector.sum_counter(failures, "error.type")["NotFoundError"] == 1
    [failed_span, *_] = collector.find_spans("delete_memory")
    assert not failed_span.status.is_ok and not failed_span.events


async def test_without_an_sdk_the_queue_is_not_counted(user, monkeypatch):
    monkeypatch.delattr(RecordRepository.__base__, "count_pending_passages")

    assert await user.add_messages([Message(role="user", content="Tea")]) == 1


def test_the_api_is_not_imported_until_something_else_uses_it():
    script = """
import sys
from recall_agent.telemetry import trace_stage
with trace_stage("stage"):
    assert "opentelemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
