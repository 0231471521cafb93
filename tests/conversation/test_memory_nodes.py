"""`MemoryNodes` in a graph whose state has fields with the names of memory's own."""

import asyncio
import operator
from typing import Annotated

import pytest
from langchain_core.messages import AnyMessage, HumanMessage, SystemMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic import BaseModel
from typing_extensions import TypedDict

from recall_agent.conversation import MemoryNodes
from recall_agent.errors import AccessError, InputError
from recall_agent.testing import call, calls, claim, notes, picks
from tests.helpers import list_fact_values


class DictState(MessagesState):
    memory: dict
    plan: str
    summary: int


class ModelState(BaseModel):
    messages: Annotated[list[AnyMessage], add_messages]
    memory: Annotated[dict, operator.or_] = {}
    plan: str = ""
    summary: int = 0


class AppendedState(TypedDict):
    messages: Annotated[list, operator.add]
    memory: dict


def build_own_graph(memory, model, state_class):
    nodes = MemoryNodes(memory, user_id="dana@example.org")

    def answer(state):
        system = SystemMessage(nodes.format_prompt(state))
        return {"messages": [model.invoke([system, *dict(state)["messages"]])]}

    builder = StateGraph(state_class)
    builder.add_node("retrieve", nodes.retrieve).add_node("store", nodes.store)
    builder.add_node(answer).add_node("tools", ToolNode(nodes.tools))
    builder.add_edge(START, "retrieve").add_edge("retrieve", "answer").add_edge("tools", "answer")
    builder.add_conditional_edges("answer", tools_condition, {"tools": "tools", "__end__": "store"})
    return builder.compile(InMemorySaver())


@pytest.mark.parametrize(("state_class", "is_async"), [(DictState, False), (ModelState, True)])
async def test_an_own_graph_remembers_and_forgets(memory, model, user, state_class, is_async):
    graph = build_own_graph(memory, model, state_class)

    async def send(text, thread, user_id=user.id):
        graph_input = {"messages": [HumanMessage(text)], "plan": "premium", "summary": 7}
        arguments = graph_input, {"configurable": {"thread_id": thread, "user_id": user_id}}
        if is_async:
            return await graph.ainvoke(*arguments)
        return await asyncio.to_thread(graph.invoke, *arguments)

    model.always("notes", notes())
    model.will("notes", notes(claim("I live in Porto", "city", "Porto", importance=5)))
    model.will("reply", "Noted.", "Porto.", calls(call("forget", what="city")), "Done.", "Hi.")
    model.will("forget", picks("| Porto"))

    state = await send("I live in Porto", "a")
    assert state["memory"]["learned"] == ["The user's city: Porto"]
    await send("Where do I live?", "b")
    assert "city: Porto" in model.last_prompt() and "Today is" in model.last_prompt()
    await send("Forget my city", "b")
    assert "Porto" not in model.prompts["reply"][-1][0].text
    state = await send("Hello", "a")

    assert await list_fact_values(user) == [] and "Porto" not in str(state) + model.last_prompt()
    assert (state["plan"], state["summary"], state["memory"]["memory_errors"]) == ("premium", 7, [])
    with pytest.raises(AccessError):
        await send("Hello", "a", "kim")


@pytest.mark.parametrize(
    ("state_class", "error"), [(MessagesState, "memory: dict"), (AppendedState, "add_messages")]
)
async def test_an_unsuitable_state_is_an_error_that_names_the_fix(
    memory, model, state_class, error
):
    graph = build_own_graph(memory, model, state_class)
    with pytest.raises(InputError, match=error):
        await graph.ainvoke(
            {"messages": [HumanMessage("Hi")]}, {"configurable": {"thread_id": "a"}}
        )
