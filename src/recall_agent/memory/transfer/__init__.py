"""Exports a user's memory as records, and imports records, chat logs and documents."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from recall_agent.memory.facts.versions import reconcile_pending
from recall_agent.memory.records import RECORD_TYPES
from recall_agent.memory.records.base import ProgressCallback
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.spaces import iter_contributions
from recall_agent.memory.transfer.export_format import ExportedRecord, StoreItem, add_delimiters

SAMPLE = Path(__file__).with_name("sample.jsonl")


class ImportResult(BaseModel):
    """The counts of an import, in units of `unit`."""

    added: int
    skipped: int = Field(description="The number already stored, or deleted earlier.")
    unit: Literal["record", "document"] = "record"
    left_out: dict[str, int] = Field({}, description="Counts of unimportable items, by reason.")
    broken: list[str] = Field([], description="The error of each entry that `skip_broken` skipped.")
    added_documents: list[str] = Field([], description="The names that are new.")
    replaced_documents: list[str] = Field([], description="The names whose text was replaced.")
    removed_documents: list[str] = Field([], description="Those whose file is gone or empty.")


def export_records(repository: RecordRepository) -> Iterator[ExportedRecord]:
    """Yield every record. Tombstones come last, to cover deletions made during the export."""
    reconcile_pending(repository)
    items = map(StoreItem.from_payload, repository.scan_store_items())
    records = (r for kind in RECORD_TYPES.values() for r in repository.scan(kind))
    yield from add_delimiters(chain(iter_contributions(repository), items, records))


def import_file(
    repository: RecordRepository,
    path: Path | str,
    *,
    on_progress: ProgressCallback | None = None,
    day_first: bool | None = None,
    source_user: str | None = None,
    skip_broken: bool = False,
    encoding: str | None = None,
) -> ImportResult:
    """Validate all of the file or directory `path`, then store its new entries.

    The import is idempotent, so running it again resumes it.
    """
    # The parsers are slow to import, and most commands need none of them.
    from recall_agent.memory.transfer.importer import run_import

    report_progress = on_progress or (lambda stage, done, total: None)
    return run_import(
        repository, Path(path), report_progress, day_first, source_user, skip_broken, encoding
    )
