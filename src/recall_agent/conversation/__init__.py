"""One thread's use of memory: all that an agent's nodes and tools need. See docs/forking.md."""

from recall_agent.conversation.conversation import Conversation
from recall_agent.conversation.memory_nodes import MemoryNodes
from recall_agent.conversation.model_call import gave_up, reply, trusted
from recall_agent.conversation.runtime import open_conversation, user_memory, with_memory
from recall_agent.conversation.state import MemoryState, RunOptions, Update, input_of
from recall_agent.conversation.summarization import shorten_history
from recall_agent.conversation.tool_results import enforce_tool_timeout, read_tool_result
from recall_agent.conversation.tools import MEMORY_TOOLS
from recall_agent.conversation.turn import begin_turn, end_turn, store_and_learn
from recall_agent.threads.metadata import PlanStep, from_outside

__all__ = [
    "MEMORY_TOOLS",
    "Conversation",
    "MemoryNodes",
    "MemoryState",
    "PlanStep",
    "RunOptions",
    "Update",
    "begin_turn",
    "end_turn",
    "enforce_tool_timeout",
    "from_outside",
    "gave_up",
    "input_of",
    "open_conversation",
    "read_tool_result",
    "reply",
    "shorten_history",
    "store_and_learn",
    "trusted",
    "user_memory",
    "with_memory",
]
