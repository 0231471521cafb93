"""The `eval` command."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from typer import Argument, Option

from recall_agent.cli.options import JsonOption, load_settings
from recall_agent.cli.output import print_json, print_table, print_text
from recall_agent.client.sync import run_sync
from recall_agent.text.formatting import format_count

app = typer.Typer()


@app.command("eval")
def evaluate_cases(
    file: Annotated[Path, Argument(help="JSON Lines, with one case on each line.")],
    learn: Annotated[
        bool, Option("--learn", help="Extract facts first, with the extraction model.")
    ] = False,
    answer: Annotated[
        bool, Option("--answer", help="Check the chat model's answer, instead of the context.")
    ] = False,
    max_tokens: Annotated[int, Option(min=1, help="The token budget of the context.")] = 1_000,
    json: JsonOption = False,
) -> None:
    """Test retrieval on your own cases, in a temporary memory. Exit with 1 if one fails."""
    from recall_agent.cli.evaluation_cases import load_cases, run_cases
    from recall_agent.client.memory import Memory
    from recall_agent.project import load_guide

    cases, settings = load_cases(file), load_settings()
    with TemporaryDirectory(prefix="recall-eval-") as directory:
        memory = Memory.open(directory, settings=settings, guide=load_guide())
        try:
            results = run_sync(
                run_cases(memory, cases, learn=learn, answer=answer, max_tokens=max_tokens)
            )
        finally:
            run_sync(memory.close())
    passed_count = sum(result.passed for result in results)
    if json:
        print_json({"passed": passed_count, "failed": len(cases) - passed_count, "cases": results})
    else:
        rows = (
            (r.name, "ok" if r.passed else "FAILED", r.question, r.format_failures())
            for r in results
        )
        print_table(("Case", "Result", "Question", "Detail"), rows)
        print_text(f"{passed_count:,} of {format_count('case', len(cases))} passed.")
    raise typer.Exit(passed_count < len(cases))
