from datetime import UTC, datetime, timedelta

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding

from recall_agent import Memory, Message
from recall_agent.errors import InputError, SettingsError, StorageError
from recall_agent.testing import claim, notes

START_TIME = datetime(2025, 3, 1, tzinfo=UTC)


async def test_memory_survives_reopening(tmp_path):
    async with Memory.open(tmp_path / "folder") as memory:
        await memory.user("dana").add_messages([Message(role="user", content="I moved to Porto.")])

    async with Memory.open(tmp_path / "folder") as memory:
        assert "Porto" in (await memory.user("dana").recall("Where did I move to?")).text
    with pytest.raises(StorageError, match="closed"):
        await memory.user("dana").facts()


async def test_each_user_sees_only_their_own_records(memory):
    ids = ["kim", "kim2", "Kim", "k.im", "team/7", "../x", 42, "x" * 400]
    for number, id in enumerate(ids):
        await memory.user(id).set_fact("user", "locker", f"locker {number}")

    for number, id in enumerate(ids):
        result = await memory.user(id).recall("Which locker is mine?")
        assert [fact.value for fact in await memory.user(id).facts()] == [f"locker {number}"]
        assert [f"locker {number}" in item.text for item in result.items] == [True]
    assert await memory.users() == sorted(map(str, ids))


@pytest.mark.parametrize("id", ["", "  ", None, "a\0b", "x" * 3_000])
async def test_an_invalid_user_id_is_rejected(memory, id):
    with pytest.raises(InputError, match="user id"):
        memory.user(id)


async def test_read_operations_create_no_collection(memory, user):
    await user.recall("anything")
    await user.facts()
    await user.consolidate()
    await user.forget(about="anything")

    assert memory.backend.list_keys() == []


@pytest.mark.parametrize("size", [384, 16])
async def test_an_embedder_mismatch_error_names_both_embedders(settings, size):
    async with Memory.open(settings=settings) as memory:
        await memory.user("dana").set_fact("user", "city", "Porto")

    other = DeterministicFakeEmbedding(size=size)
    async with Memory.open(settings=settings, embeddings=other) as memory:
        user, message = memory.user("dana"), r"MiniLM.*DeterministicFake.*recall-agent reembed"
        with pytest.raises(SettingsError, match=message):
            await user.recall("Where do I live?")
        with pytest.raises(SettingsError, match=message):
            await user.set_fact("user", "job", "nurse")
        await user.erase()


async def test_erase_returns_exact_counts_and_keeps_other_users(memory, user):
    other = memory.user("kim")
    await user.add_messages([Message(role="user", content=f"Note {n}") for n in range(270)])
    await other.add_messages([Message(role="user", content=f"Note {n}") for n in range(3)])
    thread_file = memory.get_thread_file_path(user.id)
    thread_file.parent.mkdir(parents=True)
    thread_file.touch()
    assert len([record async for record in user.export() if record.kind == "message"]) == 270

    erased_counts = await user.erase()

    assert erased_counts["message"] == 270
    assert [record async for record in user.export()] == []
    assert (await other.counts())["message"] == 3
    assert not thread_file.parent.exists()


@pytest.mark.parametrize("limit", [1, 7, 50])
async def test_pagination_returns_every_record_once_newest_first(user, limit):
    days = [0] * 20 + [1, 2, 3] + [4] * 9
    await user.add_messages(
        [Message(role="user", content="Hi", at=START_TIME + timedelta(d)) for d in days]
    )

    page = await user.page("message", limit=limit)
    records = page.records
    while page.next:
        page = await user.page("message", page.next, limit)
        records += page.records

    assert len({record.id for record in records}) == len(days)
    assert [(record.at - START_TIME).days for record in records] == days[::-1]
    with pytest.raises(InputError, match="cursor"):
        await user.page("message", "nan")


async def test_why_shows_a_facts_quote_and_message(extract_claims, user):
    [fact] = (
        await extract_claims("Well, I keep bees.", claim("I keep bees", "hobby", "bees"))
    ).facts

    explanation = await user.why(fact.id)

    assert (explanation.record.quote, explanation.message.text) == (
        "I keep bees",
        "Well, I keep bees.",
    )


async def test_a_secret_reaches_no_record_embedder_model_or_log(settings, model):
    token, embedded_texts = "ghp_" + "a1B2c3D4e5" * 3 + "Zz9Yy8", []

    class RecordingEmbeddings(DeterministicFakeEmbedding):
        def _record_text(self, text):
            embedded_texts.append(text)
            return text

        def embed_query(self, text):
            return super().embed_query(self._record_text(text))

        def embed_documents(self, texts):
            return super().embed_documents([self._record_text(text) for text in texts])

    user_text = f"On 2025-03-04 order 88123456 failed at commit 9fceb02d with {token}"
    model.will("notes", notes(claim(user_text, "token", token)))
    async with Memory.open(
        settings=settings, model=model, embeddings=RecordingEmbeddings(size=8)
    ) as memory:
        user = memory.user("dana")
        await user.add_messages([Message(role="user", content="x " * 220 + user_text)])
        learned = await user.learn()
        await user.set_fact(token, token, token, tags=[token], text=token)
        await user.recall(user_text)
        await user.forget(about=f"the {token}", dry_run=True)
        stored = "".join([record.model_dump_json() async for record in user.export()])
        await user.erase()

    observed_text = f"{stored} {embedded_texts} {model.last_prompt('notes')} {learned}"
    assert token[4:20].lower() not in observed_text.lower()
    assert all(expected in stored for expected in ("2025-03-04", "88123456", "9fceb02d"))
