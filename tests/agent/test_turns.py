import asyncio
import json

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import ValidationError

from recall_agent import Message
from recall_agent.agent.graph import build_graph
from recall_agent.agent.tools import TOOLS, calculate
from recall_agent.conversation.prompt_budget import count_message_tokens
from recall_agent.errors import AccessError, InputError, ModelError, StorageError
from recall_agent.testing import call, calls, claim, notes


async def list_message_texts(user):
    return [record.text async for record in user.export() if record.kind == "message"]


async def test_a_fact_from_one_thread_reaches_the_prompt_of_another(agent, model):
    model.will("reply", "Nice.", "In Porto.")
    model.will("notes", notes(claim("I moved to Porto", "city", "Porto")), notes())

    first_state = await agent.send("I moved to Porto.")
    second_state = await agent.send("Which city do I live in?", thread="t2")

    assert first_state["memory_status"] == "nothing found"
    assert "know nothing" in model.prompts["reply"][0][-1].text
    assert first_state["learned"] == ["The user's city: Porto"]
    assert first_state["tokens"] == {"reply": 10, "learning": 10}
    assert "city: Porto" in second_state["recalled"]
    assert model.prompts["reply"][-1][-1].text.startswith(second_state["recalled"])
    assert second_state["messages"][0].text == "Which city do I live in?"


async def test_the_profile_is_in_every_prompt(agent, model, user):
    await user.set_fact("user", "code style", "always use type hints", type="instruction")
    model.will("reply", "100.")
    model.will("notes", notes())

    await agent.send("How many centimetres are in a metre?")

    assert "always use type hints" in model.prompts["reply"][0][0].text


@pytest.mark.parametrize("context", [None, {"userId": "dana"}])
async def test_a_run_without_a_user_id_is_rejected(memory, context):
    with pytest.raises(InputError, match="user_id"):
        await build_graph(memory).ainvoke({"messages": "Hi"}, context=context)

    assert await memory.users() == []


async def test_a_user_id_in_the_config_overrides_the_local_user(memory, model):
    model.will("reply", "Hello.")
    model.will("notes", notes())

    await build_graph(memory).ainvoke({"messages": "Hi"}, {"configurable": {"user_id": "kim"}})

    assert await memory.users() == ["kim"]


async def test_invalid_input_is_rejected_with_a_specific_error(agent, memory):
    with pytest.raises(InputError, match="user id"):
        await agent.send("Hi", user_id="")
    with pytest.raises(ValidationError, match="time zone"):
        await agent.send("Hi", timezone="Mars/Olympus")
    with pytest.raises(InputError, match="message from the user"):
        await build_graph(memory).ainvoke({"messages": []}, context={"user_id": "dana"})


async def test_another_user_cannot_continue_a_thread_or_add_messages_to_it(agent, model, user):
    model.always("reply", "Fine.")
    model.always("notes", notes())
    await agent.send("Hello from the owner")

    with pytest.raises(AccessError):
        await agent.send("Hello from a stranger", user_id="kim")
    await agent.send("The owner again")

    assert len(model.prompts["reply"]) == 2
    assert "stranger" not in model.last_prompt() + "".join(await list_message_texts(user))
    assert await user.memory.users() == [user.id]


async def test_a_lone_surrogate_fails_neither_retrieval_nor_the_reply(memory, model):
    model.will("reply", lambda prompt: prompt[-1].text.encode() and "Hello.")
    model.will("notes", notes())

    state = await build_graph(memory).ainvoke(
        {"messages": "Porto \ud83d"}, context={"user_id": "dana"}
    )

    assert (state["memory_errors"], len(state["messages"])) == ([], 2)


async def test_text_blocks_are_joined_and_images_are_not_stored(agent, model, user):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJDRA=="}}
    model.will("reply", "A cat.", "A dog.")
    model.will("notes", notes())

    await agent.send([{"type": "text", "text": "Look."}, image, {"type": "text", "text": "Cute?"}])
    state = await agent.send([image])

    assert state["memory_errors"] == []
    assert image in model.prompts["reply"][-1][-1].content
    assert sorted(await list_message_texts(user)) == ["A cat.", "A dog.", "Look.\nCute?"]


@pytest.mark.settings(prompt_tokens=4_000)
async def test_an_oversized_message_is_truncated_and_its_end_is_extracted(agent, model, user):
    long_text = "".join(f"Line {n} of the build log went by quietly. " for n in range(1_500))
    model.will("reply", "Noted.")
    model.will("notes", notes(claim("I prefer tabs over spaces", "indentation", "tabs")))

    await agent.send(long_text + "I prefer tabs over spaces.")

    assert len(model.last_prompt()) < 16_000
    assert model.prompts["reply"][0][-1].text.endswith("I prefer tabs over spaces.")
    assert len(model.last_prompt("notes")) < 7_000
    assert "tabs" in (await user.recall("Do I like tabs or spaces?")).text


async def test_a_tool_call_loop_stops_at_max_steps(agent, model, user):
    model.always("reply", lambda _: calls(call("calculate", expression="1 + 1")))
    model.will("notes", notes())

    state = await agent.send("Count for ever", max_steps=12)

    assert len(model.prompts["reply"]) == 12
    assert "not finished" in state["messages"][-1].text
    assert [episode.task for episode in await user.episodes(success=False)] == ["Count for ever"]


async def test_failing_unknown_and_malformed_calls_become_error_results(agent, model):
    malformed_call = {"name": "calculate", "args": "{", "id": "broken", "error": None}
    bad_calls = [call("calculate", expression="1 / 0"), call("teleport")]
    model.will(
        "reply", AIMessage("", tool_calls=bad_calls, invalid_tool_calls=[malformed_call]), "No."
    )
    model.will("notes", notes())

    await agent.send("Divide by zero")

    assert [m.status for m in model.prompts["reply"][-1] if m.type == "tool"] == ["error"] * 3


async def test_a_reused_call_id_keeps_each_result_with_its_own_call(agent, model):
    tool_call_replies = [
        calls(call("calculate", expression=f"{n} + 1") | {"id": "call_0"}) for n in (1, 2)
    ]
    model.will("reply", *tool_call_replies, "Done.")
    model.will("notes", notes())

    await agent.send("Add twice")

    assert [m.text for m in model.prompts["reply"][-1] if m.type == "tool"] == ["2", "3"]


async def test_a_pending_call_of_a_cancelled_run_gets_a_result(build_agent, model, user):
    started = asyncio.Event()

    @tool
    async def slow() -> str:
        """Take for ever."""
        started.set()
        await asyncio.Event().wait()

    agent = build_agent(slow)
    model.will("reply", calls(call("slow")), "Sure.")
    model.will("notes", notes())
    run = asyncio.create_task(agent.send("My boat is called Marlin, start the job"))
    await started.wait()
    run.cancel()
    await asyncio.gather(run, return_exceptions=True)

    await agent.send("Never mind")

    assert [m.type for m in model.prompts["reply"][-1]] == [
        "system",
        "human",
        "ai",
        "tool",
        "human",
    ]
    assert "My boat is called Marlin, start the job" in await list_message_texts(user)


async def test_a_message_is_stored_even_if_the_model_fails(agent, model, user):
    model.will("reply", ConnectionError("down"))

    with pytest.raises(ModelError):
        await agent.send("My locker is number 41.")
    await user.memory.wait_for_background_tasks()

    assert await list_message_texts(user) == ["My locker is number 41."]


@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.settings(history_tokens=1, history_turns=1)
async def test_only_the_reply_is_streamed(agent, model, subgraphs):
    model.will("reply", "First.", "Second.")
    model.always("notes", notes(claim("I like tea", "likes", "tea")))
    model.will("summary", "They like tea.")
    await agent.send("I like tea")

    stream = agent.graph.astream(
        {"messages": "I like tea a lot"},
        {"configurable": {"thread_id": "t1"}},
        context={"user_id": agent.user_id},
        stream_mode="messages",
        subgraphs=subgraphs,
    )
    streamed = [(event[1] if subgraphs else event)[0].text async for event in stream]

    assert streamed == ["Second."]


async def test_an_outage_does_not_fail_the_reply_and_the_turn_is_stored_later(
    agent, model, user, monkeypatch
):
    def raise_storage_error(key):
        raise StorageError("Qdrant is down.")

    model.will("reply", "Noted.", "Yes.")
    with monkeypatch.context() as outage:
        outage.setattr(user.memory.backend, "get_collection", raise_storage_error)
        outage_state = await agent.send("I keep bees.")
    model.will("notes", notes(claim("I keep bees", "hobby", "bees")))
    recovered_state = await agent.send("Still there?")

    assert outage_state["messages"][-1].text == "Noted."
    assert outage_state["memory_status"] == "unavailable"
    assert "Qdrant is down" in outage_state["memory_errors"][0]
    assert recovered_state["memory_errors"] == []
    assert [fact.value for fact in await user.facts()] == ["bees"]


async def test_incognito_reads_nothing_and_is_never_stored_later(agent, model, user):
    await user.set_fact("user", "city", "Porto", importance=1)
    initial_counts = await user.counts()
    model.will("reply", calls(call("search_memory", query="city")), "I can't tell.", "Fine.")

    await agent.send("Which city do I live in? I have a secret plan.", incognito=True)
    await agent.send("And now?")

    assert "Porto" not in model.last_prompt()
    assert await user.counts() == initial_counts


async def test_extraction_can_run_in_the_background(agent, model, user):
    model.will("reply", "Nice.")
    model.will("notes", notes(claim("I keep bees", "hobby", "bees")))

    state = await agent.send("I keep bees.", learn_in_background=True)
    await user.memory.wait_for_background_tasks()

    assert state["learned"] == []
    assert [fact.value for fact in await user.facts()] == ["bees"]


@pytest.mark.settings(learn_every=3)
async def test_extraction_can_batch_several_turns(agent, model):
    model.always("reply", "Go on.")
    model.will("notes", notes(claim("I keep bees", "hobby", "bees")))

    states = [await agent.send(text) for text in ("I keep bees.", "Two hives.", "That is all.")]

    assert [len(state["learned"]) for state in states] == [0, 0, 1]


async def test_dates_are_in_the_users_time_zone(agent, model):
    model.will("reply", calls(call("date_and_time")), "There.")
    model.will("notes", notes())

    state = await agent.send("What time is it?", timezone="Asia/Tokyo")

    assert state["messages"][-2].text.endswith("JST")


def test_no_tool_takes_a_user_id():
    assert "user_id" not in json.dumps([convert_to_openai_tool(tool) for tool in TOOLS])


def test_the_calculator_does_arithmetic():
    assert calculate.invoke("round(sqrt(2) * 3 ^ 2, 2)") == "12.73"


@pytest.mark.parametrize("expression", ["9 ** 9 ** 9", "open('x')", "'a' * 9", "(1).__class__"])
def test_the_calculator_rejects_unsafe_expressions(expression):
    with pytest.raises(Exception, match=r"range|not defined|format|__|available"):
        calculate.invoke(expression)


@pytest.mark.settings(prompt_tokens=4_000)
async def test_the_prompt_token_limit_covers_retrieved_context_and_keeps_images(agent, model, user):
    await user.add_messages(
        Message(role="user", content=f"My bees made {n} jars.") for n in range(200)
    )
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    model.will("reply", "Busy.")
    model.will("notes", notes())

    await agent.send(
        [{"type": "text", "text": "How are my bees? " * 1_000}, image], recall_tokens=4_000
    )

    [prompt] = model.prompts["reply"]
    assert count_message_tokens(prompt) <= 4_000
    assert image in prompt[-1].content


async def test_a_secret_in_a_failure_is_in_neither_the_state_nor_the_log(agent, model, caplog):
    secret = "ghp_" + "a1B2c3D4" * 4
    model.will("reply", "Hi.")
    model.will("notes", RuntimeError(f"cannot read {secret}"))
    state = await agent.send("I keep bees")
    assert "cannot read [redacted token]" in caplog.text
    assert secret not in caplog.text + str(state["memory_errors"])


async def test_twenty_concurrent_first_runs_store_one_fact(agent, model, memory, user):
    model.always("reply", "Noted.")
    model.always("notes", notes(claim("I keep bees", "hobby", "bees")))
    states = await asyncio.gather(*(agent.send("I keep bees", f"t{n}") for n in range(20)))
    assert not any(state["memory_errors"] for state in states)
    assert (await memory.users(), len(await user.facts())) == ([user.id], 1)
