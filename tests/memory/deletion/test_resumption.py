"""A deletion that stops at any write finishes by itself."""

import asyncio
import threading
from itertools import count

import pytest

from recall_agent import Message
from recall_agent.client import deletion
from recall_agent.errors import CorruptionError, StorageError
from recall_agent.memory.deletion import execution
from recall_agent.memory.repository import RecordRepository
from recall_agent.testing import claim
from tests.helpers import dump_memory, list_fact_values


class SimulatedCrash(BaseException):
    pass


async def add_history(user):
    """Store a city, a later one that is to be deleted, and a reply that repeats the later one."""
    await user.set_fact("user", "city", "Leeds", many=True)
    ghent = await user.set_fact("user", "city", "Ghent", many=True)
    await user.add_messages([Message(role="assistant", content="Ghent has a depot.")])
    return ghent


async def test_a_deletion_that_crashes_at_any_write_is_resumed(memory, monkeypatch):
    purged_ids = []
    monkeypatch.setattr(deletion, "_purge_thread_file", lambda _, r: purged_ids.append(r.user_id))
    for crash_index in count(1):
        user = memory.user(f"user {crash_index}")
        ghent, write_indexes = await add_history(user), count()

        def add_crash(write, crash_index=crash_index, write_indexes=write_indexes):
            def write_or_crash(*arguments, **options):
                if next(write_indexes) == crash_index:
                    raise SimulatedCrash
                return write(*arguments, **options)

            return write_or_crash

        with monkeypatch.context() as patch:
            collection_type = type(user.repository.collection)
            for name in ("upsert", "patch", "delete"):
                patch.setattr(collection_type, name, add_crash(getattr(collection_type, name)))
            try:
                await user.forget(ghent.id)
                break
            except SimulatedCrash:
                pass

        assert await list_fact_values(user) == ["Leeds"]
        stored = await dump_memory(user)
        assert "ghent" not in stored and "[forgotten] has a depot" in stored
        assert user.id in purged_ids and user.repository.find_deletion_intents() == []
    assert crash_index > 3


async def test_an_earlier_value_is_valid_again_after_a_crash_before_reconciliation(
    extract_claims, user, monkeypatch
):
    await user.set_fact("user", "city", "Leeds")
    await extract_claims("I moved to Ghent", claim("I moved to Ghent", "city", "Ghent"), thread="a")

    def crash(*arguments):
        raise SimulatedCrash

    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(execution, "reconcile_keys", crash)
        await user.forget(thread="a")

    assert await list_fact_values(user) == ["Leeds"]


async def test_a_cancelled_deletion_still_purges_the_threads(user, monkeypatch):
    started, released, purged = threading.Event(), threading.Event(), threading.Event()
    write_tombstones = RecordRepository.write_tombstones

    def write_when_released(*arguments):
        started.set()
        released.wait()
        write_tombstones(*arguments)

    ghent = await add_history(user)
    monkeypatch.setattr(RecordRepository, "write_tombstones", write_when_released)
    monkeypatch.setattr(deletion, "_purge_thread_file", lambda *arguments: purged.set())
    task = asyncio.create_task(user.forget(ghent.id))
    await asyncio.to_thread(started.wait)

    task.cancel()
    released.set()

    assert await asyncio.to_thread(purged.wait, 60)
    assert "ghent" not in await dump_memory(user)


@pytest.mark.parametrize("error", [CorruptionError, StorageError])
async def test_a_deletion_reaches_an_unreadable_space_once_it_opens(
    memory, user, monkeypatch, error
):
    def raise_error(*arguments):
        raise error("It does not open.")

    space, ghent = memory.space("acme"), await add_history(user)
    for author_id, entity in ((user.id, "user"), (user.id, "depot"), ("kim", "user")):
        await space.contribute(author_id, entity, "city", "Ghent")
    with monkeypatch.context() as patch:
        patch.setattr(RecordRepository, "find_facts_by_author", raise_error)
        await user.forget(ghent.id)
        execution._recent_intent_checks.clear()
        assert await list_fact_values(user) == ["Leeds"]
        [intent] = user.repository.find_deletion_intents()
        assert "ghent" not in intent.model_dump_json().lower() and len(await space.facts()) == 3

    execution._recent_intent_checks.clear()  # As after its TTL, or in another process.
    await user.counts()

    assert sorted(fact.entity for fact in await space.facts()) == ["depot", "kim"]
    assert user.repository.find_deletion_intents() == []
