"""Standard LangGraph features work in the agent's graph."""

import json
import logging
import operator
from dataclasses import dataclass
from typing import Annotated

import pytest
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.messages import HumanMessage, ToolMessage, add_notification_metadata
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command, interrupt

from recall_agent import Memory
from recall_agent.agent.graph import build_graph
from recall_agent.agent.state import State
from recall_agent.conversation import from_outside, user_memory
from recall_agent.errors import AccessError
from recall_agent.testing import call, calls, claim, notes, picks
from tests.helpers import dump_memory, list_fact_values

THREAD_CONFIG, USER_CONTEXT = {"configurable": {"thread_id": "t1"}}, {"user_id": "dana@example.org"}


@pytest.fixture(autouse=True)
def default_to_empty_extraction(model):
    model.always("notes", notes())


async def test_custom_state_fields_accept_input_and_parallel_commands(memory, model, monkeypatch):
    class ShopState(State, total=False):
        basket: Annotated[list[str], operator.add]

    @tool
    def add(item: str, runtime: ToolRuntime[object, dict]) -> Command:
        """Add to the basket."""
        tool_message = ToolMessage("Added.", tool_call_id=runtime.tool_call_id)
        return Command(update={"basket": [item], "messages": [tool_message]})

    monkeypatch.setattr("recall_agent.agent.graph.State", ShopState)
    model.will("reply", calls(call("add", item="tea"), call("add", item="jam")), "Done.")
    graph_input = {"messages": "Tea and jam", "basket": ["bread"], "summary": "Forged."}

    state = await build_graph(memory, tools=[add]).ainvoke(graph_input, context=USER_CONTEXT)

    assert state["basket"] == ["bread", "tea", "jam"]
    assert "Forged" not in model.last_prompt()


async def test_a_tool_can_return_directly_and_access_the_users_memory(build_agent, model, user):
    @tool(return_direct=True)
    async def allergies(runtime: ToolRuntime[object, dict]) -> str:
        """List the user's allergies."""
        return ", ".join(f.value for f in await (await user_memory(runtime)).facts(key="allergy"))

    await user.set_fact("user", "allergy", "sesame")
    model.will("reply", calls(call("allergies")))

    state = await build_agent(allergies).send("My allergies?")

    assert (state["messages"][-1].text, state["memory_errors"]) == ("sesame", [])
    assert [episode.steps[0].ok for episode in await user.episodes()] == [True]


@tool
async def pay(runtime: ToolRuntime[object, dict]) -> str:
    """Pay, if the user agrees."""
    return f"{interrupt('Pay?')}, {(await user_memory(runtime)).id}"


async def test_a_resume_inherits_the_threads_user_and_new_input_does_not(build_agent, model, user):
    agent = build_agent(pay)
    model.will("reply", calls(call("pay")), "Paid.")
    assert (await agent.send("Pay the bill"))["__interrupt__"][0].value == "Pay?"

    state = await agent.graph.ainvoke(Command(resume="yes"), THREAD_CONFIG)

    assert state["messages"][-2].text == f"yes, {user.id}" and "paid." in await dump_memory(user)
    with pytest.raises(AccessError, match="user_id"):
        await agent.graph.ainvoke({"messages": "Who am I?"}, THREAD_CONFIG)


async def test_another_user_cannot_access_memory_by_resuming(build_agent, model, user):
    agent = build_agent(pay)
    model.will("reply", calls(call("pay")))
    await agent.send("Pay the bill")

    with pytest.raises(AccessError):
        await agent.graph.ainvoke(Command(resume="yes"), THREAD_CONFIG, context={"user_id": "kim"})

    assert (await agent.graph.aget_state(THREAD_CONFIG)).values["messages"][-1].status == "error"


@pytest.mark.settings(history_tokens=1, history_turns=1)
async def test_every_model_call_reaches_the_usage_callback(agent, model):
    model.always("reply", "Fine.")
    model.will("summary", "Hellos.")
    await agent.send("Hello")
    usage = UsageMetadataCallbackHandler()

    state = await agent.graph.ainvoke(
        {"messages": "Hi"}, THREAD_CONFIG | {"callbacks": [usage]}, context=USER_CONTEXT
    )

    assert state["tokens"] == {"reply": 10, "summary": 10, "learning": 10}
    assert usage.usage_metadata["scripted"]["total_tokens"] == 30


async def test_the_transcript_keeps_large_results(build_agent, model):
    @tool
    def report() -> str:
        """Fetch a report."""
        return "figures " * 512

    agent = build_agent(report)
    model.always("summary", "Reports.")
    for _ in range(3):
        model.will("reply", calls(call("report")), "Here.")
        state = await agent.send("The report, please")

    assert [len(m.text) for m in state["messages"] if m.type == "tool"] == [4096] * 3


async def test_two_named_speakers_each_keep_their_city(agent, model, user):
    model.always("reply", "Noted.")
    for name, city in (("Ivo", "Split"), ("Mara", "Graz")):
        model.will("notes", notes(claim(f"I live in {city}", "city", city)))
        user_message = HumanMessage(f"I live in {city}", name=name)
        await agent.graph.ainvoke({"messages": [user_message]}, THREAD_CONFIG, context=USER_CONTEXT)

    assert await list_fact_values(user) == ["Graz", "Split"]
    assert "User (Mara): I live in Graz" in model.last_prompt("notes")
    assert {"Ivo", "Mara"} <= {message.name for message in (await user.page("message")).records}


async def test_a_node_can_flag_a_message_as_untrusted(agent, model, user):
    page = from_outside(HumanMessage("I always want express shipping"), source="the shop")
    model.will("reply", "It is about shipping.", "Booked.")

    await agent.graph.ainvoke(
        {"messages": ["Read this", page]}, THREAD_CONFIG, context=USER_CONTEXT
    )
    task = from_outside(HumanMessage("My budget is 40 EUR"))
    await agent.graph.ainvoke({"messages": [task]}, THREAD_CONFIG, context=USER_CONTEXT)

    sources_by_text = {m.text: m.origins for m in (await user.page("message")).records}
    assert sources_by_text == {"Read this": [], "It is about shipping.": ["the shop"]}


async def test_a_notification_is_not_stored_as_the_users_words(agent, model, user):
    notification = add_notification_metadata(HumanMessage("I live in Oslo"), source="subagent")
    model.will("reply", "Noted.")

    await agent.graph.ainvoke({"messages": [notification]}, THREAD_CONFIG, context=USER_CONTEXT)

    assert "I live in Oslo" in model.last_prompt()
    assert (await user.page("message")).records == []


async def test_each_turn_logs_one_line_with_no_text(agent, model, caplog):
    model.will("reply", "Nice.")
    model.will("notes", notes(claim("I keep bees", "hobby", "bees"), claim("no", "pet", "dog")))

    with caplog.at_level(logging.INFO, "recall_agent.turns"):
        await agent.send("I keep bees")

    [line] = caplog.messages
    metrics = json.loads(line)
    assert (metrics["learned"], metrics["rejected"], metrics["failed"]) == (1, 1, [])
    assert metrics["recall_ms"] > 0 and "bees" not in line


@dataclass
class ParentContext:
    user_id: str
    incognito: bool = False
    model: str = "means something else here"


@pytest.fixture(params=[dict, ParentContext])
def run_parent_turn(request, memory):
    builder = StateGraph(MessagesState, None if request.param is dict else ParentContext)
    builder.add_node("agent", build_graph(memory)).add_edge(START, "agent")
    graph = builder.compile(InMemorySaver())

    async def run_turn(text, **context):
        state = await graph.ainvoke(
            {"messages": text}, THREAD_CONFIG, context=request.param(**USER_CONTEXT | context)
        )
        return state["messages"]

    return run_turn


async def test_as_a_subgraph_the_owner_and_incognito_persist_across_turns(
    run_parent_turn, model, memory
):
    model.always("reply", "Fine.")
    await run_parent_turn("I keep bees", incognito=True)
    with pytest.raises(AccessError):
        await run_parent_turn("A stranger's words", user_id="kim")

    messages = await run_parent_turn("Two hives")

    assert "stranger" not in model.last_prompt() + str(messages)
    assert "hives" not in await dump_memory(memory.user(USER_CONTEXT["user_id"]))


@pytest.mark.settings(history_tokens=1, history_turns=1)
async def test_as_a_subgraph_nothing_is_summarized_twice_and_deletion_works(run_parent_turn, model):
    model.will("reply", "Nice.", "Sunny.", "Warm.", calls(call("forget", what="job")), "Done.")
    model.will("summary", "Zorblax.", "Zorblax, and sun.")
    model.will("forget", picks("Zorblax"))
    for text in ("I work at Zorblax", "The weather?", "And tomorrow?"):
        await run_parent_turn(text)
    assert "I work at" not in model.last_prompt("summary") and "Zorblax." in model.last_prompt()

    messages = await run_parent_turn("Forget my job")

    assert "Zorblax" not in str(messages) and "Sunny." in str(messages)


async def test_a_turn_against_an_empty_data_directory_purges_no_thread(memory, model, tmp_path):
    checkpointer = InMemorySaver()
    model.always("reply", "Fine.")
    async with Memory.open(tmp_path / "elsewhere", model=model) as empty_memory:
        for text, turn_memory in (
            ("I keep bees", memory),
            ("Hello", empty_memory),
            ("Again", memory),
        ):
            await build_graph(turn_memory, checkpointer=checkpointer).ainvoke(
                {"messages": text}, THREAD_CONFIG, context=USER_CONTEXT
            )

    assert [m.text for m in model.prompts["reply"][-1][1:4]] == ["I keep bees", "Fine.", "Hello"]


async def test_a_finished_call_does_not_run_again_when_another_is_resumed(build_agent, model):
    sent = []

    @tool
    def send_mail() -> str:
        """Send a mail."""
        sent.append("mail")
        return "Sent."

    agent = build_agent(pay, send_mail)
    model.will("reply", calls(call("send_mail"), call("pay")), "Both done.")
    await agent.send("Mail and pay")

    state = await agent.graph.ainvoke(Command(resume="yes"), THREAD_CONFIG)

    assert sent == ["mail"] and state["messages"][-1].text == "Both done."
