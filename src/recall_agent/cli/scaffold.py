"""Generates a new project: a copy of `agent/` that depends on this installation."""

import json
import re
from importlib.metadata import distribution, distributions, metadata
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from recall_agent.cli.output import print_text
from recall_agent.errors import InputError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
REPOSITORY_ROOT = PACKAGE_DIRECTORY.parents[1]
TEMPLATE_DIRECTORY = Path(__file__).with_name("starter")
TEMPLATES = {
    "pyproject.toml": "pyproject.toml.in",
    "README.md": "README.md.in",
    "tests/test_agent.py": "test_agent.py.in",
    ".gitignore": "ignore.in",
    ".dockerignore": "ignore.in",
}

app = typer.Typer()


@app.command("new")
def create_project(
    directory: Annotated[Path, typer.Argument(help="A new or empty directory.")],
) -> None:
    """Start a project with a copy of the agent, to make your own."""
    files = _render_project_files(_derive_project_name(directory))
    if directory.exists() and {path.name for path in directory.iterdir()} - {".git", ".venv"}:
        raise InputError(f"{directory} is not empty, so nothing was written.")
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, "utf-8")
    print_text(f"Wrote {directory}. In it, run `uv run pytest`, and then `uv run langgraph dev`.")


def _render_project_files(name: str) -> dict[str, str]:
    direct_url = distribution("recall-agent").read_text("direct_url.json")
    requirement, sources = _build_dependency(direct_url)
    fields = {
        "name": name,
        "requirement": json.dumps(requirement),
        "requires_python": metadata("recall-agent")["Requires-Python"],
        "sources": sources,
    }
    files = {
        path: Template((TEMPLATE_DIRECTORY / template).read_text("utf-8")).substitute(fields)
        for path, template in TEMPLATES.items()
    }
    for module in (PACKAGE_DIRECTORY / "agent").glob("*.py"):
        files[f"src/agent/{module.name}"] = module.read_text("utf-8")
    config = _read_root_file("langgraph.json")
    files[".python-version"] = f"{json.loads(config)['python_version']}\n"
    files["langgraph.json"] = config.replace("recall_agent.agent.", "agent.")
    files[".env.example"] = files[".env"] = _read_root_file(".env.example")
    return files


def _read_root_file(name: str) -> str:
    """Read `name` from the repository root, or else from the copy in the wheel."""
    if (REPOSITORY_ROOT / name).exists():
        return (REPOSITORY_ROOT / name).read_text("utf-8")
    files = distribution("recall-agent").files or ()
    return next(file for file in files if file.name == name).read_text("utf-8")


def _derive_project_name(directory: Path) -> str:
    """Derive a name from `directory` that does not collide with an installed distribution."""
    name = _normalize_name(directory.resolve().name)
    is_taken = name in {_normalize_name(installed.name) for installed in distributions()}
    return f"my-{name or 'agent'}" if is_taken or not name else name


def _normalize_name(name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", name.lower()))


def _build_dependency(direct_url: str | None) -> tuple[str, str]:
    """Return the requirement and uv's sources table for `direct_url` (PEP 610)."""
    if direct_url is None:
        return f"recall-agent=={distribution('recall-agent').version}", ""
    origin = json.loads(direct_url)
    url, sources = origin["url"], ""
    if vcs_info := origin.get("vcs_info"):
        url = f"{vcs_info['vcs']}+{url}@{vcs_info['commit_id']}"
    if "subdirectory" in origin:
        url += f"#subdirectory={origin['subdirectory']}"
    if origin.get("dir_info", {}).get("editable"):
        path = json.dumps(str(REPOSITORY_ROOT), ensure_ascii=False)
        sources = f"\n[tool.uv.sources]\nrecall-agent = {{ path = {path}, editable = true }}\n"
    return f"recall-agent @ {url}", sources
