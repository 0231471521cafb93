"""Events, commitments and answers over HTTP and MCP."""

import re

import pytest

from tests.server.helpers import SECRET, build_auth_header
from tests.server.test_mcp import call_tool, connect_in_process

COFFEE = {"key": "expense_food_coffee", "value": "flat white", "quantity": 4.2, "unit": "EUR"}


async def test_aggregates_follow_time_zones_and_corrections(http):
    event = COFFEE | {"occurred_at": "2026-03-31T23:30:00Z"}
    first, _ = [(await http.post("/memory/events", json=event)).json() for _ in range(2)]
    await http.patch(f"/memory/facts/{first['id']}", json={"quantity": "0.1"})
    query = {"key": "expense", "group_by": "month", "time_zone": "Asia/Tokyo"}
    [group] = (await http.get("/memory/events/aggregate", params=query)).json()["aggregates"]
    assert (group["group"], group["count"], group["total"]) == ("2026-04", 2, "4.3")
    assert "4.3 EUR" in (await http.get("/memory/overview")).json()["text"]
    for invalid in ({"time_zone": "Mars"}, {"time_zone": "Europe"}, {"since": "2026-13-01"}):
        response = await http.get("/memory/events/aggregate", params=invalid)
        assert response.status_code == 422 and min(invalid) in response.json()["detail"]
    assert (await http.patch(f"/memory/facts/{first['id']}", json={})).status_code == 422


async def test_search_finds_past_values_and_answers_cite_records(http, memory, model):
    old, _ = [await memory.user("local").set_fact("user", "city", c) for c in ("Leeds", "Porto")]
    found = (await http.post("/memory/search", json={"query": "city", "history": True})).json()
    assert old.id in [item["id"] for item in found["items"]]
    [new] = await memory.user("local").facts()
    model.will("reply", f"Porto [{new.id[:8]}].")
    answer = await http.post("/memory/answer", json={"question": "Which city do I live in?"})
    assert answer.json()["record_ids"] == [new.id]


@pytest.mark.settings(jwt_secret=SECRET)
async def test_caller_reaches_only_their_own_events_and_commitments(http):
    ann = build_auth_header("ann", spaces=["acme"], write_spaces=["acme"])
    bob, commitment = build_auth_header("bob"), {"value": "Send the plan", "due_at": "2026-03-02"}
    id = (await http.post("/memory/commitments", json=commitment, headers=ann)).json()["id"]
    due_path = "/memory/commitments/due?before=2026-03-02"
    assert list((await http.get(due_path, headers=ann)).json()) == ["ann"]
    assert (await http.get(due_path, headers=bob)).json() == {}
    for method, path, body, headers, expected_status in [
        ("GET", due_path, None, {}, 401),
        ("POST", f"/memory/commitments/{id}/close", None, bob, 404),
        ("GET", "/memory/commitments?user_id=ann", None, bob, 403),
        ("GET", "/memory/events/aggregate?space=acme", None, bob, 403),
        ("GET", "/memory/overview?space=acme", None, bob, 403),
        ("POST", "/memory/answer", {"question": "Why?", "spaces": ["acme"]}, bob, 403),
        ("POST", "/memory/events?space=acme", COFFEE, ann, 403),
        ("POST", f"/memory/commitments/{id}/close", None, ann, 200),
    ]:
        response = await http.request(method, path, json=body, headers=headers)
        assert response.status_code == expected_status, path
    assert (await http.get("/memory/commitments", headers=ann)).json() == []
    assert len((await http.get("/memory/commitments?status=all", headers=ann)).json()) == 1


async def test_mcp_client_stores_untrusted_events_and_commitments(user, model):
    async with connect_in_process(user) as client:
        for _ in range(2):
            await call_tool(client, "add_event", **COFFEE, occurred_at="2026-03-02")
        assert "8.4 EUR" in await call_tool(client, "aggregate_events", key="expense")
        await call_tool(client, "add_commitment", value="Send the plan", due_at="2026-03-02")
        assert "Send the plan" in await call_tool(client, "get_overview")
        [id] = re.findall(r"\b[0-9a-f]{8}\b", await call_tool(client, "list_commitments"))
        await call_tool(client, "close_commitment", id=id)
        assert "No open" in await call_tool(client, "list_commitments")
        model.will("reply", "Two coffees.")
        assert await call_tool(client, "answer_question", question="Coffee?") == "Two coffees."
    assert [fact.is_untrusted for fact in await user.facts()] == [True] * 3


async def test_mcp_treats_an_empty_optional_argument_as_absent(user):
    required = {"key": "city", "value": "Porto", "query": "city", "about": "city", "messages": []}
    async with connect_in_process(user) as client:
        for tool in (await client.list_tools()).tools:
            names, schema = tool.input_schema.get("required", []), tool.input_schema["properties"]
            if set(names) <= required.keys():
                arguments = {name: required[name] if name in names else "" for name in schema}
                await call_tool(client, tool.name, **arguments)
        await call_tool(client, "remember", key="city", value="", expect_error=True)
    assert {fact.entity for fact in await user.facts()} == {"user"}


async def test_mcp_remember_says_what_it_replaced(user):
    async with connect_in_process(user) as client:
        first, second, repeat = [
            await call_tool(client, "remember", key="editor", value=value)
            for value in ("Vim", "Helix", "Helix")
        ]
        assert "Vim" in await call_tool(client, "search_memory", query="editor", history=True)
    assert "replaced: Vim" in second and "replaced" not in first + repeat
