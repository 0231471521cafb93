"""Measures the precision and recall of fact extraction. See docs/benchmarks.md."""

import argparse
import asyncio
import re
import tempfile
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks import results
from recall_agent import Memory, Message
from recall_agent.client.user_memory import UserMemory
from recall_agent.errors import ModelOutputError, RecallError
from recall_agent.memory.records import Fact
from recall_agent.models.factory import resolve_model_name
from recall_agent.project import load_guide

DEFAULT_CASES_PATH = Path(__file__).with_name("extraction_cases.toml")
COUNT_KEYS = (
    "cases",
    "stored",
    "right",
    "wanted",
    "found",
    "outdated",
    "stale",
    "rejected",
    "failed",
)


@dataclass(frozen=True)
class Case:
    """A conversation and its labels. The fields are the keys of extraction_cases.toml."""

    say: Sequence[str]
    want: Sequence[str] = ()
    may: Sequence[str] = ()
    stale: Sequence[str] = ()


def load_cases(path: Path = DEFAULT_CASES_PATH) -> dict[str, dict[str, Case]]:
    groups = tomllib.loads(path.read_text(encoding="utf-8"))
    return {
        group: {name: Case(**fields) for name, fields in cases.items()}
        for group, cases in groups.items()
    }


def matches_label(label: str, fact: Fact) -> bool:
    texts = (fact.entity, fact.value, f"{fact.key} {fact.value}")
    return all(
        re.search(pattern, text, re.I)
        for pattern, text in zip(label.split(" / "), texts, strict=False)
    )


def is_optional_fact(case: Case, fact: Fact) -> bool:
    """Return whether `fact` is optional: it matches `case.may`, or retracts a `case.stale` fact."""
    return any(matches_label(label, fact) for label in (case.stale if fact.negative else case.may))


def score_facts(case: Case, facts: Sequence[Fact]) -> Counter[str]:
    """Score `facts` against `case`. A label credits one fact, so duplicates lower precision."""
    matches_by_label = [
        [f for f in facts if matches_label(label, f) and not f.negative] for label in case.want
    ]
    expected_ids = {fact.id for matches in matches_by_label for fact in matches}
    scored_facts = [
        fact for fact in facts if fact.id in expected_ids or not is_optional_fact(case, fact)
    ]
    return Counter(
        cases=1,
        stored=len(scored_facts),
        right=min(len(expected_ids), sum(map(bool, matches_by_label))),
        wanted=len(case.want),
        found=sum(map(bool, matches_by_label)),
        outdated=len(case.stale),
        stale=sum(any(matches_label(label, fact) for fact in scored_facts) for label in case.stale),
    )


async def run_case(user: UserMemory, case: Case) -> Counter[str]:
    """Run extraction after each thread, as the agent does after each turn, and score the facts."""
    threads = "\n".join(case.say).split("\n---\n")
    counts: Counter[str] = Counter()
    for thread_index, thread in enumerate(threads):
        start = datetime.now(UTC) - timedelta(days=len(threads) - thread_index)
        await user.add_messages(
            [
                Message(
                    thread=str(thread_index),
                    role="assistant" if line.startswith("A: ") else "user",
                    content=line.removeprefix("A: "),
                    at=start + timedelta(seconds=position),
                )
                for position, line in enumerate(thread.splitlines())
            ]
        )
        try:
            result = await user.learn()
            counts.update(rejected=len(result.rejected), failed=result.failed)
        except ModelOutputError:
            counts.update(failed=1)
    return counts + score_facts(case, await user.facts())


async def main(path: Path, groups: Sequence[str]) -> None:
    """Run the cases in `groups`, with the fact types of the project in the working directory."""
    cases, totals = load_cases(path), {}
    if unknown := set(groups) - set(cases):
        raise SystemExit(f"{path} has no group {', '.join(sorted(unknown))}.")
    with tempfile.TemporaryDirectory() as directory:
        async with Memory.open(directory, guide=load_guide()) as memory:
            model = resolve_model_name(memory.settings, for_memory=True)
            model += ", with aids" * memory.settings.small_model_aids
            for group in groups or cases:
                total = totals[group] = Counter()
                for name, case in cases[group].items():
                    user = memory.user(f"{group}/{name}")
                    total += await run_case(user, case)
                    stored = [f"{f.entity} | {f.key} | {f.value}" for f in await user.facts()]
                    print(f"  {name:16} {stored}", flush=True)
                if path == DEFAULT_CASES_PATH:
                    results.record_metrics(
                        "extraction", model, group, {key: total[key] for key in COUNT_KEYS}
                    )
    print_report(sum(totals.values(), Counter()))


def print_report(total: Counter[str]) -> None:
    print(f"\n{total['cases']} conversations, {total['failed']} unusable answers")
    ratios = {"precision": "right stored", "recall": "found wanted", "stale": "stale outdated"}
    for name, keys in ratios.items():
        numerator, denominator = (total[key] for key in keys.split())
        print(
            f"{name:10} {numerator} of {denominator}"
            + (f" ({numerator / denominator:.0%})" if denominator else "")
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group", action="append", default=[])
    parser.add_argument(
        "--cases", type=Path, default=DEFAULT_CASES_PATH, help="a custom TOML file of cases"
    )
    arguments = parser.parse_args()
    try:
        asyncio.run(main(arguments.cases, arguments.group))
    except RecallError as error:
        raise SystemExit(str(error)) from None
