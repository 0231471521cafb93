"""Scenarios with a temporary outage of the disk, the model or Qdrant."""

import asyncio
import shutil
import time
from collections import Counter
from contextlib import suppress

import httpx
from pydantic import HttpUrl

from benchmarks.faults.environment import (
    Agent,
    FaultEnvironment,
    QdrantNode,
    ScenarioResult,
    generate_word,
)
from recall_agent import Message, UserMemory
from recall_agent.errors import ModelError, StorageError

MAX_DISK_BYTES = 2**30
TURN_COUNT = 5
WRITER_COUNT, PHASE_SECONDS = 6, 30


async def run_full_disk(environment: FaultEnvironment) -> ScenarioResult:
    """Write until only the disk reserve is free, then exhaust the reserve with a filler file."""
    if shutil.disk_usage(environment.directory).total > MAX_DISK_BYTES:
        raise SystemExit(
            "This scenario fills the disk. Set --under to a file system of at most 1 GB."
        )
    filler_path, written_count, violations = environment.directory / "filler", 0, Counter[str]()
    filler_path.write_bytes(bytes(shutil.disk_usage(environment.directory).free - 144 * 2**20))
    async with environment.open_memory() as memory:
        user, agent = memory.user("one"), Agent(memory)
        await user.set_fact("user", "pet", "a greyhound")
        with suppress(StorageError):
            while True:
                texts = [" ".join(generate_word() for _ in range(10)) for _ in range(50)]
                written_count += await user.add_messages(
                    [Message(role="user", content=t) for t in texts]
                )
        violations["not recalled when full"] = (
            "greyhound" not in (await user.recall("my greyhound")).text
        )
        with suppress(OSError), filler_path.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(2**16))
        for user_id in ("one", "new"):
            state = await agent.send_message(user_id, "My town is Porto.")
            violations["silent failures"] += not state["memory_errors"]
        await asyncio.sleep(7)  # Wait for the idle flush.
    async with environment.open_memory() as memory:
        with suppress(StorageError):
            await memory.user("one").recall("Anything?")
        filler_path.unlink()
        await memory.user("one").set_fact("user", "town", "Ghent")
        violations["lost"] = max(written_count - (await memory.user("one").counts())["message"], 0)
    return {"messages written before the refusal": written_count}, violations


async def run_model_outage(environment: FaultEnvironment) -> ScenarioResult:
    """Inject HTTP 429 and timeouts, first into the extraction call and then into the reply call."""
    metrics, violations = {}, Counter[str]()
    async with environment.open_memory(model_timeout=1) as memory:
        agent = Agent(memory)
        for job, fault in [(job, fault) for job in ("notes", "reply") for fault in ("429", "hang")]:
            user_id, expected_facts = (
                f"{job} {fault}",
                {generate_word(): generate_word() for _ in range(TURN_COUNT)},
            )
            environment.model.faults, environment.model.prompts = {job: fault}, []
            for key, value in expected_facts.items():
                try:
                    state = await agent.send_message(user_id, f"My {key} is {value}.")
                    violations["silent failures"] += not state["memory_errors"]
                except ModelError:
                    violations["replies lost to the memory call"] += job == "notes"
            metrics[f"requests a turn, {user_id}"] = len(environment.model.prompts) / TURN_COUNT
            environment.model.faults = {}
            await agent.send_message(user_id, "Hello again.")
            violations["lost"] += await _count_missing_facts(memory.user(user_id), expected_facts)
    return metrics, {"replies lost to the memory call": 0, **violations}


async def run_qdrant_restart(environment: FaultEnvironment) -> ScenarioResult:
    """Kill Qdrant during a conversation, then restart it."""
    expected_facts, violations, max_turn_seconds = (
        {generate_word(): generate_word() for _ in range(2 * TURN_COUNT)},
        Counter[str](),
        0.0,
    )
    async with environment.open_memory() as memory:
        agent = Agent(memory)
        for turn, (key, value) in enumerate(expected_facts.items()):
            if turn == TURN_COUNT:
                environment.nodes[0].kill()
            start_time = time.monotonic()
            state = await agent.send_message("one", f"My {key} is {value}.")
            if turn >= TURN_COUNT:
                max_turn_seconds = max(max_turn_seconds, time.monotonic() - start_time)
                violations["silent failures"] += state["memory_status"] != "unavailable"
            violations["turns with no reply"] += state["messages"][-1].text != "Noted."
        environment.nodes[0].start()
        await agent.send_message("one", "Hello again.")
        violations["lost"] = await _count_missing_facts(memory.user("one"), expected_facts)
    return {
        "turns while down": TURN_COUNT,
        "slowest such turn, seconds": max_turn_seconds,
    }, violations


async def run_node_failure(environment: FaultEnvironment) -> ScenarioResult:
    """Kill one of three nodes while users write and delete, then restart it."""
    facts_by_user: dict[str, dict[str, str]] = {
        f"user {number}": {} for number in range(WRITER_COUNT)
    }
    deleted_values, metrics = set(), Counter({"errors while down": 0, "errors while rejoining": 0})
    phase = "before"

    async def write_continuously(user: UserMemory) -> None:
        while phase:
            key, value, start_phase = generate_word(), generate_word(), phase
            try:
                fact = await user.set_fact("user", key, value)
                if metrics[f"writes {start_phase}"] % 10 == 9:
                    await user.forget(fact.id)
                    deleted_values.add(value)
                else:
                    facts_by_user[user.id][key] = value
                metrics[f"writes {start_phase}"] += 1
            except StorageError:
                metrics[f"errors {start_phase}"] += 1
            await asyncio.sleep(1)

    async with environment.open_memory() as memory:
        for user_id in facts_by_user:
            await memory.user(user_id).set_fact("user", "town", "Porto")
        writers = asyncio.gather(
            *(write_continuously(memory.user(user_id)) for user_id in facts_by_user)
        )
        await asyncio.sleep(PHASE_SECONDS)
        environment.nodes[-1].kill()
        phase = "while down"
        await asyncio.sleep(PHASE_SECONDS)
        for user_id in ("new 1", "new 2", "new 3"):
            try:
                await memory.user(user_id).set_fact("user", "town", "Porto")
                facts_by_user[user_id] = {"town": "Porto"}
            except StorageError:
                metrics["of 3 new users, refused while down"] += 1
        phase = "while rejoining"
        await asyncio.to_thread(environment.nodes[-1].start)
        await asyncio.sleep(PHASE_SECONDS)
        phase = ""
        await writers
    violations = Counter(
        {"nodes that did not recover": not _wait_for_recovery(environment.nodes[-1])}
    )
    for node in environment.nodes:
        async with environment.open_memory(qdrant_url=HttpUrl(node.url)) as memory:
            for user_id, expected_facts in facts_by_user.items():
                violations["lost"] += await _count_missing_facts(
                    memory.user(user_id), expected_facts
                )
                violations["back"] += sum(
                    f.value in deleted_values for f in await memory.user(user_id).facts()
                )
    return metrics, violations


def _wait_for_recovery(node: QdrantNode) -> bool:
    def fetch_shard_states() -> set[str]:
        names = httpx.get(f"{node.url}/collections").json()["result"]["collections"]
        infos = [httpx.get(f"{node.url}/collections/{c['name']}/cluster").json() for c in names]
        return {shard["state"] for info in infos for shard in info["result"]["local_shards"]}

    deadline = time.monotonic() + 180
    while fetch_shard_states() != {"Active"} and time.monotonic() < deadline:
        time.sleep(1)
    return fetch_shard_states() == {"Active"}


async def _count_missing_facts(user: UserMemory, expected_facts: dict[str, str]) -> int:
    return len(expected_facts.items() - {(fact.key, fact.value) for fact in await user.facts()})
