"""The agent's tools. To add one, write a function with a docstring and list it in `TOOLS`."""

import ast
import math
from datetime import timedelta
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, tool
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command
from simpleeval import SimpleEval

from recall_agent.conversation import MEMORY_TOOLS, PlanStep, open_conversation, trusted
from recall_agent.conversation.tool_results import read_tool_result

from .state import State

MAX_EXPRESSION_LENGTH = 500
MAX_PLAN_STEPS, MAX_STEP_LENGTH = 12, 200


@trusted
@tool
def calculate(expression: str) -> str:
    """Work out arithmetic with + - * / % ** and sqrt, log, round, abs, pi."""
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise ValueError(f"An expression can have up to {MAX_EXPRESSION_LENGTH} characters.")
    functions = {"sqrt": math.sqrt, "log": math.log, "round": _round, "abs": abs}
    calculator = SimpleEval(functions=functions, names={"pi": math.pi, "e": math.e})
    # As floats, powers overflow at once instead of computing a million digits.
    calculator.operators[ast.Pow] = math.pow
    return f"{calculator.eval(expression.replace('^', '**')):.15g}"


def _round(number: float, digits: int = 0) -> float:
    return round(float(number), digits)


@trusted
@tool
async def date_and_time(runtime: ToolRuntime[Any, State], days_from_now: int = 0) -> str:
    """The weekday, date and time in the user's zone, now or a number of days away."""
    conversation = await open_conversation(runtime.state, runtime)
    return f"{conversation.now() + timedelta(days=days_from_now):%A, %Y-%m-%d %H:%M %Z}"


@trusted
@tool
def update_plan(
    to_do: list[str], done: list[str], runtime: ToolRuntime[Any, State]
) -> Command[Any]:
    """Set the list of steps for a longer task. Open steps are picked up in a later chat."""
    steps = list(dict.fromkeys([*done, *to_do]))[-MAX_PLAN_STEPS:]
    plan = [PlanStep(step=step[:MAX_STEP_LENGTH], done=step in done) for step in steps]
    noted = ToolMessage(content="Noted.", tool_call_id=runtime.tool_call_id)
    return Command(update={"plan": plan, "messages": [noted]})


TOOLS: list[BaseTool] = [
    calculate,
    date_and_time,
    update_plan,
    read_tool_result,
    *MEMORY_TOOLS,
]
