"""Finds the records in a file, and dispatches each to the parser for its format."""

import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice, repeat
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile, ZipFile

from pydantic import ValidationError

from recall_agent.errors import InputError
from recall_agent.memory.records import Fact, Passage, Record, parse_record, validate_format
from recall_agent.memory.records.passages import PROCESSED
from recall_agent.memory.redaction import redact
from recall_agent.memory.repository import HEADER_ID
from recall_agent.memory.transfer.apps import find_chat_parser
from recall_agent.memory.transfer.chat_log import (
    ImportedMessage,
    MessageAssembler,
    has_message_keys,
    is_message,
    parse_header,
    parse_row,
)
from recall_agent.memory.transfer.export_format import (
    EXPORT_ONLY_TYPES,
    DelimiterValidator,
    ExportedRecord,
    ExportEnd,
    ExportStart,
    StoreItem,
)
from recall_agent.memory.transfer.input_models import (
    ConversationHeader,
    SkipReason,
    SkipReport,
    normalize_field_name,
    normalize_field_names,
)
from recall_agent.memory.transfer.json_stream import (
    OversizedRecord,
    StreamedList,
    format_length_error,
    iter_json_values,
)
from recall_agent.memory.transfer.notes import Note, NoteParser, is_memory
from recall_agent.memory.transfer.unsupported import (
    reject_unsupported_entry,
    reject_unsupported_file,
)

Entry = ImportedMessage | Note | Record | StoreItem
_Results = Iterator[Entry | SkipReason]
_ByteProgress = Callable[[int, int], None]
_ListFields = dict[str, list[Any] | StreamedList]

_LIST_KEYS = ("messages", "conversation", "conversations", "results", "memories")
_MAX_LIST_DEPTH = 8
_MAX_LISTED_OWNERS = 10
_MAX_NAME_LENGTH = 80

# Far above any count that is stored, and far below Qdrant's integer limit.
_MAX_NUMBER = 2**31

_CONVERSATIONS_FILE_PATTERN = re.compile(r"(?:^|/)conversations(?:-\d+)?\.json$")
_MEMORIES_FILE_NAME = "memories.json"
_ZIP_ENCRYPTED_FLAG = 0x1
_ARCHIVE_ERRORS = (
    BadZipFile,
    EOFError,
    NotImplementedError,
    UnicodeError,
    lzma.LZMAError,
    zlib.error,
)


class ImportReader:
    """One pass over a file. It can raise `InputError` at any point, so finish before storing."""

    def __init__(
        self,
        path: Path,
        *,
        day_first: bool | None = None,
        source_user: str | None = None,
        skip_broken: bool = False,
    ) -> None:
        self.skip_report = SkipReport(skip_broken)
        self._path, self._day_first, self._source_user = path, day_first, source_user
        self._assembler, self._note_parser = MessageAssembler(), NoteParser(day_first)
        self._delimiters = DelimiterValidator()

    def iter_entries(self, on_progress: _ByteProgress | None = None) -> Iterator[Entry]:
        """Yield the entries of one user. Call `on_progress` with the bytes read and the total."""
        owners: dict[tuple[str, ...], bool] = {}
        for entry in self._read_files(on_progress):
            owner = entry.owner if isinstance(entry, ImportedMessage | Note) else ()
            if isinstance(entry, SkipReason):
                self.skip_report.add_skip(entry)
            elif not owner or owners.setdefault(owner, self._is_selected_owner(owner)):
                yield entry
            else:
                self.skip_report.add_skip(SkipReason.OTHER_USER)
        self._delimiters.validate_closed()
        self._validate_owners(owners)

    def _is_selected_owner(self, owner: tuple[str, ...]) -> bool:
        return self._source_user in (None, *owner, "/".join(owner))

    def _validate_owners(self, owners: dict[tuple[str, ...], bool]) -> None:
        listed = [repr("/".join(o)[:_MAX_NAME_LENGTH]) for o in islice(owners, _MAX_LISTED_OWNERS)]
        names = ", ".join(listed + ["..."] * (len(owners) > len(listed))) or "none"
        if self._source_user is None and len(owners) > 1:
            raise InputError(
                f"The file has {len(owners)} users: {names}. Select one with --from-user."
            )
        if self._source_user is not None and not any(owners.values()):
            raise InputError(f"The file has no user {self._source_user!r}. Its users: {names}.")

    def _read_files(self, on_progress: _ByteProgress | None) -> _Results:
        with open_input_files(self._path) as (inputs, other_file_count):
            yield from repeat(SkipReason.OTHER_FILE, other_file_count)
            bytes_read, total_bytes = 0, sum(input_file.size for input_file in inputs)
            for input_file in inputs:
                with input_file.open() as file, input_file.open() as second_file:
                    values = iter_json_values(input_file.name, file, second_file, _should_stream)
                    for result in self._parse_top_level(values):
                        yield result
                        if on_progress:
                            on_progress(bytes_read + file.tell(), total_bytes)
                bytes_read += input_file.size

    def _parse_top_level(self, values: Iterable[tuple[str, Any]]) -> _Results:
        conversation = ConversationHeader()
        for location, value in values:
            if isinstance(value, StreamedList):
                yield from self._parse_top_level(value.items)
            elif is_exported_record(value) and not isinstance(value, OversizedRecord):
                with _locate_errors(location):
                    record = parse_exported_record(value)
                    self._delimiters.add_record(record)
                if not isinstance(record, ExportStart | ExportEnd):
                    yield record
            else:
                yield from self._parse_value(value, location, conversation, depth=0)

    def _parse_value(
        self, value: Any, location: str, parent: ConversationHeader, depth: int
    ) -> _Results:
        fields = normalize_field_names(value) if isinstance(value, dict) else {}
        if isinstance(value, OversizedRecord) or _has_oversized_list(fields):
            skip = nullcontext() if _is_row(fields) else self.skip_report.skip_malformed()
            with skip, _locate_errors(location + _format_title(fields)):
                raise InputError(format_length_error())
            return
        if not is_message(fields):
            reject_unsupported_entry(fields)
        if _is_row(fields):
            with _locate_errors(location):
                yield from self._assembler.add_row(parse_row(fields, self._day_first), parent)
            return
        location += _format_title(fields)
        lists: _ListFields = {"": value} if isinstance(value, list) else _find_list_fields(fields)
        if lists:
            results = self._parse_lists(lists, fields, location, parent, depth)
        else:
            results = self._parse_chat_or_memory(fields, location)
        if any(isinstance(v, StreamedList) and v.is_over_limit for v in lists.values()):
            yield from results  # Too large to buffer, so it cannot be skipped atomically.
            return
        with self.skip_report.skip_malformed():
            yield from list(results) if self.skip_report.skip_broken else results

    def _parse_lists(
        self,
        lists: _ListFields,
        fields: dict[str, Any],
        location: str,
        parent: ConversationHeader,
        depth: int,
    ) -> _Results:
        siblings = {key: value for key, value in fields.items() if key not in lists}
        with _locate_errors(location):
            if depth > _MAX_LIST_DEPTH:
                raise InputError(f"lists are nested too deeply. The limit is {_MAX_LIST_DEPTH}.")
            conversation = parse_header(siblings, self._day_first)
        conversation.owner = conversation.owner or parent.owner
        if isinstance(relations := siblings.get("relations"), list):
            yield from (SkipReason.GRAPH for _ in relations)
        for items in lists.values():
            for item_location, item in _iter_located_items(items, location):
                yield from self._parse_value(item, item_location, conversation, depth + 1)

    def _parse_chat_or_memory(self, fields: dict[str, Any], location: str) -> _Results:
        with _locate_errors(location):
            if parse_chat := find_chat_parser(fields):
                chat, rows = parse_chat(fields, self._day_first)
                for row in rows:
                    if isinstance(row, SkipReason):
                        yield row
                    else:
                        yield from self._assembler.add_row(row, chat)
            elif is_memory(fields):
                yield from self._note_parser.parse(fields)
            else:
                kinds = "a conversation, a memory or an export's record"
                raise InputError(f"expected a message with role and content, {kinds}.")


def _should_stream(key: str) -> bool:
    return normalize_field_name(key) in (*_LIST_KEYS, "items")


def _find_list_fields(fields: dict[str, Any]) -> _ListFields:
    """Return the lists of messages, conversations or memories in a wrapper object, by key."""
    if find_chat_parser(fields) or is_memory(fields):
        return {}
    # LangGraph's client returns a store's `items`. With sibling fields, the key is ambiguous.
    keys = (*_LIST_KEYS, "chatmessages", *(["items"] if len(fields) == 1 else []))
    return {k: v for k, v in fields.items() if k in keys and isinstance(v, list | StreamedList)}


def _iter_located_items(
    items: list[Any] | StreamedList, location: str
) -> Iterable[tuple[str, Any]]:
    if isinstance(items, StreamedList):
        return items.items
    return ((f"{location}, item {number}", item) for number, item in enumerate(items, 1))


def _is_row(fields: dict[str, Any]) -> bool:
    """Return whether `fields` is a message, even an invalid one.

    An invalid message must not be skipped on its own, because later rows depend on it.
    """
    if is_message(fields):
        return True
    is_other = is_memory(fields) or find_chat_parser(fields) or _find_list_fields(fields)
    return has_message_keys(fields) and not is_other


def _has_oversized_list(fields: dict[str, Any]) -> bool:
    """Return whether a list in `fields` is over the limit, and cannot be read item by item."""
    lists = [v for v in fields.values() if isinstance(v, StreamedList) and v.is_over_limit]
    items = (normalize_field_names(item) for v in lists for item in v.oversized_items)
    return bool(lists) and (not _find_list_fields(fields) or any(map(_is_row, items)))


def _format_title(fields: dict[str, Any]) -> str:
    titles = (fields.get(key) for key in ("title", "name", "conversationid", "id", "uuid"))
    title = next((title for title in titles if title and isinstance(title, str)), None)
    return f" ({title[:_MAX_NAME_LENGTH]!r})" if title else ""


@contextmanager
def _locate_errors(location: str) -> Iterator[None]:
    """Prefix an error with `location`. Omit input values and redact, to expose no secret."""
    try:
        yield
    except ValidationError as error:
        first_error = error.errors()[0]
        message = first_error["msg"].removeprefix("Value error, ").rstrip(".")
        cause = f"{'.'.join(map(str, first_error['loc'])) or 'record'}: {message}."
        raise InputError(redact(f"{location}: {cause}")[:500]) from None
    except InputError as error:
        raise InputError(redact(f"{location}: {error}")) from None


def is_exported_record(value: Any) -> bool:
    """Return whether `value` is an exported record.

    A value with `content` never is: it is a message, whose other fields are untrusted.
    """
    return isinstance(value, dict) and {"kind", "format"} <= value.keys() and "content" not in value


def parse_exported_record(data: dict[str, Any]) -> ExportedRecord | SkipReason:
    validate_format(data)
    model = next((model for model in EXPORT_ONLY_TYPES if model.get_kind() == data["kind"]), None)
    record = model.model_validate(data) if model else parse_record(data)
    if unknown := data.keys() - type(record).model_fields.keys():
        raise InputError(f"a record of an export has no field {min(unknown)[:80]!r}.")
    if record.id == HEADER_ID:
        raise InputError("its id is reserved.")
    if _find_max_magnitude(record.model_dump()) > _MAX_NUMBER:
        raise InputError(f"a number exceeds the maximum magnitude of {_MAX_NUMBER:,}.")
    if isinstance(record, Fact) and record.is_untrusted and record.type == "instruction":
        return SkipReason.INSTRUCTION
    if isinstance(record, Passage) and (record.is_untrusted or record.role != "user"):
        # Mark it as processed: facts are extracted only from the user's own text.
        return record.model_copy(update={"status": PROCESSED})
    return record


def _find_max_magnitude(value: Any) -> float:
    if isinstance(value, dict):
        return max(map(_find_max_magnitude, value.values()), default=0)
    return abs(value) if isinstance(value, int | float) else 0


class InputFile(NamedTuple):
    """A file to read. `name` is empty unless the file is one of an export's."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]


@contextmanager
def open_input_files(path: Path) -> Iterator[tuple[list[InputFile], int]]:
    """Yield the files to read in `path`, and the number of other members if it is an export."""
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is not a file.")
    try:
        if path.is_dir():
            files = [file for file in path.iterdir() if file.is_file()]
            yield _select_export_files([_build_input_file(file, file.name) for file in files])
            return
        with path.open("rb") as file:
            head = file.read(16)
            reject_unsupported_file(path, head)
            if head.startswith(b"PK"):
                with ZipFile(file) as archive:
                    yield _select_export_files(_list_archive_files(archive))
            else:
                yield [_build_input_file(path, "")], 0
    except _ARCHIVE_ERRORS as error:
        raise InputError(f"Cannot unpack {path} ({error}). Download it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def is_unpacked_export(path: Path) -> bool:
    """Return whether `path` is the directory of an unpacked ChatGPT or Claude export."""
    return any(_CONVERSATIONS_FILE_PATTERN.search(f.name) for f in path.glob("conversations*.json"))


def _build_input_file(path: Path, name: str) -> InputFile:
    return InputFile(name, path.stat().st_size, lambda: path.open("rb"))


def _list_archive_files(archive: ZipFile) -> list[InputFile]:
    members = [member for member in archive.infolist() if not member.filename.endswith("/")]
    if any(member.flag_bits & _ZIP_ENCRYPTED_FLAG for member in members):
        raise InputError("The archive is encrypted. Unpack it, and import the directory.")
    return [InputFile(m.filename, m.file_size, partial(archive.open, m)) for m in members]


def _select_export_files(files: list[InputFile]) -> tuple[list[InputFile], int]:
    """Return the conversation files and the memories beside them, and the count of the others."""
    conversations = [file for file in files if _CONVERSATIONS_FILE_PATTERN.search(file.name)]
    if not conversations:
        raise InputError("The archive has no conversations.json. Unpack it, and import one file.")
    memory_paths = {PurePosixPath(f.name).with_name(_MEMORIES_FILE_NAME) for f in conversations}
    selected = conversations + [f for f in files if PurePosixPath(f.name) in memory_paths]
    return sorted(selected, key=lambda file: file.name), len(files) - len(selected)
