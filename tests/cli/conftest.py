import io
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from recall_agent.cli import main


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def run_cli(monkeypatch, capsys):
    inherited = {name: value for name, value in os.environ.items() if "RECALL_" not in name}
    monkeypatch.setattr(os, "environ", inherited)

    def run_cli(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["recall-agent", *arguments])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_cli


@pytest.fixture
def scripted_model(model, monkeypatch):
    Path(".env").write_text("RECALL_MODEL=scripted")
    monkeypatch.setattr("recall_agent.client.memory.load_model", lambda *_: model)
    return model
