"""Limits how long a tool runs, and reads back a result that the prompt has masked."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import ToolException, tool
from langgraph.prebuilt import ToolRuntime
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from recall_agent.conversation import prompts
from recall_agent.conversation.model_call import apply_late_deletions
from recall_agent.conversation.prompt_budget import build_page, derive_result_ids
from recall_agent.conversation.prompt_builder import list_readable_turns
from recall_agent.conversation.runtime import open_conversation
from recall_agent.conversation.tools import DefaultIfEmpty
from recall_agent.threads.metadata import MEMORY_TOOL_NAMES

ToolResult = ToolMessage | Command[Any]


@tool
async def read_tool_result(
    runtime: ToolRuntime[Any, Any], tool_call_id: str, page: Annotated[int, DefaultIfEmpty] = 1
) -> Any:
    """Read a tool result of this chat that is masked or has more pages.

    Older results are masked in a long task, so write down what you need from each as you go.
    """
    conversation = await apply_late_deletions(await open_conversation(runtime.state, runtime))
    result_ids = derive_result_ids(conversation.messages)
    messages = (message for turn in list_readable_turns(conversation) for message in turn)
    result = next((m for m in messages if result_ids.get(str(m.id)) == tool_call_id), None)
    if not result:
        raise ToolException("No tool result of this thread has that `tool_call_id`.")
    budget = conversation.state.get("prompt_budget") or conversation.settings.prompt_tokens
    try:
        return await asyncio.to_thread(build_page, result, tool_call_id, page, budget)
    except IndexError as error:
        raise ToolException(str(error)) from None


async def enforce_tool_timeout(
    request: ToolCallRequest, execute: Callable[[ToolCallRequest], Awaitable[ToolResult]]
) -> ToolResult:
    """Cancel a tool call after RECALL_TOOL_TIMEOUT. Pass this as `awrap_tool_call` of a `ToolNode`.

    The memory tools are exempt, since their storage and model calls have timeouts of their own.

    Args:
        request: The tool call.
        execute: Runs the tool.

    Returns:
        The tool's result, or an error result that names the timeout.
    """
    call = request.tool_call
    if call["name"] in MEMORY_TOOL_NAMES:
        return await execute(request)
    conversation = await open_conversation(request.runtime.state, request.runtime)
    seconds = conversation.settings.tool_timeout
    try:
        async with asyncio.timeout(seconds) as timeout:
            return await execute(request)
    except TimeoutError:
        if not timeout.expired():
            raise
    text = prompts.CALL_TIMED_OUT.format(seconds=seconds)
    return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error")
