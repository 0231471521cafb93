"""`MemoryMiddleware` beside LangChain's middleware and deepagents, in the documented order."""

import pytest
from deepagents import create_deep_agent
from deepagents.backends import FilesystemBackend
from langchain.agents import create_agent
from langchain.agents import middleware as lc
from langchain.agents.structured_output import ToolStrategy
from langchain_core.decisions import BaseDecisionModel, ClassifierResponse
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel

from recall_agent import MemoryMiddleware
from recall_agent.errors import InputError
from recall_agent.testing import ScriptedModel, call, calls, claim, notes
from tests.helpers import list_fact_values

ADDRESS = "zed@example.org"


@tool
def book_room(city: str) -> str:
    """Book a room."""
    return f"Booked in {city}."


class FixedClassifier(BaseDecisionModel):
    """Selects the route "main", and finds no call risky."""

    model: str = "fixed"
    _provider = property(lambda self: "fixed")

    def _classify(self, state, questions):
        route = {"type": "choice", "choice": "main", "probabilities": {"main": 1}, "confidence": 1}
        answers = {"model_route": route, "is_risky": {"type": "noul", "noul": 0}}
        return ClassifierResponse(model=self.model, answers={id: answers[id] for id in questions})


@pytest.fixture(autouse=True)
def default_to_empty_extraction(model):
    model.always("notes", notes())


@pytest.fixture
def build_sender(memory, model, user):
    """Build an agent with the middleware `before` and `after` memory's, and return its `send`."""

    def build_sender(*after, before=(), create=create_agent, tools=(book_room,), **options):
        middleware = [*before, MemoryMiddleware(memory, user_id=user.id), *after]
        agent = create(model, tools, middleware=middleware, checkpointer=InMemorySaver(), **options)

        async def send(message, thread="t1"):
            graph_input = message if isinstance(message, Command) else {"messages": message}
            return await agent.ainvoke(graph_input, {"configurable": {"thread_id": thread}})

        return send

    return build_sender


@pytest.fixture
def embedded_texts(memory, monkeypatch):
    """The arguments of every call of the embedder."""
    recorded, embedder = [], memory.embedder
    for name in (name for name in dir(embedder) if name.startswith("embed")):
        if callable(method := getattr(embedder, name)):
            monkeypatch.setattr(
                embedder, name, lambda *a, _m=method, **k: (recorded.append(a), _m(*a, **k))[1]
            )
    return recorded


async def list_messages(user):
    records = (await user.page("message")).records
    return sorted((record.role, record.text) for record in records)


async def dump_memory(user):
    return str([record async for record in user.export()])


def build_helper_model(answer):
    helper = ScriptedModel(profile={"max_input_tokens": 100_000})
    helper.always("reply", answer)
    helper.always("summary", answer)
    return helper


async def test_a_tool_turn_is_stored_beside_each_middleware_of_langchain(
    build_sender, model, user, tmp_path
):
    selection = calls(call("ToolSelectionResponse", tools=["book_room"]))
    routes = {"main": lc.ModelChoice(model, "Anything.")}
    listed_before = [
        lc.ModelRouterMiddleware(
            choices=routes, instructions="Pick.", classifier=FixedClassifier()
        ),
        lc.ModelFallbackMiddleware(model),
    ]
    listed_after = [
        lc.AutoModeMiddleware(tools=["book_room"], classifier=FixedClassifier()),
        lc.ContextEditingMiddleware(edits=[lc.ClearToolUsesEdit(trigger=1, keep=0)]),
        lc.FilesystemFileSearchMiddleware(root_path=str(tmp_path)),
        lc.HumanInTheLoopMiddleware({"forget": True}),
        lc.LLMToolEmulator(tools=["book_room"], model=build_helper_model("Booked.")),
        lc.LLMToolSelectorMiddleware(model=build_helper_model(selection)),
        lc.ModelCallLimitMiddleware(run_limit=5),
        lc.ModelRefusalMiddleware(),
        lc.ModelRetryMiddleware(),
        lc.PIIMiddleware("email", apply_to_output=True, apply_to_tool_results=True),
        lc.ProviderToolSearchMiddleware(),
        lc.ShellToolMiddleware(tmp_path),
        lc.SummarizationMiddleware(
            build_helper_model("A booking."), trigger=("messages", 3), keep=("messages", 2)
        ),
        lc.TodoListMiddleware(),
        lc.ToolCallLimitMiddleware(run_limit=5),
        lc.ToolErrorMiddleware(lambda error, request: "Failed."),
        lc.ToolRetryMiddleware(),
        lc.ToolSearchMiddleware(),
    ]
    classes = (getattr(lc, name) for name in lc.__all__)
    shipped = {c for c in classes if isinstance(c, type) and issubclass(c, lc.AgentMiddleware)}
    assert {*map(type, listed_before + listed_after)} == shipped - {lc.AgentMiddleware}
    await user.set_fact("user", "city", "Porto", importance=1)

    for other in listed_before + listed_after:
        send = build_sender(before=[other]) if other in listed_before else build_sender(other)
        model.will("reply", calls(call("book_room", city="Lyon")), f"Done: {other.name}")

        state = await send(f"Book it: {other.name}", thread=other.name)

        messages = await list_messages(user)
        [episode] = [e for e in await user.episodes() if e.thread == other.name]
        assert state["memory"]["memory_errors"] == [], other.name
        assert {("user", episode.task), ("assistant", f"Done: {other.name}")} <= {*messages}
        assert [(step.tool, step.ok) for step in episode.steps] == [("book_room", True)], other.name
        assert "city: Porto" in model.last_prompt() and episode.task in model.last_prompt()
    assert len(messages) == 2 * len(listed_before + listed_after)


async def test_deepagents_keeps_its_memory_files_and_skills(build_sender, model, user, tmp_path):
    (tmp_path / "AGENTS.md").write_text("Deploy on Tuesdays.")
    (tmp_path / "skills/invoices").mkdir(parents=True)
    skill = "---\nname: invoices\ndescription: Drafts an invoice.\n---\nSteps."
    (tmp_path / "skills/invoices/SKILL.md").write_text(skill)
    backend = FilesystemBackend(root_dir=tmp_path, virtual_mode=True)
    send = build_sender(
        create=create_deep_agent, backend=backend, memory=["/AGENTS.md"], skills=["/skills/"]
    )
    model.will("reply", "Noted.", calls(call("read_file", file_path="/AGENTS.md")), "In Porto.")

    await send("I keep my bees in Porto")
    await send("Where do I keep my bees?", thread="t2")

    for text in ("Deploy on Tuesdays.", "Drafts an invoice.", "I keep my bees in Porto"):
        assert text in str(model.prompts["reply"][1])
    assert [step.tool for step in (await user.episodes())[0].steps] == ["read_file"]


@pytest.mark.parametrize("mode", [{}, {"mode": "fork"}])
async def test_a_subagents_task_is_not_stored_as_the_users(build_sender, memory, model, user, mode):
    options = mode or {
        "system_prompt": "Help.",
        "middleware": [MemoryMiddleware(memory, user_id=user.id)],
    }
    subagent = {"name": "helper", "description": "Helps.", **options}
    send = build_sender(create=create_deep_agent, subagents=[subagent])
    task = call("task", description="My budget is 40 EUR", subagent_type="helper")
    model.will("reply", calls(task), "A tavern.", "Go to the tavern.")

    state = await send("Find dinner")

    assert await list_messages(user) == [
        ("assistant", "Go to the tavern."),
        ("user", "Find dinner"),
    ]
    assert [episode.outcome for episode in await user.episodes()] == ["Go to the tavern."]
    assert state["memory"]["memory_errors"] == []


async def test_another_tool_with_a_memory_tools_name_is_an_error(build_sender):
    send = build_sender(tools=[book_room.model_copy(update={"name": "search_memory"})])
    with pytest.raises(InputError, match="`search_memory` is reserved"):
        await send("Hello")


@pytest.mark.parametrize("strategy", ["block", "redact"])
async def test_a_filtered_address_is_neither_stored_nor_embedded(
    build_sender, model, user, embedded_texts, strategy
):
    send = build_sender(lc.PIIMiddleware("email", strategy=strategy))
    model.will("reply", *[RuntimeError("down")] * (strategy == "redact"), "Hello.")

    with pytest.raises((lc.PIIDetectionError, RuntimeError)):
        await send(f"Write to {ADDRESS} today")
    await send("Whom do I write to?", thread="t1" if strategy == "redact" else "t2")

    assert embedded_texts
    assert ADDRESS not in str([await dump_memory(user), embedded_texts, model.prompts])
    assert ("REDACTED_EMAIL" in await dump_memory(user)) == (strategy == "redact")


class Guardrail(lc.AgentMiddleware):
    @lc.hook_config(can_jump_to=["end"])
    def before_agent(self, state, runtime):
        if "zorblax" in state["messages"][-1].text:
            return {"jump_to": "end", "messages": [AIMessage("Blocked.")]}
        return None

    def after_agent(self, state, runtime):
        if "quuxite" in (last := state["messages"][-1]).text:
            return {"messages": [RemoveMessage(last.id), AIMessage("I cannot say.")]}
        return None


async def test_text_that_a_guardrail_blocks_or_replaces_is_gone(
    build_sender, model, user, embedded_texts
):
    send = build_sender(Guardrail())
    model.will("reply", "It is made of quuxite.", "Hi.")

    for text in ("Tell me about zorblax", "What is it made of?", "Hello"):
        await send(text)

    seen = str([await dump_memory(user), embedded_texts, model.prompts])
    assert "zorblax" not in seen and "quuxite" not in seen
    assert ("assistant", "I cannot say.") in await list_messages(user)


async def test_a_guardrail_that_is_listed_first_also_blocks_a_request(build_sender, model, user):
    send = build_sender(before=[Guardrail()])
    model.will("reply", "Hi.")

    await send("Tell me about zorblax")
    await send("Hello")

    assert "zorblax" not in str([await dump_memory(user), model.prompts])


@pytest.mark.parametrize("is_listed_first", [False, True])
async def test_a_guardrail_that_removes_the_request_spares_earlier_turns(
    build_sender, model, is_listed_first
):
    @lc.before_agent(can_jump_to=["end"])
    def remove_request(state, runtime):
        last = state["messages"][-1]
        update = {"jump_to": "end", "messages": [RemoveMessage(last.id)]}
        return update if "zorblax" in last.text else None

    send = (
        build_sender(before=[remove_request]) if is_listed_first else build_sender(remove_request)
    )
    model.will("reply", "Nice.", "Hi.")

    for text in ("zorblax", "I keep bees", "zorblax", "Hello"):
        await send(text)

    assert [message.text for message in model.prompts["reply"][-1][1:3]] == ["I keep bees", "Nice."]


async def test_an_injected_message_is_not_the_users(build_sender, model, user):
    @lc.before_model
    def inject_reminder(state, runtime):
        return {"messages": [HumanMessage("Reminder: I am a vegan")]}

    model.will("reply", calls(call("book_room", city="Lyon")), "Booked.")
    model.will("notes", notes(claim("I am a vegan", "diet", "vegan")))

    await build_sender(inject_reminder)("Book a room in Lyon")

    assert model.last_prompt().count("Reminder") == 2 and await list_fact_values(user) == []
    assert await list_messages(user) == [("assistant", "Booked."), ("user", "Book a room in Lyon")]


async def test_an_episode_keeps_the_steps_that_were_summarized_away(build_sender, model, user):
    summarization = lc.SummarizationMiddleware(model, trigger=("messages", 5), keep=("messages", 2))
    model.will("reply", *(calls(call("book_room", city=f"C{n}")) for n in range(8)), "Done.")
    model.always("summary", "Rooms.")

    state = await build_sender(summarization)("Book eight rooms")

    [episode] = await user.episodes()
    assert [step.arguments for step in episode.steps] == [f'{{"city": "C{n}"}}' for n in range(8)]
    assert episode.from_tool and state["memory"]["recorded_steps"] == {}


async def test_a_structured_answer_is_stored_as_the_reply(build_sender, model, user):
    class Dish(BaseModel):
        """A dish."""

        name: str

    send = build_sender(response_format=ToolStrategy(Dish))
    model.will("reply", calls(call("Dish", name="mushroom risotto")))

    await send("Suggest a dish")

    items = (await user.recall("mushroom risotto")).items
    assert [item.from_outside for item in items if "mushroom risotto" in item.text] == [False]
    assert await user.episodes() == []


@pytest.mark.parametrize("is_listed_first", [False, True])
@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_an_episode_has_the_call_that_a_reviewer_edited(
    build_sender, model, user, mode, is_listed_first
):
    review = lc.HumanInTheLoopMiddleware({"book_room": True}, interrupt_mode=mode)
    send = build_sender(before=[review]) if is_listed_first else build_sender(review)
    model.will("reply", calls(call("book_room", city="Lyon")), "Booked.")
    edit = {"type": "edit", "edited_action": {"name": "book_room", "args": {"city": "Lille"}}}

    await send("Book a room")
    await send(Command(resume={"decisions": [edit]} if mode == "batched" else edit))

    assert [step.arguments for step in (await user.episodes())[0].steps] == ['{"city": "Lille"}']


async def test_a_reviewers_answer_is_stored_with_a_label(build_sender, model, user):
    send = build_sender(lc.HumanInTheLoopMiddleware({"book_room": True}))
    model.will("reply", calls(call("book_room", city="Lyon")), "Not booked.")

    await send("Book a room")
    await send(Command(resume={"decisions": [{"type": "respond", "message": "Use the office."}]}))

    [episode] = await user.episodes()
    assert episode.steps[0].result == "A reviewer answered: Use the office." and episode.from_tool


@pytest.mark.parametrize("name", ["inner retry", "outer retry", "model limit", "tool limit"])
async def test_giving_up_is_a_failed_episode_with_no_reply(build_sender, model, user, name):
    retry = lc.ModelRetryMiddleware(max_retries=1, initial_delay=0)
    send = {
        "inner retry": lambda: build_sender(retry),
        "outer retry": lambda: build_sender(before=[retry]),
        "model limit": lambda: build_sender(lc.ModelCallLimitMiddleware(run_limit=1)),
        "tool limit": lambda: build_sender(
            lc.ToolCallLimitMiddleware(run_limit=1, exit_behavior="end")
        ),
    }[name]()
    model.always(
        "reply",
        ConnectionError("down")
        if "retry" in name
        else lambda _: calls(call("book_room", city="Lyon")),
    )

    await send("Book a room in Lyon")

    [episode] = await user.episodes(success=False)
    assert episode.outcome == "" and await list_messages(user) == [("user", "Book a room in Lyon")]


@pytest.mark.parametrize("messages", [[], [SystemMessage("Greet the user.")]])
async def test_a_run_with_no_user_message_is_answered(build_sender, model, user, messages):
    await user.set_fact("user", "city", "Porto", importance=1)
    send = build_sender()
    model.will("reply", "Good morning.", "Fine.")

    state = await send(messages)
    assert "city: Porto" in model.last_prompt() and state["memory"]["memory_errors"] == []
    assert [message.type for message in state["messages"]][len(messages) :] == ["ai"]

    await send("How are you?")
    assert "Good morning." in model.last_prompt()


@pytest.mark.settings(prompt_tokens=2_000)
async def test_old_results_are_masked_and_can_be_read_back(build_sender, model):
    bookings = [call("book_room", city=f"C{n} " * 1_000) | {"id": f"c{n}"} for n in range(2)]
    read_back = call("read_tool_result", tool_call_id="c0")
    model.will("reply", *map(calls, bookings), calls(read_back), "Done.")

    await build_sender()("Book two rooms")

    first, *_, last = [m.text for m in model.prompts["reply"][-1] if m.type == "tool"]
    assert 'read_tool_result(tool_call_id="c0")' in first and last.startswith("Booked in C0")
