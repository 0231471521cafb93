import json
import signal
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding

from recall_agent import Memory, Message
from recall_agent.client.deletion import erase_memory
from recall_agent.errors import ErasedError, InputError, ModelError, SettingsError
from recall_agent.memory.episodes import record_episode
from recall_agent.memory.messages import add_messages
from recall_agent.memory.records import (
    CONTENT_TYPES,
    Bookmark,
    Episode,
    derive_bookmark_id,
    derive_episode_id,
    get_current_time,
    parse_record,
)
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.transfer import SAMPLE
from recall_agent.storage.protocol import Query
from recall_agent.testing import claim, notes

OLD_EMBEDDER = DeterministicFakeEmbedding(size=16)


def write_jsonl(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(name)


def write_chat_log(message_count):
    rows = (
        {"role": "user", "content": f"Hive {n}", "thread": n // 50} for n in range(message_count)
    )
    return write_jsonl("chat.jsonl", rows)


async def export_to_file(user, name="export.jsonl"):
    return write_jsonl(name, [record.model_dump(mode="json") async for record in user.export()])


async def list_content_records(user):
    records = [record async for record in user.export() if type(record) in CONTENT_TYPES]
    return sorted(records, key=lambda record: record.id)


async def list_valid_values(user, key):
    return [fact.value for fact in await user.facts() if (fact.entity, fact.key) == ("user", key)]


async def test_sample_has_changed_facts_a_graph_episodes_and_grounded_quotes(user):
    await user.import_file(SAMPLE)
    assert [fact.value for fact in await user.history("user", "city")] == ["Leeds", "Porto"]
    assert await list_valid_values(user, "likes") == ["fado"]
    assert len((await user.neighbourhood()).relations) > 5
    assert {episode.success for episode in await user.episodes()} == {True, False}
    for fact in await user.facts():
        assert "made-up" in fact.tags
        assert fact.quote in (await user.why(fact.id)).message.text


async def test_export_round_trip_preserves_records_audit_log_and_retrieval(memory, user):
    await user.import_file(SAMPLE)
    await user.add_messages([Message(id="m", thread="t", role="user", content="Bees. " * 200)])
    turn = {"at": get_current_time(), "thread": "t"}
    episode = Episode(id=derive_episode_id("t", "m"), message_id="m", task="Bees", **turn)
    await user._run(
        record_episode, episode, Bookmark(id=derive_bookmark_id("t"), summary="Bees", **turn)
    )
    await user.forget(about="I play the cello")
    copy = memory.user("copy")
    await copy.import_file(await export_to_file(user))
    assert await list_content_records(copy) == await list_content_records(user)
    assert {r.id async for r in copy.export()} >= {r.id async for r in user.export()}
    query = "Where do I work?"
    assert (await copy.recall(query)).text == (await user.recall(query)).text != ""


async def test_import_is_idempotent(user):
    for path in (SAMPLE, write_chat_log(3), write_jsonl("mem0.json", [{"memory": "Keeps bees"}])):
        first, before = await user.import_file(path), await user.counts()
        if path != SAMPLE:
            path.touch()
        second = await user.import_file(path)
        assert (second.added, second.skipped) == (0, first.added)
        assert await user.counts() == before


async def test_invalid_last_line_rejects_the_whole_file(memory, user):
    with write_chat_log(600).open("a") as file:
        file.write('{"role": "user"}\n')
    with pytest.raises(InputError, match=r"Line 601: .* Nothing was imported"):
        await user.import_file("chat.jsonl")
    assert await memory.users() == []


@pytest.mark.parametrize(
    ("path", "error_pattern"), [("empty", "holds no"), ("missing", "not a file")]
)
async def test_empty_or_missing_file_is_rejected(user, path, error_pattern):
    write_jsonl("empty", [])
    with pytest.raises(InputError, match=error_pattern):
        await user.import_file(path)


async def test_failed_import_reports_its_progress_and_resumes(user):
    def fail_during_import(stage, done, total):
        if stage == "Importing":
            raise ModelError("The embedder is down.")

    with pytest.raises(ModelError, match="stopped after 256 of 300"):
        await user.import_file(write_chat_log(300), on_progress=fail_during_import)
    resumed = await user.import_file("chat.jsonl")
    assert (resumed.added, resumed.skipped) == (44, 256)
    positions = {passage.text: passage.position for passage in await list_content_records(user)}
    assert positions == {f"Hive {n}": n % 50 for n in range(300)}


async def test_import_does_not_restore_deleted_records(user):
    files = [SAMPLE, write_jsonl("mem0.json", [{"id": 1, "memory": "Azulejo hates the vet"}])]
    files.append(write_jsonl("chat.json", [{"role": "user", "content": "Azulejo is ill"}]))
    for path in files:
        await user.import_file(path)
    await user.forget(entity="Azulejo")
    assert [(await user.import_file(path)).added for path in files] == [0, 0, 0]
    assert "Azulejo" not in (await export_to_file(user)).read_text()


@pytest.mark.parametrize("order", [("before", "after"), ("after", "before")])
async def test_export_includes_tombstones(memory, user, order):
    await user.import_file(SAMPLE)
    await export_to_file(user, "before")
    await user.forget(entity="Tidewater Labs")
    await export_to_file(user, "after")
    copy = memory.user("copy")
    for name in order:
        await copy.import_file(name)
    assert "Tidewater" not in (await export_to_file(copy)).read_text()
    assert await list_content_records(copy) == await list_content_records(user)


async def test_an_older_file_does_not_undo_a_correction(user):
    await user.set_fact("user", "city", "Braga", at=datetime(2026, 12, 1, tzinfo=UTC))
    await user.import_file(SAMPLE)
    assert await list_valid_values(user, "city") == ["Braga"]


@pytest.mark.parametrize("at", [None, "2024-03-01"])
async def test_an_older_log_does_not_undo_an_edit(user, at):
    path = write_jsonl("log", [build_city_message("Leeds", thread="t", id="m", at=at)])
    await user.import_file(path)
    await user.add_messages([Message(**build_city_message("York", thread="t", id="m"))])
    assert (await user.import_file(path)).added == 0
    assert [passage.text for passage in await list_content_records(user)] == ["I live in York"]


def build_city_message(city, **fields):
    return {"role": "user", "content": f"I live in {city}", **fields}


async def extract_cities(user, model, *cities):
    model.always("notes", notes(*(claim(f"I live in {city}", "city", city) for city in cities)))
    await user.learn()


async def test_undated_log_keeps_its_order_and_precedes_dated_records(user, model):
    await user.set_fact("user", "city", "Porto", at=datetime(2020, 1, 1, tzinfo=UTC))
    rows = [build_city_message("York", thread="z"), build_city_message("Leeds", thread="a")]
    await user.import_file(write_jsonl("log", rows))
    await extract_cities(user, model, "York", "Leeds")
    assert [fact.value for fact in await user.history("user", "city")] == ["York", "Leeds", "Porto"]
    assert await list_valid_values(user, "city") == ["Porto"]


@pytest.mark.parametrize("layout", ["log", "export"])
async def test_future_timestamp_does_not_override_a_correction(user, model, layout):
    tokyo_time = f"{get_current_time() + timedelta(hours=9):%Y-%m-%d %H:%M}"
    fact = {"format": 1, "kind": "fact", "id": derive_episode_id("a", "b"), "at": tokyo_time}
    fact |= {"entity": "user", "key": "city", "value": "Leeds", "text": "Leeds"}
    path = write_jsonl(
        "file", [build_city_message("Leeds", at=tokyo_time) if layout == "log" else fact]
    )
    await user.import_file(path)
    await user.set_fact("user", "city", "Porto")
    await user.import_file(path)
    await extract_cities(user, model, "Leeds")
    assert [fact.value for fact in await user.history("user", "city")] == ["Leeds", "Porto"]
    assert [fact.value for fact in await user.facts(get_current_time() + timedelta(days=1))] == [
        "Porto"
    ]


@pytest.mark.parametrize("layout", ["log", "export"])
@pytest.mark.parametrize("cities", [("York", "Leeds"), ("Leeds", "York")])
async def test_future_timestamps_keep_their_order(user, model, layout, cities):
    def build_row(city):
        at = str(get_current_time() + timedelta(hours=1 + cities.index(city)))
        fact = {"format": 2, "kind": "fact", "id": derive_episode_id("a", city), "at": at}
        fact |= {"entity": "user", "key": "city", "value": city, "text": city}
        return build_city_message(city, at=at, thread=city) if layout == "log" else fact

    await user.import_file(write_jsonl("file", map(build_row, sorted(cities))))
    await extract_cities(user, model, *cities)
    assert tuple(fact.value for fact in await user.history("user", "city")) == cities


@pytest.mark.parametrize("erase_at", [("Checking", None), ("Importing", 256), ("Importing", 260)])
async def test_erasing_stops_an_import_and_leaves_nothing_of_it(memory, user, erase_at):
    def erase_on_progress(stage, done, total):
        if erase_at in ((stage, done), (stage, None)) and not user.repository.get_erasure_time():
            erase_memory(user.repository, memory)

    with pytest.raises(ErasedError, match="import was stopped"):
        await user.import_file(write_chat_log(260), on_progress=erase_on_progress)
    assert await memory.users() == []


async def test_every_field_of_every_record_survives_an_export(memory, user):
    shared_fields = {"at": "2024-03-01T09:30:00.123456+09:00", "thread": "t"}
    metadata = {"from_tool": True, "hidden": True, "message_id": "m"}
    passage = {"kind": "message", "role": "user", "text": "Bees", "position": 3, "name": "Ivo"}
    passage |= {"origins": ["web"], "follows": "", "this_thread_only": True, "failures": 1}
    step = {"tool": "web", "arguments": "{}", "ok": False, "error": "Down", "result": "None"}
    episode = {"kind": "episode", "task": "Bees", "steps": [step], "success": False, "seconds": 0.5}
    fact = {"kind": "fact", "entity": "user", "key": "city", "value": "Riga", "text": "Riga"}
    fact |= {"adopted": True, "this_thread_only": True, "uses": 4, "status": "settled"}
    rows = [
        passage | shared_fields | metadata,
        episode | shared_fields | metadata,
        fact | {"at": shared_fields["at"]},
    ]
    rows.append({"kind": "bookmark", "unfinished": ["Feed"], "from_tool": True, **shared_fields})
    records = [parse_record(row | {"id": derive_episode_id("t", row["kind"])}) for row in rows]
    await user._run(lambda repository: repository.add(records, "set directly"))
    await user.add_document("policy.md", "# Travel\n\nTake the train.")
    path = await export_to_file(user)
    assert {json.loads(line)["format"] for line in path.read_text().splitlines()} == {3}
    await memory.user("copy").import_file(path)
    assert await list_content_records(memory.user("copy")) == await list_content_records(user)


async def test_updated_mem0_memory_replaces_only_its_previous_version(user):
    def build_mem0_row(id, text, day):
        return {"id": id, "memory": text, "created_at": f"2024-03-{day}"}

    await user.import_file(
        write_jsonl(
            "a", [build_mem0_row(1, "Has two hives", 10), build_mem0_row(2, "Likes tea", 11)]
        )
    )
    await user.import_file(write_jsonl("b", [build_mem0_row(1, "Has five hives", 12)]))
    assert [fact.text for fact in await user.facts()] == ["Likes tea", "Has five hives"]


async def test_every_format_is_redacted(user):
    secret = "my password is hunter2"
    record = json.loads(SAMPLE.read_text().splitlines()[0]) | {"text": secret}
    rows = [record, {"memory": secret}, {"role": "user", "content": secret}]
    assert (await user.import_file(write_jsonl("mixed", rows))).added == 3
    assert "hunter2" not in (await export_to_file(user)).read_text()


async def is_dense_retrieval_working(user):
    return "peanuts" in (await user.recall("food allergies")).text


async def test_reembedding_switches_the_embedder_and_changes_no_record(settings):
    async with Memory.open(settings=settings, embeddings=OLD_EMBEDDER) as memory:
        await memory.user("dana").import_file(SAMPLE)
        before = await list_content_records(memory.user("dana"))
    async with Memory.open(settings=settings) as memory:
        user = memory.user("dana")
        with pytest.raises(SettingsError, match="reembed"):
            await user.recall("food")
        assert await user.reembed() == len(before)
        assert await is_dense_retrieval_working(user)
        assert await list_content_records(user) == before
        assert await user.reembed() == await memory.user("nobody").reembed() == 0


def has_every_vector(repository: RecordRepository, count: int) -> bool:
    return (
        len(repository.query([Query([], count + 1, repository.embedder.embed_query("any"))])[0])
        == count
    )


async def test_reembedding_includes_concurrent_writes_with_the_old_embedder(user):
    old_embedder = Memory(user.memory.settings, embeddings=OLD_EMBEDDER).embedder
    writer = replace(user, repository=replace(user.repository, configured_embedder=old_embedder))
    await writer.import_file(write_chat_log(3))

    def write_during_reembedding(stage, done, total):
        add_messages(writer.repository, [Message(role="user", content="A late word")])

    await user.reembed(write_during_reembedding)
    assert has_every_vector(user.repository, 4)


KILLED_REEMBED_SCRIPT = """
import os, signal
from recall_agent import Memory
from recall_agent.memory.reembedding import reembed
from recall_agent.storage.edge import EdgeCollection

original = EdgeCollection.{step}
EdgeCollection.{step} = lambda *args: (original(*args), os.kill(os.getpid(), signal.SIGKILL))
reembed(Memory.open("memory_directory").user("dana").repository)
"""


@pytest.mark.parametrize("step", ["set_vectors", "patch", "drop_vectors"])
async def test_reembedding_recovers_after_sigkill(step):
    async with Memory.open("memory_directory", embeddings=OLD_EMBEDDER) as memory:
        await memory.user("dana").import_file(write_chat_log(260))
    process = subprocess.run([sys.executable, "-c", KILLED_REEMBED_SCRIPT.format(step=step)])
    assert process.returncode == -signal.SIGKILL
    active_embedder = OLD_EMBEDDER if step == "set_vectors" else None
    async with Memory.open("memory_directory", embeddings=active_embedder) as memory:
        assert has_every_vector(memory.user("dana").repository, 260)
    async with Memory.open("memory_directory") as memory:
        await memory.user("dana").reembed()
        assert has_every_vector(memory.user("dana").repository, 260)
