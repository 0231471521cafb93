"""The links between spaces and the users who read them or write to them."""

import shutil

import pytest

from recall_agent import Memory
from recall_agent.errors import CorruptionError, StorageError
from recall_agent.memory.repository.links import list_reader_keys, load_owner_name
from recall_agent.memory.spaces import record_space_reader, withdraw_shared_facts
from recall_agent.settings import SPACE_KEY_PREFIX
from tests.helpers import dump_memory, list_fact_values
from tests.storage.files import read_directory_bytes


@pytest.fixture
def space(memory):
    return memory.space("acme")


def list_reader_ids(space):
    names = (load_owner_name(space.repository, key) for key in list_reader_keys(space.repository))
    return sorted(filter(None, names))


async def test_readers_are_the_recorded_users_who_still_have_a_memory(memory, space, user):
    await space.set_fact("team", "standup", "9:00")
    await memory.space("other").set_fact("team", "standup", "9:30")
    for user_id in (user.id, "acme", "not a reader"):
        await memory.user(user_id).set_fact("user", "city", "Porto")
    for user_id in (user.id, "acme", "has no memory"):
        record_space_reader(space.repository, user_id)

    assert list_reader_ids(space) == ["acme", user.id]
    assert list_reader_ids(memory.space("other")) == []

    await user.erase()
    assert list_reader_ids(space) == ["acme"]
    assert user.id.encode() not in read_directory_bytes(memory.settings.data_dir)


async def test_recording_a_reader_writes_once_and_changes_no_record(memory, space, monkeypatch):
    await space.set_fact("team", "standup", "9:00")
    before = await space.counts(), await dump_memory(space)

    record_space_reader(space.repository, "kim")
    with monkeypatch.context() as patch:
        patch.setattr(type(space.repository.collection), "upsert", None)
        record_space_reader(space.repository, "kim")

    assert (await space.counts(), await dump_memory(space)) == before
    assert "9:00" in (await space.recall("When is the standup?")).text
    assert (await memory.users(), await memory.spaces()) == ([], ["acme"])


async def test_an_erased_space_has_no_readers_and_recording_one_does_not_create_it(
    memory, space, user
):
    await user.set_fact("user", "city", "Porto")
    await space.set_fact("team", "standup", "9:00")
    record_space_reader(space.repository, user.id)
    await space.erase()

    record_space_reader(space.repository, user.id)

    assert list_reader_ids(space) == await memory.spaces() == []


@pytest.fixture
def opened_keys(memory, monkeypatch):
    """The keys of the spaces' collections that are requested from the backend."""
    keys, get_collection = set(), memory.backend.get_collection

    def record_key(key):
        if key.startswith(SPACE_KEY_PREFIX):
            keys.add(key)
        return get_collection(key)

    monkeypatch.setattr(memory.backend, "get_collection", record_key)
    return keys


def get_shard_path(space):
    if space.memory.settings.qdrant_url:
        pytest.skip("Only embedded storage has shard directories.")
    return space.memory.settings.data_dir / "users" / space.repository.key


@pytest.mark.parametrize("operation", ["forget", "export", "erase"])
async def test_only_the_spaces_that_a_user_wrote_to_are_opened(
    memory, space, user, opened_keys, operation
):
    await memory.space("operator only").set_fact("team", "standup", "9:00")
    await memory.space("other").contribute("kim", "user", "city", "Lima")
    await space.contribute("kim", "user", "city", "Lima")
    await space.contribute(user.id, "user", "city", "Porto")
    fact = await user.set_fact("user", "city", "Porto")
    opened_keys.clear()

    if operation == "export":
        assert "said by" in await dump_memory(user)
    else:
        await (user.forget(fact.id) if operation == "forget" else user.erase())
        assert await list_fact_values(space) == ["Lima"]

    settings = memory.settings
    is_exhaustive = settings.qdrant_url and (operation, settings.qdrant_layout) == (
        "erase",
        "per-user",
    )
    assert is_exhaustive or opened_keys == {space.repository.key}


async def test_an_erasure_reaches_a_space_that_was_restored_without_its_links(
    memory, space, user, monkeypatch
):
    if not memory.settings.qdrant_url or memory.settings.qdrant_layout == "shared":
        pytest.skip("Only a server's per-user layout keeps the links apart from the space.")
    await space.contribute("kim", "user", "city", "Lima")
    with monkeypatch.context() as patch:
        patch.setattr("recall_agent.memory.repository.links._add_links", lambda *_: None)
        await space.contribute(user.id, "user", "city", "Porto")

    assert (await user.erase())["contribution"] == 1


async def test_author_links_add_no_name_and_hold_no_user_id(memory, space, user):
    await space.contribute(user.id, "user", "city", "Porto")
    assert (await memory.users(), await memory.spaces()) == ([], ["acme"])

    await user.erase()

    assert (await memory.users(), await memory.spaces()) == ([], ["acme"])
    await memory.close()  # It waits for compaction.
    assert user.id.encode() not in read_directory_bytes(memory.settings.data_dir)
    assert not list(memory.settings.data_dir.rglob("*dana*"))


async def test_a_contribution_that_is_interrupted_after_its_write_is_erased(
    memory, space, user, monkeypatch
):
    def add_and_fail(repository, fact, reason):
        repository.add([fact], reason)
        raise StorageError("Interrupted.")

    await space.set_fact("team", "standup", "9:00")
    await dump_memory(user)
    monkeypatch.setattr("recall_agent.memory.spaces.add_fact", add_and_fail)
    with pytest.raises(StorageError):
        await space.contribute(user.id, "user", "city", "Porto")

    assert (await user.erase())["contribution"] == 1


async def test_contributions_in_an_imported_space_are_erased(memory, space, user, tmp_path):
    await space.contribute(user.id, "user", "city", "Porto")
    lines = [record.model_dump_json() async for record in space.export()]
    (tmp_path / "acme.jsonl").write_text("\n".join(lines))
    copy = memory.space("copy")
    await copy.set_fact("team", "standup", "9:00")
    await dump_memory(user)
    await copy.import_file(tmp_path / "acme.jsonl")

    await user.erase()

    assert await list_fact_values(copy) == ["9:00"]


@pytest.mark.parametrize("format_version", [1, 2, 3])
async def test_a_space_without_links_is_searched_for_every_member(
    memory, space, monkeypatch, format_version
):
    with monkeypatch.context() as patch:
        patch.setattr("recall_agent.memory.repository.links._add_links", lambda *_, **__: None)
        for author_id in ("dana", "kim"):
            await space.contribute(author_id, "user", "city", "Porto")
    space.repository.update_header(format=format_version)

    for author_id in ("dana", "kim"):
        assert (await memory.user(author_id).erase())["contribution"] == 1


async def test_a_space_that_an_earlier_release_can_write_to_is_always_searched(
    memory, space, user, opened_keys, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("recall_agent.memory.repository.links._add_links", lambda *_, **__: None)
        await space.set_fact("team", "standup", "9:00")
    space.repository.update_header(format=2)
    await dump_memory(user)
    opened_keys.clear()

    await dump_memory(user)

    assert opened_keys == {space.repository.key}


@pytest.mark.parametrize("has_links", [True, False])
async def test_a_space_that_is_replaced_by_a_copy_is_searched(settings, tmp_path, has_links):
    async with Memory.open(tmp_path / "copy", settings=settings) as memory:
        await memory.space("acme").contribute("dana", "user", "city", "Porto")
        await dump_memory(memory.user("dana"))
        source = get_shard_path(memory.space("acme"))
    async with Memory.open(tmp_path / "live", settings=settings) as memory:
        await memory.space("acme").contribute("kim", "user", "city", "Lima")
        await dump_memory(memory.user("dana"))
        target = get_shard_path(memory.space("acme"))
    shutil.rmtree(target)
    shutil.move(source, target)
    for path in [] if has_links else target.glob("*.link"):
        path.unlink()

    async with Memory.open(tmp_path / "live", settings=settings) as memory:
        assert (await memory.user("dana").erase())["contribution"] == 1


async def test_a_corrupt_space_is_reported_only_to_its_authors(settings):
    async with Memory.open(settings=settings) as memory:
        path = get_shard_path(memory.space("acme"))
        fact = await memory.user("dana").set_fact("user", "city", "Porto")
        for name in ("acme", "club", "other"):
            await memory.space(name).contribute("dana", "user", "city", "Porto")
        assert withdraw_shared_facts(memory.user("kim").repository, [fact])
    next(path.glob("*/edge_config.json")).unlink()

    async with Memory.open(settings=settings) as memory:
        assert withdraw_shared_facts(memory.user("kim").repository, [fact])
        assert not withdraw_shared_facts(memory.user("dana").repository, [fact])
        for name in ("club", "other"):
            assert await list_fact_values(memory.space(name)) == []
        await memory.user("kim").erase()
        with pytest.raises(CorruptionError, match="Erase again"):
            await memory.user("dana").erase()
