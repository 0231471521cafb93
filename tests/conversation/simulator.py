"""Seeded random conversations, with a chat model that echoes every canary in its prompt.

A canary is a unique random word that matches `CANARY_PATTERN`, so that a leak can be detected.
A deleted value is a canary and `SHARED_WORD`, which the bystanders have as well.
"""

import asyncio
import random
import re
import threading
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime
from itertools import count
from unittest.mock import patch

from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from recall_agent import MemoryMiddleware
from recall_agent.agent.graph import build_graph
from recall_agent.agent.tools import TOOLS
from recall_agent.client import deletion
from recall_agent.testing import call, calls, claim, notes, picks
from recall_agent.threads.metadata import BOOKKEEPING_TOOL_NAMES, split_turns

CANARY_PATTERN = re.compile(r"Zq[a-z]{7}")
SHARED_WORD = "Harbour"
SPACE = "acme"
# At least the number of writes in the deletion of a fact, and of a shared one.
MAX_STEPS, MAX_SHARED_STEPS = 12, 24
_MASKABLE_PATTERN = rf"(?:(?:Zq[a-z]{{7}}|{SHARED_WORD}|\[forgotten\]) ?)+"


class LeakError(AssertionError):
    """A deleted or private value is in a record, a prompt, a checkpoint or a file."""


class BystanderError(AssertionError):
    """Something that was not deleted changed by more than a masked span."""


class SimulatedKill(BaseException):
    pass


@tool
def look_up(words: str) -> str:
    """Look something up."""
    return f"Found {words} at depot 12"


def echo_canaries(prompt):
    return " ".join(dict.fromkeys(CANARY_PATTERN.findall(str(prompt))))


def extract_notes(prompt):
    """Return the notes that an error-free extraction model would give, and one invented claim."""
    user_texts = re.findall(r"(?m)^User: (.*)", prompt[-1].text)
    matches = filter(None, (re.fullmatch(r"My (\w+) is (.+)", text) for text in user_texts))
    invented = claim("Nobody said this", "guess", echo_canaries(prompt)[:9] or "nothing")
    return notes(
        *(claim(match[0], match[1], match[2], importance=5) for match in matches),
        *[invented] * ("Look up" in prompt[-1].text),
        private=[text for text in user_texts if "between us" in text],
        lesson=f"Mind {echo_canaries(prompt)}" if "Step:" in prompt[-1].text else "",
    )


def set_echo_responses(model):
    model.always("notes", extract_notes)
    model.always("reply", lambda prompt: f"Right: {echo_canaries(prompt)}, near the {SHARED_WORD}.")
    model.always("summary", lambda prompt: f"They spoke of {echo_canaries(prompt)}")


class Participant:
    """One user with an agent. Their threads are in the terminal's file, or in another saver."""

    def __init__(self, user, graph, has_thread_file):
        self.user, self.graph, self.has_thread_file = user, graph, has_thread_file
        self.texts_by_thread, self.purged_version = {}, ""

    async def load_messages(self, thread):
        state = await self.graph.aget_state({"configurable": {"thread_id": thread}})
        return state.values.get("messages", [])


@asynccontextmanager
async def open_simulator(memory, model, seed, *, tools=(), use_file=None):
    """Yield a simulator. By default, `seed` also selects its kind of agent and of saver."""
    set_echo_responses(model)
    use_file = seed % 3 != 0 if use_file is None else use_file
    use_middleware = seed % 5 == 4
    async with AsyncExitStack() as stack:
        participants = []
        for user in (memory.user("dana"), memory.user("kim")):
            saver = InMemorySaver()
            if use_file:
                (path := memory.get_thread_file_path(user.id)).parent.mkdir(parents=True)
                saver = await stack.enter_async_context(
                    AsyncSqliteSaver.from_conn_string(str(path))
                )
            if use_middleware:
                middleware = [MemoryMiddleware(memory)]
                graph = create_agent(model, [look_up], middleware=middleware, checkpointer=saver)
            else:
                graph = build_graph(memory, tools=[*TOOLS, look_up, *tools], checkpointer=saver)
            participants.append(Participant(user, graph, use_file))
        yield ConversationSimulator(model, *participants, seed, has_plan=not use_middleware)


class ConversationSimulator:
    """Sends random turns and deletions, and raises `LeakError` or `BystanderError`."""

    def __init__(self, model, owner, member, seed, *, has_plan):
        self.model, self.owner, self.member, self.has_plan = model, owner, member, has_plan
        self.user, self.space = owner.user, owner.user.memory.space(SPACE)
        self.random, self.threads = random.Random(seed), "ab"
        self.context = {"learn_in_background": seed % 2 == 1, "spaces": [SPACE]}
        self.facts, self.deleted_values, self.private_values = [], set(), set()
        self.erasable_request_ids, self.shared_ids, self.counts = set(), set(), Counter()

    def generate_canary(self):
        return "Zq" + "".join(self.random.choices("bcdfghjklmnprtvw", k=7))

    def generate_value(self):
        return f"{self.generate_canary()} {SHARED_WORD}"

    async def send(self, text, participant=None):
        """Run a turn, and return its request's id."""
        participant = participant or self.owner
        user, thread = participant.user, self.random.choice(self.threads)
        deleted_values, prompt_counts = set(self.deleted_values), self.count_prompts()
        state = await participant.graph.ainvoke(
            {"messages": text},
            {"configurable": {"thread_id": thread}},
            context={"user_id": user.id, **self.context},
            durability="exit",
        )
        await user.memory.wait_for_background_tasks()
        assert state.get("memory", state)["memory_errors"] == []
        prompts = [self.model.prompts[job][start:] for job, start in prompt_counts.items()]
        check_absent(deleted_values, f"{state} {prompts}", "a state or a prompt")
        participant.texts_by_thread.setdefault(thread, {})
        if participant.has_thread_file:  # As the terminal chat does after each turn.
            version = participant.purged_version
            participant.purged_version = await deletion.purge_terminal_threads(user, version)
        return split_turns(state["messages"])[-1][0].id

    def count_prompts(self):
        return {job: len(prompts) for job, prompts in self.model.prompts.items()}

    # Events that delete nothing.

    async def state_fact(self):
        key = self.generate_canary()[2:]
        await self.send(f"My {key} is {self.generate_value()}")
        self.facts += await self.user.facts(key=key)
        await self.user.add_document(key, f"My {key} is right. Look it up at the {SHARED_WORD}.")
        await self.user.set_fact("Ana", key, f"the old {SHARED_WORD}")

    async def add_item(self):
        """Add an event, a commitment that is due, or a procedure, and ask about it."""
        value = self.generate_value()
        match self.random.choice(["event", "commitment", "procedure"]):
            case "event":
                fact = await self.user.add_event("visit", value, quantity=2, unit="hours")
            case "commitment":
                fact = await self.user.add_commitment(value, due_at=datetime.now(UTC))
            case _:
                options = {"type": "instruction", "applies_to": "a visit"}
                fact = await self.user.set_fact(
                    "user", self.generate_canary()[2:], value, **options
                )
        self.facts.append(fact)
        await self.send(f"Help me with a visit to the {SHARED_WORD}")

    async def share_fact(self):
        """Copy a fact to the space, beside the member's own, and let the member ask for it."""
        key, value = self.generate_canary()[2:], self.generate_value()
        self.facts.append(await self.user.set_fact("user", key, value))
        self.shared_ids.add(self.facts[-1].id)
        await self.space.contribute(self.user.id, "user", key, value)
        await self.space.contribute(self.member.user.id, "user", key, f"New {SHARED_WORD}")
        await self.send(f"What is the {key} of dana?", self.member)

    async def send_private_message(self):
        secret = self.generate_canary()
        await self.send(self.random.choice(["Keep it between us: ", "Off the record: "]) + secret)
        self.private_values.add(secret)

    async def call_tool(self):
        self.model.will("reply", lambda prompt: calls(call("look_up", words=echo_canaries(prompt))))
        await self.send("Look up my things, please")

    async def search_memory(self):
        self.model.will("reply", calls(call("search_memory")))
        await self.send("List what you have")

    async def update_plan(self):
        """Put the canaries in the plan only, as either open or completed steps."""
        plan_field = self.random.choice(["to_do", "done"])

        def build_plan_call(prompt):
            steps = {"to_do": ["Tidy up"], "done": []} | {plan_field: echo_canaries(prompt).split()}
            return calls(call("update_plan", **steps))

        self.model.will("reply", build_plan_call, "Planned.")
        await self.send("Plan my week, please")

    # Events that delete.

    def pop_random_fact(self):
        fact = self.facts.pop(self.random.randrange(len(self.facts)))
        self.erasable_request_ids.add(fact.source and fact.source.message_id)
        return fact

    async def delete_fact(self, fault=None):
        """Delete a fact, with a kill or a cancellation at a random step."""
        fact, before = self.pop_random_fact(), await self.load_text_records()
        fault = fault or self.random.choice(["kill", "cancellation"])
        step_count = MAX_SHARED_STEPS if fact.id in self.shared_ids else MAX_STEPS
        step = None if fault == "none" else self.random.randrange(step_count)
        is_interrupted = await self.forget_with_fault(fact, fault, step)
        self.counts[f"{fault} at step {step:02}" if is_interrupted else "uninterrupted"] += 1
        await self.check_deletion(fact, before)

    async def forget_with_fault(self, fact, fault, step):
        """Return whether the deletion reached write number `step`, and was interrupted there."""
        loop, steps, is_reached = asyncio.get_running_loop(), count(), threading.Event()
        workers, run_in_executor = [], self.user.memory.run_in_executor

        def add_fault(write):
            def write_or_fail(*arguments, **options):
                if next(steps) == step:
                    is_reached.set()
                    if fault == "cancellation":
                        asyncio.run_coroutine_threadsafe(cancel_task(task), loop).result()
                if is_reached.is_set() and fault == "kill":
                    raise SimulatedKill
                return write(*arguments, **options)

            return write_or_fail

        def start_worker(*arguments):
            workers.append(asyncio.ensure_future(run_in_executor(*arguments)))
            return asyncio.shield(workers[-1])

        collection_type = type(self.user.repository.collection)
        writes = [(collection_type, name) for name in ("upsert", "patch", "delete")]
        with ExitStack() as stack:
            for target, name in (*writes, (deletion, "_purge_thread_file")):
                stack.enter_context(patch.object(target, name, add_fault(getattr(target, name))))
            stack.enter_context(patch.object(self.user.memory, "run_in_executor", start_worker))
            task = asyncio.create_task(self.user.forget(fact.id))
            with suppress(SimulatedKill, asyncio.CancelledError):
                await task
            await asyncio.wait(workers)  # A cancellation does not stop a worker thread.
        if (fault, step) == ("kill", 0):  # Nothing was written, and the caller got no answer.
            await self.user.forget(fact.id)
        return is_reached.is_set()

    async def delete_by_tool(self):
        fact, before = self.pop_random_fact(), await self.load_text_records()
        canary = fact.value.split()[0]
        self.model.will("reply", calls(call("forget", what=canary)), f"{canary} is gone.")
        self.model.will("forget", picks(f"| {canary}"))
        self.erasable_request_ids.add(await self.send(f"Forget {canary}"))
        self.counts["by the tool"] += 1
        await self.check_deletion(fact, before)

    async def delete_during_reply(self):
        """Delete a fact while its canary is in the prompt of a running model call."""
        fact, before = self.pop_random_fact(), await self.load_text_records()
        loop = asyncio.get_running_loop()

        def build_call(prompt):
            asyncio.run_coroutine_threadsafe(self.user.forget(fact.id), loop).result()
            if self.has_plan:
                return calls(call("update_plan", to_do=echo_canaries(prompt).split(), done=[]))
            return calls(call("look_up", words=echo_canaries(prompt)))

        self.model.will("reply", build_call)
        self.erasable_request_ids.add(await self.send("Plan my day, please"))
        self.counts["during a reply"] += 1
        await self.check_deletion(fact, before)

    # Checks.

    async def load_records(self):
        owners = self.user, self.member.user, self.space
        return [record for owner in owners async for record in owner.export()]

    async def load_text_records(self):
        records = await self.load_records()
        return [record for record in records if record.kind in ("message", "fact", "document")]

    async def check_deletion(self, fact, before):
        """Check that `fact` is gone, and that the other records of `before` are at most masked."""
        self.deleted_values.add(fact.value.split()[0])
        records = await self.check_records()
        after = {record.id: getattr(record, "text", "") for record in records if record.HAS_CONTENT}
        for record in before:
            is_reply = getattr(record, "role", "") == "assistant"
            is_target = getattr(record, "value", None) == fact.value
            request_id = getattr(record, "follows" if is_reply else "message_id", "")
            if is_target or request_id in self.erasable_request_ids:
                continue
            self.counts["bystander records"] += 1
            text = after.get(record.id)
            if text != record.text and not (is_reply and self.is_masked_only(record.text, text)):
                raise BystanderError(f"The {record.kind} {record.text!r} became {text!r}.")
        for participant in (self.owner, self.member):
            if participant.has_thread_file:
                directory = self.user.memory.get_thread_file_path(participant.user.id).parent
                # Closing a file in this process releases SQLite's locks, but nothing else writes.
                data = b"".join(path.read_bytes() for path in directory.iterdir())
                check_absent(self.deleted_values, data.decode("latin-1"), "the thread file")

    async def check_records(self):
        records = await self.load_records()
        stored = "\n".join(record.model_dump_json() for record in records)
        check_absent(self.deleted_values | self.private_values, stored, "a record")
        assert not any(getattr(record, "unfinished", False) is True for record in records)
        return records

    async def check_threads(self):
        """Check that each message of a turn that was not deleted is at most masked."""
        for participant in (self.owner, self.member):
            for thread, texts in participant.texts_by_thread.items():
                for request, *output in split_turns(await participant.load_messages(thread)):
                    for message in (request, *output):
                        old, texts[message.id] = texts.get(message.id, message.text), message.text
                        is_derived = (
                            message.type == "tool" and message.name in BOOKKEEPING_TOOL_NAMES
                        )
                        if is_derived or request.id in self.erasable_request_ids:
                            continue
                        if not self.is_masked_only(old, message.text):
                            raise BystanderError(f"The message {old!r} became {message.text!r}.")

    def is_masked_only(self, old, new):
        """Return whether `new` is `old`, but for placeholders where deleted values were."""
        pattern = re.escape(new or "").replace(re.escape("[forgotten]"), _MASKABLE_PATTERN)
        lost_values = set(CANARY_PATTERN.findall(old)) - set(CANARY_PATTERN.findall(new or ""))
        return lost_values <= self.deleted_values and bool(re.fullmatch(pattern, old))

    async def run_conversation(self, event_count):
        """Run `event_count` random events, a deletion, and a last turn."""
        sources = [self.state_fact, self.state_fact, self.add_item, self.share_fact]
        uses = [self.send_private_message, self.call_tool, self.call_tool, self.search_memory]
        uses += [self.update_plan] * self.has_plan
        deletions = [*[self.delete_fact] * 4, self.delete_by_tool, self.delete_during_reply]
        for index in range(event_count + 1):
            choices = deletions if index == event_count else [*sources, *uses * 2, *deletions[2:]]
            if not self.facts:
                await self.random.choice(sources)()
                await self.check_threads()
            await self.random.choice(choices)()
            await self.check_threads()
        await self.send("What do you know?")
        if self.member.texts_by_thread:
            await self.send("What do you know?", self.member)
        await self.check_threads()
        await self.check_records()


async def cancel_task(task):
    task.cancel()


def check_absent(values, text, location):
    lowered = text.lower()
    for value in values:
        if (index := lowered.find(value.lower())) >= 0:
            excerpt = text[max(index - 300, 0) : index + 100]
            raise LeakError(f"{value} is in {location}: {excerpt!r}")
