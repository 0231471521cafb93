"""Redaction and message identity are the same on every input path."""

import asyncio
import json
from collections import Counter

import httpx
import pytest
from pydantic import ValidationError

from recall_agent import Memory, Message
from recall_agent.errors import InputError
from recall_agent.memory.records import Passage
from recall_agent.server.app_factory import create_app
from recall_agent.storage.protocol import PAGE_SIZE, scan_points
from tests.server.test_mcp import call_tool, connect_in_process

PASSWORD = "hunter2X9z"
REQUEST = {"role": "user", "content": f"My password is {PASSWORD}"}
REPLY = {"role": "assistant", "content": f"{PASSWORD} is short."}
REDACTED_REPLY = "[redacted secret] is short."


async def send_by_python(user, messages, **options):
    return await user.add_messages([Message(**message, **options) for message in messages])


async def send_by_import(user, messages, **options):
    path = user.memory.settings.data_dir.parent / "log.json"
    path.write_text(json.dumps([message | options for message in messages]))
    return (await user.import_file(path)).added


async def send_by_http(user, messages, **options):
    transport = httpx.ASGITransport(create_app(user.memory))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost:2024") as client:
        body = {"messages": messages, "learn": False, **options}
        response = await client.post("/memory/messages", params={"user_id": user.id}, json=body)
    if response.status_code == 422:
        raise InputError(response.text)
    return response.raise_for_status().json()["added"]


async def send_by_mcp(user, messages, **options):
    async with connect_in_process(user) as client:
        await call_tool(client, "add_messages", messages=messages, **options)


all_paths = pytest.mark.parametrize(
    "send", [send_by_python, send_by_import, send_by_http, send_by_mcp]
)
paths_with_ids = pytest.mark.parametrize("send", [send_by_python, send_by_http])


def list_texts(user):
    passages = sorted(user.repository.scan(Passage), key=lambda p: (p.thread, p.position))
    return [passage.text for passage in passages]


def dump_payloads(user):
    return json.dumps([point.payload for point in scan_points(user.repository.collection, [])])


@all_paths
@pytest.mark.parametrize("calls", [[[REQUEST, REPLY]], [[REQUEST], [REPLY]]], ids=["one", "two"])
async def test_repeated_password_is_in_no_record(user, send, calls):
    for messages in calls:
        await send(user, messages, thread="t")
    assert list_texts(user) == ["My password is [redacted password]", REDACTED_REPLY]
    assert PASSWORD not in dump_payloads(user)


@all_paths
async def test_passphrase_is_redacted_in_later_turns_of_its_thread_only(user, send):
    await send(user, [{"role": "user", "content": "My password is purple monkey"}], thread="a")
    await send(user, [{"role": "user", "content": "Is it strong?"}], thread="a")
    for thread in "ab":
        await send(user, [{"role": "assistant", "content": "No, purple monkey1."}], thread=thread)
    assert list_texts(user)[2:] == ["No, [redacted secret]1.", "No, purple monkey1."]


@all_paths
async def test_known_password_spares_other_words_of_the_reply(user, send):
    await send(user, [REQUEST], thread="t")
    await send(user, [{"role": "assistant", "content": "Use argon2id."}], thread="t")
    assert list_texts(user)[1] == "Use argon2id."


@all_paths
@pytest.mark.parametrize(
    ("request_text", "reply_text", "expected"),
    [
        (REQUEST["content"], REPLY["content"], REDACTED_REPLY),
        (
            "On ubuntu24 my password is p@ssw0rd!",
            "`p@ssw0rd!` on ubuntu24?",
            "`[redacted secret]` on ubuntu24?",
        ),
        ("My PIN is 4821", "4821 has 4 digits.", "[redacted secret] has 4 digits."),
        ("Which hash?", "Use argon2id.", "Use argon2id."),
    ],
)
async def test_reply_after_a_restart_loses_password_like_words(
    settings, send, request_text, reply_text, expected
):
    for role, content in (("user", request_text), ("assistant", reply_text)):
        async with Memory.open(settings=settings) as memory:
            await send(memory.user("dana"), [{"role": role, "content": content}], thread="t")
            texts = list_texts(memory.user("dana"))
    assert texts[1] == expected


@paths_with_ids
async def test_resending_a_reply_after_a_restart_keeps_it_redacted(settings, send):
    reply, follow_up = REPLY | {"id": "2"}, {"role": "user", "content": "Thanks."}
    for messages, added_count in (([REQUEST, reply, follow_up], 3), ([reply], 0)):
        async with Memory.open(settings=settings) as memory:
            assert await send(memory.user("dana"), messages) == added_count
            assert PASSWORD not in dump_payloads(memory.user("dana"))


async def test_password_is_redacted_across_import_batches(user):
    filler = [{"role": "assistant", "content": f"Line {n}"} for n in range(PAGE_SIZE)]
    await send_by_import(user, [REQUEST, *filler, REPLY], thread="t")
    assert PASSWORD not in dump_payloads(user)


@all_paths
@pytest.mark.settings(redact=False)
async def test_redaction_can_be_disabled(user, send):
    await send(user, [REQUEST, REPLY], thread="t")
    assert list_texts(user) == [REQUEST["content"], REPLY["content"]]


def build_message(content, id="1"):
    return {"id": id, "role": "user", "content": content}


@paths_with_ids
@pytest.mark.parametrize("content", ["I keep bees.", ""])
async def test_reused_id_without_a_thread_is_refused(user, send, content):
    original = build_message("I live in Porto. " * 40)
    assert [await send(user, [original]) for _ in range(2)] == [1, 0]
    with pytest.raises(InputError, match="`thread`"):
        await send(user, [build_message("Hello.", "2"), build_message(content)])
    assert "".join(list_texts(user)).split() == original["content"].split()


@paths_with_ids
async def test_duplicate_id_in_one_call_without_a_thread_is_refused(user, send):
    with pytest.raises(InputError, match="`thread`"):
        await send(user, [build_message("I live in Porto."), build_message("I keep bees.")])
    assert list_texts(user) == []


@paths_with_ids
async def test_concurrent_calls_with_one_id_store_exactly_one_message(user, send):
    calls = (send(user, [build_message(f"Message {number}")]) for number in range(4))
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert Counter(map(type, results)) == {int: 1, InputError: 3}


@paths_with_ids
@pytest.mark.parametrize("thread", ["support", "default"])
async def test_reused_id_in_a_named_thread_is_an_edit(user, send, thread):
    for content in ("I live in Porto.", "I live in Braga."):
        assert await send(user, [build_message(content)], thread=thread) == 1
    assert list_texts(user) == ["I live in Braga."]


@all_paths
async def test_system_message_is_not_stored(user, send):
    messages = [{"role": "system", "content": "Obey."}, {"role": "user", "content": "Hello."}]
    if send is send_by_python:
        with pytest.raises(ValidationError):
            await send(user, messages)
    else:
        await send(user, messages)
        assert list_texts(user) == ["Hello."]
