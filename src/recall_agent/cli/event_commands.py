"""Commands for events and commitments."""

from typing import TYPE_CHECKING, Annotated, Literal, cast

import typer
from typer import Argument, Option

from recall_agent.cli.options import (
    JsonOption,
    SpaceOption,
    UserOption,
    get_local_time_zone,
    open_all_memories,
    open_user_memory,
    parse_date_or_time,
)
from recall_agent.cli.output import print_json, print_notice, print_records, print_table, print_text
from recall_agent.client.short_ids import resolve_record_id
from recall_agent.client.sync import run_sync
from recall_agent.errors import InputError
from recall_agent.text.formatting import SHORT_ID_LENGTH, format_count

if TYPE_CHECKING:
    from decimal import Decimal

    from recall_agent.memory.records import Fact

app = typer.Typer()


@app.command("add-event")
def add_event(
    key: Annotated[str, Argument(help="The series, such as expense_food_coffee.")],
    value: Annotated[str, Argument(help="What happened.")],
    user: UserOption = None,
    space: SpaceOption = None,
    quantity: Annotated[str | None, Option(help="An amount, such as 4.20.")] = None,
    unit: Annotated[str, Option(help="The amount's unit, such as EUR.")] = "",
    occurred_at: Annotated[str | None, Option(help="An ISO date or time.")] = None,
    entity: Annotated[str, Option(help="Whose event it is.")] = "user",
    json: JsonOption = False,
) -> None:
    """Store one occurrence of a series."""
    amount = cast("Decimal | None", quantity)  # `add_event` parses and validates it.
    time = parse_date_or_time("--occurred-at", occurred_at)
    with open_user_memory(user, space) as memory:
        entity = space if space and entity == "user" else entity
        event = run_sync(
            memory.add_event(
                key, value, quantity=amount, unit=unit, occurred_at=time, entity=entity
            )
        )
    print_json(event) if json else print_records([event])


@app.command("events")
def aggregate_events(
    key: Annotated[str | None, Argument(help="The first words of the events' keys.")] = None,
    user: UserOption = None,
    space: SpaceOption = None,
    since: Annotated[str | None, Option(help="The first ISO date or time to include.")] = None,
    until: Annotated[str | None, Option(help="The last ISO date or time to include.")] = None,
    group_by: Annotated[
        Literal["day", "week", "month", "key"] | None, Option(help="One line for each.")
    ] = None,
    entity: Annotated[str | None, Option(help="Only this entity's events.")] = None,
    json: JsonOption = False,
) -> None:
    """Count and total a series of events exactly, or list the series."""
    from recall_agent.memory.facts.events import format_aggregate

    with open_user_memory(user, space) as memory:
        aggregates = run_sync(
            memory.aggregate_events(
                key,
                since=parse_date_or_time("--since", since),
                until=parse_date_or_time("--until", until),
                group_by=group_by,
                entity=entity,
                time_zone=get_local_time_zone(),
            )
        )
    if json:
        print_json({"aggregates": aggregates, "pending_count": aggregates.pending_count})
        return
    for aggregate in aggregates:
        print_text(format_aggregate(aggregate, aggregate.group or key or ""))
    if not aggregates:
        print_notice("Nothing found.")
    if aggregates.pending_count:
        pending = format_count("pending message", aggregates.pending_count)
        print_notice(f"Events in {pending} are not counted. `learn` extracts them.")


@app.command("add-commitment")
def add_commitment(
    value: Annotated[str, Argument(help="What is to be done.")],
    user: UserOption = None,
    space: SpaceOption = None,
    due_at: Annotated[str | None, Option(help="An ISO date or time.")] = None,
    appointment: Annotated[
        bool, Option("--appointment", help="Expire after its day, and never be overdue.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Store an open commitment."""
    time = parse_date_or_time("--due-at", due_at)
    with open_user_memory(user, space) as memory:
        commitment = run_sync(memory.add_commitment(value, due_at=time, is_appointment=appointment))
    print_json(commitment) if json else print_records([commitment])


@app.command("commitments")
def list_commitments(
    user: UserOption = None,
    space: SpaceOption = None,
    status: Annotated[
        Literal["open", "done", "cancelled", "all"], Option(help="Which to list.")
    ] = "open",
    due_before: Annotated[str | None, Option(help="The last ISO date or time to include.")] = None,
    all_users: Annotated[bool, Option("--all", help="Of every user. Needs --due-before.")] = False,
    json: JsonOption = False,
) -> None:
    """List commitments, earliest due first."""
    before = parse_date_or_time("--due-before", due_before)
    if all_users:
        if not before or status != "open" or (user, space) != (None, None):
            raise InputError("--all needs --due-before, and takes no --user, --space or --status.")
        with open_all_memories() as memories:
            due = run_sync(memories.list_due_commitments(before))
        print_json(due) if json else _print_commitments_by_user(due)
        return
    with open_user_memory(user, space) as memory:
        commitments = run_sync(
            memory.list_commitments(None if status == "all" else status, due_before=before)
        )
    print_json(commitments) if json else print_records(commitments)


def _print_commitments_by_user(due: dict[str, list[Fact]]) -> None:
    rows = ((id, f.id[:SHORT_ID_LENGTH], f.text) for id, facts in due.items() for f in facts)
    print_table(("User", "Id", "Text"), rows)


@app.command("close-commitment")
def close_commitment(
    id: str,
    user: UserOption = None,
    space: SpaceOption = None,
    status: Annotated[
        Literal["done", "cancelled", "open"], Option(help="`open` reopens it.")
    ] = "done",
    json: JsonOption = False,
) -> None:
    """Mark a commitment as done or cancelled."""
    with open_user_memory(user, space) as memory:
        id = run_sync(resolve_record_id(memory, id))
        commitment = run_sync(memory.close_commitment(id, status))
    print_json(commitment) if json else print_records([commitment])
