"""Records the tool call that really ran, which a reviewer or other middleware may have edited."""

from dataclasses import replace
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.types import Command

from recall_agent.threads.metadata import from_outside

# Apart from memory's other metadata, since a purge keeps that and must drop these arguments.
EXECUTED_CALL_KEY = "executed_call"


class ArgumentRecorder(BaseCallbackHandler):
    """Holds the arguments with which a tool was last started."""

    run_inline = True

    def __init__(self) -> None:
        self.arguments: dict[str, Any] | None = None

    def attach(self, tool: BaseTool) -> BaseTool:
        """Return a copy of `tool` that reports here. One with a callback manager is unchanged."""
        callbacks = tool.callbacks or []
        if not isinstance(callbacks, list):
            return tool
        return tool.model_copy(update={"callbacks": [*callbacks, self]})

    def on_tool_start(
        self, *args: Any, inputs: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self.arguments = inputs


def annotate_result[T](result: T, requested: ToolCall, executed: ToolCall) -> T:
    """Return a tool's `result`, with `executed` in its metadata if it differs from `requested`."""
    if (executed["name"], executed["args"]) == (requested["name"], requested["args"]):
        return result

    def annotate(value: Any) -> Any:
        if isinstance(value, list):
            return [annotate(item) for item in value]
        if isinstance(value, Command) and isinstance(value.update, dict):
            messages = {key: annotate(v) for key, v in value.update.items() if key == "messages"}
            return replace(value, update=value.update | messages)
        if not isinstance(value, ToolMessage) or value.tool_call_id != requested["id"]:
            return value
        metadata = value.response_metadata | {EXECUTED_CALL_KEY: executed}
        annotated = value.model_copy(update={"response_metadata": metadata})
        # The requested tool may be a trusted one.
        is_same_tool = executed["name"] == requested["name"]
        return annotated if is_same_tool else from_outside(annotated, executed["name"])

    annotated: T = annotate(result)
    return annotated


def get_executed_call(requested: ToolCall, result: ToolMessage | None) -> ToolCall:
    return (result and result.response_metadata.get(EXECUTED_CALL_KEY)) or requested
