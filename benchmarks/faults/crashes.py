"""Sends SIGKILL at random times, and verifies every acknowledged step after each kill."""

import asyncio
import multiprocessing
import random
import time
from collections import Counter, defaultdict
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from benchmarks.faults.environment import FaultEnvironment, ScenarioResult, generate_word
from recall_agent import Memory, Message, UserMemory
from recall_agent.errors import NotFoundError, RecallError
from recall_agent.memory.records import derive_id
from recall_agent.settings import Settings
from tests.storage.files import read_directory_bytes

KILL_COUNT = 100
RECURRING_USER_IDS = ("ada", "bo", "cy")
ACTIONS = ("create", "write", "forget")


class Step(NamedTuple):
    action: str
    user_id: str
    token: str

    @property
    def thread(self) -> str:
        """A hash of `token`, because a tombstone retains its thread id."""
        return derive_id(self.token)


async def apply_step(user: UserMemory, step: Step) -> None:
    """Apply `step`. A write stores a message and a fact, and replaces the `latest` fact."""
    if step.action == "forget":
        with suppress(NotFoundError):
            await user.forget(thread=step.thread)
            for fact in await user.history("user", step.token):
                await user.forget(fact.id)
        return
    message = Message(id="1", thread=step.thread, role="user", content=f"I said {step.token}.")
    await user.add_messages([message])
    await user.set_fact("user", step.token, step.token)
    await user.set_fact("user", "latest", step.token[::-1])


def run_worker(settings: Settings, pipe: Connection) -> None:
    async def process_steps() -> None:
        async with Memory.open(settings=settings) as memory:
            memory.embedder.embed_query("Load the model before the clock starts.")
            while True:
                pipe.send("done")
                step = pipe.recv()
                await apply_step(memory.user(step.user_id), step)

    asyncio.run(process_steps())


class ExpectedState:
    """The state that the acknowledged steps must have produced."""

    def __init__(self) -> None:
        self.live_tokens: dict[str, list[str]] = defaultdict(list)
        self.deleted_tokens: list[str] = []
        self.latest_values: dict[str, str] = {}

    def generate_step(self, action: str) -> Step:
        user_id = random.choice(RECURRING_USER_IDS)
        if action == "forget" and self.live_tokens[user_id]:
            return Step(action, user_id, random.choice(self.live_tokens[user_id]))
        return (
            Step(action, generate_word(), generate_word())
            if action == "create"
            else Step("write", user_id, generate_word())
        )

    def record_step(self, step: Step) -> None:
        if step.action == "forget":
            self.live_tokens[step.user_id].remove(step.token)
            self.deleted_tokens.append(step.token)
        else:
            self.live_tokens[step.user_id].append(step.token)
            self.latest_values[step.user_id] = step.token[::-1]

    async def count_violations(
        self, user: UserMemory, interrupted_step: Step | None = None
    ) -> Counter[str]:
        records = [record async for record in user.export() if record.kind != "audit"]
        message_tokens = {
            record.text.split()[-1].rstrip(".") for record in records if record.kind == "message"
        }
        facts = await user.facts()
        unacknowledged_token = (
            interrupted_step.token
            if interrupted_step and interrupted_step.user_id == user.id
            else ""
        )
        lost = (
            set(self.live_tokens[user.id])
            - (message_tokens & {fact.value for fact in facts})
            - {unacknowledged_token}
        )
        latest = [fact.value for fact in facts if fact.key == "latest"]
        stale = (latest or [None])[0] not in (
            self.latest_values.get(user.id),
            unacknowledged_token[::-1],
        )
        text = " ".join(record.model_dump_json() for record in records)
        await user.recall("What did I say?")
        return Counter(
            {
                "lost": len(lost) + stale,
                "back": sum(token in text for token in self.deleted_tokens),
                "doubly current": len(latest) > 1,
            }
        )


async def run_random_kills(environment: FaultEnvironment) -> ScenarioResult:
    expected, step_durations = ExpectedState(), {}
    process_context = multiprocessing.get_context("forkserver")
    process_context.set_forkserver_preload([__name__, "recall_agent.storage.edge"])
    metrics = Counter[str]()
    violations = Counter({"lost": 0, "back": 0, "doubly current": 0, "failed reopenings": 0})
    while sum(metrics[f"kills in {action}"] for action in ACTIONS) < KILL_COUNT:
        parent_pipe, child_pipe = multiprocessing.Pipe()
        child = process_context.Process(target=run_worker, args=(environment.settings, child_pipe))
        child.start()
        child_pipe.close()
        parent_pipe.recv()
        for _ in range(random.randrange(4)):
            step, start_time = (
                expected.generate_step(random.choice([*ACTIONS, *["write"] * 4])),
                time.time(),
            )
            parent_pipe.send(step)
            parent_pipe.recv()
            step_durations[step.action] = time.time() - start_time
            expected.record_step(step)
            metrics["acknowledged steps"] += 1
        step = expected.generate_step(
            min(ACTIONS, key=lambda action: metrics[f"kills in {action}"])
        )
        parent_pipe.send(step)
        finished = parent_pipe.poll(random.uniform(0, step_durations.get(step.action, 0.1)))
        child.kill()
        child.join()
        metrics["kills just after a step" if finished else f"kills in {step.action}"] += 1
        if finished:
            expected.record_step(step)
        try:
            async with environment.open_memory() as memory:
                for user_id in {*RECURRING_USER_IDS, step.user_id}:
                    violations.update(
                        await expected.count_violations(
                            memory.user(user_id), None if finished else step
                        )
                    )
                if not finished:  # Retry, as a caller would after no response.
                    await apply_step(memory.user(step.user_id), step)
                    expected.record_step(step)
        except RecallError as error:
            print(step, error)
            violations["failed reopenings"] += 1
    async with environment.open_memory() as memory:
        for user_id in list(expected.live_tokens):
            violations.update(await expected.count_violations(memory.user(user_id)))
    if not environment.nodes:
        file_bytes = read_directory_bytes(environment.settings.data_dir)
        live_tokens = [token for tokens in expected.live_tokens.values() for token in tokens]
        metrics["share of kept words seen in files"] = sum(
            token.encode() in file_bytes for token in live_tokens
        ) / len(live_tokens)
        violations["forgotten words in files"] = sum(
            token.encode() in file_bytes for token in expected.deleted_tokens
        )
    return {**metrics, "forgotten": len(expected.deleted_tokens)}, violations
