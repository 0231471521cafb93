import pytest
from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage

from recall_agent.models.provider_messages import add_cache_breakpoints, strip_reasoning
from tests.models.providers.base import Completion
from tests.models.providers.claude import Anthropic, Bedrock
from tests.models.providers.gemini import Gemini
from tests.models.providers.openai import Responses

LOOK_TOOL = {
    "name": "look",
    "description": "Look.",
    "parameters": {"type": "object", "properties": {}},
}
SYSTEM_MESSAGE = SystemMessage("Be brief.")


async def run_step(provider, prompt, stable_count=1):
    """Return the model's reply to `prompt` and a result for its tool call."""
    provider.generate = lambda request: Completion("Let me look.", [("look", {})])
    messages = add_cache_breakpoints(provider.chat_model, prompt, stable_count)
    first, *rest = [
        chunk async for chunk in provider.chat_model.bind_tools([LOOK_TOOL]).astream(messages)
    ]
    reply = first + rest
    return [reply, ToolMessage("Seen.", tool_call_id=reply.tool_calls[0]["id"])]


@pytest.mark.parametrize("provider_class", [Anthropic, Bedrock, Responses, Gemini])
async def test_after_a_changed_prefix_a_step_is_accepted_only_without_its_reasoning(provider):
    reply, result = await run_step(provider, [SYSTEM_MESSAGE, HumanMessage("Look.")])
    await run_step(provider, [SYSTEM_MESSAGE, HumanMessage("Look."), reply, result])
    assert provider.requests[-1].list_texts("reasoning")

    changed = [SYSTEM_MESSAGE, HumanMessage("Look again.")]
    with pytest.raises(Exception, match=r"different conversation|another prefix"):
        await run_step(provider, [*changed, reply, result])
    rebuilt = [*changed, strip_reasoning(reply), result]
    await run_step(provider, rebuilt + await run_step(provider, rebuilt))
    assert len(provider.requests[-1].list_texts("reasoning")) == 1


@pytest.mark.parametrize("source_class", [Anthropic, Responses, Gemini])
async def test_any_provider_accepts_another_providers_earlier_turn(
    start_provider, source_class, provider_class
):
    reply, result = await run_step(
        start_provider(source_class), [SYSTEM_MESSAGE, HumanMessage("Look.")]
    )
    provider = start_provider(provider_class)
    provider.register_call("look", {})
    earlier = [SYSTEM_MESSAGE, HumanMessage("Look."), strip_reasoning(reply), result]
    await run_step(provider, [*earlier, HumanMessage("And now?")], len(earlier))
    assert "Let me look." in provider.requests[-1].list_texts("assistant")[0]


async def test_commentary_between_steps_keeps_its_phase(start_provider):
    gpt = start_provider(Responses)
    reply, result = await run_step(gpt, [SYSTEM_MESSAGE, HumanMessage("Look.")])
    await run_step(gpt, [SYSTEM_MESSAGE, HumanMessage("Look."), strip_reasoning(reply), result])
    assert gpt.requests[-1].list_texts("assistant") == ['["commentary", "Let me look."]']


@pytest.mark.parametrize("provider_class", [Anthropic, Bedrock, Responses])
async def test_cache_breakpoints_do_not_mutate_messages_and_skip_empty_text(provider):
    prompt = [SYSTEM_MESSAGE, HumanMessage("Look.")]
    reply, result = await run_step(provider, prompt)
    prompt += [reply, result.model_copy(update={"content": ""})]
    original_prompt = [message.model_copy(deep=True) for message in prompt]
    await run_step(provider, prompt)
    assert prompt == original_prompt
    assert 0 < len(provider.requests[-1].cache_breakpoints) <= 3


def test_a_prompt_with_its_own_cache_breakpoints_is_unchanged(start_provider):
    block = {"type": "text", "text": "Rules", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    prompt = [SystemMessage([block]), HumanMessage("Look.")]
    assert add_cache_breakpoints(start_provider(Anthropic).chat_model, prompt, 1) == prompt
