"""Checks each documented limit, at the boundary and just above it.

Each check runs in its own process, with a memory limit and a timeout. Input at a limit must be
accepted. Input beyond it must be rejected quickly, with an error that names the cause, and must
leave the stored records unchanged.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import re
import resource
import tempfile
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import httpx
from pydantic import ValidationError

from recall_agent import Memory, Message
from recall_agent.agent.graph import build_graph
from recall_agent.client.user_memory import UserMemory
from recall_agent.errors import InputError
from recall_agent.memory.transfer import SAMPLE
from recall_agent.server.app_factory import create_app
from recall_agent.server.store import MemoryStore, user_namespace
from recall_agent.testing import ScriptedModel, notes

# Limits the heap and other private memory. An address space limit would mostly count the
# sparse files that Qdrant maps.
MEMORY_LIMIT_BYTES = 1_500 * 2**20
TIMEOUT_SECONDS = 1_800
# An oversized conversation is detected only after the parser has read up to the limit.
MAX_REJECTION_SECONDS = 20
WORDS = " ".join(
    json.loads(line).get("text", "") for line in SAMPLE.read_bytes().splitlines()
).split()


def generate_text(length: int) -> str:
    return " ".join(random.Random(1).choices(WORDS, k=length // 2))[: length - 1] + "."


async def check_entity(user: UserMemory, size: int) -> None:
    await user.set_fact("e" * size, "colour", "red")
    assert await user.facts(entity="e" * size)


async def check_key(user: UserMemory, size: int) -> None:
    await user.set_fact("user", "k" * size, "red")
    assert await user.facts(key="k" * size)


async def check_tag(user: UserMemory, size: int) -> None:
    await user.set_fact("user", "colour", "red", tags=["t" * size])
    assert await user.facts(tag="t" * size)


async def check_value(user: UserMemory, size: int) -> None:
    await user.set_fact("user", "story", generate_text(size))
    assert [fact.value for fact in await user.facts(key="story")] == [generate_text(size)]


async def check_thread_id(user: UserMemory, size: int) -> None:
    assert await user.add_messages([Message(role="user", content="Hello", thread="t" * size)])


async def check_message_id(user: UserMemory, size: int) -> None:
    assert await user.add_messages([Message(role="user", content="Hello", id="m" * size)])


async def check_user_id(user: UserMemory, size: int) -> None:
    other_user = user.memory.user("u" * size)
    await other_user.set_fact("user", "colour", "red")
    assert await other_user.facts()


async def check_request_to_forget(user: UserMemory, size: int) -> None:
    await user.forget(about=generate_text(size))


async def check_year(user: UserMemory, year: int) -> None:
    await user.set_fact("user", "colour", "red", at=datetime(year, 6, 1, tzinfo=UTC))
    assert await user.facts(key="colour")


async def check_message(user: UserMemory, size: int) -> None:
    suffix = " My parrot is called Quill."
    await user.add_messages(
        [Message(role="user", content=generate_text(size - len(suffix)) + suffix)]
    )
    assert "Quill" in (await user.recall("What is my parrot called?")).text


async def check_document(user: UserMemory, size: int) -> None:
    suffix = "\n\nThe parrot is called Quill."
    path = user.memory.settings.data_dir.with_name("book.md")
    path.write_text(generate_text(size - len(suffix)) + suffix)
    await user.import_file(path)
    assert "Quill" in (await user.recall("What is the parrot called?")).text


async def import_json(user: UserMemory, text: str) -> None:
    path = user.memory.settings.data_dir.with_name("conversations.json")
    path.write_text(f"[{text}]")
    assert (await user.import_file(path)).added == 1


async def check_conversation(user: UserMemory, size: int) -> None:
    """Import ChatGPT's format. Short messages use the most memory, and only the last is stored."""
    message = {"author": {"role": "user"}, "content": {"parts": ["Hello"]}}
    node = json.dumps({"parent": "r", "message": message})
    nodes = ",".join(f'"{number:07}":{node}' for number in range(size // (len(node) + 11) - 1))
    await import_json(user, ('{"mapping":{"r":{},' + nodes).ljust(size - 2) + "}}")


async def check_nesting(user: UserMemory, depth: int) -> None:
    nested = "[" * (depth - 1) + "]" * (depth - 1)
    await import_json(user, f'{{"role": "user", "content": "Hello", "other": {nested}}}')


async def check_store_item(user: UserMemory, size: int) -> None:
    store, namespace = MemoryStore(user.memory), (*user_namespace(user.id), "drafts")
    item = {"text": generate_text(size)}
    await store.aput(namespace, "draft", item)
    assert (await store.aget(namespace, "draft")).value == item


async def check_store_results(user: UserMemory, count: int) -> None:
    assert await MemoryStore(user.memory).asearch((*user_namespace(user.id), "facts"), limit=count)


async def send_request(user: UserMemory, method: str, route: str, **options: Any) -> None:
    transport = httpx.ASGITransport(create_app(user.memory))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        response = await client.request(method, f"/memory/{route}&user_id={user.id}", **options)
    if response.status_code in (413, 422):
        raise InputError(response.text)
    response.raise_for_status()


async def check_http_body(user: UserMemory, size: int) -> None:
    body = json.dumps({"messages": [{"role": "user", "content": generate_text(size - 1_000)}]})
    headers = {"Content-Type": "application/json"}
    await send_request(user, "POST", "messages?", content=body.ljust(size), headers=headers)


async def check_http_limit(user: UserMemory, count: int) -> None:
    await send_request(user, "GET", f"records?kind=fact&limit={count}")


async def run_turn(user: UserMemory, text: str, **context: Any) -> None:
    graph = build_graph(user.memory)
    state = await graph.ainvoke({"messages": [text]}, context={"user_id": user.id, **context})
    assert state["messages"][-1].text == "Noted."


async def check_spaces(user: UserMemory, count: int) -> None:
    names = [f"team{number}" for number in range(count)]
    for name in names:
        await user.memory.space(name).set_fact(name, "city", "Ghent")
    await run_turn(user, "Which city is each team in?", spaces=names)


async def check_system_prompt(user: UserMemory, size: int) -> None:
    await run_turn(user, "Hello", system_prompt=generate_text(size))


async def check_long_query(user: UserMemory, size: int) -> None:
    assert "Porto" in (await user.recall("la " * (size // 3) + "Which city do I live in?")).text


async def check_oversized_turn(user: UserMemory, size: int) -> None:
    await run_turn(
        user, f"My parrot is called Quill. {generate_text(size)} My tortoise is called Bram."
    )
    assert "Quill" in (await user.recall("What is my parrot called?")).text
    assert "Bram" in (await user.recall("What is my tortoise called?")).text


Case = Callable[[UserMemory, int], Awaitable[None]]
# (case, size that must be accepted, size that must be rejected, pattern of the error message)
LIMITS: list[tuple[Case, int, int | None, str]] = [
    (check_entity, 500, 501, "entity.* 500"),
    (check_key, 500, 501, "key.* 500"),
    (check_tag, 500, 501, "tags.* 500"),
    (check_thread_id, 500, 501, "thread.* 500"),
    (check_message_id, 500, 501, "id.* 500"),
    (check_user_id, 2_000, 2_001, "user id.* 2,000"),
    (check_request_to_forget, 2_000, 2_001, "forget.* 2,000"),
    (check_value, 10_000, 10_001, "value.* 10000"),
    (check_year, 1000, 999, "year.* 1000"),
    (check_year, 9000, 9001, "year.* 9000"),
    (check_spaces, 20, 21, "spaces.* 20 "),
    (check_system_prompt, 20_000, 20_001, "system_prompt.* 20000"),
    (check_http_body, 100_000, 100_001, "(?i)too large"),
    (check_http_limit, 200, 201, "limit.* 200"),
    (check_store_results, 10_000, 10_001, "limit.* 10,000"),
    (check_store_item, 999_000, 1_000_001, "item.* 1,000,000"),  # Includes the key and JSON syntax.
    (check_nesting, 800, 801, "nested.* 800"),
    (check_conversation, 32_000_000, 32_000_001, "record.* 32,000,000"),
    (check_long_query, 10_000_000, None, ""),
    (check_message, 1_000_000, 1_000_001, "content.* 1000000"),
    (check_oversized_turn, 3_000_000, None, ""),
    (check_document, 10_000_000, 10_000_001, "book.md.* 10,000,000"),
]


def get_case_name(case: Case) -> str:
    return case.__name__.removeprefix("check_")


async def run_case(directory: str, case: Case, size: int, error_pattern: str) -> None:
    model = ScriptedModel()
    model.always("reply", "Noted.")
    model.always("notes", notes())
    model.always("summary", "Nothing of note.")
    async with Memory.open(Path(directory, "data"), model=model) as memory:
        user = memory.user("dana")
        await user.set_fact("user", "city", "Porto")
        records_before = [record async for record in user.export()]
        start_time, error_message = time.process_time(), ""
        try:
            await case(user, size)
        except (InputError, ValidationError) as error:
            error_message = " ".join(str(error).split())
        seconds = time.process_time() - start_time
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(
            f"{get_case_name(case):18} {size:>11,} {seconds:7.2f} s {peak_mb:5} MB  "
            f"{error_message[:100]}",
            flush=True,
        )
        if not error_pattern:
            assert not error_message, f"Size {size:,} is within the limit but was rejected."
        else:
            assert re.search(error_pattern, error_message), f"No error matches {error_pattern!r}."
            assert seconds < MAX_REJECTION_SECONDS, f"The rejection took {seconds:.1f} s."
            assert [record async for record in user.export()] == records_before, (
                "The records changed."
            )


def run_with_memory_limit(directory: str, case: Case, size: int, error_pattern: str) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    asyncio.run(run_case(directory, case, size, error_pattern))


def run_in_subprocess(case: Case, size: int, error_pattern: str) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        child = multiprocessing.get_context("fork").Process(
            target=run_with_memory_limit, args=(directory, case, size, error_pattern)
        )
        child.start()
        child.join(TIMEOUT_SECONDS)
        child.kill()
        child.join()
    return child.exitcode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(dict.fromkeys(get_case_name(case) for case, *_ in LIMITS))
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="CASE")
    selected_names = parser.parse_args().only
    failed = [
        f"{get_case_name(case)} at {size:,}"
        for case, valid_size, invalid_size, rejection_pattern in LIMITS
        for size, error_pattern in ((valid_size, ""), (invalid_size, rejection_pattern))
        if size
        and get_case_name(case) in selected_names
        and not run_in_subprocess(case, size, error_pattern)
    ]
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
