"""Commands to chat, inspect and store. A command's docstring is its help."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal, cast

import typer
from typer import Argument, Option

from recall_agent.cli.options import (
    JsonOption,
    SpaceOption,
    SpacesOption,
    UserOption,
    get_local_time_zone,
    load_settings,
    open_all_memories,
    open_user_memory,
    skip_corrupt_memory,
)
from recall_agent.cli.output import (
    format_record,
    print_json,
    print_notice,
    print_records,
    print_table,
    print_text,
)
from recall_agent.client.short_ids import resolve_record_id
from recall_agent.client.sync import run_sync
from recall_agent.errors import InputError
from recall_agent.text.formatting import SHORT_ID_LENGTH, format_counts

if TYPE_CHECKING:
    from recall_agent import UserMemory
    from recall_agent.memory.listing import Why
    from recall_agent.memory.records import Record


app = typer.Typer()

# Stored: the ids of the passages that `remember` writes derive from it.
CLI_THREAD_ID = "command-line"


@app.command("chat")
def start_chat(
    user: UserOption = None,
    message: Annotated[str | None, Option("--message", "-m", help="One turn only.")] = None,
    thread: Annotated[str | None, Option(help="Resume this thread.")] = None,
    space: SpacesOption = None,
    incognito: Annotated[bool, Option("--incognito", help="Read and write no memory.")] = False,
) -> None:
    """Talk to the agent."""
    settings = load_settings()

    from recall_agent.cli.chat import run_chat

    # The chat handles signals, which only the main thread can do.
    asyncio.run(
        run_chat(settings, user, thread=thread, message=message, incognito=incognito, spaces=space)
    )


@app.command("users")
def list_users(json: JsonOption = False) -> None:
    """List the users who have a memory."""
    with open_all_memories() as memory:
        _print_counts("user", map(memory.user, run_sync(memory.users())), json)


@app.command("spaces")
def list_spaces(json: JsonOption = False) -> None:
    """List the spaces that have a memory."""
    with open_all_memories() as memory:
        _print_counts("space", map(memory.space, run_sync(memory.spaces())), json)


def _print_counts(owner_type: str, memories: Iterable[UserMemory], json: bool) -> None:
    counts = {}
    for memory in memories:
        with skip_corrupt_memory():
            counts[memory.id] = run_sync(memory.counts())
    if json:
        print_json([{owner_type: id, "counts": n} for id, n in counts.items()])
    else:
        rows = ((id, format_counts(n)) for id, n in counts.items())
        print_table((owner_type.title(), "Records"), rows)


@app.command("documents")
def list_documents(
    user: UserOption = None, space: SpaceOption = None, json: JsonOption = False
) -> None:
    """List the documents."""
    with open_user_memory(user, space) as memory:
        documents = run_sync(memory.documents())
    rows = ((document.name, f"{document.at:%Y-%m-%d}", document.passages) for document in documents)
    print_json(documents) if json else print_table(("Name", "Added", "Passages"), rows)


@app.command("list")
def list_records(
    what: Annotated[
        Literal["facts", "history", "messages", "episodes", "rejections", "audit"], Argument()
    ] = "facts",
    user: UserOption = None,
    space: SpaceOption = None,
    as_of: Annotated[datetime | None, Option(help="Facts valid at this time, in UTC.")] = None,
    entity: Annotated[str | None, Option(help="Facts about this entity.")] = None,
    limit: Annotated[int, Option(min=1, help="For all but facts, which come in full.")] = 50,
    json: JsonOption = False,
) -> None:
    """List the valid facts, or other records, newest first."""
    if what != "facts" and (as_of or entity):
        raise InputError("--as-of and --entity work only when listing facts.")
    records: list[Record] = []
    with open_user_memory(user, space) as memory:
        if what == "facts":
            records += run_sync(memory.facts(as_of, entity=entity))[::-1]
        else:
            kind = "fact" if what == "history" else what.rstrip("s")
            records += run_sync(_load_newest_records(memory, kind, limit))
    print_json(records) if json else print_records(records)


async def _load_newest_records(memory: UserMemory, kind: str, limit: int) -> list[Record]:
    page = await memory.page(kind)
    records = page.records
    while page.next and len(records) < limit:
        page = await memory.page(kind, page.next)
        records += page.records
    if page.next or len(records) > limit:
        print_notice(f"These are the newest {limit:,}. Raise --limit for more.")
    return records[:limit]


@app.command()
def search(
    query: str,
    user: UserOption = None,
    space: SpaceOption = None,
    max_tokens: Annotated[int, Option(min=1, help="The token budget for the results.")] = 1_000,
    block: Annotated[bool, Option("--block", help="Print it as the model gets it.")] = False,
    history: Annotated[bool, Option("--history", help="Facts, with past values.")] = False,
    as_of: Annotated[datetime | None, Option(help="Facts valid at this time, in UTC.")] = None,
    json: JsonOption = False,
) -> None:
    """Show what is recalled for a query, best first."""
    with open_user_memory(user, space) as memory:
        retrieve = memory.recall
        if history or as_of:
            retrieve = partial(memory.search, history=history, as_of=as_of)
        result = run_sync(retrieve(query, max_tokens=max_tokens, at=_get_local_time()))
    if json:
        print_json(result)
    elif block:
        print_text(result.text)
    else:
        rows = ((i.id[:SHORT_ID_LENGTH], f"{i.score:.2f}", i.kind, i.text) for i in result.items)
        print_table(("Id", "Score", "Kind", "Text"), rows)


@app.command("overview")
def show_overview(
    user: UserOption = None,
    space: SpaceOption = None,
    max_tokens: Annotated[int, Option(min=1, help="The token budget.")] = 2_000,
    json: JsonOption = False,
) -> None:
    """Show the open commitments, the total of each series, and the most important facts."""
    with open_user_memory(user, space) as memory:
        result = run_sync(memory.overview(max_tokens=max_tokens, at=_get_local_time()))
    if json:
        print_json(result)
    else:
        print_text(result.text) if result.text else print_notice("Nothing found.")


@app.command("ask")
def answer_question(
    question: str, user: UserOption = None, space: SpacesOption = None, json: JsonOption = False
) -> None:
    """Have the chat model answer from memory, with citations. It stores nothing."""
    with open_user_memory(user) as memory:
        spaces = [memory.memory.space(name, actor="cli") for name in space or ()]
        answer = run_sync(memory.answer_question(question, at=_get_local_time(), spaces=spaces))
        cited = [r for m in (memory, *spaces) for r in run_sync(m.load_records(answer.record_ids))]
    if json:
        print_json(answer)
        return
    print_text(answer.text)
    if cited:
        print_text("\nSources:")
        print_records(cast("list[Record]", sorted(cited, key=lambda record: record.at)))
    if answer.from_outside:
        print_notice("The answer cites untrusted content.")


def _get_local_time() -> datetime:
    return datetime.now(get_local_time_zone())


@app.command()
def remember(
    text: str,
    user: UserOption = None,
    space: SpaceOption = None,
    key: Annotated[str | None, Option(help="Make the text this key's value, as a fact.")] = None,
    entity: Annotated[str, Option(help="Whom or what the fact is about.")] = "user",
    many: Annotated[bool, Option("--many", help="Keep the key's other values.")] = False,
    type: Annotated[str, Option(help="The type of fact, such as instruction.")] = "fact",
    json: JsonOption = False,
) -> None:
    """Store a message or a fact, with no chat model."""
    from recall_agent.memory.records import Message, derive_passage_id, validate_model

    if not text.strip() or (key is None and (many or entity != "user" or type != "fact")):
        raise InputError("Give some text, and a --key if you give --entity, --many or --type.")
    with open_user_memory(user, space) as memory:
        if key is None:
            message = validate_model(Message, thread=CLI_THREAD_ID, role="user", content=text)
            run_sync(memory.add_messages([message]))
            record = run_sync(memory.get(derive_passage_id(message.thread, message.id)))
        else:
            entity = space if space and entity == "user" else entity
            record = run_sync(memory.set_fact(entity, key, text, many=many, type=type))
    print_json(record) if json else print_records([record])


@app.command("why")
def show_provenance(
    id: str, user: UserOption = None, space: SpaceOption = None, json: JsonOption = False
) -> None:
    """Show where a fact came from, or what a turn was shown, left out and rejected."""
    with open_user_memory(user, space) as memory:
        id = run_sync(resolve_record_id(memory, id))
        provenance = run_sync(memory.why(id))
        omitted = run_sync(memory.load_records(miss.id for miss in provenance.near_misses))
    print_json(provenance) if json else _print_provenance(provenance, cast("list[Record]", omitted))


def _print_provenance(provenance: Why, omitted: list[Record]) -> None:
    print_records([provenance.record])
    if provenance.record.kind == "fact":
        quote = provenance.record.quote
        print_text(f'\nThe user said: "{quote}"' if quote else "\nNo quote is kept for it.")
    sections: dict[str, Sequence[Record]] = {
        "Said in": [provenance.message] if provenance.message else [],
        "It replaced": provenance.replaced,
        "Shown": provenance.shown,
        "Rejected claims": [r for r in provenance.rejections if r.id != provenance.record.id],
    }
    for title, records in sections.items():
        if records:
            print_text(f"\n{title}:")
            print_records(records)
    if provenance.near_misses:
        texts = {record.id: format_record(record) for record in omitted}
        rows = (
            (m.id[:SHORT_ID_LENGTH], f"{m.score:.2f}", texts.get(m.id, "Deleted, or in a space."))
            for m in provenance.near_misses
        )
        print_text("\nLeft out for lack of tokens:")
        print_table(("Id", "Score", "Text"), rows)


@app.command("mcp")
def serve_mcp(
    user: UserOption = None,
    space: SpacesOption = None,
    write_space: Annotated[list[str] | None, Option(help="Also read and write this one.")] = None,
) -> None:
    """Serve a user's memory to an MCP client, on standard input and output."""
    from recall_agent.server.mcp import serve_stdio

    with open_user_memory(user) as memory:
        run_sync(serve_stdio(memory, space or [], write_space or [], get_local_time_zone()))


@app.command()
def inspect(
    user: UserOption = None,
    space: SpaceOption = None,
    port: Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1.")] = 2025,
) -> None:
    """Serve the memory inspector, for a browser."""
    from recall_agent.server.app_factory import serve_inspector

    # No trusted back end proxies this server, regardless of RECALL_TRUSTED_BACKEND.
    with open_all_memories(trusted_backend=False) as memory, suppress(KeyboardInterrupt):
        run_sync(serve_inspector(memory, port, user, space))
