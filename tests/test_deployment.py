import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import yaml
from dotenv import dotenv_values

from recall_agent.server.request_guard import STUDIO_ORIGINS

ROOT = Path(__file__).parents[1]


def test_the_dockerfile_matches_langgraph_json():
    config = json.loads((ROOT / "langgraph.json").read_text())
    image_variables = dict(re.findall(r"(?m)^ENV (\w+)='(.*)'$", (ROOT / "Dockerfile").read_text()))
    assert {name: json.loads(value) for name, value in image_variables.items()} == {
        "LANGGRAPH_STORE": config["store"],
        "LANGGRAPH_AUTH": config["auth"],
        "LANGGRAPH_HTTP": config["http"],
        "LANGSERVE_GRAPHS": config["graphs"],
    }


def test_the_request_guard_and_cors_allow_the_same_studio_origins():
    config = json.loads((ROOT / "langgraph.json").read_text())
    assert config["http"]["cors"]["allow_origins"] == list(STUDIO_ORIGINS)


def test_a_langsmith_key_does_not_enable_tracing():
    def is_tracing(variables):
        # Importing the server's configuration makes no network request.
        code = "from langgraph_api.config import TRACING; print(bool(TRACING))"
        required = {"DATABASE_URI": ":memory:", "REDIS_URI": "none", "LANGSMITH_API_KEY": "made-up"}
        inherited = {name: value for name, value in os.environ.items() if "TRACING" not in name}
        output = subprocess.check_output(
            [sys.executable, "-c", code], env=inherited | required | variables
        )
        return output.split()[-1] == b"True"

    assert is_tracing({})
    assert not is_tracing(dotenv_values(ROOT / ".env.example"))
    assert "LANGSMITH_TRACING: ${LANGSMITH_TRACING:-false}" in (ROOT / "compose.yaml").read_text()


def test_every_file_pins_the_same_python_and_server_versions():
    config = json.loads((ROOT / "langgraph.json").read_text())
    python_version, api_version = config["python_version"], config["api_version"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    assert (ROOT / ".python-version").read_text().strip() == python_version
    assert project["requires-python"].startswith(f">={python_version},")
    assert (
        f"FROM langchain/langgraph-api:{api_version}-py{python_version}\n"
        in (ROOT / "Dockerfile").read_text()
    )
    assert project["optional-dependencies"]["dev-server"][0].startswith(
        f"langgraph-api[inmem]>={api_version},<"
    )


def test_compose_exceeds_the_server_grace_period_and_disables_redis_persistence():
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]

    assert int(services["agent"]["stop_grace_period"].removesuffix("s")) > 180
    assert services["redis"]["command"][1:] == ["--save", "", "--appendonly", "no"]
