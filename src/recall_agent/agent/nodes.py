"""The graph's nodes. Each takes the state and the runtime, and returns an update."""

from collections.abc import Sequence

from langchain_core.tools import BaseTool
from langgraph.runtime import Runtime

from recall_agent.conversation import (
    Update,
    begin_turn,
    end_turn,
    gave_up,
    open_conversation,
    reply,
    shorten_history,
    store_and_learn,
)

from .context import Context
from .prompts import OUT_OF_STEPS
from .state import State


async def retrieve_memory(state: State, runtime: Runtime[Context]) -> Update:
    """Store the request, and retrieve the profile and the relevant memories."""
    return await begin_turn(await open_conversation(state, runtime))


async def plan(state: State, runtime: Runtime[Context], tools: Sequence[BaseTool]) -> Update:
    """Answer, or pick tools."""
    conversation = await open_conversation(state, runtime)
    context = Context.of(runtime.context)
    budget = conversation.get_step_limit(context.max_steps)
    if conversation.steps_taken >= budget:
        return {"messages": [gave_up(OUT_OF_STEPS.format(steps=budget))]}
    model = await conversation.memory.chat_model(context.model)
    return await reply(conversation, model, context.system_prompt, tools)


async def summarize(state: State, runtime: Runtime[Context]) -> Update:
    """In a long thread, replace the oldest turns of the prompt with a summary."""
    return await shorten_history(await open_conversation(state, runtime))


async def extract_and_store(state: State, runtime: Runtime[Context]) -> Update:
    """Store the reply, and extract facts from the user's messages."""
    return await store_and_learn(await open_conversation(state, runtime))


async def record_episode(state: State, runtime: Runtime[Context]) -> Update:
    """Store the turn's steps and outcome, and the plan's open steps."""
    return await end_turn(await open_conversation(state, runtime))
