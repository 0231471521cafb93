"""Incremental reconciliation of a long history gives the same result as full reconciliation."""

import asyncio
import random
from datetime import UTC, datetime, timedelta

import pytest

from recall_agent.memory.facts import versions
from recall_agent.memory.facts.normalization import build_fact
from recall_agent.memory.facts.reconciliation import get_fact_order, reconcile
from recall_agent.memory.records import Fact, get_current_time
from recall_agent.memory.repository import queries

START = datetime(2025, 1, 1, tzinfo=UTC)


def assert_matches_full_reconciliation(record_repository):
    def list_fact_states(facts):
        return [(f.id, f.status, f.ends_at, f.replaced, f.mentions, f.importance) for f in facts]

    stored = sorted(record_repository.scan(Fact), key=get_fact_order)
    assert list_fact_states(stored) == list_fact_states(reconcile(stored, get_current_time()))


@pytest.mark.parametrize(
    ("value", "fields"), [("Town {}", {}), ("Town {}", {"value_type": "place"}), ("Porto", {})]
)
async def test_records_read_per_update_do_not_grow_with_history(user, monkeypatch, value, fields):
    parse_as, reads = queries.parse_as, []
    monkeypatch.setattr(
        queries, "parse_as", lambda *arguments: reads.append(1) or parse_as(*arguments)
    )
    read_counts = []
    for number in range(3 * versions.INCREMENTAL_THRESHOLD):
        reads.clear()
        at = START + timedelta(number)
        fact = await user.set_fact("user", "city", value.format(number), at=at, **fields)
        read_counts.append(len(reads))
    assert max(read_counts[versions.INCREMENTAL_THRESHOLD + 1 :]) < 10
    assert await user.facts() == [fact]
    assert_matches_full_reconciliation(user.repository)


@pytest.mark.parametrize("seed", range(4))
def test_random_versions_match_full_reconciliation(user, monkeypatch, seed):
    monkeypatch.setattr(versions, "INCREMENTAL_THRESHOLD", 0)
    rng = random.Random(seed)

    def build_random_fact(day):
        at = START + timedelta(day - rng.choice([0, 0, 0, 0, 0, 1, 3]))
        flags = ("many", "negative", "adopted", "hidden")
        return build_fact(
            user.repository,
            "user",
            "instrument",
            rng.choice(["cello", "piano", "drums"]),
            at=at,
            confirmed=rng.random() < 0.8,
            importance=rng.random(),
            expires_at=rng.choice([None, None, at + timedelta(1), at + timedelta(4)]),
            **{flag: rng.random() < 0.2 for flag in flags},
        )

    for day in range(50):
        versions.add_facts(
            user.repository, [build_random_fact(day) for _ in range(rng.choice([1, 1, 2]))], "test"
        )
        assert_matches_full_reconciliation(user.repository)


async def test_concurrent_writes_match_full_reconciliation(user, monkeypatch):
    monkeypatch.setattr(versions, "INCREMENTAL_THRESHOLD", 0)
    for _ in range(10):
        towns = ("Porto", "Leeds", "Porto")
        await asyncio.gather(*(user.set_fact("user", "city", town) for town in towns))
        assert_matches_full_reconciliation(user.repository)
