"""`MemoryNodes`: two nodes that add memory to your own `StateGraph`."""

from collections.abc import Callable, Coroutine
from typing import Any

from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.tools import BaseTool
from langgraph.runtime import get_runtime

from recall_agent.client.memory import Memory
from recall_agent.client.sync import run_sync
from recall_agent.conversation import prompts
from recall_agent.conversation.conversation import Conversation
from recall_agent.conversation.nested_state import (
    STATE_KEY,
    adapt_tool,
    convert_state,
    create_binding,
    finish_turn,
    nest_update,
    restore_turn,
)
from recall_agent.conversation.prompt_builder import (
    format_turn_status,
    join_sections,
    select_turn_context,
)
from recall_agent.conversation.runtime import open_bound_conversation
from recall_agent.conversation.state import Update
from recall_agent.conversation.tools import MEMORY_TOOLS
from recall_agent.conversation.turn import begin_turn
from recall_agent.errors import InputError
from recall_agent.threads.metadata import split_turns

NO_REDUCER_ERROR = "The state's `messages` must have the reducer `add_messages`."
NO_TURN_ERROR = (
    f"No turn is in progress. Give the graph's state a field `{STATE_KEY}: dict`, and run the node "
    "`retrieve` first."
)


class MemoryNodes:
    """Nodes for a graph whose state has `messages` and a field `memory: dict`.

    They use no other field, and work with both `invoke` and `ainvoke`.

    Args:
        memory: None selects the project's shared memory.
        **defaults: Fields of `RunOptions`, such as `user_id`. A run's context overrides them.

    Attributes:
        retrieve: The first node. It stores the request, and retrieves its context.
        store: The last node. It stores the reply and the episode, and extracts facts.
        tools: The memory tools, for your model and your `ToolNode`.

    Raises:
        TypeError: A name in `defaults` is not a field of `RunOptions`.
    """

    def __init__(self, memory: Memory | None = None, **defaults: Any) -> None:
        self._binding = create_binding(memory, defaults, is_middleware=False)
        self.retrieve = _build_node("retrieve_memory", self._retrieve)
        self.store = _build_node("store_memory", self._store)
        self.tools: list[BaseTool] = [adapt_tool(tool, self._binding) for tool in MEMORY_TOOLS]

    def format_prompt(self, state: Any) -> str:
        """Format the text for your system message: memory's rules, the profile and the context.

        Args:
            state: The graph's state, after `retrieve`.

        Returns:
            The text.

        Raises:
            InputError: `retrieve` has not run, or the state has no field `memory`.
        """
        state = _restore_started_turn(state)
        fields = state[STATE_KEY]
        profile, context, _ = select_turn_context(split_turns(state["messages"])[-1], fields)
        return join_sections(prompts.MEMORY_RULES, profile, context, fields["turn_status"])

    async def _retrieve(self, state: dict[str, Any]) -> Update:
        if not all(getattr(message, "id", None) for message in state["messages"]):
            raise InputError(NO_REDUCER_ERROR)
        opened = await open_bound_conversation(self._binding, state, get_runtime())
        conversation = opened.with_updates(**await begin_turn(opened))
        status = format_turn_status(conversation)
        conversation = conversation.with_updates(request=conversation.request, turn_status=status)
        return _build_update(conversation, state)

    async def _store(self, state: dict[str, Any]) -> Update:
        restored = _restore_started_turn(state)
        conversation = await open_bound_conversation(self._binding, restored, get_runtime())
        return _build_update(await finish_turn(conversation), state)


def _restore_started_turn(state: Any) -> dict[str, Any]:
    restored = restore_turn(convert_state(state))
    if not (restored.get(STATE_KEY) or {}).get("request"):
        raise InputError(NO_TURN_ERROR)
    if len({message.id for message in restored["messages"]}) < len(restored["messages"]):
        raise InputError(NO_REDUCER_ERROR)
    return restored


def _build_update(conversation: Conversation, state: dict[str, Any]) -> Update:
    """Write all of memory's fields, so that the state's field needs no reducer."""
    return nest_update(conversation, state) | {STATE_KEY: dict(conversation.state)}


def _build_node(
    name: str, work: Callable[[dict[str, Any]], Coroutine[Any, Any, Update]]
) -> Runnable[Any, Update]:
    async def run_node(state: Any) -> Update:
        return await work(convert_state(state))

    return RunnableLambda(lambda state: run_sync(run_node(state)), run_node, name=name)
