import subprocess
import sys

import pytest

from recall_agent.project import open_memory
from recall_agent.server import request_guard
from tests.server.dev_server import build_environment
from tests.server.helpers import SECRET

# The URL is only validated; no connection is made.
QDRANT_VARIABLES = {"QDRANT_URL": "http://qdrant.invalid"}


@pytest.fixture
def load_settings(monkeypatch):
    def load_settings(variables):
        monkeypatch.setattr(request_guard, "shared_memory", open_memory)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return request_guard.load_server_settings()

    return load_settings


@pytest.mark.parametrize(
    ("variables", "expected_variable"),
    [
        (QDRANT_VARIABLES, "RECALL_TRUSTED_BACKEND"),
        ({"RECALL_JWT_SECRET": SECRET}, "QDRANT_URL"),
        ({"RECALL_TRUSTED_BACKEND": "true"}, "QDRANT_URL"),
        ({"RECALL_JWT_SECRET": "short", **QDRANT_VARIABLES}, "RECALL_JWT_SECRET"),
    ],
)
def test_production_startup_fails_and_names_the_required_variable(
    load_settings, variables, expected_variable
):
    with pytest.raises(SystemExit, match=expected_variable):
        load_settings(variables)


@pytest.mark.parametrize(
    "auth_variables", [{"RECALL_JWT_SECRET": SECRET}, {"RECALL_TRUSTED_BACKEND": "1"}]
)
def test_production_starts_with_qdrant_and_authentication_or_trusted_backend(
    load_settings, auth_variables
):
    assert load_settings(auth_variables | QDRANT_VARIABLES).qdrant_url


def test_importing_the_app_outside_dev_exits_with_a_one_line_error():
    command = [sys.executable, "-c", "import recall_agent.server.app"]
    result = subprocess.run(command, env=build_environment(), capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("A production server needs authentication")
    assert len(result.stderr.splitlines()) == 1
