"""Stores documents as passages, each with its heading path, and replaces their old versions."""

import re
import uuid
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import accumulate, batched, count, groupby
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field

from recall_agent.errors import InputError, NotFoundError
from recall_agent.memory.records import (
    MAX_TEXT_LENGTH,
    Document,
    ShortText,
    derive_id,
    get_current_time,
)
from recall_agent.memory.records.audit import (
    DOCUMENT_DELETION_REASON,
    list_content_variants,
    list_document_variants,
)
from recall_agent.memory.records.base import ProgressCallback
from recall_agent.memory.repository import WRITE_BATCH_SIZE, RecordRepository
from recall_agent.text.chunking import (
    MAX_SEGMENTS_PER_PASSAGE,
    Segment,
    group_segments,
    iter_passage_ends,
    join_segments,
    split_as_format_2,
)
from recall_agent.text.segmentation import DocumentPart, segment_part

MAX_DOCUMENT_LENGTH = 10_000_000
MAX_WRITE_ATTEMPTS = 3
# One batch is stored while the next is embedded.
CONCURRENT_BATCHES = 2
TOMBSTONE_LOOKUP_BATCH_SIZE = 8_192

_ADD_REASON = "added as a document"
_NEW_VERSION_REASON = "its document has a new version"
_NIL_ID = str(uuid.NIL)


class DocumentInfo(BaseModel):
    """The name, creation time and passage count of one version of a document."""

    name: str
    at: datetime
    passages: int


class DocumentWrite(NamedTuple):
    written_count: int
    """The number of passages of the new version, or 0 if the text is unchanged."""
    omitted_count: int
    """The number of passages that a tombstone excluded, wholly or in part."""
    is_replacement: bool


class EmptyDocumentError(InputError):
    """A document has no text, except for comments."""


def add_document(
    repository: RecordRepository,
    name: ShortText,
    text: Annotated[str, Field(max_length=MAX_DOCUMENT_LENGTH)],
    on_progress: ProgressCallback | None = None,
) -> int:
    """Store a document, even one that `delete_document` deleted. Return the passages written."""
    part = DocumentPart(text, "mdx" if name.lower().endswith(".mdx") else "markdown")
    return write_document(repository, name, [part], on_progress).written_count


def write_document(
    repository: RecordRepository,
    name: str,
    parts: Sequence[DocumentPart],
    on_progress: ProgressCallback | None,
    source_path: str | None = None,
) -> DocumentWrite:
    """Store `parts` as a new version of the document `name`, then delete the older versions.

    Only new passages are embedded, and deleted text is omitted. The text that `delete_document`
    deleted is omitted only in an import, which has a `source_path`.
    """
    if not (name := repository.sanitize_text(name)).strip():
        raise InputError("A document's name must not be blank.")
    stored = repository.find_document_passages(name)
    allow_restore, is_replacement = source_path is None, bool(stored)
    candidates, shortened_count = _build_passages(repository, name, parts, stored, allow_restore)
    for attempt in range(MAX_WRITE_ATTEMPTS):
        passages = _build_version(repository, candidates, stored, source_path, allow_restore)
        omitted_count = shortened_count + len(candidates) - len(passages)
        if not attempt and _is_same_version(stored, passages):
            moved = [p for p in stored if source_path and p.source_path != source_path]
            update = {"source_path": source_path}
            repository.update([(p, p.model_copy(update=update)) for p in moved], None)
            return DocumentWrite(0, omitted_count, is_replacement=False)
        if passages:
            _store_version(repository, passages, stored, on_progress)
        else:
            repository.delete(stored, _NEW_VERSION_REASON)
        delete_old_versions(repository, [name])
        # Versions share the ids of equal passages, so this write can have taken one from a
        # concurrent, newer version, or lost one to it. A version with a gap is written again.
        stored = repository.find_document_passages(name)
        newest = [passage for passage in stored if passage.at == stored[-1].at]
        if not (newest and newest[-1].is_last) or len(newest) > newest[-1].position:
            break
    return DocumentWrite(len(passages), omitted_count, is_replacement)


def _build_passages(
    repository: RecordRepository,
    name: str,
    parts: Sequence[DocumentPart],
    stored: Sequence[Document],
    allow_restore: bool,
) -> tuple[list[Document], int]:
    """Split `parts` into passages with no id. Also return how many of them lost deleted text."""
    sanitize, at = repository.sanitize_text, get_current_time()
    stored_texts = {passage.text for passage in stored}
    all_stored_text = "\n".join(stored_texts)
    has_tombstones = repository.count_tombstones() > 0
    passages, shortened_count = [], 0
    for part in parts:
        source = "\n".join(sanitize(part.text).removeprefix("\ufeff").splitlines())
        segments = segment_part(part._replace(text=source))
        groups = list(group_segments(segments))
        new = {s for group in groups if join_segments(group) not in stored_texts for s in group}
        deleted: set[Segment] = set()
        if new and has_tombstones:
            for run in _find_deleted_runs(repository, name, source, segments, new, allow_restore):
                # Text that is still stored was restored, or only a repetition of it was deleted.
                if not all(segment.text.strip() in all_stored_text for segment in run):
                    deleted.update(new.intersection(run))
        for group in groups:
            shortened_count += not deleted.isdisjoint(group)
            for is_deleted, rest in groupby(group, deleted.__contains__):
                if not is_deleted:
                    text = sanitize(join_segments(list(rest)))[:MAX_TEXT_LENGTH]
                    fields = {"section": sanitize(group[0].section), "page": part.page}
                    passages.append(Document(id=_NIL_ID, at=at, name=name, text=text, **fields))
    if not (passages or shortened_count):
        raise EmptyDocumentError(f"The document {name!r} needs some text outside comments.")
    return passages, shortened_count


def _find_deleted_runs(
    repository: RecordRepository,
    name: str,
    source: str,
    segments: Sequence[Segment],
    new: Set[Segment],
    allow_restore: bool,
) -> Iterator[Sequence[Segment]]:
    """Yield the runs of `segments` that have the text of a deleted passage, and are partly `new`.

    A tombstone has only a hash of a whole passage, and an edit moves the boundaries between
    passages. So every run that can have been a passage is looked up.
    """

    def find_deleted_texts(texts: Iterable[str]) -> set[str]:
        variant_count = 1 if allow_restore else 2
        by_content = {c: t for t in texts for c in list_document_variants(name, t)[:variant_count]}
        tombstones = repository.find_tombstones_by_content(by_content)
        # A deleted message, such as a question, does not delete the same sentence in a document.
        return {by_content[c] for c, found in tombstones.items() for e in found if not e.message_id}

    runs = (
        segments[start:end]
        for start in range(len(segments))
        if not new.isdisjoint(segments[start : start + MAX_SEGMENTS_PER_PASSAGE])
        for end, _ in iter_passage_ends(segments, start)
    )
    for batch in batched(runs, TOMBSTONE_LOOKUP_BATCH_SIZE):
        texts = [join_segments(run) for run in batch]
        deleted_texts = find_deleted_texts(texts)
        yield from (run for run, text in zip(batch, texts, strict=True) if text in deleted_texts)
    starts, ends = [s.start for s in segments], [s.end for s in segments]
    for text in find_deleted_texts(split_as_format_2(source)):
        for match in re.finditer(r"\s+".join(map(re.escape, text.split())), source):
            yield segments[bisect_right(ends, match.start()) : bisect_left(starts, match.end())]


def _build_version(
    repository: RecordRepository,
    candidates: Sequence[Document],
    stored: Sequence[Document],
    source_path: str | None,
    allow_restore: bool,
) -> list[Document]:
    """Assign an id and a position to each of `candidates` that is stored or was not deleted."""
    stored_ids = defaultdict(list)
    for passage in reversed(stored):
        stored_ids[passage.section, passage.text].append(passage.id)
    variants = [list_content_variants(candidate) for candidate in candidates]
    tombstones = repository.find_tombstones_by_content(c for pair in variants for c in pair)
    used_ids = {id for entries in tombstones.values() for entry in entries for id in entry.ids}
    used_ids.update(passage.id for passage in stored)
    occurrences: dict[tuple[str, str], Iterator[int]] = defaultdict(count)
    kept = []
    for candidate, (anywhere, in_document) in zip(candidates, variants, strict=True):
        key = candidate.section, candidate.text
        if stored_ids[key]:
            kept.append((stored_ids[key].pop(), candidate))
        elif anywhere not in tombstones and (allow_restore or in_document not in tombstones):
            ids = (derive_id("document", candidate.name, *key, n) for n in occurrences[key])
            kept.append((next(id for id in ids if id not in used_ids), candidate))
    shared = {"at": get_current_time(), "source_path": source_path}
    return [
        passage.model_copy(
            update={"id": id, "position": index, "is_last": index == len(kept) - 1, **shared}
        )
        for index, (id, passage) in enumerate(kept)
    ]


def _is_same_version(stored: Sequence[Document], passages: Sequence[Document]) -> bool:
    is_one_version = len({passage.at for passage in stored}) <= 1
    return is_one_version and [(p.id, p.page) for p in passages] == [(p.id, p.page) for p in stored]


def _store_version(
    repository: RecordRepository,
    passages: Sequence[Document],
    stored: Sequence[Document],
    on_progress: ProgressCallback | None,
) -> None:
    """Embed the new `passages`, and patch the stored ones. The last passage is written last."""
    stored_by_id = {passage.id: passage for passage in stored}
    new = [passage for passage in passages if passage.id not in stored_by_id]
    kept = [(stored_by_id[p.id], p) for p in passages if p.id in stored_by_id]
    batches = list(batched(new, WRITE_BATCH_SIZE))
    last_batch = batches.pop() if batches and batches[-1][-1].is_last else ()

    def add_batch(batch: Sequence[Document]) -> int:
        repository.add(batch, _ADD_REASON, overwrite=True)
        return len(batch)

    report_progress = on_progress or (lambda stage, done, total: None)
    with ThreadPoolExecutor(CONCURRENT_BATCHES, "document") as executor:
        for done in accumulate(executor.map(add_batch, batches, buffersize=CONCURRENT_BATCHES)):
            report_progress("Embedding", done, len(passages))
    repository.update(kept, _NEW_VERSION_REASON)
    add_batch(last_batch)
    report_progress("Embedding", len(passages), len(passages))


def restore_document_passages(repository: RecordRepository, passages: Sequence[Document]) -> int:
    """Store those exported `passages` that are newer than the stored ones. Return their count."""
    stored_at = {p.id: p.at for p in repository.get(Document, (p.id for p in passages))}
    newer = [p for p in passages if p.id not in stored_at or p.at > stored_at[p.id]]
    return len(repository.add(newer, "imported", overwrite=True))


def delete_old_versions(repository: RecordRepository, names: Iterable[str]) -> None:
    """Delete the versions of each document that are older than its latest complete version.

    An incomplete version replaces nothing, so a crash or a race cannot lose both versions.
    """
    for name in names:
        passages = repository.find_document_passages(name)
        if complete_times := [passage.at for passage in passages if passage.is_last]:
            older = [passage for passage in passages if passage.at < complete_times[-1]]
            repository.delete(older, _NEW_VERSION_REASON)


def list_documents(repository: RecordRepository) -> list[DocumentInfo]:
    counts = Counter((passage.name, passage.at) for passage in repository.scan(Document))
    return [DocumentInfo(name=name, at=at, passages=n) for (name, at), n in sorted(counts.items())]


def delete_document(
    repository: RecordRepository, name: ShortText, dry_run: bool = False
) -> list[Document]:
    name = repository.sanitize_text(name)
    passages = repository.find_document_passages(name)
    if not passages:
        raise NotFoundError(f"No document has the name {name!r}.")
    if not dry_run:
        repository.delete_with_tombstones(passages, DOCUMENT_DELETION_REASON)
    return passages
