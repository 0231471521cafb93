"""Validates a file or a directory, and then stores its records, messages or documents."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from itertools import batched
from pathlib import Path

from recall_agent.errors import ErasedError, InputError, RecallError
from recall_agent.memory.documents import (
    EmptyDocumentError,
    delete_old_versions,
    restore_document_passages,
    write_document,
)
from recall_agent.memory.facts.normalization import build_fact
from recall_agent.memory.facts.versions import delete_records, reconcile_pending
from recall_agent.memory.messages import add_messages
from recall_agent.memory.records import (
    UNDATED,
    USER,
    AuditEntry,
    BaseRecord,
    Bookmark,
    Document,
    Fact,
    Message,
    derive_id,
)
from recall_agent.memory.records.base import ProgressCallback
from recall_agent.memory.repository import PAGE_SIZE, RecordRepository
from recall_agent.memory.spaces import add_imported_records
from recall_agent.memory.transfer import ImportResult
from recall_agent.memory.transfer.documents import (
    DocumentMirror,
    DocumentReader,
    format_path,
    is_document_file,
)
from recall_agent.memory.transfer.export_format import StoreItem, restore_store_items
from recall_agent.memory.transfer.import_filter import IMPORT_REASON, ImportFilter
from recall_agent.memory.transfer.input_models import (
    MalformedEntryError,
    SkipReason,
    SkipReport,
    format_skip_counts,
)
from recall_agent.memory.transfer.masks import apply_exported_masks
from recall_agent.memory.transfer.notes import Note
from recall_agent.memory.transfer.reader import Entry, ImportReader, is_unpacked_export

_Storable = Message | BaseRecord

# Part of the stored keys and ids of notes. A change would break tombstones.
_NOTE_PREFIX = "note"


def run_import(
    repository: RecordRepository,
    path: Path,
    report_progress: ProgressCallback,
    day_first: bool | None,
    source_user: str | None,
    skip_broken: bool,
    encoding: str | None,
) -> ImportResult:
    if is_document_file(path) or (path.is_dir() and not is_unpacked_export(path)):
        reader = DocumentReader(path, encoding, skip_broken)
        return _import_documents(repository, reader, report_progress)
    create_reader = partial(
        ImportReader, path, day_first=day_first, source_user=source_user, skip_broken=skip_broken
    )
    with _annotate_validation_errors():
        first_pass, total, future_times = create_reader(), 0, set()
        document_names = set()
        for entry in first_pass.iter_entries(partial(report_progress, "Checking")):
            total += 1
            if entry.at > repository.started_at:
                future_times.add(entry.at)
            if isinstance(entry, Document):
                document_names.add(entry.name)
            if isinstance(entry, Note):
                _convert_note(repository, entry)  # Raises if the note is not a valid fact.
        _require_entries(path, total, first_pass.skip_report)
    done = added = 0
    report = first_pass.skip_report
    initial_skip_count = report.counts.total()
    import_filter = ImportFilter(repository, report)
    backdated_times = _map_future_times(future_times, repository.started_at)
    with _annotate_storage_errors(repository, lambda: f"{done:,} of {total:,}"):
        for batch in batched(create_reader().iter_entries(), PAGE_SIZE):
            entries = _select_entries(repository, batch, import_filter)
            entries = _backdate_entries(entries, backdated_times, repository.started_at)
            added += _store_batch(repository, list(entries), report)
            done += len(batch)
            report_progress("Importing", done, total)
        reconcile_pending(repository)
        delete_old_versions(repository, document_names)
    left_out_count = report.counts.total() - initial_skip_count
    skipped = total - left_out_count - added
    return ImportResult(added=added, skipped=skipped, left_out=report.counts, broken=report.errors)


def _import_documents(
    repository: RecordRepository, reader: DocumentReader, report_progress: ProgressCallback
) -> ImportResult:
    mirror, report = DocumentMirror(repository, reader.path), reader.skip_report
    with _annotate_validation_errors():
        lengths = reader.validate_files(partial(report_progress, "Checking"))
        _require_entries(reader.path, len(lengths) or len(mirror.names_by_path), report)
    result = ImportResult(unit="document", added=0, skipped=0)
    file_count = done = 0
    total = sum(lengths.values())

    def report_passages(length: int, stage: str, passages_done: int, passage_count: int) -> None:
        report_progress("Importing", done + length * passages_done // passage_count, total)

    with _annotate_storage_errors(
        repository, lambda: f"{file_count:,} of {len(lengths):,} documents"
    ):
        for file, length in lengths.items():
            parts, name = reader.read_document(file), mirror.choose_name(file)
            on_progress = partial(report_passages, length)
            try:
                write = write_document(repository, name, parts, on_progress, format_path(file))
            except EmptyDocumentError:
                reader.add_empty_file(file)
            else:
                report.add_skip(SkipReason.DELETED_PASSAGE, write.omitted_count)
                if write.is_replacement:
                    result.replaced_documents.append(name)
                elif write.written_count:
                    result.added_documents.append(name)
                else:
                    result.skipped += 1
            file_count, done = file_count + 1, done + length
            report_progress("Importing", done, total)
        # This comes last, so that an interrupted import loses no renamed document.
        result.removed_documents = mirror.delete_stale_documents(
            reader.empty_files, result.replaced_documents
        )
    result.added = len(result.added_documents) + len(result.replaced_documents)
    result.left_out, result.broken = dict(report.counts), report.errors
    return result


@contextmanager
def _annotate_validation_errors() -> Iterator[None]:
    try:
        yield
    except MalformedEntryError as error:
        remedy = "To import the rest, pass --skip-broken."
        raise InputError(f"{error} Nothing was imported. {remedy}") from None
    except InputError as error:
        raise InputError(f"{error} Nothing was imported.") from None


def _require_entries(path: Path, total: int, report: SkipReport) -> None:
    if not total:
        causes = [f"Left out: {format_skip_counts(report.counts)}."] if report.counts else []
        causes += report.errors[:1]
        raise InputError(" ".join([f"{path} holds no messages, memories or documents.", *causes]))


@contextmanager
def _annotate_storage_errors(
    repository: RecordRepository, format_progress: Callable[[], str]
) -> Iterator[None]:
    try:
        yield
        repository.require_not_erased()  # Detect an erasure after the last write.
    except ErasedError:
        raise ErasedError(
            "The import was stopped, because this memory was erased. No imported data remains."
        ) from None
    except RecallError as error:
        progress = f"The import stopped after {format_progress()}; run it again to finish."
        raise type(error)(f"{error} {progress}") from error


def _map_future_times(future_times: set[datetime], start: datetime) -> dict[datetime, datetime]:
    """Map each time in `future_times` to one just before `start`, preserving their order.

    The user's next message then supersedes them, and the latest still supersedes the others.
    """
    ranked = enumerate(sorted(future_times, reverse=True))
    return {time: start - timedelta(microseconds=rank) for rank, time in ranked}


def _backdate_entries(
    entries: Iterable[_Storable], backdated: dict[datetime, datetime], start: datetime
) -> Iterator[_Storable]:
    for entry in entries:
        time = backdated.get(entry.at, start)
        yield entry.model_copy(update={"at": time}) if entry.at > start else entry


def _convert_note(repository: RecordRepository, note: Note) -> Fact:
    """Convert `note` to a fact with its own key, so that a later revision supersedes it."""
    fields = note.model_dump(include={"at", "tags", "expires_at", "adopted", "value_type"})
    if note.relation:
        return build_fact(repository, note.entity, note.relation, note.text, many=True, **fields)
    key = f"{_NOTE_PREFIX} {derive_id(note.id)[-12:]}"
    text = note.text if note.entity == USER else f"{note.entity}: {note.text}"
    fact = build_fact(repository, note.entity, key, note.text, text=text, **fields)
    return fact.model_copy(update={"id": derive_id(_NOTE_PREFIX, key, fact.value)})


def _select_entries(
    repository: RecordRepository, batch: Sequence[Entry], import_filter: ImportFilter
) -> Iterator[_Storable]:
    """Yield the entries of `batch` that are to be stored, with its notes converted to facts."""
    notes = [_convert_note(repository, entry) for entry in batch if isinstance(entry, Note)]
    records: list[BaseRecord] = [entry for entry in batch if isinstance(entry, BaseRecord)]
    records += _order_undated_notes(repository, notes)
    yield from import_filter.filter_messages([e for e in batch if isinstance(e, Message)])
    yield from import_filter.filter_records(records)


def _store_batch(
    repository: RecordRepository, batch: Sequence[_Storable], report: SkipReport
) -> int:
    audit_entries = [entry for entry in batch if isinstance(entry, AuditEntry)]
    items = [entry for entry in batch if isinstance(entry, StoreItem)]
    records = [
        # Reset the status, so that the fact is reconciled with the stored facts.
        entry.model_copy(update={"status": "new"}) if isinstance(entry, Fact) else entry
        for entry in batch
        if not isinstance(entry, Message | Document | AuditEntry | StoreItem)
    ]
    added = add_messages(repository, [entry for entry in batch if isinstance(entry, Message)])
    apply_exported_masks(repository, records)
    added += len(add_imported_records(repository, records))
    added += restore_document_passages(repository, [e for e in batch if isinstance(e, Document)])
    if repository.space is None:
        added += restore_store_items(repository, items)
    else:
        report.add_skip(SkipReason.STORE_ITEM, len(items))
    _drop_deleted_quotes(repository, [record for record in records if isinstance(record, Fact)])
    added += len(repository.add(audit_entries, IMPORT_REASON))
    _apply_tombstones(
        repository, [e for e in audit_entries if e.action == "forget" and not e.masked]
    )
    return added


def _order_undated_notes(repository: RecordRepository, notes: Sequence[Fact]) -> Iterator[Fact]:
    """Offset the time of each undated note, so that it supersedes those imported before it."""
    undated_keys = {note.fact_key for note in notes if note.at == UNDATED and not note.many}
    version_counts = Counter(fact.fact_key for fact in repository.find_facts_by_key(undated_keys))
    for note in notes:
        offset = timedelta(milliseconds=version_counts[note.fact_key])
        yield note.model_copy(update={"at": note.at + offset})


def _drop_deleted_quotes(repository: RecordRepository, facts: Sequence[Fact]) -> None:
    """Overwrite facts whose source message was deleted: an earlier import may have the quote."""
    orphans = [fact for fact in facts if fact.source and fact.source.forgotten]
    stored = repository.get(Fact, (fact.id for fact in orphans))
    stale_ids = {fact.id for fact in stored if fact.source_ids}
    repository.add([f for f in orphans if f.id in stale_ids], IMPORT_REASON, overwrite=True)


def _apply_tombstones(repository: RecordRepository, tombstones: Sequence[AuditEntry]) -> None:
    """Delete the records that `tombstones` name, which an earlier import may have stored."""
    deletion_times = {id: tombstone.at for tombstone in tombstones for id in tombstone.ids}
    stored = repository.get(BaseRecord, deletion_times)
    deleted = [
        r for r in stored if not isinstance(r, Bookmark) or r.written_at <= deletion_times[r.id]
    ]
    delete_records(repository, deleted, "forgotten before an export")
