import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from recall_agent.conversation.prompt_budget import count_message_tokens
from recall_agent.conversation.summarization import count_turns_to_summarize
from recall_agent.testing import call, calls, notes
from recall_agent.threads import metadata


def build_turn_text(token_count, number):
    return f"Turn {number}. " + "word " * (token_count * 4 // 5)


@pytest.fixture(autouse=True)
def default_to_empty_extraction(model):
    model.always("notes", notes())


@pytest.mark.settings(history_tokens=600, history_turns=1)
async def test_at_turn_20_the_prompt_is_under_a_quarter_of_the_history(agent, model):
    model.always("summary", "A very long summary. " * 500)
    for number in range(20):
        model.will("reply", build_turn_text(150, number))
        await agent.send(build_turn_text(150, number), recall_tokens=100)

    assert count_message_tokens(model.prompts["reply"][-1]) < 20 * 300 / 4
    assert "A very long summary" in model.prompts["reply"][-1][0].text
    assert "A very long summary" in model.last_prompt("summary")


@pytest.mark.settings(history_tokens=300, history_turns=1, learn_every=1_000)
async def test_the_prompt_size_is_stable_over_200_turns(agent, model):
    model.always("summary", "Numbers were counted.")
    model.always("reply", "Fine.")
    for number in range(200):
        await agent.send(f"Here is number {number:03}.", recall_tokens=100)

    token_counts = [count_message_tokens(prompt) for prompt in model.prompts["reply"]]
    assert max(token_counts[150:]) <= 1.05 * max(token_counts[:50])
    assert len(model.prompts["summary"]) < 30


@pytest.mark.settings(history_tokens=50, history_turns=1, history="window")
async def test_window_mode_drops_old_turns_with_no_model_call(agent, model, user):
    model.always("reply", "Fine.")
    for number in range(3):
        state = await agent.send(build_turn_text(40, number))

    assert [message.type for message in model.prompts["reply"][-1]] == [
        "system",
        "human",
        "ai",
        "human",
    ]
    assert len(state["messages"]) == 6
    assert (await user.counts())["message"] == 6


@pytest.mark.parametrize("failure", ["", RuntimeError("overloaded")])
@pytest.mark.settings(history_tokens=1, history_turns=1)
async def test_a_failed_summary_drops_no_message(agent, model, failure):
    model.always("reply", "Fine.")
    model.will("summary", failure)

    await agent.send("First")
    state = await agent.send("Second")

    assert len(state["messages"]) == 4
    assert state["memory_errors"][0].startswith("Summarizing failed")


@pytest.mark.settings(history_tokens=1, history_turns=1)
async def test_parallel_calls_keep_their_results_when_turns_are_summarized(agent, model):
    model.always("summary", "Sums.")
    for _ in range(3):
        model.will(
            "reply", calls(*(call("calculate", expression=f"{n}") for n in range(3))), "Done."
        )
        state = await agent.send("Three sums, please")

    step = ["human", "ai", "tool", "tool", "tool"]
    assert [m.type for m in model.prompts["reply"][-1]] == ["system", *step, "ai", *step]
    assert [m.type for m in state["messages"]] == [*step, "ai"] * 3


@st.composite
def generate_thread(draw):
    messages = []
    for _ in range(draw(st.integers(1, 5))):
        messages.append(HumanMessage("q" * draw(st.integers(1, 200))))
        tool_calls = [call("calculate") for _ in range(draw(st.integers(0, 3)))]
        messages += [calls(*tool_calls)] * bool(tool_calls)
        messages += [
            ToolMessage("r" * 40, tool_call_id=tool_call["id"]) for tool_call in tool_calls
        ]
        messages.append(AIMessage("a" * draw(st.integers(1, 200))))
    return [message.model_copy(update={"id": str(n)}) for n, message in enumerate(messages)]


@given(generate_thread(), st.integers(1, 700))
def test_a_summary_takes_only_the_oldest_whole_turns(messages, max_tokens):
    turns = metadata.split_turns(messages)
    kept = [
        message
        for turn in turns[count_turns_to_summarize(turns, max_tokens, 3) :]
        for message in turn
    ]

    assert kept[0].type == "human" and kept == messages[-len(kept) :]
    assert all(
        metadata.list_call_ids(m) == list(results)
        for m, results in metadata.pair_tool_results(kept)
    )
    assert len(metadata.split_turns(kept)) >= min(len(turns), 3)
    excess = count_message_tokens(kept) - count_message_tokens([m for t in turns[-3:] for m in t])
    assert count_message_tokens(kept) <= max_tokens or excess < max(max_tokens // 4, 1)
    assert count_message_tokens(messages) > max_tokens or kept == messages
