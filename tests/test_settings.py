import re
from pathlib import Path

import pytest

from recall_agent.errors import SettingsError
from recall_agent.settings import Settings, get_variable_name

ENV_EXAMPLE = (Path(__file__).parents[1] / ".env.example").read_text()
ASSIGNMENTS = re.findall(r"(?m)^# (\w+=.*)$", ENV_EXAMPLE)


def test_the_example_lists_every_setting_with_its_default():
    defaults = Settings.load()
    Path(".env").write_text("\n".join(ASSIGNMENTS))

    assert {line.split("=")[0] for line in ASSIGNMENTS} == set(
        map(get_variable_name, Settings.model_fields)
    )
    assert Settings.load() == defaults


def test_an_env_file_with_a_bom_and_crlf_is_parsed():
    Path(".env").write_bytes(
        b'\xef\xbb\xbfRECALL_MAX_STEPS = "3"\r\n\r\nexport recall_redact=No\r\n'
    )

    assert (Settings.load().max_steps, Settings.load().redact) == (3, False)


def test_a_validation_error_names_the_variable_and_omits_secrets(monkeypatch):
    monkeypatch.setenv("RECALL_JWT_SECRET", "hunter2")
    monkeypatch.setenv("QDRANT_URL", "not a url")

    with pytest.raises(SettingsError, match=r"QDRANT_URL.*RECALL_JWT_SECRET") as raised:
        Settings.load()
    assert "hunter2" not in str(raised.value)


def test_unprefixed_environment_variables_are_ignored(monkeypatch):
    monkeypatch.setenv("MODEL", "something else")

    assert Settings.load().model is None
