"""The undocumented names of LangChain and LangGraph that this package relies on.

Most would fail silently if they changed, so each has a test against the library.
Importing this module imports neither library.
"""

import json
import os
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from uuid import UUID

# A `configurable` key with this prefix stays out of traces and checkpoint metadata.
PRIVATE_CONFIG_PREFIX = "__"
# The channel that holds a checkpoint's pending `Send` tasks.
TASKS_CHANNEL = "__pregel_tasks"
# Where `langchain-google-genai` keeps a message's thought signatures, in `additional_kwargs`.
GEMINI_SIGNATURES_KEY = "__gemini_function_call_thought_signatures__"
# The checkpoint metadata key whose value has an entry for each `DeltaChannel`, by name.
DELTA_CHANNEL_METADATA_KEY = "counters_since_delta_snapshot"
DEV_DATABASE_PATH = Path(".langgraph_api/core.sqlite")

_UUID_EPOCH = datetime(1582, 10, 15, tzinfo=UTC)


def get_messages_delta_reducer() -> Callable[..., Any]:
    """Return LangGraph's `add_messages` for a `DeltaChannel`.

    Only with this reducer does a bare string get its message id before the write is saved.
    """
    from langgraph.graph.message import _messages_delta_reducer

    return _messages_delta_reducer


def is_dev_server() -> bool:
    """Return whether this process is `langgraph dev`."""
    return os.environ.get("LANGSMITH_LANGGRAPH_API_VARIANT") == "local_dev"


def get_http_config() -> dict[str, Any]:
    """Return `http` of langgraph.json, as the server and its image export it."""
    return dict(json.loads(os.environ.get("LANGGRAPH_HTTP") or "{}"))


def is_loopback_request(scope: Mapping[str, Any]) -> bool:
    """Return whether the server is calling itself. No client can set this ASGI root path."""
    return bool(scope.get("root_path", "").startswith("/noauth"))


def is_rollback(error: BaseException) -> bool:
    """Return whether the server cancelled a run's task in order to roll it back."""
    return any(type(reason).__name__ == "UserRollback" for reason in error.args)


def is_summary_message(additional_kwargs: Mapping[str, Any]) -> bool:
    """Return whether `SummarizationMiddleware` wrote the message."""
    return additional_kwargs.get("lc_source") == "summarization"


def is_reviewer_decision(additional_kwargs: Mapping[str, Any]) -> bool:
    """Return whether `HumanInTheLoopMiddleware` wrote the tool result from a reviewer's answer."""
    return additional_kwargs.get("lc_source") == "hitl_interrupt_decision"


def is_inside_tool_call(run_metadata: Mapping[str, Any]) -> bool:
    return "lc_tool_call_id" in run_metadata


def get_branch_time(run_metadata: Mapping[str, Any]) -> datetime | None:
    """Return when the checkpoint that a run names was created. Its id is a version 6 UUID."""
    if not (checkpoint_id := run_metadata.get("checkpoint_id")):
        return None
    return _UUID_EPOCH + timedelta(microseconds=UUID(str(checkpoint_id)).time // 10)
