"""Commands to delete, extract, consolidate and re-embed."""

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from recall_agent.cli.options import (
    DryRunOption,
    JsonOption,
    SpaceOption,
    UserOption,
    YesOption,
    open_all_memories,
    open_user_memory,
    require_confirmation,
    skip_corrupt_memory,
)
from recall_agent.cli.output import (
    print_json,
    print_notice,
    print_records,
    print_table,
    print_text,
    show_progress,
    stderr_console,
)
from recall_agent.client.short_ids import resolve_record_id
from recall_agent.client.sync import run_sync
from recall_agent.errors import InputError
from recall_agent.text.formatting import RECORD_ID_PATTERN, SHORT_ID_LENGTH, format_counts

if TYPE_CHECKING:
    from recall_agent import UserMemory
    from recall_agent.memory.extraction.acceptance import ExtractionResult


app = typer.Typer()


@app.command()
def forget(
    what: Annotated[str | None, Argument(help="An id, or a description.")] = None,
    user: UserOption = None,
    space: SpaceOption = None,
    about: Annotated[str | None, Option(help="A description, even if it looks like an id.")] = None,
    type: Annotated[str | None, Option(help="Every fact of this type.")] = None,
    entity: Annotated[str | None, Option(help="All about this entity.")] = None,
    thread: Annotated[str | None, Option(help="All from this thread.")] = None,
    document: Annotated[str | None, Option(help="The document of this name.")] = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
) -> None:
    """Forget something, and all records derived from it."""
    if document is not None and any((what, about, type, entity, thread)):
        raise InputError("Give --document alone.")
    if what and about is None and not RECORD_ID_PATTERN.fullmatch(what):
        what, about = None, what
    with open_user_memory(user, space) as memory:
        id = what and run_sync(resolve_record_id(memory, what))
        delete = partial(memory.forget, id, about=about, type=type, entity=entity, thread=thread)
        if document is not None:
            delete = partial(memory.forget_document, document)
        result = run_sync(delete(dry_run=True))
        if (result.records or result.masked) and not dry_run:
            if result.broad and not yes:
                print_records(result.records, console=stderr_console)
                require_confirmation(f"Forget {format_counts(result.counts)}?")
            result = run_sync(delete())
    if json:
        print_json(result)
    else:
        print_records(result.records)
        print_text(f"{'Would forget' if dry_run else 'Forgot'} {format_counts(result.counts)}.")
        if result.masked:
            counts = format_counts(Counter(record.kind for record in result.masked))
            print_text(f"{'Would mask' if dry_run else 'Masked'} its value in {counts}.")
        if result.remaining:
            print_text("These have the same words, and stay unless you forget them too:")
            print_records(result.remaining)


@app.command()
def erase(
    user: UserOption = None,
    space: SpaceOption = None,
    yes: YesOption = False,
    json: JsonOption = False,
) -> None:
    """Delete a space, or a user's whole memory and their threads in `chat`."""
    with open_user_memory(user, space) as memory:
        if not yes:
            require_confirmation(f"Erase everything about {memory.id!r}? It cannot be undone.")
        counts = run_sync(memory.erase())
    print_json(counts) if json else print_text(f"Erased {format_counts(counts)}.")
    if space is None:
        print_notice(
            "Their threads in `chat` are gone too, but not their threads and crons on a LangGraph "
            "server, `langgraph dev` included. For those, send it: "
            "DELETE /memory?user_id=ID&confirm=ID"
        )


@app.command()
def learn(user: UserOption = None, space: SpaceOption = None, json: JsonOption = False) -> None:
    """Extract facts from pending messages, with the chat model."""
    with open_user_memory(user, space) as memory:
        result = run_extraction(memory, json)
    if json:
        print_json(result)


def run_extraction(memory: UserMemory, quiet: bool) -> ExtractionResult:
    with show_progress() as on_progress:
        result = run_sync(memory.learn(partial(on_progress, "Learning")))
    if not quiet:
        if result.facts:
            print_records(result.facts)
        messages = format_counts({"message": result.read})
        facts = format_counts({"fact": len(result.facts)})
        print_text(f"Read {messages} and learned {facts}; {len(result.rejected):,} rejected.")
    if result.failed:
        failed = format_counts({"message": result.failed})
        print_notice(f"The model failed on {failed}. `learn` tries again.")
    return result


@app.command()
def consolidate(
    user: UserOption = None,
    space: SpaceOption = None,
    max_facts: Annotated[int | None, Option(help="Drop the least valuable past this.")] = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
) -> None:
    """Merge near-duplicate facts, and invalidate expired ones."""
    with open_user_memory(user, space) as memory:
        result = run_sync(memory.consolidate(max_facts=max_facts, dry_run=True))
        if not dry_run:
            if result.dropped and not yes:
                print_records(result.dropped, console=stderr_console)
                require_confirmation(f"Drop {format_counts({'fact': len(result.dropped)})}?")
            result = run_sync(memory.consolidate(max_facts=max_facts))
    changes = {"merged": result.merged, "expired": result.expired, "dropped": result.dropped}
    rows = [
        (f.id[:SHORT_ID_LENGTH], change, f.text) for change, facts in changes.items() for f in facts
    ]
    if json:
        print_json(result)
    elif rows:
        print_table(("Id", "Would be" if dry_run else "Now", "Text"), rows)
    else:
        print_text("Nothing needs changing.")


@app.command()
def reembed(
    user: Annotated[str | None, Option("--user", "-u", help="Only this user.")] = None,
    space: Annotated[str | None, Option("--space", "-s", help="Only this space.")] = None,
    json: JsonOption = False,
) -> None:
    """Re-embed all records with the configured embedder."""
    with open_all_memories() as memory, show_progress() as on_progress:
        ids, names = [user] if user else [], [space] if space else []
        if user is None and space is None:
            ids, names = run_sync(memory.users()), run_sync(memory.spaces())
        memories = [*map(memory.user, ids), *map(memory.space, names)]
        record_counts: list[tuple[str, int]] = []
        for target in memories:
            with skip_corrupt_memory():
                label = f"space {target.id}" if target.space else target.id
                record_counts.append((label, run_sync(target.reembed(on_progress))))
    total = format_counts({"record": sum(count for _, count in record_counts)})
    summary = f"Re-embedded {total}; now on {memory.embedder.name}."
    print_json(dict(record_counts)) if json else print_text(summary)
    raise typer.Exit(len(record_counts) < len(memories))


@app.command("doctor")
def check_installation(json: JsonOption = False) -> None:
    """Check settings, storage, embedder and chat model."""
    from recall_agent.cli.doctor import run_checks

    with open_all_memories() as memory:
        results = run_sync(run_checks(memory))
    if json:
        print_json([result._asdict() for result in results])
    else:
        rows = ((r.check, "ok" if r.ok else "FAILED", r.detail) for r in results)
        print_table(("Check", "Result", "Detail"), rows)
    raise typer.Exit(not all(result.ok for result in results))
