"""The methods of `UserMemory` that delete, consolidate, export and import."""

from collections.abc import AsyncIterator
from itertools import batched
from pathlib import Path

from recall_agent.client.deletion import erase_memory
from recall_agent.client.user_memory.base import AsyncUserMemory
from recall_agent.memory.consolidation import ConsolidationResult, consolidate
from recall_agent.memory.deletion.execution import DeletionResult, delete_by_selector
from recall_agent.memory.records import LongText, validate_arguments
from recall_agent.memory.records.base import ProgressCallback
from recall_agent.memory.reembedding import reembed
from recall_agent.memory.repository import PAGE_SIZE
from recall_agent.memory.transfer import ImportResult, export_records, import_file
from recall_agent.memory.transfer.export_format import ExportedRecord
from recall_agent.telemetry import trace_public_methods


@trace_public_methods
class MaintenanceMethods(AsyncUserMemory):
    @validate_arguments
    async def forget(
        self,
        id: LongText | None = None,
        *,
        about: LongText | None = None,
        type: LongText | None = None,
        entity: LongText | None = None,
        thread: LongText | None = None,
        dry_run: bool = False,
    ) -> DeletionResult:
        """Delete what exactly one selector names, and all that was derived from it.

        Args:
            id: One record.
            about: A description, such as "where I work".
            type: All facts of this type.
            entity: All that names this entity.
            thread: All from this thread.
            dry_run: Only report what would be deleted.

        Returns:
            The deleted records, the `masked` replies, and the `remaining` records that have a
            deleted value.

        Raises:
            NotFoundError: No record has, or had, `id`.
        """
        selectors = {
            "id": id,
            "description": about,
            "type": type,
            "entity": entity,
            "thread": thread,
        }
        return await self._run(delete_by_selector, selectors, dry_run=dry_run)

    async def erase(self) -> dict[str, int]:
        """Delete this memory, the user's terminal threads and their contributions to spaces.

        Returns:
            The count of each kind that was deleted.
        """
        return await self._run(erase_memory, self.memory)

    @validate_arguments
    async def consolidate(
        self, *, dry_run: bool = False, max_facts: int | None = None
    ) -> ConsolidationResult:
        """Merge near-duplicate facts, and invalidate expired ones.

        Args:
            dry_run: Only report what would change.
            max_facts: Drop the least valuable facts past this count. The default is
                RECALL_MAX_FACTS. With neither, nothing is deleted.

        Returns:
            The merged, expired and dropped facts.
        """
        return await self._run(consolidate, dry_run=dry_run, max_facts=max_facts)

    async def export(self) -> AsyncIterator[ExportedRecord]:
        """Iterate over every record.

        Yields:
            Records. As JSON Lines, `import_file` reads them back.
        """
        batches = batched(await self._run(export_records), PAGE_SIZE)
        while batch := await self.memory.run_in_executor(lambda: next(batches, None)):
            for record in batch:
                yield record

    @validate_arguments
    async def import_file(
        self,
        path: Path | str,
        *,
        on_progress: ProgressCallback | None = None,
        day_first: bool | None = None,
        source_user: str | None = None,
        skip_broken: bool = False,
        encoding: str | None = None,
    ) -> ImportResult:
        """Validate a whole file or directory, then store what is new. A rerun resumes.

        Args:
            path: An export, a chat log, another system's memories, or documents. A directory of
                documents is mirrored: those whose file is gone or empty are removed.
            on_progress: Called with the stage, the completed count and the total.
            day_first: How to read a date such as 01/02/2024.
            source_user: The user to import, if the file has several.
            skip_broken: Skip and report malformed entries instead of refusing the file.
            encoding: The encoding of documents that are not in Unicode.

        Returns:
            The counts of what was added and skipped, and the names of the changed documents.

        Raises:
            InputError: The file is malformed or ambiguous. Nothing was stored.
        """
        return await self._run(
            import_file,
            path,
            on_progress=on_progress,
            day_first=day_first,
            source_user=source_user,
            skip_broken=skip_broken,
            encoding=encoding,
        )

    async def reembed(self, on_progress: ProgressCallback | None = None) -> int:
        """Embed every record with the configured embedder. A rerun resumes.

        Args:
            on_progress: Called with the stage, the completed count and the total.

        Returns:
            The number of records embedded, which is 0 if the embedder is unchanged.
        """
        return await self._run(reembed, on_progress)
