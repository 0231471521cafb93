import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding

from recall_agent import Memory, SyncMemory
from recall_agent.client.sync import run_sync
from recall_agent.settings import derive_space_key, derive_user_key
from recall_agent.testing import claim, notes
from tests.server.dev_server import CLI_COMMAND
from tests.server.helpers import add_turn_with_diagnostics


@pytest.fixture
def sample_data(run_cli):
    assert run_cli("import", "--sample", "--user", "local").code == 0


def list_fact_values(run_cli, *options):
    return {fact["value"] for fact in run_cli("list", "--json", *options).json}


def test_sample_is_imported_under_its_own_user(run_cli):
    assert "'sample'" in run_cli("import", "--sample").out
    assert [row["user"] for row in run_cli("users", "--json").json] == ["sample"]
    assert "3 episodes" in run_cli("users").out
    assert run_cli("list") == (0, "", "Nothing found.\n")


def test_listing_by_time_entity_and_kind(run_cli, sample_data):
    assert "Leeds" in list_fact_values(run_cli, "--as-of", "2026-03-01") - list_fact_values(run_cli)
    assert "gluten" in list_fact_values(run_cli, "--entity", "my sister")
    assert "Leeds (until 2026-06-02)" in run_cli("list", "history").out
    assert "Lesson:" in run_cli("list", "episodes").out
    assert "by cli" in run_cli("list", "audit").out
    newest = run_cli("list", "messages", "--limit", "2", "--json")
    assert len(newest.json) == 2
    assert "--limit" in newest.err


def test_search_outputs_json_table_and_context(run_cli, sample_data):
    search_result = run_cli("search", "Where do I work?", "--json").json
    assert "Tidewater Labs" in search_result["text"]
    assert search_result["items"][0]["id"][:8] in run_cli("search", "Where do I work?").out
    assert run_cli("search", "Where do I work?", "--block").out == search_result["text"] + "\n"


def test_table_rows_wrap_only_in_a_terminal(run_cli, monkeypatch):
    run_cli("remember", "A long line. " * 20)
    assert len(run_cli("list", "messages").out.splitlines()) == 2
    monkeypatch.setattr("rich.console.Console.is_terminal", True)
    assert len(run_cli("list", "messages").out.splitlines()) > 2


def test_why_shows_rejected_claims_and_near_misses(run_cli):
    with SyncMemory.open() as memory:
        id = run_sync(add_turn_with_diagnostics(memory.user("local").aio))
    rejected, _, omitted = run_cli("why", id).out.partition("Left out for lack of tokens:")
    assert "pet: parrot" in rejected and "Not in the message." in rejected
    assert "Porto" in omitted and "Deleted, or in a space." in omitted


def test_why_accepts_the_short_id_shown_in_tables(run_cli, sample_data):
    [city] = [fact for fact in run_cli("list", "--json").json if "user lives in" in fact["text"]]
    output = run_cli("why", city["id"][:8]).out
    assert '"I moved to Porto"' in output
    assert "Leeds" in output.partition("It replaced")[2]
    episode = run_cli("list", "episodes", "--json").json[0]
    assert "metric" in run_cli("why", episode["id"]).out.partition("Shown")[2]


def test_remember_stores_facts_and_messages(run_cli):
    for city in ("Leeds", "Porto"):
        run_cli("remember", city, "--key", "city")
    for instrument in ("cello", "piano"):
        run_cli("remember", instrument, "--key", "instrument", "--many")
    assert list_fact_values(run_cli) == {"Porto", "cello", "piano"}
    run_cli("remember", "I keep bees")
    assert "I keep bees" in run_cli("search", "bees").out


def test_narrow_deletion_requires_no_confirmation(run_cli):
    city = run_cli("remember", "Porto", "--key", "city", "--json").json
    run_cli("remember", "Harbour Maps", "--key", "employer")
    assert "Would forget 1 fact" in run_cli("forget", city["id"][:8], "--dry-run").out
    assert "Forgot 1 fact" in run_cli("forget", city["id"][:8]).out
    assert "Forgot nothing" in run_cli("forget", "my submarine").out
    assert list_fact_values(run_cli) == {"Harbour Maps"}
    assert "Forgot 1 fact" in run_cli("forget", "my employer").out


@pytest.mark.parametrize(
    "command", [["forget", "--type", "fact"], ["erase"], ["consolidate", "--max-facts", "10"]]
)
def test_broad_deletion_requires_confirmation(run_cli, sample_data, command):
    before = list_fact_values(run_cli)
    for answer in ("", "\n", "n\n"):
        declined = run_cli(*command, stdin=answer)
        assert declined.code == 1
        assert "--yes" in declined.err
    assert list_fact_values(run_cli) == before
    assert run_cli(*command, stdin="y\n").code == 0
    assert list_fact_values(run_cli) < before


def test_erase_reports_counts_and_remaining_data_and_keeps_other_users(run_cli, sample_data):
    run_cli("remember", "I keep bees", "--user", "kim")
    erased = run_cli("erase", "--user", "kim", "--yes", "--json")
    assert erased.json["message"] == 1
    assert "DELETE /memory" in erased.err
    assert [row["user"] for row in run_cli("users", "--json").json] == ["local"]


def test_an_export_can_be_imported(run_cli, sample_data):
    Path("backup.jsonl").write_text(run_cli("export").out, encoding="utf-8")
    assert run_cli("import", "backup.jsonl", "--user", "copy", "--json").json["skipped"] == 0
    assert list_fact_values(run_cli, "--user", "copy") == list_fact_values(run_cli)
    assert '"export_end"' in Path("backup.jsonl").read_text(encoding="utf-8").splitlines()[-1]


def test_import_reports_skipped_items(run_cli):
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    Path("chats.json").write_text(json.dumps([chat, {"title": "Wasps", "mapping": 1}]))
    assert "--skip-broken" in run_cli("import", "chats.json").err
    imported_line, skipped_line, error_line = run_cli(
        "import", "chats.json", "--skip-broken"
    ).out.splitlines()
    assert (imported_line, skipped_line) == (
        "Imported 1 record for 'local'.",
        "Left out: system messages (1).",
    )
    assert "item 2 ('Wasps')" in error_line


def test_space_imports_and_exports_documents(run_cli):
    Path("policy.txt").write_bytes("Cafés are paid for.".encode("windows-1252"))
    imported = run_cli("import", "policy.txt", "--space", "acme", "--encoding", "windows-1252")
    assert imported.out == "Imported 1 document for 'acme'.\n"
    assert "Cafés are paid for." in run_cli("export", "--space", "acme").out
    assert run_cli("users", "--json").json == []


def test_import_with_learn_option_runs_extraction(run_cli, scripted_model):
    Path("chat.json").write_text('[{"role": "user", "content": "I live in Porto"}]')
    scripted_model.will("notes", notes(claim("I live in Porto", "city", "Porto")))
    assert "Read 1 message and learned 1 fact" in run_cli("import", "chat.json", "--learn").out
    assert run_cli("learn", "--json").json["read"] == 0


def test_doctor_detects_a_changed_embedder_and_reembed_repairs_it(run_cli):
    async def store_fact():
        async with Memory.open(embeddings=DeterministicFakeEmbedding(size=8)) as memory:
            await memory.user("kim").set_fact("user", "city", "Porto")

    asyncio.run(store_fact())
    diagnosis = run_cli("doctor")
    assert diagnosis.code == 1
    assert "reembed" in diagnosis.out
    assert run_cli("reembed", "--json").json == {"kim": 1}
    assert all(finding["ok"] for finding in run_cli("doctor", "--json").json)


def test_doctor_reports_a_misspelt_setting_and_an_invalid_data_directory(run_cli):
    Path(".env").write_text("RECALL_REDCAT=false\nRECALL_DATA_DIR=.env")
    details = {row["check"]: row["detail"] for row in json.loads(run_cli("doctor", "--json").out)}
    assert "RECALL_REDCAT" in details["Settings"]
    assert "RECALL_DATA_DIR" in details["Qdrant"]


def test_stored_text_is_not_interpreted_as_markup_or_escape_codes(run_cli):
    text = "[red]bees[/oops] :smile: \x1b[2J \x9b2J \u202e\u2028\r"
    record_id = run_cli("remember", text + ".", "--json").json["id"]
    for command in (["list", "messages"], ["why", record_id], ["search", "bees"], ["export"]):
        output = run_cli(*command).out
        assert "[red]bees[/oops] :smile:" in output
        assert output.replace("\n", "").isprintable()
    assert run_cli("list", "messages", "--json").json[0]["text"] == text + "."


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["import", "missing.json"], "not a file"),
        (["import"], "--sample"),
        (["why", "[/b]\x1b"], "No record"),
        (["forget", "0123abcd"], "No record"),
        (["forget"], "Say what to forget"),
        (["remember", " "], "some text"),
        (["list", "audit", "--entity", "Mira"], "only when listing facts"),
        (["search", "bees", "--user", ""], "user id"),
    ],
)
def test_invalid_input_prints_a_one_line_error(run_cli, command, cause):
    code, out, err = run_cli(*command)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert cause in err


def test_dotenv_with_bom_and_crlf_is_loaded_into_the_environment(run_cli):
    lines = "RECALL_DATA_DIR=my folder\r\nOTHER_API_KEY=abc\r\nOPENAI_BASE_URL=\r\n"
    Path(".env").write_bytes(lines.encode("utf-8-sig"))
    assert run_cli("users").code == 0
    assert Path("my folder").is_dir()
    assert (os.environ["OTHER_API_KEY"], os.environ.get("OPENAI_BASE_URL")) == ("abc", None)
    Path(".env").write_text("RECALL_MAX_STEPS=many")
    assert "RECALL_MAX_STEPS" in run_cli("users").err


@pytest.mark.parametrize(
    ("command", "slow_modules"),
    [(["--help"], ["pydantic", "numpy"]), (["search", "bees"], ["langchain_core", "langgraph"])],
)
def test_slow_libraries_are_imported_lazily(command, slow_modules):
    importtime_command = [sys.executable, "-X", "importtime", *CLI_COMMAND[1:], *command]
    imported = subprocess.run(
        importtime_command, capture_output=True, text=True, check=True
    ).stderr.split()
    assert "typer" in imported
    assert not set(slow_modules) & set(imported)


@pytest.mark.parametrize("command", ["export", "list"])
def test_broken_pipe_prints_no_error(sample_data, command):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*CLI_COMMAND, command], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert result.stderr == b""


def test_non_ascii_text_is_printed_on_an_ascii_terminal(run_cli):
    run_cli("remember", "Olá 蜂")
    ascii_environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"Ol\xe1" in subprocess.check_output(
        [*CLI_COMMAND, "list", "messages"], env=ascii_environment
    )
    assert "Olá 蜂".encode() in subprocess.check_output(
        [*CLI_COMMAND, "export"], env=ascii_environment
    )


def test_sigint_stops_an_import_without_a_traceback(run_cli):
    rows = [{"role": "user", "content": f"Hive {number}"} for number in range(5_000)]
    Path("chat.json").write_text(json.dumps(rows))
    process = subprocess.Popen(
        [*CLI_COMMAND, "import", "chat.json"],
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job ignores SIGINT, and child processes inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and not any(Path().glob(".recall/users/*")):
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].strip().startswith("Stopped.")
    assert process.returncode == 130
    assert 0 < run_cli("users", "--json").json[0]["counts"]["message"] < 5_000


def test_commands_accept_a_space_instead_of_a_user(run_cli):
    assert (
        run_cli("remember", "Be brief", "--key", "tone", "--type", "instruction", "-s", "acme").code
        == 0
    )
    assert list_fact_values(run_cli, "--space", "acme") == {"Be brief"}
    assert list_fact_values(run_cli, "--user", "acme") == set()
    assert "Be brief" in run_cli("search", "Which tone?", "--space", "acme").out
    assert [row["space"] for row in run_cli("spaces", "--json").json] == ["acme"]
    assert run_cli("reembed", "--json").json == {"space acme": 0}
    assert "either" in run_cli("erase", "--space", "acme", "--user", "dana", "--yes").err
    assert run_cli("erase", "--space", "acme", "--yes", "--json").json["fact"] == 1
    assert run_cli("spaces", "--json").json == []


def test_document_is_listed_and_deleted_after_confirmation(run_cli):
    async def add_document():
        async with Memory.open(".recall") as memory:
            await memory.space("acme").add_document("policy.md", "Book second class.")

    asyncio.run(add_document())
    assert run_cli("forget", "--document", "policy.md", "-s", "acme", stdin="n\n").code == 1
    assert "policy.md" in run_cli("documents", "-s", "acme").out
    assert (
        "1 document passage" in run_cli("forget", "--document", "policy.md", "-s", "acme", "-y").out
    )
    assert run_cli("documents", "-s", "acme", "--json").json == []


def test_corrupt_shard_does_not_affect_other_users(run_cli, tmp_path):
    for owner in (["--user", "kim"], ["--user", "lee"], ["--space", "acme"]):
        assert run_cli("remember", "A note on bees", *owner).code == 0
    for key in (derive_user_key("kim"), derive_space_key("acme")):
        next((tmp_path / ".recall/users" / key).rglob("version.info")).unlink()

    listed = run_cli("users", "--json")

    assert [row["user"] for row in listed.json] == ["lee"] and "'kim'" in listed.err
    assert run_cli("forget", "bees", "--user", "lee", "--yes").code == 0
    assert run_cli("erase", "--user", "lee", "--yes").code == 0
    # A space without links, as of an earlier format, may hold anyone's contributions.
    for link in (tmp_path / ".recall/users" / derive_space_key("acme")).glob("*.link"):
        link.unlink()
    assert "Erase again" in run_cli("erase", "--user", "lee", "--yes").err
    assert "1 unreadable" in run_cli("erase", "--space", "acme", "--yes").out
