"""The API and the derived ids of release 0.3.0 still hold."""

import json
from pathlib import Path

import pytest

from tests.released.api_snapshot import describe_api
from tests.released.id_snapshot import describe_ids

RELEASED_API = json.loads(Path(__file__).with_name("api-0.3.0.json").read_text())


@pytest.fixture(scope="module")
def current_api():
    return describe_api()


def is_compatible(released, current):
    if isinstance(released, dict) and released.get("required") and current:
        return current.get("position") == released.get("position")
    return current == released


def list_incompatibilities(released, current):
    """A released member must be unchanged or become optional, and a new one must be optional."""
    if current is None:
        return ["removed"]
    changed = [name for name, old in released.items() if not is_compatible(old, current.get(name))]
    added = (name for name in current if name not in released and current[name] is not True)
    return changed + [name for name in added if current[name]["required"]]


@pytest.mark.parametrize("section", RELEASED_API)
def test_the_documented_api_is_compatible(section, current_api):
    incompatibilities = {
        name: found
        for name, released in RELEASED_API[section].items()
        if (found := list_incompatibilities(released, current_api[section].get(name)))
    }
    assert incompatibilities == {}


async def test_derived_ids_and_indexed_fields_are_unchanged(tmp_path):
    released = json.loads(Path(__file__).with_name("ids-0.3.0.json").read_text())
    assert await describe_ids(tmp_path) == released
