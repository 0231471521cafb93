import pytest

from recall_agent import Message
from recall_agent.models.heuristics import EXAMPLES
from recall_agent.testing import claim, notes

pytestmark = pytest.mark.settings(small_model_aids=True)


async def run_extraction(user, model, user_text, *claims, **fields):
    await user.add_messages([Message(role="user", content=user_text)])
    model.will("notes", notes(*claims, **fields))
    return await user.learn()


@pytest.mark.parametrize(
    ("user_text", "value", "reason"),
    [
        ("Suppose I owned a boat.", "boat", "what-if"),
        ("I'm a spy. Just kidding!", "spy", "joke"),
        ("Do I like jazz?", "jazz", "question"),
        ("Write a poem on owls", "owls", "one-off"),
        ("I like tea", "tea with rum", "Most of its value"),
    ],
)
async def test_a_small_models_false_claims_are_rejected(user, model, user_text, value, reason):
    learned = await run_extraction(user, model, user_text, claim(value.split()[0], "has", value))

    assert learned.facts == [] and reason in learned.rejected[0].reason


async def test_a_fact_about_another_person_is_assigned_to_that_entity(user, model):
    user_text = "My neighbour can't eat gluten."

    learned = await run_extraction(user, model, user_text, claim(user_text, "avoids", "gluten"))

    assert [fact.entity for fact in learned.facts] == ["neighbour"]


async def test_copied_examples_store_nothing_and_a_false_private_flag_deletes_nothing(user, model):
    example_claims = [
        fact | {"quote": "I keep bees"} for facts in EXAMPLES.values() for fact in facts
    ]

    learned = await run_extraction(
        user, model, "I keep bees", *example_claims, private=["I keep bees"]
    )

    assert (learned.facts, len(learned.rejected)) == ([], len(example_claims))
    assert (await user.counts())["message"] == 1


@pytest.mark.parametrize(
    ("user_text", "is_shown"), [("Which city?", False), ("I moved. Tips?", True)]
)
async def test_known_facts_are_omitted_for_a_question_only_message(
    user, model, user_text, is_shown
):
    await user.set_fact("user", "city", "Porto")

    await run_extraction(user, model, user_text)

    assert ("Porto" in model.last_prompt("notes")) is is_shown


async def test_a_move_does_not_expire_even_if_claimed_as_temporary(user, model):
    user_text = "I moved to York last week."

    learned = await run_extraction(
        user, model, user_text, claim(user_text, "city", "York", temporary=True)
    )

    assert [fact.expires_at for fact in learned.facts] == [None]
