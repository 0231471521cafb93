import json
from pathlib import Path

import pytest

from recall_agent import Message
from recall_agent.memory.documents import add_document
from recall_agent.memory.records import Document, derive_id, get_current_time
from tests.helpers import dump_memory

SECRET = "My locker code word is marzipan."
TURNS = ["I keep bees", "How many hives?", SECRET, "Marzipan!", "I row on Sundays", "Noted."]
POLICY = f"# Trains\nBook second class.\n\n# Lockers\n{SECRET}\n"


def write_log(texts, first_index=0, **fields):
    rows = [
        {"role": "assistant" if index % 2 else "user", "content": text, **fields}
        for index, text in enumerate(texts)
    ]
    Path("log.json").write_text(json.dumps(rows[first_index:]))
    return "log.json"


async def write_export(owner, name="export.jsonl"):
    Path(name).write_text("\n".join([r.model_dump_json() async for r in owner.export()]))
    return name


async def list_texts(owner, kind="message"):
    return [record.text async for record in owner.export() if record.kind == kind]


async def forget_text(owner, text, kind="message"):
    records = (await owner.page(kind)).records
    await owner.forget(next(record.id for record in records if text in record.text))


@pytest.mark.parametrize(
    "fields", [{}, {"thread": "t"}, {"at": "2024-03-01"}, {"at": "2999-01-01"}]
)
@pytest.mark.parametrize("first_index", [1, 2])
async def test_shifted_log_does_not_restore_a_deleted_turn(user, fields, first_index):
    await user.import_file(write_log(TURNS, **fields))
    await forget_text(user, SECRET)
    result = await user.import_file(write_log([*TURNS, "I moved to Oslo"], first_index, **fields))
    assert "marzipan" not in await dump_memory(user)
    assert result.added == 5 - first_index and result.skipped == 2


async def test_long_message_is_skipped_only_if_all_of_it_was_deleted(user):
    preamble = "Answer as a patient beekeeper would. " * 30
    await user.import_file(write_log([preamble + SECRET]))
    await forget_text(user, "marzipan")
    assert (await user.import_file(write_log([preamble + SECRET], thread="a"))).added == 0
    assert (await user.import_file(write_log([preamble + "Why wax?"], thread="b"))).added == 1


async def test_deleting_a_one_word_turn_spares_the_same_words_elsewhere(user):
    await user.import_file(write_log(["Thanks!", "Noted."], thread="a", at="2024-03-01"))
    await user.forget(thread="a")
    for thread, at, expected in [("b", "2024-03-01", 0), ("c", "2024-02-01", 2)]:
        path = write_log(["Thanks!", "Noted."], thread=thread, at=at)
        assert (await user.import_file(path)).added == expected


async def test_deleted_text_can_be_said_again_and_restored(memory, user):
    await user.import_file(write_log([SECRET]))
    await forget_text(user, SECRET)
    copy = memory.user("copy")
    await copy.import_file(await write_export(user))
    assert (await copy.import_file(write_log([SECRET], thread="t"))).added == 0

    assert await user.add_messages([Message(role="user", content=SECRET)]) == 1
    await copy.import_file(await write_export(user))
    assert await list_texts(copy) == [SECRET]


async def test_export_with_other_ids_does_not_restore_deleted_text(memory, user):
    other = memory.user("other")
    for owner in (other, user):
        await owner.add_messages([Message(role="user", content=SECRET)])
        await owner.set_fact("user", "code word", "marzipan")
        await owner.add_document(f"{owner.id}.md", POLICY)
    await forget_text(user, SECRET)
    await user.forget(entity="marzipan")
    for passage in (await user.page("document")).records:
        if SECRET in passage.text:
            await user.forget(passage.id)
    await user.import_file(await write_export(other))
    assert "marzipan" not in await dump_memory(user)
    assert [document.passages for document in await user.documents()] == [1, 1]


async def test_note_with_another_id_is_not_restored(user):
    for id, expected in [(1, 1), (2, 0)]:
        Path("mem0.json").write_text(json.dumps([{"id": id, "memory": SECRET}]))
        assert (await user.import_file("mem0.json")).added == expected
        await user.forget(about="marzipan")


async def test_content_hashes_differ_between_users(memory):
    hashes = set()
    for owner in map(memory.user, ("dana", "kim")):
        await owner.import_file(write_log([SECRET]))
        await forget_text(owner, SECRET)
        hashes |= {entry.content_hash for entry in owner.repository.find_tombstones()}
    assert len(hashes - {None}) == 2


@pytest.mark.parametrize("name", ["policy.md", "renamed.md"])
async def test_deleted_passage_does_not_return_with_its_document(user, name):
    await user.add_document("policy.md", POLICY)
    await forget_text(user, SECRET, "document")
    await user.add_document(name, POLICY)
    Path(name).write_text(f"# Hotels\nUp to 120 euros.\n\n{POLICY}")
    result = await user.import_file(name)
    assert "marzipan" not in await dump_memory(user)
    assert result.left_out == {"passages that were forgotten": 1}
    assert {document.name: document.passages for document in await user.documents()}[name] == 2
    assert await user.add_document(name, Path(name).read_text()) == 0


async def test_deleted_document_returns_only_through_add_document(user):
    Path("policy.md").write_text(POLICY)
    await user.import_file("policy.md")
    await user.forget_document("policy.md")
    assert (await user.import_file("policy.md")).added == 0
    assert await user.documents() == []

    assert await user.add_document("other.md", POLICY) == 2
    assert await user.add_document("policy.md", POLICY) == 2
    assert (await user.import_file("policy.md")).left_out == {}
    assert [document.passages for document in await user.documents()] == [2, 2]


async def test_unchanged_passages_keep_their_ids_across_versions(memory, user):
    copy, ids = memory.user("copy"), []
    for text in (POLICY, f"# Trains\nBook second class.\n\n# Pets\nNone.\n\n{POLICY}"):
        await user.add_document("policy.md", text)
        await copy.import_file(await write_export(user))
        passages = (await user.page("document")).records
        assert (await copy.page("document")).records == passages
        ids.append({passage.id for passage in passages})
    assert ids[0] < ids[1] and len(ids[1]) == 4


async def test_slower_writer_of_a_shared_passage_leaves_one_complete_version(user, monkeypatch):

    repository_type, add = type(user.repository), type(user.repository).add

    def add_after_another_writer(repository, *args, **kwargs):
        monkeypatch.setattr(repository_type, "add", add)
        add_document(repository, "policy.md", f"{POLICY}\n# Pets\nNone.")
        return add(repository, *args, **kwargs)

    monkeypatch.setattr(repository_type, "add", add_after_another_writer)
    await user.add_document("policy.md", POLICY)
    assert [document.passages for document in await user.documents()] == [2]
    assert "marzipan" in await dump_memory(user)


def write_numbered_log(texts, at=None):
    rows = [{"id": id, "role": "user", "content": text} for id, text in enumerate(texts)]
    Path("log.json").write_text(json.dumps({"id": 1, "at": at, "messages": rows}))
    return "log.json"


@pytest.mark.parametrize("at", [None, "2023-01-01", "2024-03-01", "2025-01-01"])
async def test_logs_with_the_same_ids_and_other_text_are_both_kept(user, at):
    logs = [(["Hello", "I keep bees"], "2024-03-01"), (["Hello", "I row on Sundays"], at)]
    added = [(await user.import_file(write_numbered_log(*log))).added for log in logs * 2]
    assert added == [2, 1, 0, 0]
    assert sorted(await list_texts(user)) == ["Hello", "I keep bees", "I row on Sundays"]

    await forget_text(user, "Sundays")
    assert (await user.import_file(write_numbered_log(*logs[1]))).added == 0


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_message_whose_id_was_edited_or_deleted_is_reported(user, is_deleted):
    await user.import_file(write_numbered_log(["I live in Leeds"]))
    await user.add_messages([Message(id="0", thread="1", role="user", content="I live in York")])
    if is_deleted:
        await forget_text(user, "York")
    result = await user.import_file(write_numbered_log(["I live in Leeds"]))
    assert result.left_out == {"other text under the id of an edited or forgotten message": 1}
    assert (result.added, result.skipped) == (0, 0)


async def test_import_reads_no_unrelated_document(user, monkeypatch):

    collection_type, point_counts = type(user.repository.collection), []
    scroll = collection_type.scroll

    def count_scrolled_points(*args):
        points, start = scroll(*args)
        point_counts[-1] += len(points)
        return points, start

    monkeypatch.setattr(collection_type, "scroll", count_scrolled_points)
    monkeypatch.setattr(Document, "get_embedding_text", lambda passage: "")
    for count in (100, 1_000):
        fields = {"at": get_current_time(), "text": "Rule", "is_last": True}
        documents = (Document(id=derive_id(n), name=str(n), **fields) for n in range(count))
        user.repository.add(documents, "added as a document")
        point_counts.append(0)
        Path("policy.md").write_text(f"Up to {count} euros.")
        await user.import_file("policy.md")
        await user.import_file(write_log([f"I keep {count} hives"]))
    assert max(point_counts) < 10, point_counts
