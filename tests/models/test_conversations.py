"""Whole conversations, through the graph and the middleware, under each provider's rules."""

import re
from collections import deque
from itertools import pairwise

import pytest
from langchain.agents import create_agent
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from recall_agent import Memory, MemoryMiddleware
from recall_agent.agent.graph import build_graph
from recall_agent.agent.tools import TOOLS
from recall_agent.errors import ModelOutputError
from tests.models.providers.base import Completion
from tests.models.providers.claude import Anthropic

LOOK_CALL = Completion("Let me look.", [("look", {"at": "the map"})])
SEARCH_CALL = Completion("Let me think.", [("search_memory", {"query": "my pet and city"})])
FINAL_REPLY = Completion("Done.")


@tool
def look(at: str, lines: int = 1) -> str:
    """Look at something."""
    return f"There is a road on {at}.\n" * lines


class ConversationDriver:
    """Runs turns against `agent`, and generates the completions of `provider`.

    Extraction returns each "My X is Y". Deletion selects the items that match `deletion_pattern`.
    """

    def __init__(self, provider, agent):
        self.provider, self.agent, self.deletion_pattern = provider, agent, None
        self.completions, self.steps = deque(), []
        provider.generate = self.generate

    def generate(self, request):
        last = request.list_texts()[-1]
        if request.tools == ["Notes"]:
            facts = [
                {"quote": quote, "entity": "user", "key": key, "value": value}
                for quote, key, value in re.findall(r"(My (\w+) is (\w+))", last)
            ]
            return Completion(calls=[("Notes", {"facts": facts})])
        if request.tools == ["Forget"]:
            items = re.findall(rf"Item (\d+): .*{self.deletion_pattern}", last)
            return Completion(calls=[("Forget", {"items": list(map(int, items))})])
        if not request.tools:
            return Completion("They looked at maps.")
        self.steps.append(request)
        return self.completions.popleft()

    async def run_turn(self, text, *completions, thread="thread"):
        """Stream one turn, as a server does, and return the chat model's requests."""
        self.completions, self.steps = deque(completions), []
        config = {"configurable": {"thread_id": thread}}
        options = {"context": {"user_id": "dana"}, "stream_mode": "messages"}
        async for _ in self.agent.astream({"messages": text}, config, **options):
            pass
        state = (await self.agent.aget_state(config)).values
        assert (self.provider.errors, list(self.completions)) == ([], [])
        assert not state.get("memory", state).get("memory_errors")
        return self.steps


def build_graph_agent(provider, memory):
    return build_graph(memory, tools=[*TOOLS, look], checkpointer=InMemorySaver())


def build_middleware_agent(provider, memory, *extra_middleware):
    middleware = [MemoryMiddleware(memory), *extra_middleware]
    return create_agent(
        provider.chat_model, [look], middleware=middleware, checkpointer=InMemorySaver()
    )


parametrize_agent_builder = pytest.mark.parametrize(
    "build_agent", [build_graph_agent, build_middleware_agent]
)


@pytest.fixture
async def start_conversation(start_provider, provider_class):
    def start_conversation(build_agent, **fields):
        provider = start_provider(provider_class, **fields)
        memories.append(memory := Memory.open(settings=provider.settings))
        return ConversationDriver(provider, build_agent(provider, memory)), memory.user("dana")

    memories = []
    yield start_conversation
    for memory in memories:
        await memory.close()


def assert_append_only_and_cached(steps):
    for earlier, later in pairwise(steps):
        assert later.parts[: len(earlier.parts)] == earlier.parts
        assert later.cached_part_count >= len(earlier.parts)


@parametrize_agent_builder
async def test_the_prompt_is_append_only_within_a_turn_and_its_prefix_is_cached(
    start_conversation, build_agent
):
    driver, user = start_conversation(build_agent)
    await driver.run_turn("My city is Porto.", FINAL_REPLY, thread="another")
    assert [fact.value for fact in await user.facts()] == ["Porto"]

    parallel_calls = Completion(calls=[*SEARCH_CALL.calls, *LOOK_CALL.calls])
    turns = [
        await driver.run_turn(f"Question {n}?", SEARCH_CALL, LOOK_CALL, parallel_calls, FINAL_REPLY)
        for n in range(4)
    ]
    for steps in turns:
        assert_append_only_and_cached(steps)
        assert steps[0].list_texts("reasoning") == []
    # The history before the previous turn is cached, except its last reply: GPT allows no
    # cache breakpoint on an assistant message.
    for number, (first, *_) in enumerate(turns[1:]):
        assert first.cached_part_count >= max(
            first.list_texts().index(f"Question {number}?") - 1, 2
        )


async def test_a_thread_continues_after_a_summary(start_conversation):
    driver, _ = start_conversation(
        build_graph_agent, history_tokens=100, history_turns=1, summary_tokens=50
    )
    for number in range(4):
        steps = await driver.run_turn(
            f"Question {number}: " + "where to go? " * 20, LOOK_CALL, FINAL_REPLY
        )
        assert_append_only_and_cached(steps)
    assert "They looked at maps." in "".join(steps[0].list_texts())


@parametrize_agent_builder
async def test_after_a_deletion_the_turn_continues_without_the_value_or_reasoning(
    start_conversation, build_agent
):
    driver, user = start_conversation(build_agent)
    await driver.run_turn("My city is Porto.", LOOK_CALL, Completion("Porto is lovely."))
    driver.deletion_pattern = "Porto"
    forget_call = Completion(calls=[("forget", {"what": "my city"})])
    _, before, *after = await driver.run_turn(
        "Forget my city.", LOOK_CALL, forget_call, LOOK_CALL, FINAL_REPLY
    )
    assert await user.facts() == []
    assert "Porto" in "".join(before.list_texts())
    assert after[0].list_texts("reasoning") == []
    assert_append_only_and_cached(after)
    later = await driver.run_turn("What now?", LOOK_CALL, FINAL_REPLY)
    assert not any("Porto" in "".join(step.list_texts()) for step in later)


async def test_a_turn_continues_past_the_prompt_token_limit(start_conversation):
    driver, _ = start_conversation(build_graph_agent, prompt_tokens=3_000)
    await driver.run_turn("Hello.", LOOK_CALL, FINAL_REPLY)
    large_result_calls = [
        Completion(calls=[("look", {"at": f"map {n}", "lines": 130})]) for n in range(6)
    ]
    *_, last = await driver.run_turn("Look at all of them.", *large_result_calls, FINAL_REPLY)
    assert len(last.list_texts("result")) >= 6 and len("".join(last.list_texts("result"))) < 12_000
    assert last.list_texts("reasoning") == []


async def test_anthropics_own_caching_middleware_can_be_added(start_provider):
    provider = start_provider(Anthropic)
    async with Memory.open(settings=provider.settings) as memory:
        driver = ConversationDriver(
            provider, build_middleware_agent(provider, memory, AnthropicPromptCachingMiddleware())
        )
        for number in range(3):
            assert_append_only_and_cached(
                await driver.run_turn(f"Question {number}?", LOOK_CALL, FINAL_REPLY)
            )


@parametrize_agent_builder
async def test_memory_can_be_searched_before_and_after_a_deletion(start_conversation, build_agent):
    driver, _ = start_conversation(build_agent)
    await driver.run_turn("My city is Porto. My pet is Rex.", FINAL_REPLY, thread="another")
    driver.deletion_pattern = "city.*Porto"
    forget_call = Completion(calls=[("forget", {"what": "my city"})])
    *_, after, last = await driver.run_turn(
        "Forget my city. Who is my pet?", SEARCH_CALL, forget_call, SEARCH_CALL, FINAL_REPLY
    )
    assert_append_only_and_cached([after, last])
    assert "Rex" in last.parts[-1].text and "Porto" not in last.parts[-1].text


async def test_a_thread_continues_after_a_turn_reaches_max_steps(start_conversation):
    driver, _ = start_conversation(build_graph_agent, max_steps=2)
    await driver.run_turn("Look everywhere.", LOOK_CALL, LOOK_CALL)
    assert_append_only_and_cached(await driver.run_turn("Go on.", SEARCH_CALL, FINAL_REPLY))


@pytest.mark.parametrize("provider_class", [Anthropic])
async def test_a_truncated_tool_call_is_not_run(start_conversation):
    driver, _ = start_conversation(build_graph_agent)
    with pytest.raises(ModelOutputError, match="truncated"):
        await driver.run_turn("Look.", Completion(calls=LOOK_CALL.calls, is_truncated=True))
    [step] = await driver.run_turn("Never mind.", FINAL_REPLY)
    assert step.list_texts("result") == []
