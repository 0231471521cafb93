"""Calls the chat model, and annotates its reply with the metadata that storage needs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage
from langchain_core.tools import BaseTool

from recall_agent.client.session import MemorySession
from recall_agent.conversation.conversation import Conversation
from recall_agent.conversation.deletion import sync_thread
from recall_agent.conversation.failures import Stage
from recall_agent.conversation.persistence import GAVE_UP_KEY
from recall_agent.conversation.prompt_builder import build_prompt
from recall_agent.conversation.state import Update
from recall_agent.errors import InputError, ModelOutputError
from recall_agent.models.factory import get_prompt_budget
from recall_agent.models.invocation import get_token_usage, guard_model_call, validate_reply
from recall_agent.models.provider_messages import strip_reasoning
from recall_agent.models.tracing import trace_model_call
from recall_agent.text.reasoning import strip_reasoning_tags
from recall_agent.threads.metadata import list_call_ids, update_message_metadata
from recall_agent.threads.purge import strip_derived_text

TRUSTED_TOOL_KEY = "trusted_by_memory"


def trusted[Tool: BaseTool](tool: Tool) -> Tool:
    """Declare that a tool returns only your own data, and no third party's text.

    Args:
        tool: The tool.

    Returns:
        A copy whose results are trusted. The start of each is stored in the turn's episode.
    """
    return tool.model_copy(update={"metadata": {**(tool.metadata or {}), TRUSTED_TOOL_KEY: True}})


async def reply(
    conversation: Conversation,
    model: BaseChatModel,
    system_prompt: str,
    tools: Sequence[BaseTool] = (),
) -> Update:
    """Call the chat model once, with memory in the prompt.

    Args:
        conversation: The result of `open_conversation`.
        model: The chat model.
        system_prompt: Your instructions. Memory's rules and the profile follow them.
        tools: The tools that the model may call.

    Returns:
        The state update, whose one message is a reply or has tool calls.

    Raises:
        InputError: Two tools have the same name.
        ModelError: The call failed or timed out, or the reply was empty.
    """
    settings = conversation.settings
    if names := [name for name, count in Counter(t.name for t in tools).items() if count > 1]:
        raise InputError(f"Tool names must be unique. Rename one of the tools `{names[0]}`.")
    prompt = await prepare_prompt(conversation, model, system_prompt, tools)
    with trace_model_call("reply", model) as record_usage:
        async with guard_model_call(model, settings):
            answer = await (model.bind_tools(tools) if tools else model).ainvoke(prompt)
        record_usage(answer)
        if isinstance(answer.content, str):
            answer.content = strip_reasoning_tags(answer.content)
        problem = validate_reply(answer)
    if not answer.text.strip() and not list_call_ids(answer):
        raise ModelOutputError("The model's reply was empty.")
    return {
        "messages": [annotate_reply(answer, conversation, tools)],
        "tokens": conversation.add_token_usage("reply", get_token_usage(answer)),
        "prompt_budget": get_prompt_budget(model, settings),
        **report_incomplete_reply(conversation, problem),
    }


def report_incomplete_reply(conversation: Conversation, problem: str | None) -> Update:
    """Return the update that adds `problem`, if any, to the turn's `memory_errors`."""
    if not problem:
        return {}
    failures = conversation.create_failure_log()
    failures.add(Stage.REPLY, problem)
    return failures.build_update()


async def prepare_prompt(
    conversation: Conversation,
    model: BaseChatModel,
    system_prompt: str | list[Any],
    tools: Iterable[Any],
) -> list[AnyMessage]:
    with conversation.create_failure_log().capture(Stage.RETRIEVAL):
        conversation = await apply_late_deletions(conversation)
    tool_names = {tool.name for tool in tools if isinstance(tool, BaseTool)}
    arguments = conversation, model, system_prompt, tool_names
    return await conversation.memory.run_in_executor(build_prompt, *arguments)


async def apply_late_deletions(conversation: Conversation) -> Conversation:
    """Purge what was deleted during the turn, which can wait days for an approval."""
    is_recalled = conversation.state.get("memory_status") in ("recalled", "nothing found")
    if not is_recalled or not conversation.steps_taken or conversation.has_deleted:
        return conversation
    started_at, run = (
        datetime.fromisoformat(conversation.state["started_at"]),
        conversation.run_in_session,
    )
    if not await run(MemorySession.has_deletions_since, started_at, conversation.shown_ids):
        return conversation
    synced, _ = await run(sync_thread, conversation)
    steps = (strip_derived_text(message) for message in synced.turn[1:])
    messages = [strip_reasoning(m) if isinstance(m, AIMessage) else m for m in steps]
    return synced.with_updates(messages, profile=await synced.load_profile(), recalled="")


def gave_up(text: str) -> AIMessage:
    """Build a final reply for an unfinished task.

    Args:
        text: What to tell the user.

    Returns:
        A message that makes the turn's episode count as failed.
    """
    return mark_gave_up(AIMessage(content=text))


def mark_gave_up[M: BaseMessage](message: M) -> M:
    metadata = message.response_metadata | {GAVE_UP_KEY: True}
    return message.model_copy(update={"response_metadata": metadata})


def annotate_reply(
    answer: AIMessage, conversation: Conversation, tools: Iterable[Any]
) -> AIMessage:
    called_names = {call["name"] for call in answer.tool_calls}
    called = (tool for tool in tools if isinstance(tool, BaseTool) and tool.name in called_names)
    names = [tool.name for tool in called if (tool.metadata or {}).get(TRUSTED_TOOL_KEY)]
    return update_message_metadata(answer, at=conversation.now().isoformat(), trusted=names)
