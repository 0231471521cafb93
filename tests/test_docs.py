"""Run the manual's examples and the notebooks against a scripted chat model endpoint."""

import os
import re
import shutil
import subprocess
import sys
from doctest import ELLIPSIS, OutputChecker
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from recall_agent.agent.context import Context
from recall_agent.client.sync import run_sync
from recall_agent.project import shared_memory
from tests.server.endpoint import ScriptedEndpoint
from tests.server.helpers import serve_http

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "SECURITY.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
EXAMPLE_PATTERN = re.compile(r"(?ms)^```python\n(.*?)^```\n(?:\nOutput:\n\n```text\n(.*?)^```)?")


def find_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


@pytest.fixture
def endpoint(monkeypatch):
    with serve_http(ScriptedEndpoint()) as base_url:
        monkeypatch.setenv("OPENAI_BASE_URL", base_url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        yield


def run_program(source):
    """Run `source` as a whole program, with no names from an earlier example."""
    if "set_tracer_provider" in source:  # A process can set its provider only once.
        print(subprocess.check_output([sys.executable, "-c", source], text=True), end="")
    else:
        exec(compile(source, "example.py", "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize(
    "page", [p for p in PAGES if find_code_blocks(p, "python")], ids=lambda p: p.name
)
def test_the_python_examples_run(page, endpoint, capsys):
    """A `text` block under "Output:" must match what is printed. `...` matches any text."""
    try:
        for source, expected in EXAMPLE_PATTERN.findall(page.read_text()):
            run_program(source)
            printed = capsys.readouterr().out
            assert not expected or OutputChecker().check_output(expected, printed, ELLIPSIS), (
                printed
            )
    finally:
        run_sync(shared_memory().close())
        shared_memory.cache_clear()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_code_references_only_existing_pages():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("benchmarks/**/*.py"), ROOT / "compose.yaml"]
    referenced_pages = {
        page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())
    }

    assert (
        referenced_pages and [page for page in referenced_pages if not (ROOT / page).exists()] == []
    )


def test_every_context_field_is_documented():
    page = (ROOT / "docs/settings.md").read_text()

    assert [name for name in Context.model_fields if f"`{name}`" not in page] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_the_notebooks_run_and_are_stored_with_outputs(path, endpoint):
    notebook = nbformat.read(path, as_version=4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")

    NotebookClient(notebook, timeout=300).execute()

    assert "failed:" not in str([cell.get("outputs") for cell in notebook.cells])


FORK_SCRIPT = """
import asyncio
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from recall_agent.agent.graph import build_graph
from recall_agent.project import open_memory
from recall_agent.testing import ScriptedModel, call, calls, claim, notes

async def main():
    model = ScriptedModel()
    model.will("reply", calls(call("book_table", restaurant="Tasca")), "All done.")
    model.will("notes", notes(claim("I train for a marathon", "race", "marathon", type="goal")))
    async with open_memory() as memory:
        memory.model = model
        graph = build_graph(memory, checkpointer=InMemorySaver())
        thread = {"configurable": {"thread_id": "1"}}
        await memory.user("dana").set_fact("user", "allergy", "nuts")
        said, results = "I train for a marathon", ["Booked Tasca. Allergies: ['nuts']."]
        paused = await graph.ainvoke({"messages": said}, thread, context={"user_id": "dana"})
        assert "Tasca" in paused["__interrupt__"][0].value
        state = await graph.ainvoke(Command(resume="yes"), thread)
        assert [m.text for m in state["messages"] if m.type == "tool"] == results
        assert state["reply_words"] == 2 and "running coach" in model.last_prompt()
        assert len(await memory.user("dana").facts(type="goal")) == 1

asyncio.run(main())
"""


RECORD_KIND_SCRIPT = """
import asyncio
from pathlib import Path
from recall_agent import Memory, Message
from recall_agent.memory.records import Label, derive_id

async def main():
    async with Memory.open("data") as memory:
        dana, copy = memory.user("dana"), memory.user("copy")
        await dana.add_messages([Message(role="user", content=t) for t in ("Bees", "Cats")])
        labels = [
            Label(id=derive_id("label", p.id), at=p.at, source_id=p.id, text="password: hunter2x9")
            for p in (await dana.page("message")).records
        ]
        await dana._run(lambda repository: repository.add(labels, "labelled"))
        assert (await dana.counts())["label"] == 2
        lines = [record.model_dump_json() async for record in dana.export()]
        assert "hunter2x9" not in str(lines)
        Path("export.jsonl").write_text("\\n".join(lines))
        await copy.import_file("export.jsonl")
        await copy.forget(labels[0].source_id)
        assert [label.id for label in (await copy.page("label")).records] == [labels[1].id]
        assert (await dana.erase())["label"] == 2

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("page", "directory", "script"),
    [("docs/forking.md", "agent", FORK_SCRIPT), ("CONTRIBUTING.md", ".", RECORD_KIND_SCRIPT)],
    ids=["forking", "record kind"],
)
def test_the_diffs_work_on_a_copy(tmp_path, page, directory, script):
    package = shutil.copytree(ROOT / "src/recall_agent", tmp_path / "recall_agent")
    diff = "".join(find_code_blocks(ROOT / page, "diff"))
    for hunk in re.split(r"(?m)^--- ", diff)[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        before, after = (
            "".join(line[1:] for line in lines if line[0] != excluded_prefix)
            for excluded_prefix in "+-"
        )
        path = package / directory / name.strip()
        source = path.read_text() if path.exists() else ""
        assert source.count(before) == 1, hunk
        path.write_text(source.replace(before, after))

    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
