"""Memory tracks the active branch when a message is edited or a reply is regenerated."""

import pytest
from langchain_core.messages import HumanMessage

from recall_agent import Message
from recall_agent.client.session import MemorySession
from recall_agent.testing import claim, notes
from tests.helpers import list_fact_values

THREAD_CONFIG = {"configurable": {"thread_id": "t1"}}


def build_allergy_notes(food):
    return notes(claim(f"allergic to {food}", "allergy", food))


async def retrieve_context(user):
    result = await user.recall("allergic? avoid? bees?", profile_tokens=100)
    return result.profile + result.text


async def get_latest_checkpoint(agent):
    return (await agent.graph.aget_state(THREAD_CONFIG)).config


async def invoke_graph(agent, graph_input, config):
    return await agent.graph.ainvoke(graph_input, config, context={"user_id": agent.user_id})


@pytest.fixture
async def branch_point(agent, model):
    """The config of the checkpoint before the user's message about peanuts."""
    model.always("notes", notes())
    model.will("notes", notes(), build_allergy_notes("peanuts"))
    model.will("reply", "Hello.", "Avoid satay.")
    await agent.send("Hi")
    checkpoint = await get_latest_checkpoint(agent)
    await agent.send("I am allergic to peanuts")
    return checkpoint


async def test_an_edit_hides_the_old_message_until_its_branch_is_resumed(
    agent, model, user, branch_point
):
    model.will("reply", "Nice.", "Avoid pesto.", "Yes.")
    await agent.send("I keep bees")
    first_branch = await get_latest_checkpoint(agent)
    model.will("notes", build_allergy_notes("pine nuts"))

    await invoke_graph(agent, {"messages": "I am allergic to pine nuts"}, branch_point)

    assert "peanuts" not in model.last_prompt() and await list_fact_values(user) == ["pine nuts"]
    assert "satay" not in await retrieve_context(user) and "I keep bees" in await retrieve_context(
        user
    )

    await invoke_graph(agent, {"messages": "Still there?"}, first_branch)

    assert await list_fact_values(user) == ["peanuts"]
    assert "satay" in await retrieve_context(user) and "pesto" not in await retrieve_context(user)


async def test_only_the_last_of_two_replies_is_retrieved(agent, model, user, branch_point):
    history = [state async for state in agent.graph.aget_state_history(THREAD_CONFIG)]
    model.will("reply", "Avoid nougat.")

    await invoke_graph(
        agent, None, next(state.config for state in history if state.next == ("plan",))
    )

    assert "nougat" in await retrieve_context(user) and "satay" not in await retrieve_context(user)
    assert await list_fact_values(user) == ["peanuts"]


async def test_the_same_thread_id_on_a_new_checkpointer_hides_nothing(
    build_agent, model, user, branch_point
):
    model.always("reply", "Hello.")
    agent = build_agent()

    await agent.send("Hi again")
    await invoke_graph(agent, {"messages": "Anyone there?"}, await get_latest_checkpoint(agent))

    assert await list_fact_values(user) == ["peanuts"] and "satay" in await retrieve_context(user)


async def test_a_message_edited_under_its_id_keeps_the_history(agent, model, user, branch_point):
    request = (await agent.graph.aget_state(THREAD_CONFIG)).values["messages"][-2]
    model.will("reply", "Avoid pesto.")
    model.will("notes", build_allergy_notes("pine nuts"))

    state = await invoke_graph(
        agent,
        {"messages": [HumanMessage("I am allergic to pine nuts", id=request.id)]},
        THREAD_CONFIG,
    )

    assert [message.text for message in state["messages"][:2]] == ["Hi", "Hello."]
    assert await list_fact_values(user) == ["pine nuts"]


async def test_a_message_hidden_during_extraction_leaves_no_fact(user, model):
    def hide_during_extraction(prompt):
        MemorySession(user.repository, "default").hide_messages(["m1"])
        return build_allergy_notes("peanuts")

    await user.add_messages([Message(id="m1", role="user", content="I am allergic to peanuts")])
    model.will("notes", hide_during_extraction)

    await user.learn()

    assert await list_fact_values(user) == []
