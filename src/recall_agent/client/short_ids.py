"""Expands the short ids that tables and tool results show."""

from typing import TYPE_CHECKING

from recall_agent.errors import InputError, NotFoundError
from recall_agent.text.formatting import RECORD_ID_PATTERN, SHORT_ID_LENGTH

if TYPE_CHECKING:
    from recall_agent.client.user_memory import UserMemory


async def resolve_record_id(memory: UserMemory, id: str) -> str:
    """Expand a short id to the full id. Return any other `id` unchanged."""
    if len(id) != SHORT_ID_LENGTH or not RECORD_ID_PATTERN.fullmatch(id):
        return id
    matches = await memory.resolve_short_id(id)
    if not matches:
        raise NotFoundError(f"No record of {memory.id!r} has the id {id!r}.")
    if len(matches) > 1:
        raise InputError(f"The id prefix {id!r} is ambiguous. Use one of {', '.join(matches)}.")
    return matches[0]
