import pytest
from langgraph.checkpoint.memory import InMemorySaver

from recall_agent.agent.graph import build_graph
from recall_agent.agent.tools import TOOLS


class Agent:
    """Runs turns as `user` on the real graph and memory, with an in-memory checkpointer."""

    def __init__(self, memory, user, tools=()):
        self.graph = build_graph(memory, tools=[*TOOLS, *tools], checkpointer=InMemorySaver())
        self.user_id = user.id

    async def send(self, content, thread="t1", **context):
        return await self.graph.ainvoke(
            {"messages": [{"role": "user", "content": content}]},
            {"configurable": {"thread_id": thread}},
            context={"user_id": self.user_id} | context,
        )


@pytest.fixture
def build_agent(memory, user):
    return lambda *tools: Agent(memory, user, tools)


@pytest.fixture
def agent(build_agent):
    return build_agent()
