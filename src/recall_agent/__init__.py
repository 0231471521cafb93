"""A LangGraph agent template with a memory that people can trust."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from recall_agent.client.memory import Memory
    from recall_agent.client.sync_memory import SyncMemory, SyncUserMemory
    from recall_agent.client.user_memory import UserMemory
    from recall_agent.memory.extraction.schema import FACT_TYPES, Guide
    from recall_agent.memory.records import Message
    from recall_agent.middleware import MemoryMiddleware

__all__ = [
    "FACT_TYPES",
    "Guide",
    "Memory",
    "MemoryMiddleware",
    "Message",
    "SyncMemory",
    "SyncUserMemory",
    "UserMemory",
]

_MODULE_BY_NAME = {
    "FACT_TYPES": "memory.extraction.schema",
    "Guide": "memory.extraction.schema",
    "Memory": "client.memory",
    "MemoryMiddleware": "middleware",
    "Message": "memory.records",
    "SyncMemory": "client.sync_memory",
    "SyncUserMemory": "client.sync_memory",
    "UserMemory": "client.user_memory",
}


def __getattr__(name: str) -> object:
    """Import `name` lazily, so that `recall-agent --help` does not import LangChain."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
