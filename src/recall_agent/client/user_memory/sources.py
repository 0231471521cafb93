"""The methods of `UserMemory` for messages, documents and episodes."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field, SkipValidation

from recall_agent.client.user_memory.base import AsyncUserMemory
from recall_agent.memory.deletion.execution import DeletionResult
from recall_agent.memory.documents import (
    MAX_DOCUMENT_LENGTH,
    DocumentInfo,
    add_document,
    delete_document,
    list_documents,
)
from recall_agent.memory.episodes import add_feedback, list_episodes
from recall_agent.memory.records import Episode, ShortText, validate_arguments
from recall_agent.memory.records.base import ProgressCallback
from recall_agent.memory.transfer.transcripts import MessageLike, add_transcript
from recall_agent.telemetry import trace_public_methods


@trace_public_methods
class SourceMethods(AsyncUserMemory):
    @validate_arguments
    async def add_messages(
        self, messages: SkipValidation[Iterable[MessageLike]], *, thread: ShortText | None = None
    ) -> int:
        """Store messages. Facts are extracted from them later, by `learn` or a turn.

        Args:
            messages: `Message`s, LangChain messages, or the dicts and objects of OpenAI's Chat
                Completions and Responses APIs. System messages, empty ones, tool calls and results
                are skipped, and the replies after a tool are untrusted. A growing transcript can
                be passed again, also with no ids. A message with a known thread and id, but other
                text, replaces the old one.
            thread: The thread of the messages that name none.

        Returns:
            The number of messages that were new or changed.
        """
        added_count = await self._run(add_transcript, messages, thread)
        await self.report_pending_messages()
        return added_count

    @validate_arguments
    async def add_document(
        self,
        name: ShortText,
        text: Annotated[str, Field(max_length=MAX_DOCUMENT_LENGTH)],
        *,
        on_progress: ProgressCallback | None = None,
    ) -> int:
        """Store a document as passages. It replaces any earlier version of the same name.

        Args:
            name: The document's name.
            text: Markdown or plain text.
            on_progress: Called with the stage, the completed count and the total.

        Returns:
            The number of passages of the new version, which is 0 if the text is unchanged.
        """
        return await self._run(add_document, name, text, on_progress)

    async def documents(self) -> list[DocumentInfo]:
        """List the stored documents.

        Returns:
            Each one's name, time and passage count, in order of name.
        """
        return await self._run(list_documents)

    @validate_arguments
    async def forget_document(self, name: ShortText, *, dry_run: bool = False) -> DeletionResult:
        """Delete every version of a document.

        Args:
            name: The document's name.
            dry_run: Only report what would be deleted.

        Returns:
            The deleted passages.

        Raises:
            NotFoundError: No document has this name.
        """
        passages = await self._run(delete_document, name, dry_run)
        return DeletionResult(records=[*passages], dry_run=dry_run, broad=True)

    @validate_arguments
    async def feedback(
        self, episode_id: str, *, success: bool | None = None, text: str = "", lesson: str = ""
    ) -> Episode:
        """Record how a task went. An omitted argument keeps its stored value.

        Args:
            episode_id: The episode.
            success: Whether the task succeeded.
            text: The user's comment.
            lesson: Advice for a similar task.

        Returns:
            The updated episode.

        Raises:
            NotFoundError: No episode has `episode_id`.
        """
        return await self._run(add_feedback, episode_id, success=success, text=text, lesson=lesson)

    @validate_arguments
    async def episodes(
        self, *, success: bool | None = None, tag: str | None = None
    ) -> list[Episode]:
        """List the episodes that have tool steps, a lesson or an outcome.

        Args:
            success: Only those with this outcome.
            tag: Only those with this tag, such as a tool's name.

        Returns:
            The episodes, newest first.
        """
        return await self._run(list_episodes, success=success, tag=tag)
