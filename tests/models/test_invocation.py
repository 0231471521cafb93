import json
from datetime import date
from typing import Literal

import pytest
from langchain_core.messages import HumanMessage, SystemMessage
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel, Field

from recall_agent.errors import ModelOutputError
from recall_agent.models.invocation import invoke_structured
from tests.models.providers.base import Completion, ProviderError
from tests.models.providers.claude import Anthropic, Bedrock
from tests.models.providers.gemini import Gemini
from tests.models.providers.ollama import Ollama
from tests.models.providers.openai import ChatCompletions, Responses

PROMPT = [SystemMessage("Take notes."), HumanMessage("User: I live in Porto")]
NOTES_ARGUMENTS = {"facts": [{"value": "Porto"}]}


class Claim(BaseModel):
    value: str = Field(description="A few words")
    until: date | None = None


class Notes(BaseModel):
    """What was learned."""

    facts: list[Claim] = []
    feedback: Literal["none", "worked"] = "none"


async def request_notes(provider, completion):
    provider.generate = completion if callable(completion) else lambda request: completion
    return await invoke_structured(Notes, provider.chat_model, PROMPT, provider.settings)


async def test_structured_output_takes_one_call_and_sends_the_field_descriptions(provider):
    assert await request_notes(provider, Completion(calls=[("Notes", NOTES_ARGUMENTS)])) == (
        Notes(**NOTES_ARGUMENTS),
        10,
    )
    [request] = provider.requests
    assert (request.tools, provider.errors) == (["Notes"], [])
    assert "".join(request.list_texts()).count("A few words") == 1
    assert request.list_texts()[-1] == PROMPT[-1].text


async def test_structured_output_is_traced_and_not_streamed(provider):
    async def learn(state):
        answer, _ = await request_notes(provider, Completion(calls=[("Notes", NOTES_ARGUMENTS)]))
        assert answer == Notes(**NOTES_ARGUMENTS)

    graph = StateGraph(MessagesState).add_node(learn).add_edge(START, "learn").compile()
    stream = graph.astream({"messages": []}, stream_mode="messages", subgraphs=True)
    assert [chunk async for chunk in stream] == []
    event_names = [event["event"] async for event in graph.astream_events({"messages": []})]
    assert event_names.count("on_chat_model_end") == 1


@pytest.mark.parametrize(
    ("provider_class", "field"),
    [
        (ChatCompletions, "response_format"),
        (Ollama, "format"),
        (Responses, "tool_choice"),
        (Gemini, "toolConfig"),
    ],
)
async def test_a_rejected_forced_schema_falls_back_to_prompting(provider, field):
    def generate(request):
        if field in request.body:
            raise ProviderError("This is unavailable now.")
        assert "calling Notes" in request.list_texts("system")[0]
        return Completion(calls=[("Notes", NOTES_ARGUMENTS)])

    for _ in range(3):
        assert (await request_notes(provider, generate))[0] == Notes(**NOTES_ARGUMENTS)
    assert len(provider.errors) == 1


@pytest.mark.parametrize("provider_class", [ChatCompletions, Ollama])
async def test_the_schema_is_sent_once(provider):
    await request_notes(provider, Completion(calls=[("Notes", NOTES_ARGUMENTS)]))

    assert json.dumps(provider.requests[-1].body).count("facts") == 1


async def test_an_integration_without_forced_tool_choice_uses_prompting(start_provider):
    llama = start_provider(Bedrock, "bedrock:us.meta.llama4-scout-17b-instruct-v1:0")
    assert (await request_notes(llama, Completion(calls=[("Notes", NOTES_ARGUMENTS)])))[0] == Notes(
        **NOTES_ARGUMENTS
    )


async def test_rejected_input_does_not_disable_the_forced_schema(start_provider):
    def reject_request(request):
        raise ProviderError("bad image")

    provider = start_provider(ChatCompletions)
    with pytest.raises(ModelOutputError, match="bad image"):
        await request_notes(provider, reject_request)
    await request_notes(provider, Completion(calls=[("Notes", NOTES_ARGUMENTS)]))
    assert "response_format" in provider.requests[-1].body


@pytest.mark.parametrize("text", ["%s", "Here it is:\n```json\n%s\n```"])
async def test_json_in_text_is_parsed_as_structured_output(start_provider, text):
    assert (
        await request_notes(
            start_provider(Anthropic), Completion(text % json.dumps(NOTES_ARGUMENTS))
        )
    )[0] == Notes(**NOTES_ARGUMENTS)


async def test_several_calls_are_merged_into_one_result(start_provider):
    second_arguments = {"facts": [{"value": "cats"}], "feedback": "worked"}
    answer, _ = await request_notes(
        start_provider(Anthropic),
        Completion(calls=[("Notes", NOTES_ARGUMENTS), ("Notes", second_arguments)]),
    )
    assert ([fact.value for fact in answer.facts], answer.feedback) == (["Porto", "cats"], "worked")


async def test_truncated_output_is_rejected_even_if_it_parses(provider):
    with pytest.raises(ModelOutputError, match="truncated"):
        await request_notes(
            provider, Completion(calls=[("Notes", NOTES_ARGUMENTS)], is_truncated=True)
        )


@pytest.mark.parametrize("provider_class", [Anthropic, ChatCompletions])
async def test_invalid_output_is_never_parsed_as_an_empty_result(provider):
    wrapped = json.dumps({"name": "Notes", "arguments": NOTES_ARGUMENTS})
    for text in ("", "Nothing here.", "null", "[]", '{"facts": [', '{"facts": 1}', wrapped):
        with pytest.raises(ModelOutputError):
            await request_notes(provider, Completion(text))
