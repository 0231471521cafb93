"""The source of two graphs whose state has `DeltaChannel`s, for a project's graph module."""

# It follows the definitions of `agent`, `chat_model` and `book`, and defines `deltas` and `deep`.
DELTA_GRAPHS_SOURCE = """
from functools import reduce
from typing import Annotated, TypedDict

from langchain.agents import AgentState
from langchain.agents.middleware import AgentMiddleware
from langgraph.channels import DeltaChannel
from langgraph.graph import add_messages


def merge_messages(old, writes):
    return reduce(add_messages, writes, old)


class Deltas(TypedDict):
    messages: Annotated[list, DeltaChannel(merge_messages)]


class DeepState(AgentState):
    # As in deepagents: `messages` and a second channel with its own reducer store deltas.

    messages: Annotated[list, DeltaChannel(merge_messages, snapshot_frequency=5)]
    files: Annotated[list, DeltaChannel(lambda old, new: sum(new, old), snapshot_frequency=3)]
    never_written: Annotated[list, DeltaChannel(merge_messages)]


class FileMiddleware(AgentMiddleware):
    state_schema = DeepState

    def before_agent(self, state, runtime):
        return {"files": [f"file {len(state['files'])}"]}


deep = create_agent(
    chat_model,
    [book],
    system_prompt="Help.",
    middleware=[MemoryMiddleware(), FileMiddleware()],
    state_schema=DeepState,
)
deltas = StateGraph(Deltas).add_node("a", agent).add_edge(START, "a").compile()
"""
