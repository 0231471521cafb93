"""Runs a turn in another's graph, with all of memory's fields under one key of its state.

`MemoryMiddleware` and `MemoryNodes` share these functions.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import wraps
from itertools import takewhile
from typing import Any

from langchain_core.messages import AnyMessage
from langchain_core.tools import BaseTool, StructuredTool, ToolException
from langgraph.prebuilt import ToolRuntime

from recall_agent.client.memory import Memory
from recall_agent.client.sync import run_sync
from recall_agent.conversation.conversation import Conversation
from recall_agent.conversation.runtime import BINDING_KEY, MemoryBinding
from recall_agent.conversation.state import RunOptions, Update
from recall_agent.conversation.turn import end_turn, store_and_learn
from recall_agent.errors import RecallError
from recall_agent.threads.metadata import from_outside, get_untrusted_source

STATE_KEY = "memory"
INJECTED_SOURCE = "the application"
# The fields that describe a turn in progress, as they are between turns.
IDLE_FIELDS: Update = {
    # The id of the turn's request. A later `HumanMessage` of the same run is not the user's.
    "request_id": None,
    # The requests that this run added, which a guardrail may block.
    "new_request_ids": [],
    # A copy of the request, in case it is summarized away or the run has none.
    "request": None,
    # Where `request` belongs, if the run has none.
    "request_index": 0,
    # Whether the request has been stored and its context retrieved.
    "has_begun": False,
    # Whether the last model call returned a final answer.
    "has_answer": False,
    # The steps of the episode so far, in case they are summarized away.
    "recorded_steps": {},
}


def create_binding(
    memory: Memory | None, defaults: Mapping[str, Any], *, is_middleware: bool
) -> MemoryBinding:
    """Validate `defaults`. Raises `TypeError` if a name is not a field of `RunOptions`."""
    if unknown := defaults.keys() - RunOptions.model_fields.keys():
        raise TypeError(f"`RunOptions` has no option {', '.join(sorted(unknown))}.")
    validated = RunOptions(**defaults).model_dump(exclude_unset=True)
    return MemoryBinding(
        memory, defaults=validated, state_key=STATE_KEY, is_middleware=is_middleware
    )


def convert_state(state: Any) -> dict[str, Any]:
    """Return the fields of a graph's state, which can be a dataclass or a pydantic model."""
    return dict(state if isinstance(state, Mapping) else vars(state))


def restore_turn(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return `state` with this turn's request in it, and messages injected after it labelled."""
    fields, messages = state.get(STATE_KEY) or {}, list(state["messages"])
    request, ids = fields.get("request"), [message.id for message in messages]
    request_id = request.id if request else fields.get("request_id")
    if request_id and request_id in ids:
        index = ids.index(request_id)
    elif request:
        summary_count = len([*takewhile(get_untrusted_source, messages)])
        index = summary_count or fields.get("request_index", 0)
        messages.insert(index, request)
    else:
        return dict(state)
    messages[index + 1 :] = map(_label_injected_message, messages[index + 1 :])
    return {**state, "messages": messages}


def _label_injected_message(message: AnyMessage) -> AnyMessage:
    is_unlabelled = message.type == "human" and not get_untrusted_source(message)
    return from_outside(message, INJECTED_SOURCE) if is_unlabelled else message


def nest_update(conversation: Conversation, state: Mapping[str, Any]) -> Update:
    """Return the update that turns the graph's `state` into `conversation`. It adds no message."""
    held = {message.id: message for message in state["messages"]}
    messages = [m for m in conversation.messages if held.get(m.id, m) is not m]
    previous = state.get(STATE_KEY) or {}
    fields = {k: v for k, v in conversation.state.items() if v is not previous.get(k, ...)}
    return {STATE_KEY: fields, "messages": messages} if messages else {STATE_KEY: fields}


async def finish_turn(conversation: Conversation) -> Conversation:
    """Store the reply, extract facts and record the episode."""
    for step in (store_and_learn, end_turn):
        conversation = conversation.with_updates(**await step(conversation))
    return conversation.with_updates(**IDLE_FIELDS)


def bind_runtime(runtime: ToolRuntime[Any, Any], binding: MemoryBinding) -> ToolRuntime[Any, Any]:
    """Return a tool's runtime with which `open_conversation` and `user_memory` work."""
    config = runtime.config.copy()
    config["configurable"] = {**config["configurable"], BINDING_KEY: binding}
    return replace(runtime, config=config, state=restore_turn(convert_state(runtime.state)))


def adapt_tool(tool: BaseTool, binding: MemoryBinding) -> BaseTool:
    """Return a bound copy that also runs synchronously, and whose errors never end the run."""
    assert isinstance(tool, StructuredTool) and tool.coroutine
    work = tool.coroutine

    @wraps(work)
    async def run_tool(runtime: ToolRuntime[Any, Any], **arguments: Any) -> Any:
        try:
            return await work(runtime=bind_runtime(runtime, binding), **arguments)
        except RecallError as error:
            raise ToolException(str(error)) from error

    @wraps(work)
    def run_tool_sync(**arguments: Any) -> Any:
        return run_sync(run_tool(**arguments))

    return tool.model_copy(
        update={"coroutine": run_tool, "func": run_tool_sync, "handle_tool_error": True}
    )
