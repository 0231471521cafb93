"""Reads the documents of a file or a directory, and keeps the stored ones in step with it."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

from recall_agent.errors import InputError
from recall_agent.memory.documents import MAX_DOCUMENT_LENGTH
from recall_agent.memory.records import Document, replace_surrogates
from recall_agent.memory.records.passages import derive_path_key
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.transfer.document_formats import (
    CONVERTERS,
    MAX_FILE_BYTES,
    SourceFile,
    convert_file,
)
from recall_agent.memory.transfer.input_models import SkipReason, SkipReport
from recall_agent.memory.transfer.unsupported import UNSUPPORTED_DOCUMENTS
from recall_agent.text.segmentation import DocumentPart

_MAX_NAME_LENGTH = 500
# Up to this many characters are kept from validation, so that a file is converted only once.
_MAX_CACHED_LENGTH = 3 * MAX_DOCUMENT_LENGTH
_JSON_START_PATTERN = re.compile(r'[\s\[]*\{\s*"')
# Word keeps a lock file with this prefix beside an open document.
_HIDDEN_PREFIXES = (".", "~$")


def is_document_file(path: Path) -> bool:
    """Return whether `path` is a document. A `.txt` file of JSON is a chat log."""
    if path.suffix.lower() == ".txt" and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            head = file.read(1024)
            return not _JSON_START_PATTERN.match(head.decode(json.detect_encoding(head), "replace"))
    return path.suffix.lower() in CONVERTERS and path.is_file()


def format_path(path: Path) -> str:
    """Return `path` as `Document.source_path` has it."""
    return str(replace_surrogates(str(path)))


class DocumentReader:
    """Reads one document at a time. `encoding` is the fallback for non-Unicode files."""

    def __init__(self, path: Path, encoding: str | None, skip_broken: bool) -> None:
        self.path = Path(os.path.abspath(path))  # noqa: PTH100, a symlink keeps its own name
        self.skip_report, self._encoding = SkipReport(skip_broken), encoding
        self.empty_files: set[Path] = set()
        self._cache: dict[Path, list[DocumentPart]] = {}

    def validate_files(self, on_progress: Callable[[int, int], None]) -> dict[Path, int]:
        """Read every file, and return the length of each valid, non-empty document."""
        try:
            files = list(self._iter_files(self.path)) if self.path.is_dir() else [self.path]
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        lengths, total_length = {}, 0
        on_progress(0, len(files))
        for file_count, file in enumerate(files, 1):
            with self.skip_report.skip_malformed() if len(files) > 1 else nullcontext():
                parts = self.read_document(file)
                if length := sum(len(part.text.strip()) for part in parts):
                    self.skip_report.add_skip(SkipReason.BLANK_PAGE, sum(not p.text for p in parts))
                    lengths[file], total_length = length, total_length + length
                    if total_length <= _MAX_CACHED_LENGTH:
                        self._cache[file] = parts
                else:
                    self.add_empty_file(file)
            on_progress(file_count, len(files))
        return lengths

    def add_empty_file(self, file: Path) -> None:
        self.empty_files.add(file)
        self.skip_report.add_skip(SkipReason.EMPTY)

    def read_document(self, file: Path) -> list[DocumentPart]:
        if file in self._cache:
            return self._cache.pop(file)
        name = file.relative_to(self.path.parent).as_posix()
        if len(name) > _MAX_NAME_LENGTH:
            raise InputError(f"The name {name} exceeds the limit of {_MAX_NAME_LENGTH} characters.")
        try:
            with file.open("rb") as stream:
                data = stream.read(min(file.stat().st_size, MAX_FILE_BYTES) + 1)
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}.") from None
        return convert_file(SourceFile(name, data, self._encoding), file.suffix.lower())

    def _iter_files(self, directory: Path) -> Iterator[Path]:
        for path in sorted(directory.iterdir()):
            # A symlink could point to a file that the user did not intend to import.
            if path.name.startswith(_HIDDEN_PREFIXES) or path.is_symlink():
                self.skip_report.add_skip(SkipReason.HIDDEN_FILE)
            elif path.is_dir():
                yield from self._iter_files(path)
            elif is_document_file(path):
                yield path
            elif format_name := UNSUPPORTED_DOCUMENTS.get(path.suffix.lower()):
                self.skip_report.counts[f"{format_name} files, which are not supported"] += 1
            else:
                self.skip_report.add_skip(SkipReason.OTHER_FILE)


class DocumentMirror:
    """The stored documents that were read from the file or directory `root`."""

    def __init__(self, repository: RecordRepository, root: Path) -> None:
        self._repository, self._root = repository, root
        passages = repository.find_documents_by_path(derive_path_key(format_path(root)))
        self.names_by_path = {str(passage.source_path): passage.name for passage in passages}
        self._chosen_names: set[str] = set()
        # The names taken over from a document that has no file, or had one at another path.
        self._adopted_names: set[str] = set()

    def choose_name(self, file: Path) -> str:
        """Return the stored name of `file`, or else its path from the parent of `root`.

        If another file that still exists has that name, add parent directories until it is free.
        """
        candidates = (
            self._repository.sanitize_text(file.relative_to(parent).as_posix())[-_MAX_NAME_LENGTH:]
            for parent in self._root.parents
        )
        name = self.names_by_path.get(format_path(file)) or next(
            (name for name in candidates if self._is_free(name, file)),
            self._repository.sanitize_text(file.as_posix())[-_MAX_NAME_LENGTH:],
        )
        self._chosen_names.add(name)
        return name

    def _is_free(self, name: str, file: Path) -> bool:
        paths = {passage.source_path for passage in self._repository.find_document_passages(name)}
        for path in paths:
            with suppress(OSError):
                if path and not file.samefile(path):
                    return False
        if paths:
            self._adopted_names.add(name)
        return True

    def delete_stale_documents(
        self, empty_files: Collection[Path], changed_names: Collection[str]
    ) -> list[str]:
        """Delete the documents whose file is gone or in `empty_files`, and return their names."""
        # An equal document shows that this directory was moved, or was imported with no record of
        # its path: by an earlier release, or before a restore from an export.
        if self._root.is_dir() and self._adopted_names.difference(changed_names):
            self.names_by_path |= self._find_orphans()
        empty_paths = set(map(format_path, empty_files))
        names = sorted(
            name
            for path, name in self.names_by_path.items()
            if path in empty_paths or not (name in self._chosen_names or Path(path).is_file())
        )
        for name in names:
            passages = self._repository.find_document_passages(name)
            self._repository.delete(passages, "its file was removed or emptied")
        return names

    def _find_orphans(self) -> dict[str, str]:
        """Return the documents that are named as in `root` and have no file, by expected path."""
        sources = {(p.name, p.source_path) for p in self._repository.scan(Document)}
        return {
            format_path(self._root.parent / name): name
            for name, path in sources
            if name.startswith(f"{self._root.name}/") and Path(name).suffix.lower() in CONVERTERS
            if not (path and Path(path).exists())
        }
