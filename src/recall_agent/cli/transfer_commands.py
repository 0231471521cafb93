"""Commands to export and import. A command's docstring is its help."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from recall_agent.cli.maintenance_commands import run_extraction
from recall_agent.cli.options import (
    JsonOption,
    SpaceOption,
    UserOption,
    open_all_memories,
    open_user_memory,
)
from recall_agent.cli.output import print_json, print_text, show_progress
from recall_agent.client.sync import iterate_sync, run_sync
from recall_agent.errors import InputError, NotFoundError
from recall_agent.text.formatting import format_count, format_counts

if TYPE_CHECKING:
    from recall_agent.client.backup import BackupEntry
    from recall_agent.memory.transfer import ImportResult


app = typer.Typer()

SAMPLE_USER = "sample"
MAX_LISTED_DOCUMENTS = 20


@app.command()
def export(
    user: UserOption = None,
    space: SpaceOption = None,
    directory: Annotated[
        Path | None,
        Option("--all", metavar="DIRECTORY", help="Back up every user and space to a directory."),
    ] = None,
) -> None:
    """Print every record as JSON Lines, which `import` reads back."""
    if directory:
        _reject_with_backup({"--user": user, "--space": space})
        _write_backup(directory)
        return
    with open_user_memory(user, space) as memory:
        is_empty = True
        for record in iterate_sync(memory.export()):
            print_json(record)
            is_empty = False
    if is_empty:
        kind = "user" if space is None else "space"
        raise NotFoundError(f"The {kind} {memory.id!r} does not exist: nothing is stored for it.")


@app.command("import")
def import_file(
    file: Annotated[
        Path | None, Argument(help="A file, a directory of documents, or a backup.")
    ] = None,
    user: UserOption = None,
    space: SpaceOption = None,
    sample: Annotated[bool, Option("--sample", help="A made-up history, as user sample.")] = False,
    learn: Annotated[bool, Option("--learn", help="Then extract facts with the model.")] = False,
    day_first: Annotated[
        bool | None, Option("--day-first/--month-first", help="How to read 01/02/2024.")
    ] = None,
    from_user: Annotated[str | None, Option(help="Pick one of the file's user ids.")] = None,
    skip_broken: Annotated[
        bool, Option("--skip-broken", help="Leave out, and name, what cannot be read.")
    ] = False,
    encoding: Annotated[str | None, Option(help="Of documents that are not Unicode.")] = None,
    require_backup: Annotated[
        bool, Option("--all", help="Fail unless it is a backup from `export --all`.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Read an export, a backup, chats, another system's memories, or documents."""
    from recall_agent.client.backup import is_backup
    from recall_agent.memory.transfer import SAMPLE

    if sample == bool(file):
        raise InputError("Give either a file or --sample.")
    if file and (require_backup or is_backup(file)):
        _reject_with_backup(
            {"--user": user, "--space": space, "--from-user": from_user, "--learn": learn or None}
        )
        _restore_backup(file, skip_broken, json)
        return
    user_id = SAMPLE_USER if sample and user is space is None else user
    with open_user_memory(user_id, space) as memory:
        with show_progress() as on_progress:
            import_job = memory.import_file(
                file or SAMPLE,
                on_progress=on_progress,
                day_first=day_first,
                source_user=from_user,
                skip_broken=skip_broken,
                encoding=encoding,
            )
            result = run_sync(import_job)
        if not json:
            _print_import_summary(result, repr(memory.id), (file or SAMPLE).name)
        extraction = run_extraction(memory, json) if learn else None
    if json:
        print_json({**dict(result), "learned": extraction})


def _reject_with_backup(options: dict[str, object]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"A backup has every user and space, so it takes no {given[0]}.")


def _write_backup(directory: Path) -> None:
    from recall_agent import SyncMemory
    from recall_agent.client.backup import write_backup

    with open_all_memories() as memory, show_progress() as on_progress:
        entries = write_backup(SyncMemory(memory), directory, on_progress)
    print_text(f"Exported {_format_owners(entries)} to {directory}.")


def _restore_backup(directory: Path, skip_broken: bool, json: bool) -> None:
    from recall_agent import SyncMemory
    from recall_agent.client.backup import restore_backup

    with open_all_memories() as memory, show_progress() as on_progress:
        entries, result = restore_backup(
            SyncMemory(memory), directory, on_progress, skip_broken=skip_broken
        )
    if json:
        print_json({**dict(result), "restored": entries})
    else:
        _print_import_summary(result, _format_owners(entries))


def _format_owners(entries: Sequence[BackupEntry]) -> str:
    return format_counts(Counter(entry.kind for entry in reversed(entries)))


def _print_import_summary(result: ImportResult, owners: str, file_name: str = "") -> None:
    from recall_agent.memory.transfer.input_models import format_skip_counts

    skipped = f", and skipped {result.skipped:,} known or forgotten" * bool(result.skipped)
    print_text(f"Imported {format_count(result.unit, result.added)} for {owners}{skipped}.")
    is_one_file = result.added_documents == [file_name]
    for name in [] if is_one_file else result.added_documents[:MAX_LISTED_DOCUMENTS]:
        print_text(f"Added: {name}")
    if (unlisted_count := len(result.added_documents) - MAX_LISTED_DOCUMENTS) > 0:
        print_text(f"Added {unlisted_count:,} more, which --json lists.")
    for name in result.replaced_documents:
        print_text(f"Replaced: {name}")
    for name in result.removed_documents:
        print_text(f"Removed: {name}")
    if result.left_out:
        print_text(f"Left out: {format_skip_counts(result.left_out)}.")
    for problem in result.broken:
        print_text(f"Left out as broken: {problem}", style="yellow")
