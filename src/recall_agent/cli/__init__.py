"""The `recall-agent` command. Slow imports are deferred until a command needs them."""

import atexit
import gc
import os
import sys
from copy import copy

import typer

from recall_agent.cli import (
    commands,
    evaluation,
    event_commands,
    maintenance_commands,
    scaffold,
    transfer_commands,
)
from recall_agent.cli.output import print_notice
from recall_agent.errors import RecallError

app = typer.Typer(
    help="Talk to the agent, and manage its memory.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(commands.app)
app.add_typer(event_commands.app)
app.add_typer(evaluation.app)
app.add_typer(transfer_commands.app)
app.add_typer(maintenance_commands.app)
app.add_typer(scaffold.app)


def _select_command(arguments: list[str]) -> typer.Typer:
    """Return `app` with only the command that `arguments` name, since building all is slow."""
    for group in app.registered_groups:
        for command in group.typer_instance.registered_commands if group.typer_instance else ():
            if [command.name or getattr(command.callback, "__name__", "")] == arguments[:1]:
                selected = copy(app)
                selected.registered_groups, selected.registered_commands = [], [command]
                selected.callback()(lambda: None)  # A lone command would otherwise lose its name.
                return selected
    return app


def main() -> None:
    # Most objects here are imports, which never become garbage. Cycle collection during import and
    # at exit would take a third of a short command's run time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # NumPy's thread pool is slow to start, and the matrices here are too small to gain from it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        _select_command(sys.argv[1:])(prog_name="recall-agent")
    except (RecallError, OSError) as error:
        print_notice("Error: " + " ".join(str(error).split()), style="red")
        sys.exit(1)
