"""Streams JSON or JSON Lines of any size, by decoding one record at a time with `json`.

ijson also streams, but it rejects NaN and UTF-16, and its errors have no line numbers.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from recall_agent.errors import InputError
from recall_agent.memory.records import replace_surrogates

MAX_RECORD_LENGTH = 32_000_000
# Below Python's recursion limit, which depends on the call stack and could fail the second pass.
MAX_DEPTH = 800
_CHUNK_LENGTH = 65_536
_MAX_TOKEN_LENGTH = len(r"\ud83d\ude00")

# Python and pandas write NaN for a missing value.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None)
_NON_WHITESPACE_PATTERN = re.compile(r"[^ \t\r\n]")
_SURROGATE_PATTERN = re.compile(r"\\u[dD][89a-fA-F]")
_STRUCTURE_PATTERN = re.compile(r'\\.|["\[\]{}]', re.DOTALL)
_MAX_KEPT_STRING_LENGTH = 1_000


class OversizedRecord(dict[str, Any]):
    """Replaces a value over `MAX_RECORD_LENGTH`. An object keeps its keys and short strings."""


class _LengthError(InputError):
    """The value at the cursor exceeds `MAX_RECORD_LENGTH`. The cursor has not moved."""


@dataclass
class StreamedList:
    """A list that is read lazily from the file. `items` yields each `(location, value)` once."""

    items: Iterator[tuple[str, Any]]
    is_over_limit: bool = False
    oversized_items: Sequence[OversizedRecord] = ()

    def __iter__(self) -> Iterator[Any]:
        if self.is_over_limit:
            raise InputError(format_length_error())
        return (value for _, value in self.items)


def iter_json_values(
    name: str, file: IO[bytes], second_file: IO[bytes], should_stream: Callable[[str], bool]
) -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each top-level JSON value in `file`.

    A top-level list, or a field's list whose key satisfies `should_stream`, is a `StreamedList`.
    A conversation's id may follow its messages, so a field's list is skipped at first and read
    later from `second_file`, another handle to the same file.
    """
    cursor, list_cursor = _Cursor(name, file), _Cursor(name, second_file)
    while char := cursor.peek():
        location = cursor.format_location()
        if char == "[":
            yield location, StreamedList(cursor.iter_items())
        elif char == "{":
            yield location, _read_object(cursor, list_cursor, should_stream)
        else:
            raise InputError(
                f"{location}: expected a JSON object or list. "
                "If this is a document, save it as .md or .txt."
            )


def _read_object(
    cursor: _Cursor, list_cursor: _Cursor, should_stream: Callable[[str], bool]
) -> dict[str, Any]:
    """Read the object at `cursor` one field at a time. It may be an `OversizedRecord`."""
    fields: dict[str, Any] = {}
    length = 0
    for _ in cursor.iter_members("{", "}"):
        start = cursor.offset
        cursor.expect('"')
        key = cursor.read_value()
        if key in fields:
            raise InputError(f"{cursor.format_location()}: an object has the same key twice.")
        cursor.consume(":")
        if cursor.peek() == "[" and should_stream(key):
            start = cursor.offset
            oversized = [v for _, v in cursor.iter_items() if isinstance(v, OversizedRecord)]
            is_over_limit = cursor.offset - start > MAX_RECORD_LENGTH
            fields[key] = StreamedList(list_cursor.iter_items_at(start), is_over_limit, oversized)
            continue
        try:
            value = cursor.read_value()
        except _LengthError:
            value = None
            cursor.skip_value()
        length += cursor.offset - start
        is_short = isinstance(value, str) and len(value) <= _MAX_KEPT_STRING_LENGTH
        fields[key] = value if length <= MAX_RECORD_LENGTH or is_short else []
    return fields if length <= MAX_RECORD_LENGTH else OversizedRecord(fields)


def _measure_depth(value: Any) -> int:
    depth, level = 0, [value]
    while containers := [item for item in level if isinstance(item, (dict, list))]:
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
        depth += 1
    return depth


def format_length_error() -> str:
    return f"the record exceeds the limit of {MAX_RECORD_LENGTH:,} characters."


class _Cursor:
    """An offset in a file, with a buffer that holds enough text to decode the next value."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.offset, self._line, self._name = 0, 1, name
        self._file, self._buffer, self._index = file, "", 0
        self._decoder = codecs.getincrementaldecoder(json.detect_encoding(file.read(4)))()
        file.seek(0)

    def format_location(self, line_offset: int = 0) -> str:
        line = self._line + line_offset
        return f"{self._name}, line {line}" if self._name else f"Line {line}"

    def peek(self) -> str:
        """Advance to the next non-whitespace character and return it, or "" at the end of file."""
        while not (match := _NON_WHITESPACE_PATTERN.search(self._buffer, self._index)):
            self._advance_to(len(self._buffer))
            if not self._extend_buffer():
                return ""
        self._advance_to(match.start())
        return match[0]

    def expect(self, chars: str) -> str:
        if not (char := self.peek()) or char not in chars:
            expected = " or ".join(map(repr, chars))
            cause = f"Expecting {expected}" if char else "Unexpected end of file"
            raise InputError(f"{self.format_location()}: not valid JSON ({cause}).")
        return char

    def consume(self, chars: str) -> str:
        char = self.expect(chars)
        self._advance_to(self._index + 1)
        return char

    def iter_members(self, opening: str, closing: str) -> Iterator[None]:
        """Yield once per member of a list or an object, with the cursor at that member."""
        self.consume(opening)
        char = self.consume(closing) if self.peek() == closing else ","
        while char == ",":
            self.peek()
            yield
            char = self.consume("," + closing)

    def iter_items(self) -> Iterator[tuple[str, Any]]:
        for number, _ in enumerate(self.iter_members("[", "]"), 1):
            yield f"{self.format_location()}, item {number}", self._read_item()

    def _read_item(self) -> Any:
        try:
            return self.read_value()
        except _LengthError:
            if self.peek() == "{":
                return OversizedRecord(_read_object(self, self, lambda key: False))
            self.skip_value()
            return OversizedRecord()

    def skip_value(self) -> None:
        """Advance past a string, a list or an object without decoding it."""
        self.expect('"[{')
        depth, in_string = 0, False
        while True:
            end = self._index
            for match in _STRUCTURE_PATTERN.finditer(self._buffer, self._index):
                token, end = match[0], match.end()
                if token == '"':
                    in_string = not in_string
                elif not in_string:
                    depth += 1 if token in "[{" else -1
                if not (depth or in_string):
                    self._advance_to(end)
                    return
            # The last character stays in the buffer, since it may begin an escape sequence.
            self._advance_to(max(end, len(self._buffer) - 1))
            if not self._extend_buffer():
                cause = "Unexpected end of file"
                raise InputError(f"{self.format_location()}: not valid JSON ({cause}).")

    def iter_items_at(self, offset: int) -> Iterator[tuple[str, Any]]:
        while self.offset < offset and (self._index < len(self._buffer) or self._extend_buffer()):
            self._advance_to(min(len(self._buffer), self._index + offset - self.offset))
        yield from self.iter_items()

    def read_value(self) -> Any:
        self.peek()
        try:
            value, end = self._decode()
            is_too_deep = _measure_depth(value) > MAX_DEPTH
        except RecursionError:
            is_too_deep = True
        if is_too_deep:
            limit = f"The limit is {MAX_DEPTH} levels."
            raise InputError(f"{self.format_location()}: the record is nested too deeply. {limit}")
        if _SURROGATE_PATTERN.search(self._buffer, self._index, end):
            value = json.loads(replace_surrogates(json.dumps(value, ensure_ascii=False)))
        self._advance_to(end)
        return value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._index)
            except json.JSONDecodeError as error:
                is_unterminated = error.msg.startswith("Unterminated")
                if self._extend_if_truncated(len(self._buffer) if is_unterminated else error.pos):
                    continue
                location = self.format_location(self._buffer.count("\n", self._index, error.pos))
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                raise InputError(f"{location}: not valid JSON ({cause}).") from None
            except ValueError:
                location = self.format_location()
                raise InputError(f"{location}: a number has too many digits.") from None
            if not self._extend_if_truncated(end):
                return value, end

    def _extend_if_truncated(self, end: int) -> bool:
        """Read more if decoding may have stopped at the buffer's end, even within a number."""
        if end - self._index > MAX_RECORD_LENGTH:
            raise _LengthError(f"{self.format_location()}: {format_length_error()}")
        return len(self._buffer) - end <= _MAX_TOKEN_LENGTH and self._extend_buffer()

    def _extend_buffer(self) -> bool:
        # An incomplete value is decoded again after each read, so the read size grows with it.
        data = self._file.read(max(_CHUNK_LENGTH, len(self._buffer) - self._index))
        try:
            text = self._decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            line_offset = self._buffer.count("\n", self._index)
            line_offset += error.object.count(b"\n", 0, error.start)
            problem = "this is not UTF-8 or UTF-16 text. Unpack the file, or save it as UTF-8."
            raise InputError(f"{self.format_location(line_offset)}: {problem}") from None
        if data:
            self._buffer, self._index = self._buffer[self._index :] + text, 0
        return bool(data)

    def _advance_to(self, index: int) -> None:
        self._line += self._buffer.count("\n", self._index, index)
        self.offset += index - self._index
        self._index = index
