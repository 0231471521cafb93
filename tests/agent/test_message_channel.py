"""`messages` is stored as deltas, and behaves like the channel of `MessagesState`."""

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from recall_agent.agent.graph import build_graph
from recall_agent.conversation import MemoryState, input_of
from recall_agent.testing import notes

CONFIG, CONTEXT = {"configurable": {"thread_id": "t1"}}, {"user_id": "dana@example.org"}


@pytest.fixture(autouse=True)
def script_default_answers(model):
    model.always("notes", notes())
    model.always("reply", "Noted.")


def build_echo_graph(state_class, checkpointer, **options):
    def reply(state: MessagesState):
        return {"messages": [("ai", "Noted.")]}

    builder = StateGraph(state_class, **options).add_node(reply).add_edge(START, "reply")
    return builder.compile(checkpointer)


async def list_requests(graph, config=CONFIG):
    messages = (await graph.aget_state(config)).values["messages"]
    return [message.text for message in messages if message.type == "human"]


async def test_checkpoints_do_not_repeat_earlier_messages(agent):
    await agent.send("First request")
    await agent.send("Second request")

    checkpoints = agent.graph.checkpointer.list(CONFIG)
    assert not any("messages" in saved.checkpoint["channel_values"] for saved in checkpoints)
    assert await list_requests(agent.graph) == ["First request", "Second request"]


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize(
    "messages", ["Hello", ["Hello"], [("user", "Hello")], {"role": "user", "content": "Hello"}]
)
async def test_input_without_an_id_is_replayed_as_one_message(agent, messages, durability):
    for _ in range(2):
        state = await agent.graph.ainvoke(
            {"messages": messages}, CONFIG, context=CONTEXT, durability=durability
        )

    assert [message.text for message in state["messages"]] == ["Hello", "Noted."] * 2
    assert (await agent.graph.aget_state(CONFIG)).values["messages"] == state["messages"]


async def test_invalid_input_does_not_corrupt_the_thread(agent):
    await agent.send("One")
    with pytest.raises(ValueError, match="message type"):
        await agent.graph.ainvoke({"messages": [("nobody", "Hi")]}, CONFIG, context=CONTEXT)
    await agent.send("Two")

    assert await list_requests(agent.graph) == ["One", "Two"]


@pytest.mark.parametrize("durability", ["sync", "exit"])
async def test_a_branch_has_only_its_own_messages(agent, durability):
    async def send(text, config):
        await agent.graph.ainvoke(
            {"messages": text}, config, context=CONTEXT, durability=durability
        )
        return (await agent.graph.aget_state(CONFIG)).config

    parent = await send("One", CONFIG)
    first_branch = await send("Two", parent)
    await send("Edited", parent)
    await send("Three", CONFIG)

    assert await list_requests(agent.graph) == ["One", "Edited", "Three"]
    assert await list_requests(agent.graph, first_branch) == ["One", "Two"]


async def test_update_state_replaces_and_removes_messages_by_id(agent):
    await agent.send("One")
    first, _, second, reply = (await agent.send("Two"))["messages"]

    removals = [RemoveMessage(second.id), RemoveMessage(reply.id)]
    await agent.graph.aupdate_state(
        CONFIG, {"messages": [HumanMessage("Edited", id=first.id), *removals]}
    )
    await agent.send("Three")

    assert await list_requests(agent.graph) == ["Edited", "Three"]


@pytest.mark.parametrize("durability", ["sync", "exit"])
async def test_a_thread_saved_with_add_messages_continues(memory, durability):
    checkpointer = InMemorySaver()
    await build_echo_graph(MessagesState, checkpointer).ainvoke({"messages": "One"}, CONFIG)
    graph = build_graph(memory, checkpointer=checkpointer)

    for text in ("Two", "Three"):
        await graph.ainvoke({"messages": text}, CONFIG, context=CONTEXT, durability=durability)

    assert await list_requests(graph) == ["One", "Two", "Three"]


@pytest.mark.parametrize("parent_state", [MessagesState, MemoryState])
@pytest.mark.parametrize("subgraph_checkpointer", [None, True])
async def test_a_subgraph_keeps_each_message_once(memory, parent_state, subgraph_checkpointer):
    subgraph = build_graph(memory, checkpointer=subgraph_checkpointer)
    builder = StateGraph(parent_state).add_node("agent", subgraph).add_edge(START, "agent")
    graph = builder.compile(InMemorySaver())

    for text in ("One", "Two", "Three"):
        await graph.ainvoke({"messages": text}, CONFIG, context=CONTEXT)

    messages = (await graph.aget_state(CONFIG)).values["messages"]
    assert [m.text for m in messages] == ["One", "Noted.", "Two", "Noted.", "Three", "Noted."]


@pytest.mark.parametrize("input_schema", [MessagesState, input_of(MemoryState)])
async def test_messages_state_is_accepted_for_nodes_input_and_output(input_schema):
    graph = build_echo_graph(
        MemoryState, InMemorySaver(), input_schema=input_schema, output_schema=MessagesState
    )

    for index in range(60):  # Past the first snapshot, at 100 updates.
        await graph.ainvoke({"messages": str(index)}, CONFIG)

    assert await list_requests(graph) == [str(index) for index in range(60)]
