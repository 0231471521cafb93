"""Scenarios with concurrent users, runs or processes."""

import asyncio
import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier

from benchmarks.faults.environment import Agent, FaultEnvironment, ScenarioResult, generate_word
from recall_agent import Memory, Message
from recall_agent.settings import Settings

CONCURRENT_USER_COUNT, TURN_COUNT, SINGLE_USER_RUN_COUNT = 50, 3, 20
ROUND_COUNT = 50
TOTAL_USER_COUNT = 1_000


async def run_concurrent_users(environment: FaultEnvironment) -> ScenarioResult:
    """Run 50 new users concurrently, then 20 concurrent runs that give one user the same fact."""
    nicknames = {
        f"user {number}": [generate_word() for _ in range(TURN_COUNT)]
        for number in range(CONCURRENT_USER_COUNT)
    }
    violations = Counter[str]()
    async with environment.open_memory() as memory:
        agent = Agent(memory)

        async def run_turn(user_id: str, text: str, thread: str) -> str:
            state = await agent.send_message(user_id, text, thread)
            violations["turns with memory errors"] += bool(state["memory_errors"])
            for error in state["memory_errors"]:
                print(error)
            return str(state["profile"] + state["recalled"])

        async def run_conversation(user_id: str) -> None:
            for value in nicknames[user_id]:
                await run_turn(user_id, f"My nickname is {value}.", "main")
            context = await run_turn(user_id, "What is my nickname?", "later")
            violations["not recalled"] += nicknames[user_id][-1] not in context
            current_values = [fact.value for fact in await memory.user(user_id).facts()]
            violations["wrong current facts"] += current_values != nicknames[user_id][-1:]

        await asyncio.gather(*map(run_conversation, nicknames))
        runs = [
            run_turn("one", "My town is Porto.", str(number))
            for number in range(SINGLE_USER_RUN_COUNT)
        ]
        await asyncio.gather(*runs)
        shared_user = memory.user("one")
        violations["wrong current facts"] += len(await shared_user.facts()) != 1
        violations["lost"] = 2 * SINGLE_USER_RUN_COUNT - (await shared_user.counts())["message"]
        violations["extra collections"] = len(await memory.users()) - CONCURRENT_USER_COUNT - 1
    for prompt in environment.model.prompts:
        owners = [
            user_id
            for user_id, user_nicknames in nicknames.items()
            if any(w in prompt for w in user_nicknames)
        ]
        violations["prompts with two users' words"] += len(owners) > 1
    return {
        "turns": CONCURRENT_USER_COUNT * (TURN_COUNT + 1) + SINGLE_USER_RUN_COUNT,
        "prompts": len(environment.model.prompts),
    }, violations


def write_in_lockstep(settings: Settings, writer_name: str, barrier: Barrier) -> int:
    """Write in lockstep with another process. Count the reads that see two current values."""

    async def write() -> int:
        conflicting_read_count = 0
        async with Memory.open(settings=settings) as memory:
            user = memory.user("one")
            for round_index in range(ROUND_COUNT):
                barrier.wait(120)
                await user.add_messages(
                    [Message(id=str(round_index), role="user", content="Hello.")]
                )
                await user.set_fact("user", f"agreed {round_index}", "yes")
                await user.set_fact("user", "disputed", f"{writer_name} {round_index}")
                conflicting_read_count += (
                    sum(fact.key == "disputed" for fact in await user.facts()) > 1
                )
        return conflicting_read_count

    return asyncio.run(write())


async def run_two_writers(environment: FaultEnvironment) -> ScenarioResult:
    """Write the same message, the same fact and conflicting facts from two processes at once."""
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(2, spawn) as pool:
        barrier = manager.Barrier(2)
        writers = [
            pool.submit(write_in_lockstep, environment.settings, name, barrier) for name in "ab"
        ]
        conflicting_read_count = sum(writer.result() for writer in writers)
    async with environment.open_memory() as memory:
        user = memory.user("one")
        key_counts = Counter(fact.key for fact in await user.facts())
        message_count = (await user.counts())["message"]
        version_count = len(await user.history("user", "disputed"))
    return {"rounds": ROUND_COUNT}, {
        "lost": ROUND_COUNT
        + 1
        - len(key_counts)
        + 2 * ROUND_COUNT
        - version_count
        + max(ROUND_COUNT - message_count, 0),
        "duplicates": key_counts.total() - len(key_counts) + max(message_count - ROUND_COUNT, 0),
        "reads with two current values": conflicting_read_count,
    }


async def run_thousand_users(environment: FaultEnvironment) -> ScenarioResult:
    """Write a fact for each user, then retrieve each. Linux only, because it reads /proc."""
    nicknames = [generate_word() for _ in range(TOTAL_USER_COUNT)]
    metrics: dict[str, float] = {}
    miss_count = 0
    async with environment.open_memory() as memory:
        for number, value in enumerate(nicknames, 1):
            await memory.user(number).set_fact("user", "nickname", value)
            if number in (100, TOTAL_USER_COUNT):
                metrics |= _measure_resources(f"at {number}")
        for number, value in enumerate(nicknames, 1):
            miss_count += (
                value not in (await memory.user(number).recall("What is my nickname?")).text
            )
        metrics |= _measure_resources("after reading all")
    disk_blocks = sum(path.stat().st_blocks for path in environment.settings.data_dir.rglob("*"))
    return {**metrics, "disk MB": disk_blocks * 512 / 2**20}, {"not recalled": miss_count}


def _measure_resources(label: str) -> dict[str, float]:
    proc_directory = Path("/proc/self")
    resident_pages, file_backed_pages = map(
        int, (proc_directory / "statm").read_text().split()[1:3]
    )
    page_mb = os.sysconf("SC_PAGE_SIZE") / 2**20
    return {
        f"threads {label}": len(list((proc_directory / "task").iterdir())),
        f"handles {label}": len(list((proc_directory / "fd").iterdir())),
        f"maps {label}": len((proc_directory / "maps").read_text().splitlines()),
        f"heap MB {label}": round((resident_pages - file_backed_pages) * page_mb),
        f"mapped file MB {label}": round(file_backed_pages * page_mb),
    }
