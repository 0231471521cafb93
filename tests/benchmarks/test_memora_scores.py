from benchmarks.memora import Session, score_extraction
from recall_agent.testing import claim


def build_session(thread, operation, **item):
    return Session(thread, [], [], operation, "category", item)


async def test_a_wrong_or_duplicate_quantity_lowers_precision(extract_claims):
    sessions = [build_session(thread, "add", amount=4.2) for thread in "ab"]
    coffee = claim("Coffee", "expense", "coffee", type="event", quantity=4.2)
    first = await extract_claims("Coffee", coffee, coffee, thread="a")
    second = await extract_claims("Coffee", coffee | {"quantity": 5}, thread="b")

    counts = score_extraction("user", sessions, first.facts + second.facts)

    assert [counts[f"quantities {name}"] for name in ("correct", "stored", "expected")] == [1, 3, 2]
