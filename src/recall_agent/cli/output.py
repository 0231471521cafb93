"""Terminal output. Stored text must never be interpreted as markup or as an escape sequence."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console

from recall_agent.text.formatting import SHORT_ID_LENGTH, format_counts

if TYPE_CHECKING:
    from recall_agent.memory.records import Record

stdout_console = Console(markup=False, emoji=False, highlight=False)
stderr_console = Console(markup=False, emoji=False, highlight=False, stderr=True)

# Control characters except tab and line feed, Unicode line separators and bidirectional controls.
_UNSAFE_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_for_terminal(text: str) -> str:
    """Escape control characters, and those that the terminal's encoding cannot represent."""
    escaped = _escape_control_characters(text.replace("\r\n", "\n"))
    encoding = stdout_console.encoding
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def print_text(text: str, style: str | None = None) -> None:
    stdout_console.print(escape_for_terminal(text), style=style, soft_wrap=True)


def print_notice(text: str, style: str | None = None) -> None:
    """Print to standard error, so that `text` stays out of piped output."""
    stderr_console.print(escape_for_terminal(text), style=style, soft_wrap=True)


def print_json(value: Any) -> None:
    """Print `value` as one line of UTF-8 JSON, regardless of the locale."""
    text = json.dumps(value, ensure_ascii=False, default=lambda m: m.model_dump(mode="json"))
    sys.stdout.buffer.write(_escape_control_characters(text).encode(errors="replace") + b"\n")
    sys.stdout.buffer.flush()


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], console: Console = stdout_console
) -> None:
    """Print a table. Into a pipe or a file, each row is one unwrapped line, for tools like grep."""
    cells = [[escape_for_terminal(str(cell)) for cell in row] for row in rows]
    if not cells:
        print_notice("Nothing found.")
    elif console.is_terminal:
        from rich.table import Column, Table

        table = Table(*(Column(h, overflow="fold") for h in headers), box=None, pad_edge=False)
        for row in cells:
            table.add_row(*row)
        console.print(table)
    else:
        lines = [[cell.replace("\n", " | ") for cell in row] for row in (headers, *cells)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            console.file.write("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() + "\n")
        console.file.flush()


def print_records(records: Iterable[Record], console: Console = stdout_console) -> None:
    rows = ((r.id[:SHORT_ID_LENGTH], _format_date(r), r.kind, format_record(r)) for r in records)
    print_table(("Id", "Date", "Kind", "Text"), rows, console)


@contextmanager
def show_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a progress callback that shows one bar per stage.

    After Ctrl-C the callback raises `KeyboardInterrupt`, which stops a worker thread.
    """
    from rich.progress import Progress, TaskID

    task_ids: dict[str, TaskID] = {}
    is_terminal, is_closed = stderr_console.is_terminal, False
    progress = Progress(console=stderr_console, transient=True, disable=not is_terminal)

    def report_progress(stage: str, completed: int, total: int) -> None:
        if is_closed:
            raise KeyboardInterrupt
        if stage not in task_ids:
            task_ids[stage] = progress.add_task(stage)
        progress.update(task_ids[stage], completed=completed, total=total)

    try:
        with progress:
            yield report_progress
    except KeyboardInterrupt:
        print_notice("Stopped. What was done is kept; run the command again to finish.")
        raise
    finally:
        is_closed = True


def _escape_control_characters(text: str) -> str:
    return _UNSAFE_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def format_record(record: Record) -> str:
    match record.kind:
        case "fact":
            until = f" (until {record.ends_at:%Y-%m-%d})" if record.ends_at else ""
            return record.text + until + " (said again)" * (record.status == "repeat")
        case "message":
            return f"{record.name or record.role}: {record.text}"
        case "episode":
            outcome = {True: "Worked: ", False: "Failed: ", None: ""}[record.success]
            return outcome + record.task + (f"\nLesson: {record.lesson}" if record.lesson else "")
        case "bookmark":
            return f"Thread {record.thread}: {record.summary or record.request}"
        case "document":
            return f"{record.name}: {record.text}"
        case "rejection":
            return f"{record.claim}\n{record.reason}"
        case "audit":
            record_count = format_counts({"record": len(record.ids)})
            return f"{record.action} {record_count}, by {record.actor}: {record.reason}"
    return record.search_text()  # A kind that a fork has registered.


def _format_date(record: Record) -> str:
    from recall_agent.memory.records import is_dated

    return f"{record.at:%Y-%m-%d}" if is_dated(record.at) else "undated"
