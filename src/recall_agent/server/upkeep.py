"""A one-node graph that consolidates a user's memory or a space, for a LangGraph cron to run."""

import asyncio

from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from typing_extensions import TypedDict

from recall_agent.client.access import SpaceAccess
from recall_agent.conversation import RunOptions
from recall_agent.conversation.runtime import (
    NO_USER_ERROR,
    get_default_user_id,
    get_requested_user_id,
)
from recall_agent.errors import InputError
from recall_agent.project import shared_memory
from recall_agent.server.identity import Principal


class ConsolidationState(TypedDict, total=False):
    dry_run: bool
    space: str
    user_id: str
    merged: int
    expired: int
    dropped: int


async def consolidate(
    state: ConsolidationState, runtime: Runtime[RunOptions]
) -> ConsolidationState:
    memory = await asyncio.to_thread(shared_memory)
    settings = memory.settings
    user_id = get_requested_user_id(settings, runtime) or get_default_user_id(settings, runtime)
    if user_id is None:
        raise InputError(NO_USER_ERROR)
    principal = Principal(memory, user_id, SpaceAccess(settings.is_auth_enabled), actor="cron")
    target = principal.get_owned_memory(state.get("space"))
    result = await target.consolidate(dry_run=state.get("dry_run", False))
    return ConsolidationState(
        user_id=user_id,
        merged=len(result.merged),
        expired=len(result.expired),
        dropped=len(result.dropped),
    )


graph = (
    StateGraph(ConsolidationState, RunOptions)
    .add_node(consolidate)
    .add_edge(START, "consolidate")
    .compile()
)
