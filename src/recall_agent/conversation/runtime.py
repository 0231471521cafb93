"""Opens a `Conversation` for a node or a tool, and resolves its user and thread."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.prebuilt import ToolRuntime
from langgraph.pregel import Pregel
from langgraph.runtime import Runtime

from recall_agent.client.access import SpaceAccess
from recall_agent.client.memory import Memory
from recall_agent.client.session import MemorySession, run_in_session
from recall_agent.client.user_memory import UserMemory
from recall_agent.conversation.conversation import Conversation, RunInfo
from recall_agent.conversation.rollback import RollbackHandler
from recall_agent.conversation.state import RunOptions
from recall_agent.errors import AccessError, InputError, RecallError
from recall_agent.langgraph_compat import (
    PRIVATE_CONFIG_PREFIX,
    get_branch_time,
    is_dev_server,
    is_inside_tool_call,
)
from recall_agent.memory.records import derive_id, get_current_time
from recall_agent.project import shared_memory
from recall_agent.settings import LOCAL_USER, Settings
from recall_agent.threads.metadata import (
    Messages,
    decode_thread_metadata,
    get_message_time,
    split_turns,
)

BINDING_KEY = f"{PRIVATE_CONFIG_PREFIX}recall_agent"
HOST_MODEL_KEY = "memory_host_model"
NO_USER_ERROR = (
    "This run names no user. Pass context={'user_id': ...}. With `useStream`, whose context the "
    "server drops, pass config={'configurable': {'user_id': ...}} on every turn. If the agent has "
    "only one user, any fixed id will do."
)

AnyRuntime = Runtime[Any] | ToolRuntime[Any, Any]


@dataclass(frozen=True)
class MemoryBinding:
    """What a graph or the middleware passes to its nodes and tools."""

    memory: Memory | None = None
    rollbacks: RollbackHandler = field(default_factory=RollbackHandler)
    defaults: Mapping[str, Any] | None = None
    state_key: str | None = None
    """The key under which the state nests memory's fields, if it does."""
    is_middleware: bool = False


def with_memory[Graph: Pregel[Any, Any, Any, Any]](graph: Graph, memory: Memory | None) -> Graph:
    """Bind a memory to a graph's nodes and tools.

    Args:
        graph: A compiled graph.
        memory: None selects the project's shared memory.

    Returns:
        A configured copy of `graph`.
    """
    binding = MemoryBinding(memory)
    return graph.with_config(configurable={BINDING_KEY: binding}, callbacks=[binding.rollbacks])


async def open_conversation(state: Mapping[str, Any], runtime: AnyRuntime) -> Conversation:
    """Resolve the run's user and thread, and check the user's access.

    Args:
        state: The graph's state.
        runtime: The runtime of a node or a tool.

    Returns:
        The conversation, for the other functions of this package.

    Raises:
        AccessError: The thread is another user's, or the user may not read one of the spaces.
        InputError: The run names no user.
    """
    binding = _get_run_config(runtime)["configurable"].get(BINDING_KEY)
    return await open_bound_conversation(
        binding if isinstance(binding, MemoryBinding) else MemoryBinding(), state, runtime
    )


async def user_memory(runtime: ToolRuntime[Any, Any]) -> UserMemory:
    """Return the memory of the thread's user, so that the model never names a user.

    Args:
        runtime: A tool's runtime.

    Returns:
        The user's memory.

    Raises:
        AccessError: The thread is incognito, or another user's.
    """
    return (await open_for_tool(runtime)).user


async def open_for_tool(runtime: ToolRuntime[Any, Any]) -> Conversation:
    conversation = await open_conversation(runtime.state, runtime)
    if conversation.incognito:
        raise AccessError("Memory is off in an incognito conversation.")
    return conversation


async def open_bound_conversation(
    binding: MemoryBinding, state: Mapping[str, Any], runtime: AnyRuntime
) -> Conversation:
    memory = binding.memory or await asyncio.to_thread(shared_memory)
    messages = state["messages"]
    memory_state = (state.get(binding.state_key) or {}) if binding.state_key else state
    options = RunOptions.of(runtime.context, binding.defaults)
    metadata = decode_thread_metadata(messages, memory_state)
    owner_id = metadata.user_id
    run_thread = runtime.execution_info and runtime.execution_info.thread_id
    # With no checkpointer, a caller who passes the messages back keeps the first one's id.
    thread = str(run_thread or metadata.thread_id or derive_id([m.id for m in messages[:1]]))

    requested_id = get_requested_user_id(memory.settings, runtime, binding.defaults)
    default_id = get_default_user_id(memory.settings, runtime)
    started_at = get_message_time(split_turns(messages)[-1][0]) if messages else None
    # A resume may carry no context. New input has no time yet, and never takes the thread's user.
    user_id = requested_id if requested_id is not None else (started_at and owner_id) or default_id
    access = _get_space_access(memory.settings, runtime)
    if owner_id is not None and user_id != owner_id:
        # With authentication the server refuses other users, so the client forged this owner.
        if not access.is_auth_enabled:
            await _reject_new_input(memory, owner_id, thread, messages)
        raise AccessError(
            NO_USER_ERROR if user_id is None else "This thread belongs to another user."
        )
    if user_id is None:
        raise InputError(NO_USER_ERROR)

    for space in options.spaces:
        access.require(space)
    run_metadata = _get_run_config(runtime).get("metadata", {})
    is_server_run = runtime.server_info and "run_id" in run_metadata
    run = RunInfo(
        id=str(run_metadata["run_id"]) if is_server_run else None,
        has_user_id=requested_id is not None or user_id == default_id,
        is_delegated=is_inside_tool_call(run_metadata) and not isinstance(runtime, ToolRuntime),
        branched_at=get_branch_time(run_metadata),
        access=access,
        rollbacks=binding.rollbacks,
    )
    user = memory.user(user_id, actor="agent").with_start_time(started_at or get_current_time())
    host_model = getattr(state.get(HOST_MODEL_KEY), "model", None)
    return Conversation(
        messages, memory_state, options, user, thread, run, binding.is_middleware, host_model
    )


def get_requested_user_id(
    settings: Settings, runtime: AnyRuntime, defaults: Mapping[str, Any] | None = None
) -> str | None:
    """Return the run's user. With authentication only the token counts, as clients set the rest."""
    if settings.is_auth_enabled and runtime.server_info:
        if not runtime.server_info.user:
            raise AccessError("Sign in first.")
        return runtime.server_info.user.identity
    # `useStream` can name the user only in the config. The server moves a client's value into the
    # context, and then fills the config from the thread's earlier runs.
    config_id = _get_run_config(runtime)["configurable"].get("user_id")
    if runtime.server_info:
        identity = runtime.server_info.user and runtime.server_info.user.identity
        config_id = None if identity in (LOCAL_USER, "") else identity
    ids = RunOptions.of(runtime.context).user_id, config_id, (defaults or {}).get("user_id")
    return next((str(id) for id in ids if id is not None), None)


def get_default_user_id(settings: Settings, runtime: AnyRuntime) -> str | None:
    """Return the user of a run that names none. Only `langgraph dev` has one."""
    is_dev = runtime.server_info and is_dev_server()
    return LOCAL_USER if is_dev and not settings.trusted_backend else None


def _get_run_config(runtime: AnyRuntime) -> RunnableConfig:
    return runtime.config if isinstance(runtime, ToolRuntime) else get_config()


def _get_space_access(settings: Settings, runtime: AnyRuntime) -> SpaceAccess:
    user = runtime.server_info.user if settings.is_auth_enabled and runtime.server_info else None
    return SpaceAccess(is_auth_enabled=bool(user), permissions=user.permissions if user else ())


async def _reject_new_input(memory: Memory, owner_id: str, thread: str, messages: Messages) -> None:
    """Write tombstones for a refused run's input, which is already in the owner's thread.

    It is then never stored as the owner's words, and the owner's next turn purges it.
    """
    new = takewhile(lambda m: m.type == "human" and not get_message_time(m), reversed(messages))
    with suppress(RecallError):
        owner = memory.user(owner_id, actor="agent")
        await run_in_session(owner, thread, MemorySession.reject_messages, [str(m.id) for m in new])
