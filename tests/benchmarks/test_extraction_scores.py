import re

from benchmarks.extraction import Case, load_cases, run_case
from recall_agent.testing import claim, notes

RELOCATION_CASE = Case(
    ["I live in Ghent.", "---", "Now Oslo."], want=["user / Oslo"], stale=["user / Ghent"]
)


def test_there_are_enough_cases_and_every_label_is_a_pattern():
    cases = [case for group in load_cases().values() for case in group.values()]
    assert len(cases) >= 60
    for label in (label for case in cases for label in (*case.want, *case.may, *case.stale)):
        assert len([re.compile(part) for part in label.split(" / ")]) in (2, 3)


async def test_a_replaced_fact_gets_a_full_score(user, model):
    model.will("notes", *(notes(claim(city, "city", city)) for city in ("Ghent", "Oslo")))
    counts = await run_case(user, RELOCATION_CASE)
    assert [counts[key] for key in ("stored", "right", "found", "stale")] == [1, 1, 1, 0]


async def test_stale_and_duplicate_facts_lower_precision(user, model):
    duplicates = notes(claim("Oslo", "home", "Oslo"), claim("Oslo", "base", "Oslo"))
    model.will("notes", notes(claim("Ghent", "city", "Ghent")), duplicates)
    counts = await run_case(user, RELOCATION_CASE)
    assert [counts[key] for key in ("stored", "right", "found", "stale")] == [3, 1, 1, 1]


async def test_invalid_model_output_counts_as_a_failure_and_a_miss(user, model):
    model.will("notes", "")
    counts = await run_case(user, Case(["I live in Oslo."], want=["user / Oslo"]))
    assert [counts[key] for key in ("failed", "wanted", "found")] == [1, 1, 0]


async def test_a_retraction_counts_as_neither_stale_nor_expected(user, model):
    retractions = (claim(f"I left {city}", "city", city, ended=True) for city in ("Ghent", "Oslo"))
    model.will("notes", notes(claim("Ghent", "city", "Ghent")), notes(*retractions))
    case = Case(
        ["I live in Ghent.", "---", "I left Ghent. I left Oslo."],
        RELOCATION_CASE.want,
        (),
        RELOCATION_CASE.stale,
    )
    counts = await run_case(user, case)
    assert [counts[key] for key in ("stored", "right", "found", "stale")] == [1, 0, 0, 0]
