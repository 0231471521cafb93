"""The agent's graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from langchain_core.messages import AIMessage
from langchain_core.tools import BaseTool
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Checkpointer, Send

from recall_agent import Memory
from recall_agent.conversation import enforce_tool_timeout, input_of, with_memory

from . import nodes
from .context import Context
from .state import State
from .tools import TOOLS


def build_graph(
    memory: Memory | None = None,
    *,
    tools: Sequence[BaseTool] = TOOLS,
    checkpointer: Checkpointer = None,
) -> CompiledStateGraph[State, Context, Any, State]:
    """Build the graph. Without `memory`, it uses the project's shared memory."""
    direct = {tool.name for tool in tools if tool.return_direct}

    async def route_after_plan(state: State) -> list[Send] | Literal["plan", "summarize"]:
        answer = get_last_reply(state)
        # A task for each call, so that an approval reaches the call that asked for it, and a
        # call that has finished does not run again when another is resumed.
        tasks = [Send("tool_call", [call]) for call in answer.tool_calls]
        return tasks or ("plan" if answer.invalid_tool_calls else "summarize")

    async def route_after_tools(state: State) -> Literal["plan", "summarize"]:
        called = {call["name"] for call in get_last_reply(state).tool_calls}
        return "summarize" if called <= direct else "plan"

    tool_node = ToolNode(tools, handle_tool_errors=True, awrap_tool_call=enforce_tool_timeout)
    builder = StateGraph(State, Context, input_schema=input_of(State))
    builder.add_node("retrieve_memory", nodes.retrieve_memory)
    builder.add_node("plan", partial(nodes.plan, tools=tools))
    builder.add_node("tool_call", tool_node)
    builder.add_node("summarize", nodes.summarize)
    builder.add_node("extract_and_store", nodes.extract_and_store)
    builder.add_node("record_episode", nodes.record_episode)

    builder.add_edge(START, "retrieve_memory")
    builder.add_edge("retrieve_memory", "plan")
    builder.add_conditional_edges("plan", route_after_plan, ["tool_call", "plan", "summarize"])
    builder.add_conditional_edges("tool_call", route_after_tools)
    builder.add_edge("summarize", "extract_and_store")
    builder.add_edge("extract_and_store", "record_episode")
    builder.add_edge("record_episode", END)
    return with_memory(builder.compile(checkpointer, name="recall-agent"), memory)


def get_last_reply(state: State) -> AIMessage:
    return next(m for m in reversed(state["messages"]) if isinstance(m, AIMessage))


graph = build_graph()
