import asyncio
from dataclasses import dataclass

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import SystemMessage
from langgraph.checkpoint.memory import InMemorySaver

from recall_agent import Memory, MemoryMiddleware
from recall_agent.conversation import user_memory
from recall_agent.errors import AccessError, InputError
from recall_agent.testing import call, calls, claim, notes, picks


@dataclass
class CustomContext:
    user_id: str
    model: str = "means something else here"


def shout(text: str) -> str:
    """Shout."""
    if not text:
        raise RuntimeError("Nothing to shout.")
    return text.upper()


@pytest.fixture(params=["async", "sync"])
def run_turn(request, memory, model):
    agent = create_agent(
        model,
        [shout],
        system_prompt="You are a pirate.",
        middleware=[MemoryMiddleware(memory)],
        context_schema=CustomContext,
        checkpointer=InMemorySaver(),
    )

    async def run_turn(text, thread, user_id="dana"):
        arguments = {"messages": text}, {"configurable": {"thread_id": thread}}
        if request.param == "async":
            return await agent.ainvoke(*arguments, context=CustomContext(user_id))
        return await asyncio.to_thread(agent.invoke, *arguments, context=CustomContext(user_id))

    model.always("notes", notes())
    return run_turn


async def test_an_existing_agent_remembers_across_threads_for_each_user(run_turn, model):
    model.will("reply", "Arr.", calls(call("shout", text="porto")), "PORTO", "Unknown.")
    model.will("notes", notes(claim("I live in Porto", "city", "Porto")))

    first_state = await run_turn("I live in Porto", "a")
    await run_turn("Which city do I live in?", "b")
    assert first_state["memory"]["learned"] == ["The user's city: Porto"]
    assert "city: Porto" in model.last_prompt() and "pirate" in model.last_prompt()

    await run_turn("Which city do I live in?", "c", "kim")
    assert "Porto" not in model.last_prompt()
    with pytest.raises(AccessError):
        await run_turn("Hello", "a", "kim")


async def test_parallel_memory_tools_work_and_forget_purges_the_thread(run_turn, model, memory):
    user_text = "I keep bees and a tortoise"
    remember_calls = (
        call("remember", quote=user_text, key="pet", value=pet) for pet in ("bees", "tortoise")
    )
    model.will(
        "reply",
        calls(*remember_calls),
        "Noted.",
        calls(call("forget", what="bees")),
        "Done.",
        "Hi.",
    )
    model.will("forget", picks("| bees"))

    for text in (user_text, "Forget the bees", "Hello"):
        await run_turn(text, "a")

    assert [fact.value for fact in await memory.user("dana").facts()] == ["tortoise"]
    assert "bees" not in model.last_prompt()


async def test_extraction_defaults_to_the_agents_model(tmp_path, model):
    model.will("reply", "Nice.")
    model.will("notes", notes(claim("I keep bees", "hobby", "bees")))
    async with Memory.open(tmp_path) as memory:
        agent = create_agent(model, middleware=[MemoryMiddleware(memory, user_id="dana")])

        await agent.ainvoke({"messages": "I keep bees"})

        assert len(await memory.user("dana").facts()) == 1


async def test_a_broad_deletion_runs_after_confirmation(run_turn, model, memory):
    for number in range(3):
        await memory.user("dana").set_fact("user", f"key {number}", f"value{number}")
    model.will("reply", calls(call("forget", what="all facts")), "Shall I?", "Done.")
    model.will("forget", picks("value"), picks("value"))

    confirmation_state = await run_turn("Forget all facts", "a")
    await run_turn("yes", "a")

    assert "3 facts" in confirmation_state["messages"][-2].text
    assert await memory.user("dana").facts() == []


async def test_deletion_works_when_the_caller_resends_the_messages(memory, model):
    agent = create_agent(model, middleware=[MemoryMiddleware(memory, user_id="guest")])
    model.will("reply", "Hi.", "Noted.", calls(call("forget", what="zanzibar")), "Done.", "Hi.")
    model.will("forget", picks("zanzibar"))
    model.always("notes", notes())
    messages = []

    for text in ("Hello", "My code word is zanzibar", "Forget zanzibar", "Hello again"):
        config = {"configurable": {"user_id": "dana"}}
        messages = (await agent.ainvoke({"messages": [*messages, text]}, config))["messages"]

    assert "zanzibar" not in model.last_prompt()
    assert await memory.users() == ["dana"]


async def test_the_user_message_is_stored_even_if_the_model_fails(run_turn, model, memory):
    model.will("reply", RuntimeError("down"))
    with pytest.raises(RuntimeError, match="down"):
        await run_turn("I keep bees", "a")
    await memory.wait_for_background_tasks()
    assert "bees" in (await memory.user("dana").recall("bees")).text


async def test_the_user_message_is_stored_even_if_a_tool_raises(run_turn, model, memory):
    model.will("reply", calls(call("shout", text="")))
    with pytest.raises(RuntimeError, match="Nothing"):
        await run_turn("I keep bees", "a")
    await memory.wait_for_background_tasks()
    assert "bees" in (await memory.user("dana").recall("bees")).text


async def test_a_request_is_stored_even_if_the_host_replaces_it_with_a_summary(memory, model):
    summarization = SummarizationMiddleware(model, trigger=("messages", 5), keep=("messages", 2))
    agent = create_agent(model, [shout], middleware=[summarization, MemoryMiddleware(memory)])
    model.will("reply", *(calls(call("shout", text="hi")) for _ in range(3)), "Done.")
    model.always("summary", "Some shouting.")
    model.always("notes", notes())

    await agent.ainvoke({"messages": "I keep bees"}, context={"user_id": "dana"})

    stored_messages = (await memory.user("dana").page("message")).records
    assert [message.text for message in stored_messages if message.role == "user"] == [
        "I keep bees"
    ]
    assert "Done." in [message.text for message in stored_messages]


async def test_a_system_prompt_keeps_its_blocks(memory, model):
    block = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    middleware = [MemoryMiddleware(memory, user_id="dana", incognito=True)]
    agent = create_agent(model, system_prompt=SystemMessage([block]), middleware=middleware)
    model.will("reply", "Hi.")
    await agent.ainvoke({"messages": "Hello"})
    assert model.prompts["reply"][0][0].content[0] == block


async def test_a_run_without_a_user_id_is_rejected(memory, model):
    with pytest.raises(InputError, match="user_id"):
        await create_agent(model, middleware=[MemoryMiddleware(memory)]).ainvoke({"messages": "Hi"})


async def test_a_task_from_another_agent_is_not_stored_as_a_user_message(memory, model):
    subagent = create_agent(model, middleware=[MemoryMiddleware(memory)])

    @tool
    async def delegate(task: str, runtime: ToolRuntime[object, dict]) -> str:
        """Hand a task on."""
        [city] = await (await user_memory(runtime)).facts(key="city")
        return (await subagent.ainvoke({"messages": f"{task} in {city.value}"}))["messages"][
            -1
        ].text

    await memory.user("dana").set_fact("user", "city", "Porto", importance=1)
    supervisor = create_agent(model, [delegate], middleware=[MemoryMiddleware(memory)])
    model.will("reply", calls(call("delegate", task="My budget is 40 EUR")), "A tavern.", "Go.")
    model.will("notes", notes(claim("My budget is 40 EUR", "budget", "40 EUR")))

    await supervisor.ainvoke({"messages": "Find dinner"}, context={"user_id": "dana"})

    stored_messages = (await memory.user("dana").page("message")).records
    assert sorted(message.text for message in stored_messages) == ["Find dinner", "Go."]
    assert len(await memory.user("dana").facts()) == 1
    assert "city: Porto" in model.prompts["reply"][1][0].text


async def test_retrieval_includes_the_spaces_in_the_run_context(memory, model):
    await memory.space("acme").add_document("policy.md", "# Refunds\nRefunds take 14 days.")
    agent = create_agent(model, middleware=[MemoryMiddleware(memory)])
    model.will("reply", "Two weeks.")
    model.will("notes", notes())

    context = {"user_id": "dana", "spaces": ["acme"]}
    await agent.ainvoke({"messages": "How long do refunds take?"}, context=context)

    assert "[space acme]" in model.last_prompt() and "14 days" in model.last_prompt()
