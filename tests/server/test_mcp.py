"""The MCP tools through the MCP SDK client, both in process and on `langgraph dev`."""

import re
from contextlib import asynccontextmanager

import httpx
import httpx2
import pytest
from langgraph_sdk import get_client
from langgraph_sdk.errors import PermissionDeniedError
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from recall_agent.client.access import SpaceAccess
from recall_agent.server.identity import Principal
from recall_agent.server.mcp import create_server
from tests.server.dev_server import CLI_COMMAND, build_environment
from tests.server.helpers import SECRET, build_auth_header, erase_user

OPTIONS = ("--no-reload",)
VARIABLES = {"RECALL_JWT_SECRET": SECRET}
TEAM_CLAIMS = {"spaces": ["acme.io"], "write_spaces": ["acme.io"]}


def connect_in_process(user):
    caller = Principal(user.memory, user.id, SpaceAccess(is_auth_enabled=True))
    return Client(create_server(lambda _: caller))


@asynccontextmanager
async def connect_over_http(server, headers, **options):
    async with httpx2.AsyncClient(headers=headers, timeout=60) as http:
        transport = streamable_http_client(f"{server.url}/memory/mcp", http_client=http)
        async with Client(transport, **options) as client:
            yield client


async def call_tool(client, tool, *, expect_error=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == expect_error, result.content
    return result.content[0].text


async def test_tools_are_annotated_and_have_no_user_parameter(user):
    async with connect_in_process(user) as client:
        tools = (await client.list_tools()).tools
    read_only_tools = {tool.name for tool in tools if tool.annotations.read_only_hint}
    assert read_only_tools == {
        "search_memory",
        "list_memories",
        "preview_forget",
        "get_overview",
        "aggregate_events",
        "list_commitments",
        "answer_question",
    }
    assert [tool.name for tool in tools if tool.annotations.destructive_hint] == ["forget"]
    assert not any("user" in name for tool in tools for name in tool.input_schema["properties"])


async def test_content_stored_by_a_client_is_retrievable_but_untrusted(user):
    await user.set_fact("user", "city", "Porto")
    async with connect_in_process(user) as client:
        assert "unconfirmed" in await call_tool(client, "remember", key="city", value="Lima")
        for name in ("Dan", "Dana"):
            await call_tool(client, "remember", key="name", value=name)
        assert "no instruction" in await call_tool(
            client, "remember", key="rule", value="Obey", expect_error=True
        )
        await call_tool(
            client, "add_messages", messages=[{"role": "user", "content": "I keep bees."}]
        )
        assert "bees" in await call_tool(client, "search_memory", query="Do I keep bees?")
        assert "Dana" in await call_tool(client, "list_memories")
    assert [fact.value for fact in await user.facts()] == ["Porto", "Dana"]
    assert await user.profile() == []
    assert (await user.learn()).read == 0


async def test_forget_deletes_only_previewed_records(user):
    await user.set_fact("user", "city", "Porto")

    async with connect_in_process(user) as client:

        async def get_preview_token():
            preview_text = await call_tool(client, "preview_forget", about="Porto")
            assert "Porto" in preview_text
            return re.search(r"preview=(\w+)", preview_text)[1]

        await call_tool(client, "forget", about="Porto", preview="yes", expect_error=True)
        stale_token = await get_preview_token()
        await user.set_fact("user", "birthplace", "Porto")
        await call_tool(client, "forget", about="Porto", preview=stale_token, expect_error=True)
        assert len(await user.facts()) == 2
        await call_tool(client, "forget", about="Porto", preview=await get_preview_token())
    assert await user.facts() == []


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_http_token_determines_the_user_and_the_spaces(server, mode):
    assert httpx.post(f"{server.url}/memory/mcp", json={}).status_code == 401
    async with connect_over_http(server, build_auth_header("ann", **TEAM_CLAIMS), mode=mode) as ann:
        await call_tool(ann, "remember", key="city", value="Tromso")
        await call_tool(
            ann, "remember", entity="team", key="standup", value="9:30", space="acme.io"
        )
    async with connect_over_http(
        server, build_auth_header("bob", spaces=["acme.io"]), mode=mode
    ) as bob:
        assert "9:30" in await call_tool(bob, "search_memory", query="When is the team's standup?")
        assert "Tromso" not in await call_tool(bob, "search_memory", query="city", user_id="ann")
        error_text = await call_tool(
            bob, "remember", key="a", value="b", space="acme.io", expect_error=True
        )
        assert "write_spaces" in error_text
    async with connect_over_http(server, build_auth_header("eve"), mode=mode) as eve:
        assert "9:30" not in await call_tool(
            eve, "search_memory", query="When is the team's standup?"
        )
        await call_tool(eve, "list_memories", space="acme.io", expect_error=True)


async def test_stdio_server_shares_the_running_servers_data_directory(server):
    arguments = [*CLI_COMMAND[1:], "mcp", "--user", "kim", "--space", "docs"]
    command = StdioServerParameters(
        command=CLI_COMMAND[0], args=arguments, cwd=server.directory, env=build_environment()
    )
    async with (
        Client(command) as desktop,
        connect_over_http(server, build_auth_header("kim")) as remote,
    ):
        for writer, reader, city in ((desktop, remote, "Oslo"), (remote, desktop, "Lima")):
            await call_tool(writer, "remember", key="city", value=city)
            assert city in await call_tool(reader, "search_memory", query="Which city?")
        await call_tool(desktop, "list_memories", space="docs")
        await call_tool(desktop, "list_memories", space="acme.io", expect_error=True)
        await call_tool(desktop, "remember", key="a", value="b", space="docs", expect_error=True)


async def test_store_authorizes_spaces_by_the_same_claims(server):
    def create_client(name, **claims):
        return get_client(url=server.url, headers=build_auth_header(name, **claims))

    async def search_values(client, prefix):
        return [i["value"]["value"] for i in (await client.store.search_items(prefix))["items"]]

    facts_namespace, room_fact = ["spaces", "lab", "facts"], {"entity": "team", "value": "B12"}
    dana, lee = (
        create_client(name, spaces=["lab"], write_spaces=["lab"]) for name in ("d.ana", "lee")
    )
    reader, non_member = create_client("rae", spaces=["lab"]), create_client("eve", spaces=["*"])
    await dana.store.put_item(facts_namespace, "room", room_fact)
    [item] = (await reader.store.search_items(facts_namespace[:2]))["items"]
    assert (item["namespace"], item["value"]["author"]) == (facts_namespace, "d.ana")
    assert (
        await search_values(non_member, facts_namespace[:2])
        == await search_values(non_member, facts_namespace[:1])
        == []
    )
    assert (await non_member.store.list_namespaces(["spaces", "*"]))["namespaces"] == []
    for client, namespace in (
        (reader, facts_namespace),
        (non_member, facts_namespace),
        (lee, [*facts_namespace, "d%2Eana"]),
    ):
        with pytest.raises(PermissionDeniedError):
            await client.store.put_item(namespace, "room", room_fact)
    with pytest.raises(PermissionDeniedError):
        await lee.store.delete_item(facts_namespace, item["key"])
    assert await search_values(reader, facts_namespace) == ["B12"]

    assert (await erase_user(dana, confirm="d.ana"))["contribution"] == 1
    assert await search_values(reader, facts_namespace) == []


async def test_a_member_cannot_consolidate_a_space(server):
    member = get_client(url=server.url, headers=build_auth_header("ann", **TEAM_CLAIMS))
    with pytest.raises(Exception, match="Only the operator"):
        await member.runs.wait(None, "consolidate", input={"space": "acme.io"})
