"""One user's or space's memory: the API that tools, routes, the store and commands all call.

Each module has the methods of one topic. The two that call a chat model are here.
"""

import asyncio
from collections.abc import Callable, Sequence
from datetime import datetime
from importlib import import_module
from typing import Annotated

from pydantic import Field, InstanceOf

from recall_agent.client.user_memory.base import BaseUserMemory
from recall_agent.client.user_memory.events import EventMethods
from recall_agent.client.user_memory.facts import FactMethods
from recall_agent.client.user_memory.maintenance import MaintenanceMethods
from recall_agent.client.user_memory.retrieval import RetrievalMethods
from recall_agent.client.user_memory.sources import SourceMethods
from recall_agent.memory.extraction.acceptance import ExtractionResult
from recall_agent.memory.records import (
    LongText,
    ensure_timezone,
    get_current_time,
    validate_arguments,
)
from recall_agent.memory.retrieval.citations import Answer
from recall_agent.telemetry import trace_public_methods


@trace_public_methods
class UserMemory(SourceMethods, RetrievalMethods, FactMethods, EventMethods, MaintenanceMethods):
    """The memory of one user or one space. Get one from `Memory.user` or `Memory.space`.

    Any method can raise `InputError` for an invalid argument, and `StorageError` if Qdrant or the
    disk fails. A method that embeds text can raise `ModelError`, or `SettingsError` if the memory
    was embedded with another model. A write raises `ErasedError` if the memory is erased meanwhile.
    """

    async def learn(
        self, on_progress: Callable[[int, int], None] | None = None
    ) -> ExtractionResult:
        """Extract facts from all pending messages, oldest first, and retry dead-lettered ones.

        Args:
            on_progress: Called with the completed and the total number of batches.

        Returns:
            The stored facts, the rejected claims and the tokens used.

        Raises:
            ModelError: The extraction model failed, or gave no usable answer three times in a row.
        """
        # LangChain takes a second to import, which commands that call no model should not pay.
        jobs = await asyncio.to_thread(import_module, "recall_agent.client.jobs")
        user = self.with_start_time(get_current_time())
        result: ExtractionResult = await jobs.extract_backlog(user, on_progress)
        return result

    @validate_arguments
    async def answer_question(
        self,
        question: Annotated[LongText, Field(pattern=r"\S")],
        *,
        max_steps: Annotated[int, Field(ge=1, le=30)] = 6,
        at: datetime | None = None,
        spaces: Sequence[InstanceOf[BaseUserMemory]] = (),
    ) -> Answer:
        """Have the chat model answer from memory, with the read-only tools. It stores nothing.

        Args:
            question: The question, in which "I" is the user.
            max_steps: The most model calls to make.
            at: The present in the user's time zone.
            spaces: Spaces to search as well.

        Returns:
            The answer, and the ids of the records that it cites.

        Raises:
            ModelError: The chat model failed, or gave no answer.
        """
        answering = await asyncio.to_thread(import_module, "recall_agent.client.answering")
        now = ensure_timezone(at or get_current_time())
        answer: Answer = await answering.answer_question(self, spaces, question, now, max_steps)
        return answer
