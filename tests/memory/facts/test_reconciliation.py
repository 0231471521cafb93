"""Invariants of `reconcile` for any list of fact versions with the same key."""

from collections import Counter
from datetime import UTC, datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st

from recall_agent.memory.facts.reconciliation import reconcile
from recall_agent.memory.records import Fact, derive_id

START = datetime(2025, 1, 1, tzinfo=UTC)
NOW = START + timedelta(days=8)
VALUES = st.sampled_from(["cello", "piano", "drums"])


@st.composite
def draw_fact_version(draw, use_defaults=False):
    value, at = draw(VALUES), START + timedelta(days=draw(st.integers(0, 6)))
    fields = {"value": value, "at": at}
    if not use_defaults:
        negative = draw(st.booleans())
        fields |= {
            "many": draw(st.booleans()),
            "negative": negative,
            "retracts": value if negative else draw(st.just("") | VALUES),
            "confirmed": draw(st.booleans()),
            "expires_at": draw(st.sampled_from([None, at + timedelta(3), at + timedelta(30)])),
        }
    return Fact(id=derive_id(str(fields)), entity="user", key="instrument", text=value, **fields)


@given(st.lists(draw_fact_version(), min_size=1, max_size=8), st.data())
def test_reconciliation_is_order_independent_and_idempotent(versions, data):
    repeated = versions + data.draw(st.lists(st.sampled_from(versions), max_size=4))
    stored = []
    for fact in data.draw(st.permutations(repeated)):
        stored = reconcile([*stored, fact], NOW)

    assert stored == reconcile(versions, NOW)


@given(st.lists(draw_fact_version(), max_size=8), st.integers(0, 9))
def test_no_value_has_two_valid_versions(versions, day):
    valid_facts = [f for f in reconcile(versions, NOW) if f.is_valid_at(START + timedelta(day))]

    assert (
        max(Counter(f.normalized_value for f in valid_facts if f.confirmed).values(), default=1)
        == 1
    )


@given(
    st.lists(
        draw_fact_version(use_defaults=True), min_size=1, max_size=8, unique_by=lambda fact: fact.at
    )
)
def test_single_valued_key_has_its_latest_value(versions):
    valid_values = [fact.value for fact in reconcile(versions, NOW) if fact.is_valid_at(NOW)]

    assert valid_values == [max(versions, key=lambda fact: fact.at).value]


def test_adopted_retraction_does_not_prevent_later_invalidation():
    def build_city_fact(day, value, **fields):
        at, id = START + timedelta(day), derive_id(day)
        return Fact(id=id, at=at, entity="user", key="city", value=value, text=value, **fields)

    retraction = build_city_fact(
        1, "no longer Porto", retracts="Porto", negative=True, adopted=True
    )
    facts = reconcile([build_city_fact(0, "Porto"), retraction, build_city_fact(2, "Leeds")], NOW)

    assert [fact.value for fact in facts if fact.is_valid_at(NOW)] == ["Leeds"]


@given(st.lists(draw_fact_version(), max_size=8))
def test_unconfirmed_versions_never_change_confirmed_facts(versions):
    def list_confirmed_ids(facts):
        return [f.id for f in reconcile(facts, NOW) if f.confirmed and f.is_valid_at(NOW)]

    assert list_confirmed_ids(versions) == list_confirmed_ids(
        [fact for fact in versions if fact.confirmed]
    )
