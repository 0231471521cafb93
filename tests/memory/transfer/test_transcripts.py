import pytest
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from openai.types.chat import ChatCompletionMessage
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseReasoningItem,
)
from pydantic import ValidationError

from recall_agent import Message
from recall_agent.errors import InputError

QUESTION, ANSWER = "When is high tide?", "At 14:05."
CALL = {"id": "c1", "type": "function", "function": {"name": "tides", "arguments": "{}"}}
TRANSCRIPTS = {
    "langchain": [
        SystemMessage("Be brief."),
        HumanMessage([{"type": "text", "text": QUESTION}]),
        AIMessage("", tool_calls=[{"name": "tides", "args": {}, "id": "c1"}]),
        ToolMessage("14:05", tool_call_id="c1", artifact=object()),
        AIMessageChunk(ANSWER, id="run-1"),
    ],
    "chat completions": [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
        ChatCompletionMessage(role="assistant", content=None, tool_calls=[CALL]),
        {"role": "tool", "tool_call_id": "c1", "content": "14:05"},
        ChatCompletionMessage(role="assistant", content=ANSWER),
        {"role": "user", "content": " "},
    ],
    "responses": [
        ("user", [{"type": "input_text", "text": QUESTION}]),
        ResponseReasoningItem(id="rs_1", type="reasoning", summary=[]),
        ResponseFunctionToolCall(type="function_call", call_id="c1", name="tides", arguments="{}"),
        {"type": "function_call_output", "call_id": "c1", "output": "14:05"},
        ResponseOutputMessage(
            id="msg_1",
            type="message",
            role="assistant",
            status="completed",
            content=[{"type": "output_text", "text": ANSWER, "annotations": []}],
        ),
    ],
}
TEXTS = ["Hi", "Hello!", "yes", "Noted.", "My code word is marzipan", "Marzipan.", "yes", "Noted."]


def build_transcript(texts):
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


async def list_passages(user):
    passages = [record async for record in user.export() if record.kind == "message"]
    return sorted(passages, key=lambda passage: (passage.thread, passage.position))


async def list_texts(user):
    return [passage.text for passage in await list_passages(user)]


async def test_each_format_is_stored_once_with_its_tool_label(user):
    for thread, transcript in TRANSCRIPTS.items():
        counts = [await user.add_messages(transcript, thread=thread) for _ in range(2)]
        assert counts == [2, 0], thread
    stored = [(p.role, p.text, p.from_tool, p.origins) for p in await list_passages(user)]
    assert stored == [("user", QUESTION, False, []), ("assistant", ANSWER, True, ["tides"])] * 3


@pytest.mark.parametrize(("step", "window"), [(1, 8), (2, 8), (1, 3), (2, 4)])
async def test_growing_or_trimmed_transcript_is_stored_once(user, step, window):
    transcript = build_transcript(TEXTS)
    posts = [transcript[max(end - window, 0) : end] for end in range(step, 9, step)]
    for post in posts:
        await user.add_messages(post)
    passages = await list_passages(user)
    assert [passage.text for passage in passages] == TEXTS
    assert not any(passage.from_tool for passage in passages)

    await user.forget(passages[4].id)
    assert [await user.add_messages(post) for post in posts] == [0] * len(posts)
    assert await list_texts(user) == TEXTS[:4] + TEXTS[6:]


async def test_transcripts_with_the_same_start_are_all_stored(user):
    for texts in (["yes"], ["yes", "Booked."], ["yes", "Cancelled."], ["yes", "Sent."]) * 2:
        await user.add_messages(build_transcript(texts))
    assert await list_texts(user) == ["yes", "Booked.", "yes", "Cancelled.", "yes", "Sent."]


async def test_reply_to_a_deleted_request_is_not_stored_later(user):
    transcript = build_transcript(TEXTS[4:])
    await user.add_messages(transcript[:1])
    await user.forget((await list_passages(user))[0].id)
    await user.add_messages(transcript)
    assert await list_texts(user) == TEXTS[6:]


async def test_dict_keeps_the_fields_of_message(user):
    fields = {"thread": "t", "from_tool": True, "origins": ["mail"], "name": "Ava"}
    await user.add_messages(
        [{"role": "user", "content": "Hi", "id": 7, "at": "2024-03-01", **fields}]
    )
    [passage] = await list_passages(user)
    assert passage.model_dump(include=set(fields)) == fields
    assert (passage.message_id, passage.at.year) == ("7", 2024)


@pytest.mark.parametrize(
    ("messages", "error_pattern"),
    [
        ("Hello", "must be a list"),
        (HumanMessage("Hello"), "must be a list"),
        ([("user", "Hi"), "Hello"], "item 1: expected a message"),
        ([{"role": "critic", "content": "Hi"}], "item 0: its role"),
        ([{"role": "user", "content": "Hi", "id": "x" * 501}], "item 0: id.* 500"),
    ],
)
async def test_invalid_item_is_named_and_nothing_is_stored(memory, user, messages, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        await user.add_messages(messages)
    assert await memory.users() == []


def test_unknown_field_of_message_is_refused_by_name():
    with pytest.raises(ValidationError, match="timestamp"):
        Message(role="user", content="Hi", timestamp="2024-03-01")
