import json
import shutil
from pathlib import Path

from recall_agent import SyncMemory
from recall_agent.client.backup import MANIFEST_NAME

USER_IDS = ["../Dana/.", "../dana/.", "auth0|" + "é" * 400]


def dump_records(directory):
    """Return each owner's records, without the audit log, to which a restore adds."""
    with SyncMemory.open(directory) as memory:
        owners = [*map(memory.user, memory.users()), *map(memory.space, memory.spaces())]
        return {
            (owner.id, owner.space): {
                record.id: record.model_dump()
                for record in owner.export()
                if record.kind in ("fact", "document")
            }
            for owner in owners
        }


def test_backup_restores_every_user_and_space_unless_it_is_partial(run_cli, monkeypatch):
    with SyncMemory.open("old") as memory:
        for id in USER_IDS:
            memory.user(id).set_fact("user", "name", id)
        user, space = memory.user(USER_IDS[0]), memory.space(USER_IDS[0])
        user.add_event("expense_food", "tea", quantity=4.2, unit="EUR", occurred_at="2024-03-01")
        user.close_commitment(user.add_commitment("Send the plan", due_at="2024-03-02").id)
        user.set_fact("user", "city", "Porto", since="2020-01-01")
        user.set_fact("user", "format", "Use tables", type="instruction", applies_to="reports")
        space.add_document("travel.md", "# Trains\nBook second class.")
        space.contribute(user.id, "user", "office", "Porto")
    monkeypatch.setenv("RECALL_DATA_DIR", "old")
    assert run_cli("export", "--all", "backup").out == "Exported 3 users, 1 space to backup.\n"
    assert "is not empty" in run_cli("export", "--all", "backup").err
    assert "takes no --user" in run_cli("import", "backup", "--user", "dana").err

    monkeypatch.setenv("RECALL_DATA_DIR", "new")
    partial = Path(shutil.copytree("backup", "partial"))
    export = next(partial.glob("user-*"))
    export.write_text("")
    assert "truncated" in run_cli("import", "partial").err
    export.unlink()
    assert "is missing" in run_cli("import", "partial").err
    (partial / MANIFEST_NAME).unlink()
    assert "incomplete backup" in run_cli("import", "partial").err
    assert dump_records("new") == {}

    assert len(json.loads(run_cli("import", "backup", "--json").out)["restored"]) == 4
    assert dump_records("new") == dump_records("old")


def test_export_of_an_unknown_user_is_an_error(run_cli):
    result = run_cli("export", "--user", "nobody")
    assert result.code and not result.out
    assert "'nobody' does not exist" in result.err
