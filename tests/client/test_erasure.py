"""An operation that started before an erasure stores nothing, however the two interleave."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import count

import pytest

from recall_agent import Message
from recall_agent.client.deletion import erase_memory
from recall_agent.errors import ErasedError, RecallError
from recall_agent.memory.facts.operations import set_fact
from recall_agent.memory.records import get_current_time
from recall_agent.memory.transfer import SAMPLE
from tests.client.other_process import erase_user
from tests.storage.files import read_directory_bytes


async def assert_no_records_remain(user):
    assert user.repository.collection.count([]) == 0
    assert user.memory.backend.list_keys() == await user.memory.users() == []


@pytest.mark.parametrize("had_records", [True, False])
async def test_writes_started_before_an_erasure_fail_and_later_ones_succeed(user, had_records):
    if had_records:
        await user.set_fact("user", "city", "Porto")
    stale_user = user.with_start_time(get_current_time())
    await user.erase()
    with pytest.raises(ErasedError):
        await stale_user.set_fact("user", "city", "Leeds")
    await assert_no_records_remain(user)

    await user.set_fact("user", "city", "Ghent")
    with pytest.raises(ErasedError):
        await stale_user.add_messages([Message(role="user", content="I live in Leeds.")])
    assert [fact.value for fact in await user.facts()] == ["Ghent"]
    assert (await user.counts())["message"] == 0


async def test_the_erasure_tombstone_is_per_user_and_omits_the_user_id(user, memory):
    other_user = memory.user("lee").with_start_time(get_current_time())
    await user.set_fact("user", "city", "Porto")
    before = get_current_time().timestamp()
    await user.erase()
    assert before < user.repository.get_erasure_time() < get_current_time().timestamp()
    assert other_user.repository.get_erasure_time() is None
    await other_user.set_fact("user", "city", "Leeds")
    assert user.id.encode() not in read_directory_bytes(memory.settings.data_dir)


async def test_an_erasure_in_another_process_rejects_stale_writes(user, settings):
    await user.set_fact("user", "city", "Porto")
    stale_user = user.with_start_time(get_current_time())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        await asyncio.wrap_future(pool.submit(erase_user, settings, user.id))
    with pytest.raises(ErasedError):
        await stale_user.set_fact("user", "city", "Leeds")
    await assert_no_records_remain(user)


class HookedCollection:
    """A collection proxy that runs `callback` just before call number `call_number`."""

    def __init__(self, collection, call_number, callback):
        self.collection, self.remaining_calls, self.callback = collection, call_number, callback

    def __getattr__(self, name):
        self.remaining_calls -= 1
        if self.remaining_calls == 0:
            self.callback()
        return getattr(self.collection, name)


@pytest.mark.parametrize("had_records", [True, False])
async def test_an_erasure_between_any_two_steps_of_a_write_leaves_nothing(
    user, memory, had_records
):
    for call_number in count(1):
        if had_records:
            await user.set_fact("user", "city", "Porto")
        repository = replace(user.repository, started_at=get_current_time())
        hooked_collection = HookedCollection(
            repository.collection, call_number, lambda: erase_memory(user.repository, memory)
        )
        vars(repository)["collection"] = hooked_collection
        with suppress(ErasedError):
            set_fact(repository, "user", "city", "Leeds")
        if hooked_collection.remaining_calls > 0:
            break
        await assert_no_records_remain(user)
    assert call_number > 4


async def test_a_write_that_begins_during_an_erasure_leaves_no_orphaned_records(user):
    await user.set_fact("user", "city", "Porto")
    repository = replace(user.repository, started_at=get_current_time())
    # The second call is the write itself. The erasure has not written its final tombstone yet.
    vars(repository)["collection"] = HookedCollection(
        repository.collection, 2, repository.collection.drop
    )
    with pytest.raises(RecallError):
        set_fact(repository, "user", "city", "Leeds")
    await assert_no_records_remain(user)


async def test_writers_that_race_an_erasure_leave_nothing(user):
    async def write_until_erased(writer, name):
        with pytest.raises(ErasedError):
            for number in count():
                await writer.set_fact("user", name, str(number))

    await user.set_fact("user", "city", "Porto")
    writers = [
        asyncio.create_task(write_until_erased(user.with_start_time(get_current_time()), name))
        for name in "abcd"
    ]
    await user.set_fact("user", "city", "Leeds")
    await user.erase()
    await asyncio.gather(*writers)
    await assert_no_records_remain(user)


async def test_an_import_interrupted_by_an_erasure_raises(user, memory):
    erased = []

    def erase_once(*_):
        if not erased:
            erased.append(erase_memory(user.repository, memory))

    with pytest.raises(ErasedError):
        await user.import_file(SAMPLE, on_progress=erase_once)
    await assert_no_records_remain(user)


async def test_extraction_works_again_after_an_erasure(user, extract_claims):
    await user.erase()
    claim = {"quote": "I live in Porto", "entity": "user", "key": "city", "value": "Porto"}
    await extract_claims("I live in Porto.", claim)
    assert [fact.value for fact in await user.facts()] == ["Porto"]
