"""The options and steps that commands share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date, datetime
from typing import TYPE_CHECKING, Annotated, Any
from zoneinfo import ZoneInfo

import typer

from recall_agent.cli.output import print_notice
from recall_agent.client.sync import run_sync
from recall_agent.errors import CorruptionError, InputError

if TYPE_CHECKING:
    from recall_agent import Memory, UserMemory
    from recall_agent.settings import Settings


UserOption = Annotated[
    str | None, typer.Option("--user", "-u", help="Whose memory.  [default: local]")
]
SpaceOption = Annotated[
    str | None, typer.Option("--space", "-s", help="A space, in place of a user.")
]
SpacesOption = Annotated[
    list[str] | None, typer.Option("--space", "-s", help="Read this space too.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Show what would change, and stop.")]


def load_settings() -> Settings:
    from dotenv import dotenv_values

    from recall_agent.settings import Settings

    settings = Settings.load()
    # Other providers and tracing read their keys only from environment variables.
    for name, value in dotenv_values(".env", encoding="utf-8-sig").items():
        if value:
            os.environ.setdefault(name, value)
    return settings


@contextmanager
def open_all_memories(**settings: Any) -> Iterator[Memory]:
    from recall_agent.project import open_memory

    memory = open_memory(load_settings().model_copy(update=settings))
    try:
        yield memory
    finally:
        run_sync(memory.close())


@contextmanager
def open_user_memory(user: str | None, space: str | None = None) -> Iterator[UserMemory]:
    from recall_agent.settings import LOCAL_USER

    if user is not None and space is not None:
        raise InputError("Give either --user or --space.")
    with open_all_memories() as memory:
        if space is None:
            yield memory.user(LOCAL_USER if user is None else user, actor="cli")
        else:
            yield memory.space(space, actor="cli")


def get_local_time_zone() -> ZoneInfo:
    """Return this machine's time zone, or UTC if it has no IANA name."""
    from tzlocal import get_localzone_name

    with suppress(LookupError, ValueError):
        return ZoneInfo(get_localzone_name() or "UTC")
    return ZoneInfo("UTC")


def parse_date_or_time(option: str, text: str | None) -> date | None:
    """Parse an ISO date or time. A time with no offset is in the local time zone."""
    if text is None:
        return None
    with suppress(ValueError):
        return date.fromisoformat(text)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(
            f"{option} must be an ISO date or time, such as 2027-01-30 or 2027-01-30T09:00."
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=get_local_time_zone())


def require_confirmation(prompt: str) -> None:
    try:
        typer.confirm(prompt, abort=True, err=True)
    except typer.Abort:
        raise InputError("Nothing was changed. Answer y, or pass --yes.") from None


@contextmanager
def skip_corrupt_memory() -> Iterator[None]:
    """Print and suppress a `CorruptionError`, so that a loop over all memories continues."""
    try:
        yield
    except CorruptionError as error:
        print_notice(str(error), style="red")
