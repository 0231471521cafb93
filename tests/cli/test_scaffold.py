import json
import shutil
import subprocess
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import httpx
import pytest
from langgraph_sdk import get_client

from recall_agent.cli import scaffold
from recall_agent.errors import InputError
from tests.server.dev_server import CLI_COMMAND, DevServer, build_environment
from tests.server.endpoint import ScriptedEndpoint
from tests.server.helpers import SECRET, build_auth_header, run_turn, serve_http


@pytest.fixture
def project(tmp_path):
    scaffold.create_project(tmp_path / "Running Coach")
    return tmp_path / "Running Coach"


def run_command(directory, *command):
    result = subprocess.run(
        command, cwd=directory, env=build_environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def installed_project(tmp_path_factory):
    """Scaffold a project and install its dependencies in a separate virtual environment."""
    directory = tmp_path_factory.mktemp("new") / "coach"
    scaffold.create_project(directory)
    # On the same file system as uv's cache, the environment uses hard links and no extra space.
    with TemporaryDirectory() as environment_directory:
        run_command(directory, "uv", "venv", "--quiet", environment_directory)
        (directory / ".venv").symlink_to(environment_directory)
        run_command(directory, "uv", "sync", "--quiet")
        yield directory, shutil.which("python", path=Path(environment_directory, "bin"))


def test_generated_tests_pass_without_an_api_key(installed_project):
    project, python = installed_project
    assert "2 passed" in run_command(project, python, "-m", "pytest")


async def test_generated_server_persists_memory_across_threads_and_a_restart(installed_project):
    project, python = installed_project
    prompts = project / "src/agent/prompts.py"
    prompts.write_text(prompts.read_text().replace("a helpful assistant", "a running coach"))

    with serve_http(endpoint := ScriptedEndpoint()) as url:
        server = DevServer(project, "--no-reload", OPENAI_BASE_URL=url, RECALL_JWT_SECRET=SECRET)
        server.python = python
        for text in ("I live in Porto.", "Where do I live?"):
            server.start()
            try:
                await run_turn(get_client(url=server.url, headers=build_auth_header("dana")), text)
                assert httpx.get(f"{server.url}/inspector").is_success
                assert httpx.get(f"{server.url}/memory").status_code == 401
            finally:
                server.stop()
        run_command(
            project, python, *CLI_COMMAND[1:], "chat", "--user", "dana", "-m", "Which city am I in?"
        )

    for question in ("Where do I live?", "Which city am I in?"):
        prompt = endpoint.get_prompt(question)
        assert "running coach" in prompt and "Porto" in prompt


@pytest.mark.parametrize(
    ("direct_url", "requirement"),
    [
        (None, "recall-agent==1.2"),
        ({"url": "file:///a.whl", "archive_info": {}}, "recall-agent @ file:///a.whl"),
        (
            {"url": "https://example.org/r", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "recall-agent @ git+https://example.org/r@abc",
        ),
    ],
)
def test_dependency_matches_the_installation_source(tmp_path, monkeypatch, direct_url, requirement):
    distribution = SimpleNamespace(
        version="1.2", read_text=lambda _: direct_url and json.dumps(direct_url)
    )
    monkeypatch.setattr(scaffold, "distribution", lambda _: distribution)
    scaffold.create_project(tmp_path / "LangGraph")
    project = tomllib.loads((tmp_path / "LangGraph/pyproject.toml").read_text())["project"]
    assert (project["name"], project["dependencies"]) == ("my-langgraph", [requirement])


def test_non_empty_directory_is_not_overwritten(project):
    (project / ".env").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        scaffold.create_project(project)
    assert (project / ".env").read_text() == "mine"
