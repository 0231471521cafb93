import json

import pytest

from recall_agent.errors import SettingsError
from recall_agent.project import load_guide

GUIDE_SOURCE = "from recall_agent import Guide\nGUIDE = Guide('Keep shoe sizes.')\n"


@pytest.fixture
def project_config(tmp_path, monkeypatch):
    """Create a package with a custom guide, and return the config that references its graph."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "shoe_shop").mkdir()
    (tmp_path / "shoe_shop/__init__.py").touch()
    (tmp_path / "shoe_shop/memory.py").write_text(GUIDE_SOURCE)
    return {"graphs": {"agent": "./shoe_shop/graph.py:graph"}, "store": "recall_agent"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_guide_is_loaded_from_the_graphs_package(project_config, tmp_path, encoding):
    (tmp_path / "langgraph.json").write_text(json.dumps(project_config), encoding)

    assert load_guide().worth_keeping == "Keep shoe sizes."


def test_an_unrelated_projects_code_is_not_imported(project_config, tmp_path):
    (tmp_path / "langgraph.json").write_text(json.dumps({"graphs": project_config["graphs"]}))

    assert "shoe" not in load_guide().worth_keeping


def test_an_invalid_config_error_names_the_file(project_config, tmp_path):
    (tmp_path / "langgraph.json").write_text(json.dumps(project_config)[:-1])

    with pytest.raises(SettingsError, match=r"langgraph\.json"):
        load_guide()
