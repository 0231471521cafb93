import json
from pathlib import Path

import pytest

from recall_agent.testing import claim, notes

CASE = {
    "messages": [{"role": "user", "content": "I live in Porto. It\u2019s near the <b>bridge</b>."}],
    "question": "Where do I live?",
}


def write_cases(*cases):
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, cases)))


def test_cases_are_isolated_and_a_failure_sets_the_exit_status(run_cli):
    write_cases(
        CASE | {"expected": ["PORTO", "it's  near"], "forbidden": ["Leeds"]},
        CASE | {"name": "leak", "expected": ["Ghent"], "forbidden": ["<b>bridge"]},
        CASE | {"messages": [], "forbidden": ["Porto"]},
    )
    result = run_cli("eval", "cases.jsonl", "--json")
    report = json.loads(result.out)
    assert (result.code, report["passed"], report["failed"]) == (1, 2, 1)
    failure = report["cases"][1]
    assert (failure["missing"], failure["forbidden"]) == (["Ghent"], ["<b>bridge"])
    assert not Path(".recall").exists()


def test_extraction_and_answers_use_the_models(run_cli, scripted_model):
    write_cases(CASE | {"expected": "by the Douro"})
    scripted_model.will("notes", notes(claim("I live in Porto", "city", "Porto")))
    scripted_model.will("reply", "In Porto, by the Douro.")
    result = run_cli("eval", "cases.jsonl", "--learn", "--answer")
    assert (result.code, result.out.splitlines()[-1]) == (0, "1 of 1 case passed.")
    assert "city: Porto" in scripted_model.last_prompt()


@pytest.mark.parametrize(
    ("case", "expected_error"),
    [
        (CASE, "`expected` or `forbidden`"),
        (CASE | {"expected": ["a"], "forbiden": ["b"]}, "forbiden"),
        (CASE | {"expected": [" "]}, "expected.0"),
        (CASE | {"expected": ["a"], "messages": [{"content": "No role"}]}, "messages"),
    ],
)
def test_invalid_case_is_reported_with_its_line(run_cli, case, expected_error):
    write_cases(CASE | {"messages": [], "expected": ["a"]}, case)
    result = run_cli("eval", "cases.jsonl")
    assert (result.code, result.out) == (1, "")
    assert "line 2" in result.err and expected_error in result.err
