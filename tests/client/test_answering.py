import re

import pytest

from recall_agent import Message
from recall_agent.errors import ModelOutputError
from recall_agent.testing import call, calls


def find_id(prompt, word):
    lines = (line for message in prompt for line in message.text.splitlines() if word in line)
    return re.findall(r"\[([0-9a-f]{8})\]", next(lines))[-1]


async def test_answer_cites_only_retrieved_records_and_stores_nothing(user, model):
    await user.add_messages([Message(role="user", content="I slept badly after a late espresso.")])
    unseen = await user.set_fact("user", "bicycle", "green")
    events = [await user.add_event("drink_coffee", "cup", quantity=1) for _ in range(12)]
    counts = await user.counts()

    def answer(prompt):
        message_id, total_id = find_id(prompt, "espresso"), find_id(prompt, "12 events")
        return f"Espresso [{message_id}, deadbeef]. You had 12 [{total_id}]. [{unseen.id}]"

    tool_calls = call("aggregate_events", key="drink", since=""), call("forget", what="all")
    model.will("reply", calls(*tool_calls), answer)
    result = await user.answer_question("Why have I slept badly?")

    [passage] = (await user.page("message")).records
    assert result.record_ids[0] == passage.id
    assert set(result.record_ids[1:]) == {event.id for event in events}
    assert result.text == f"Espresso [{passage.id[:8]}]. You had 12 [{result.record_ids[-1][:8]}]."
    assert result.invalid_citation_count == 2
    assert "the only tools are" in model.last_prompt()
    assert await user.counts() == counts


async def test_last_step_has_the_results_but_no_tools(user, model):
    await user.add_commitment("Sort the photos")
    model.will("reply", calls(call("list_commitments")), calls(call("search_memory", page=0)))
    model.always("reply", "Photos.")
    assert (await user.answer_question("Anything else?", max_steps=3)).text == "Photos."
    prompts = [prompt for prompts in model.prompts.values() for prompt in prompts]
    [last] = [prompt for prompt in prompts if "No more tools" in prompt[-1].text]
    assert len(prompts) == 3 and len(last) == 2
    assert "Sort the photos" in last[-1].text and "Error: page" in last[-1].text


async def test_empty_answer_is_an_error(user, model):
    model.will("reply", "")
    with pytest.raises(ModelOutputError, match="no answer"):
        await user.answer_question("Anything?")
