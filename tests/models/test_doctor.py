import json
import os
import re
from pathlib import Path

import pytest

from recall_agent import Memory
from recall_agent.cli.doctor import run_checks
from tests.models.providers.base import Completion, ProviderError
from tests.models.providers.openai import ChatCompletions

CITY_CLAIM = {"quote": "I live in Porto", "entity": "user", "key": "city", "value": "Porto"}
FORK_SOURCE = """
from langchain_core.tools import tool
from recall_agent.agent.graph import build_graph
from recall_agent.agent.tools import TOOLS

graph = build_graph(tools=[*TOOLS, tool("book_table", description="Book.")(lambda place: "Done")])
"""


@pytest.fixture(autouse=True)
def unset_test_variables(monkeypatch):
    """`run_checks` would report the RECALL_TEST_ variables as misspelled settings."""
    for name in [name for name in os.environ if name.startswith("RECALL_TEST_")]:
        monkeypatch.delenv(name)


def respond_correctly(request):
    if request.tools == ["Notes"]:
        return Completion(calls=[("Notes", {"facts": [CITY_CLAIM]})])
    if request.parts[-1].kind == "result":
        return Completion("Done.")
    return Completion(calls=[("search_memory", {"query": "tea"})])


def respond_without_tool_calls(request):
    return respond_correctly(request) if request.tools == ["Notes"] else Completion("I can't.")


def respond_with_no_facts(request):
    return (
        Completion(calls=[("Notes", {"facts": []})])
        if request.tools == ["Notes"]
        else respond_correctly(request)
    )


def respond_with_unstructured_text(request):
    return Completion("Nice city!") if request.tools == ["Notes"] else respond_correctly(request)


def reject_second_turn(request):
    if request.tools != ["Notes"] and request.list_texts("assistant"):
        raise ProviderError("Bad history.")
    return respond_correctly(request)


async def list_failed_checks(provider, generate):
    provider.generate = generate
    async with Memory.open(settings=provider.settings) as memory:
        findings = await run_checks(memory)
        assert await memory.users() == []
    return [f"{finding.check}: {finding.detail}" for finding in findings if not finding.ok]


async def test_a_working_model_passes_in_five_calls_and_nothing_is_stored(provider):
    assert await list_failed_checks(provider, respond_correctly) == []
    assert len(provider.requests) == 5


@pytest.mark.parametrize(
    ("generate", "expected_pattern"),
    [
        (respond_without_tool_calls, "Chat model: .* called no tool"),
        (reject_second_turn, "Chat model: .* Bad history"),
        (respond_with_no_facts, "Memory model: .* learned nothing"),
        (respond_with_unstructured_text, "Memory model: .* invalid"),
    ],
)
async def test_a_missing_model_capability_is_reported(start_provider, generate, expected_pattern):
    [failure] = await list_failed_checks(start_provider(ChatCompletions), generate)
    assert re.match(expected_pattern, failure)


async def test_the_checks_run_the_projects_own_graph(start_provider, monkeypatch):
    Path("tried_fork.py").write_text(FORK_SOURCE)
    config = {"graphs": {"agent": "./tried_fork.py:graph"}, "http": {"app": "recall_agent"}}
    Path("langgraph.json").write_text(json.dumps(config))
    monkeypatch.syspath_prepend(Path.cwd())
    provider = start_provider(ChatCompletions)
    assert await list_failed_checks(provider, respond_correctly) == []
    assert "book_table" in provider.requests[0].tools


async def test_leftover_pickles_are_reported_and_kept(start_provider):
    (pickle := Path(".langgraph_api/.langgraph_checkpoint.1.pckl")).parent.mkdir()
    pickle.touch()

    [failure] = await list_failed_checks(start_provider(ChatCompletions), respond_correctly)

    assert pickle.name in failure and pickle.exists()
