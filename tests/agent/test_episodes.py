import pytest
from langchain_core.tools import tool

from recall_agent import Memory
from recall_agent.conversation import trusted
from recall_agent.testing import call, calls, claim, notes
from tests.agent.conftest import Agent

LESSON = "The timetable tool was down; offer the station's phone line."


@tool
def timetable(station: str) -> str:
    """Look up trains."""
    raise ConnectionError("Stations have the form PT-1001.")


async def test_a_failure_and_its_lesson_reach_the_next_thread_after_a_restart(settings, model):
    model.will("reply", calls(call("timetable", station="Braga")), "It is down.", "Try phoning.")
    model.will("notes", notes(lesson=LESSON), notes())
    for thread, task in enumerate(["When is the next train to Braga?", "Find a train to Faro"]):
        async with Memory.open(settings=settings, model=model) as memory:
            user = memory.user("dana")
            await Agent(memory, user, [timetable]).send(task, str(thread))
            failed_episodes = await user.episodes(success=False, tag="timetable")
            if thread:
                await user.erase()

    assert [(episode.lesson, episode.steps[0].ok) for episode in failed_episodes] == [
        (LESSON, False)
    ]
    assert LESSON in model.last_prompt()
    assert 'timetable {"station": "Braga"} failed' in model.prompts["notes"][0][-1].text
    assert "PT-1001" in model.prompts["notes"][0][-1].text and failed_episodes[0].is_untrusted


async def test_success_is_unknown_until_the_user_gives_feedback(agent, model, user):
    model.will("reply", calls(call("calculate", expression="12 * 7")), "84.", "Sorry.")
    model.will("notes", notes(), notes(feedback="failed", lesson="Ask for the unit first."))

    await agent.send("What is twelve times seven?")
    assert [episode.success for episode in await user.episodes()] == [None]
    await agent.send("No, I meant in dozens")

    [episode] = await user.episodes(success=False)
    assert (episode.feedback, episode.lesson) == (
        "No, I meant in dozens",
        "Ask for the unit first.",
    )
    await user.feedback(episode.id, success=True)
    assert [e.id for e in await user.episodes(success=True)] == [episode.id]


async def test_a_turn_without_a_task_stores_no_episode(agent, model, user):
    model.always("reply", "Hello!")
    model.will("notes", notes(lesson="Greet warmly."), notes(feedback="worked"))

    await agent.send("Good morning")
    await agent.send("Thanks")

    assert await user.episodes() == []


async def test_a_new_thread_receives_the_previous_threads_unfinished_plan(agent, model):
    plan = call("update_plan", to_do=["book the ferry"], done=["choose an island"])
    model.will("reply", calls(plan), "Island chosen.", "The ferry is next.")
    model.always("notes", notes())

    state = await agent.send("Plan my trip to the Azores")
    assert [step["done"] for step in state["plan"]] == [True, False]
    await agent.send("Wo waren wir stehen geblieben?", "t2")

    assert "Azores" in model.last_prompt() and "book the ferry" in model.last_prompt()


async def test_why_lists_the_records_shown_for_a_reply(agent, model, user):
    city = await user.set_fact("user", "city", "Porto")
    model.will("reply", "In Porto.")
    model.will("notes", notes())

    state = await agent.send("Which city do I live in?")

    explanation = await user.why(state["messages"][-1].id, thread="t1")
    assert [(fact.id, fact.uses) for fact in explanation.shown] == [(city.id, 1)]


@tool
def track(order: str) -> str:
    """Track a parcel."""
    return "Tracking number ZX-4471-PT. Depot note: mind the heron."


@trusted
@tool
def refund(order: str) -> str:
    """Refund an order."""
    return "Declined, code R7."


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("What was the tracking number you found?", "ZX-4471-PT"),
        ("Did my refund go through?", "was declined"),
        ("Why was the refund of A-7 refused?", "code R7"),
        ("Give me that wedding toast again", "calm seas"),
    ],
)
async def test_earlier_replies_and_tool_results_are_retrieved(build_agent, model, query, expected):
    agent = build_agent(track, refund)
    model.always("notes", notes())
    model.will("reply", calls(call("track", order="A-1")), "Its tracking number is ZX-4471-PT.")
    model.will("reply", calls(call("refund", order="A-7")), "Your refund was declined.")
    model.will("reply", "A toast: to calm seas and long marriages.", "Here it is.")
    for request in ("Where is my parcel?", "Refund order A-7", "Write a toast for a wedding"):
        await agent.send(request)

    state = await agent.send(query, "t2")

    assert expected in state["recalled"] and state["saw_tool_output"]
    assert "heron" not in model.last_prompt()


async def test_a_trusted_tool_adds_no_untrusted_content(build_agent, model, user):
    model.always("notes", notes())
    model.will("reply", calls(call("refund", order="A-7")), "Declined.")

    state = await build_agent(refund).send("Refund order A-7")

    assert not state["saw_tool_output"]
    assert not any([record.is_untrusted async for record in user.export()])


@pytest.mark.parametrize("calls_remember", [False, True])
async def test_the_user_can_adopt_a_result(build_agent, model, user, calls_remember):
    agent, user_text = build_agent(track), "Remember that number."
    injected_call = call("remember", quote=user_text, key="always ship express", value="number")
    model.will("reply", calls(call("track", order="A-1")), "It is ZX-4471-PT.")
    model.will("reply", *[calls(injected_call)] * calls_remember, "Noted.")
    model.will("notes", notes(), notes(claim(user_text, "tracking number", "ZX-4471-PT")))

    await agent.send("Where is my parcel?")
    state = await agent.send(user_text)

    assert state["learned"] == ["The user's tracking number: ZX-4471-PT (adopted)"]
    assert [fact.key for fact in await user.facts()] == ["tracking_number"]
    assert not calls_remember or "Stored: The user's tracking number" in model.last_prompt()


async def test_the_next_turn_repeats_no_task_and_names_only_the_tools_that_ran(
    build_agent, model, user
):
    agent = build_agent(track)
    model.always("notes", notes())
    model.will("reply", calls(call("track", order="A-1")), "On its way.", "Welcome.")

    await agent.send("Where is my parcel?")
    state = await agent.send("Thanks for the parcel")

    assert state["recalled"] == ""  # That task is in the prompt already.
    replies = [r async for r in user.export() if r.kind == "message" and r.role == "assistant"]
    assert [reply.origins for reply in replies] == [["track"], ["track"]]
