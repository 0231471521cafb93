"""Measures the prompts of a turn with 30 tool calls of 10 kB each. See docs/turns.md."""

import asyncio
import re
from itertools import pairwise, takewhile
from tempfile import TemporaryDirectory

from langchain_core.messages import AIMessage, AnyMessage
from langchain_core.tools import tool

from benchmarks import results
from recall_agent import Memory
from recall_agent.agent.graph import build_graph
from recall_agent.agent.tools import TOOLS
from recall_agent.conversation.prompt_budget import count_message_tokens
from recall_agent.testing import ScriptedModel, call, calls, notes

STEP_COUNT, RESULT_LENGTH = 30, 10_000
CONTEXT_WINDOWS = {"unknown window": None, "200,000-token window": 200_000}


def get_code(number: int) -> int:
    return 1_000 + number * 37


@tool
def read_report(number: int) -> str:
    """Read a report, whose code is in its middle."""
    padding = "Nothing to report.\n" * (RESULT_LENGTH // 38)
    return f"{padding}Code of report {number}: {get_code(number)}\n{padding}"


def answer_from_prompt(prompt: list[AnyMessage]) -> str | AIMessage:
    """Read every report, and add the codes of the first and the last, from the prompt alone."""
    texts = [message.text for message in prompt if message.type == "tool"]
    if len(texts) < STEP_COUNT:
        return calls(call("read_report", number=len(texts)))
    codes = dict(re.findall(r"Code of report (\d+): (\d+)", "".join(texts)))
    if "0" not in codes:
        [id] = re.findall(r'tool_call_id="(.+?)"', texts[0])
        return calls(call("read_tool_result", tool_call_id=id))
    return str(int(codes["0"]) + int(codes[str(STEP_COUNT - 1)]))


def count_prefix_tokens(previous: list[AnyMessage], prompt: list[AnyMessage]) -> int:
    """Return the tokens of the leading messages that `previous` had too."""
    pairs = takewhile(
        lambda pair: pair[0].content == pair[1].content, zip(previous, prompt, strict=False)
    )
    return count_message_tokens([message for _, message in pairs])


async def main() -> None:
    for name, window in CONTEXT_WINDOWS.items():
        model = ScriptedModel(profile={"max_input_tokens": window} if window else None)
        model.always("reply", answer_from_prompt)  # type: ignore[arg-type]
        model.always("notes", notes())
        with TemporaryDirectory() as directory:
            async with Memory.open(directory, model=model) as memory:
                graph = build_graph(memory, tools=[*TOOLS, read_report])
                graph_input = {"messages": "Add the codes of the first and the last report."}
                state = await graph.ainvoke(graph_input, context={"user_id": "dana"})  # type: ignore[call-overload]
        prompts = model.prompts["reply"]
        sizes = [count_message_tokens(prompt) for prompt in prompts]
        cached = [0, *(count_prefix_tokens(*pair) for pair in pairwise(prompts))]
        print(
            "Cached share of each prompt:",
            *(f"{c / s:.0%}" for c, s in zip(cached, sizes, strict=True)),
        )
        expected = str(get_code(0) + get_code(STEP_COUNT - 1))
        metrics = {
            "is correct": float(state["messages"][-1].text == expected),
            "model calls": len(prompts),
            "prompt tokens": sum(sizes),
            "largest prompt": max(sizes),
            "cached share": sum(cached) / sum(sizes),
            "prefix changes": sum(c < s for c, s in zip(cached[1:], sizes, strict=False)),
        }
        results.record_metrics("tool_loop", "graph", name, metrics)


if __name__ == "__main__":
    asyncio.run(main())
