"""A few seeds of the random conversations. `benchmarks.deletions` runs hundreds."""

import pytest
from langchain_core.tools import tool
from langgraph.types import Command, interrupt

from recall_agent.errors import ModelError
from recall_agent.testing import call, calls
from tests.conversation.simulator import CANARY_PATTERN, echo_canaries, open_simulator

EVENT_COUNT = 6


@tool
def book() -> str:
    """Book a table."""
    return interrupt("Book it?")


@pytest.fixture
async def simulator(memory, model):
    async with open_simulator(memory, model, seed=0, tools=[book], use_file=False) as simulator:
        yield simulator


@pytest.mark.settings(history_turns=1, history_tokens=120)
@pytest.mark.parametrize("seed", [*range(4), 9])
async def test_a_deletion_removes_its_target_and_spares_the_bystanders(memory, model, seed):
    async with open_simulator(memory, model, seed) as simulator:
        await simulator.run_conversation(EVENT_COUNT)


@pytest.mark.parametrize("first_message", ["Hello", "Off the record: I snore"])
async def test_a_deleted_value_does_not_reappear_from_an_interrupted_turn(
    simulator, model, first_message
):
    simulator.threads = "a"
    await simulator.state_fact()
    simulator.threads = "b"
    model.will(
        "reply",
        "Right.",
        lambda prompt: calls(call("update_plan", to_do=[], done=[echo_canaries(prompt)])),
        lambda prompt: calls(
            call("look_up", words=f"{echo_canaries(prompt)} snore" * ("snore" in first_message))
        ),
        ModelError("It is down."),
        "Yes.",
    )
    await simulator.send(first_message)
    with pytest.raises(ModelError):
        await simulator.send("Look up my things, please")
    await simulator.send("Are you there?")

    await simulator.delete_fact(fault="none")
    await simulator.send("And now?")

    await simulator.check_records()


@pytest.mark.parametrize("source_thread", ["this thread", "another"])
@pytest.mark.parametrize("operation", ["forget", "erase"])
async def test_a_deleted_value_is_not_in_the_prompt_of_a_resumed_turn(
    simulator, model, operation, source_thread
):
    graph, user, simulator.threads = simulator.owner.graph, simulator.user, [source_thread]
    await simulator.state_fact()
    await user.set_fact("user", "allergy", "peanuts")
    simulator.threads = ["this thread"]
    model.will("reply", calls(call("search_memory")), calls(call("book")))
    await simulator.send("A table, please")
    assert CANARY_PATTERN.search(model.last_prompt())

    await (simulator.delete_fact(fault="none") if operation == "forget" else user.erase())
    await graph.ainvoke(Command(resume="Booked."), {"configurable": {"thread_id": "this thread"}})

    prompt = model.last_prompt()
    assert "Booked." in prompt and not CANARY_PATTERN.search(prompt)
    assert ("peanuts" in prompt) == (operation == "forget")
