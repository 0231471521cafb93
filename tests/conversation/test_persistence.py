import pytest

from recall_agent.testing import call, calls, claim, notes, picks
from tests.helpers import dump_memory

PHONE_CLAIM = claim("My phone is 900412", "phone", "900412")


def build_plan_call(*steps):
    return calls(call("update_plan", to_do=list(steps), done=[]))


@pytest.fixture(autouse=True)
def set_default_responses(model):
    model.always("notes", notes())
    model.always("reply", "Right.")


@pytest.mark.parametrize("deletion_thread", ["t1", "t2"])
async def test_an_unrelated_deletion_keeps_the_open_steps(agent, model, user, deletion_thread):
    model.will("notes", notes(PHONE_CLAIM))
    await agent.send("My phone is 900412")
    model.will("reply", build_plan_call("pack the tent", "text 900412"))
    await agent.send("Organise the trek")
    model.will("reply", calls(call("forget", what="phone")))
    model.will("forget", picks("| phone"))

    await agent.send("Forget my number", deletion_thread)

    assert "900412" not in await dump_memory(user)
    assert "Unfinished: pack the tent" in (await agent.send("Hello again", "t3"))["recalled"]
    assert (await agent.send("Go on"))["plan"] == [{"step": "pack the tent", "done": False}]


async def test_deleting_a_turn_deletes_its_plan_steps_without_a_term_match(agent, model, user):
    model.will("reply", build_plan_call("call a lawyer"))
    await agent.send("離婚の準備を手伝って")
    await agent.send("Thanks")
    [request] = [r async for r in user.export() if r.kind == "message" and "離婚" in r.text]

    await user.forget(request.id)
    await agent.send("Hello")

    assert "lawyer" not in await dump_memory(user) + model.last_prompt()


@pytest.mark.parametrize("privacy_prefix", ["Off the record:", "Entre nous :"])
async def test_a_private_turn_does_not_change_the_stored_plan(agent, model, user, privacy_prefix):
    model.will("reply", build_plan_call("pack the tent"))
    await agent.send("Organise the trek")
    model.will("reply", build_plan_call("pack the tent", "see a midwife"))
    model.will("notes", *[notes(private=["I am pregnant"])] * privacy_prefix.startswith("Entre"))

    await agent.send(f"{privacy_prefix} I am pregnant")
    await agent.send("Thanks")

    assert "midwife" not in await dump_memory(user)
    assert "Unfinished: pack the tent" in (await agent.send("Hello again", "t2"))["recalled"]


async def test_a_thread_summary_survives_a_private_last_turn(agent, model, user):
    await agent.send("Tell me about stoves", "older")
    await agent.send("Organise the trek")
    model.will("notes", notes(private=["I am pregnant"]))
    await agent.send("Entre nous : I am pregnant")

    assert "Last request: Organise the trek" in (await user.search(kind="bookmark")).items[0].text


@pytest.mark.settings(history_tokens=1, history_turns=1)
async def test_a_thread_instruction_leaks_through_no_summary_or_episode(agent, model):
    user_text = "For this chat only, answer in French"
    rule = claim(user_text, "language", "French", type="instruction", this_thread_only=True)
    model.will("notes", notes(rule))
    model.will("reply", calls(call("calculate", expression="6 * 7")))
    model.always("summary", "They want answers in French.")
    await agent.send(f"{user_text}. What is six times seven?")
    await agent.send("Thanks")

    recalled = (await agent.send("What did I get for six times seven?", "t2"))["recalled"]

    assert "6 * 7" in recalled and "French" not in recalled
