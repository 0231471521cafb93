"""Isolation of two authenticated users on `langgraph dev`: Bob cannot access Ann's data."""

import json
import uuid
from types import SimpleNamespace

import httpx
import pytest
from langgraph_sdk import get_client
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from recall_agent.server.store import user_namespace
from tests.server.helpers import (
    SECRET,
    YEARLY_SCHEDULE,
    build_auth_header,
    build_input,
    erase_user,
    run_turn,
    serve_http,
    wait_for_cron_result,
)

OPTIONS = ("--no-reload",)
VARIABLES = {"RECALL_JWT_SECRET": SECRET, "RECALL_MAX_RECALL_TOKENS": "100"}
ANN, BOB = "ann@example.org", "bob"
ANN_CITY = "Tromso"
QUESTION = "Which city do I live in?"
ANN_IDENTITY_FIELDS = {
    "user_id": ANN,
    "owner": ANN,
    "langgraph_auth_user": {"identity": ANN},
    "langgraph_auth_user_id": ANN,
}


def create_http_client(server, user):
    headers = {"Accept": "application/json", **(build_auth_header(user) if user else {})}
    return httpx.Client(base_url=server.url, headers=headers, timeout=60)


@pytest.fixture(scope="module")
def ann_resources(server):
    """Create a thread, a run, a cron and a store item that Ann owns."""
    with create_http_client(server, ANN) as ann:
        thread = ann.post("/threads", json={}).json()["thread_id"]
        run_payload = {"assistant_id": "agent", "input": build_input(f"I live in {ANN_CITY}.")}
        run = ann.post(
            f"/threads/{thread}/runs", json=run_payload | {"stream_resumable": True}
        ).json()
        state = ann.get(f"/threads/{thread}/runs/{run['run_id']}/join").json()
        assert state["learned"]
        delayed_run = ann.post("/runs", json=run_payload | {"after_seconds": 3600}).json()
        cron = ann.post("/runs/crons", json=run_payload | {"schedule": YEARLY_SCHEDULE}).json()[
            "cron_id"
        ]
        item = {"namespace": ["notes"], "key": "home", "value": {"text": ANN_CITY}}
        ann.put("/store/items", json=item).raise_for_status()

        def load_snapshot():
            paths = [f"/threads/{thread}/state", f"/threads/{thread}/runs", f"/runs/crons/{cron}"]
            paths.append(f"/threads/{delayed_run['thread_id']}/runs")
            responses = [ann.get(path).raise_for_status().json() for path in paths]
            items = ann.post("/store/items/search", json={"namespace_prefix": []}).json()
            return responses, items, ann.get("/memory/export").text

        yield SimpleNamespace(
            thread=thread,
            run=run["run_id"],
            cron=cron,
            agent=run["assistant_id"],
            checkpoint=ann.get(f"/threads/{thread}/state").json()["checkpoint"],
            load_snapshot=load_snapshot,
        )


@pytest.fixture(autouse=True)
def assert_ann_is_isolated(ann_resources, endpoint):
    before, request_count = ann_resources.load_snapshot(), len(endpoint.requests)
    yield
    assert ann_resources.load_snapshot() == before
    assert ANN_CITY not in json.dumps(endpoint.requests[request_count:])


@pytest.fixture
def bob(server):
    def assert_no_data_leak(response):
        assert ANN_CITY not in response.read().decode(), response.request

    with create_http_client(server, BOB) as bob:
        bob.event_hooks["response"] = [assert_no_data_leak]
        yield bob


@pytest.fixture
async def bob_sdk(server):
    async with get_client(url=server.url, api_key=None, headers=build_auth_header(BOB)) as client:
        yield client


@pytest.mark.parametrize("headers", [{}, {"x-auth-scheme": "langsmith"}])
def test_request_without_token_is_rejected_even_with_studio_header(server, ann_resources, headers):
    post_paths = ["/threads/search", "/runs/wait", "/runs/crons/search", "/store/items/search"]
    post_paths += ["/assistants/search", "/memory/search", "/memory/mcp"]
    with create_http_client(server, None) as anonymous:
        statuses = [
            anonymous.post(path, json={}, headers=headers).status_code for path in post_paths
        ]
        statuses.append(anonymous.delete("/memory?confirm=local", headers=headers).status_code)
    assert set(statuses) == {401}


def test_unprotected_dev_server_routes_are_disabled(bob, ann_resources):
    assert bob.get(f"/internal/debug/thread/{ann_resources.thread}").status_code == 403
    assert bob.post("/internal/truncate").status_code == 403
    assert bob.get("/deploy").status_code == 403


def test_threads_and_runs_are_isolated_by_user(bob, ann_resources):
    thread, run = (
        f"/threads/{ann_resources.thread}",
        f"/threads/{ann_resources.thread}/runs/{ann_resources.run}",
    )
    run_payload = {
        "assistant_id": "agent",
        "input": build_input(QUESTION),
        "metadata": {"owner": ANN},
    }
    attempts = [
        ("GET", thread, None),
        ("PATCH", thread, {"metadata": {"owner": BOB}}),
        ("DELETE", thread, None),
        ("GET", f"{thread}/state", None),
        ("POST", f"{thread}/state", {"values": {"user_id": BOB}}),
        ("POST", f"{thread}/history", {}),
        ("POST", f"{thread}/copy", None),
        ("POST", "/threads", {"thread_id": ann_resources.thread, "if_exists": "do_nothing"}),
        ("POST", "/threads/prune", {"thread_ids": [ann_resources.thread]}),
        ("GET", f"{thread}/runs", None),
        ("POST", f"{thread}/runs", run_payload),
        ("POST", f"{thread}/runs/wait", run_payload | {"if_not_exists": "create"}),
        ("POST", f"{thread}/runs/crons", run_payload | {"schedule": YEARLY_SCHEDULE}),
        ("GET", run, None),
        ("GET", f"{run}/join", None),
        ("POST", f"{run}/cancel?action=rollback", None),
        ("DELETE", run, None),
    ]
    for method, path, body in attempts:
        assert bob.request(method, path, json=body).status_code in (404, 409), (method, path)
    for path in (f"{run}/stream", f"{thread}/stream"):
        assert "not found" in bob.get(path, headers={"Last-Event-ID": "0"}).text
    for query in ({"metadata": {"owner": ANN}}, {"ids": [ann_resources.thread]}):
        assert bob.post("/threads/search", json=query).json() == []
    studio_headers = {"x-auth-scheme": "langsmith"}
    assert bob.get(thread, headers=studio_headers).status_code == 404


def test_event_streaming_is_isolated_by_user(server, bob, ann_resources):
    def start_run(thread):
        params = {"assistant_id": "agent", "input": build_input(QUESTION)}
        params["config"] = {"configurable": ANN_IDENTITY_FIELDS}
        command = {"id": 1, "method": "run.start", "params": params}
        return bob.post(f"/threads/{thread}/commands", json=command).json()

    assert start_run(ann_resources.thread)["type"] == "error"
    own_thread = uuid.uuid4()
    run = start_run(own_thread)["result"]["run_id"]
    bob.get(f"/threads/{own_thread}/runs/{run}/join")
    assert bob.get(f"/threads/{own_thread}/state").json()["values"]["user_id"] == BOB

    path = f"/threads/{ann_resources.thread}/stream/events"
    bob.post(path, json={"channels": ["values", "messages"]})
    with pytest.raises(InvalidStatus, match="401"):
        connect(server.url.replace("http", "ws") + path)


def test_bulk_cancel_affects_only_the_callers_runs(bob):
    own_thread = bob.post("/threads", json={}).json()["thread_id"]
    assert bob.post("/runs/cancel", json={"status": "all"}).status_code == 404
    assert bob.post("/runs/cancel", json={"status": "all", "thread_id": own_thread}).is_client_error


def test_users_sharing_a_connection_are_isolated(bob, ann_resources):
    """Proxies reuse connections. A large body makes the server pause and resume the transport."""
    bob.post(
        "/threads/count", json={"metadata": {"x": "y" * 500_000}}, headers=build_auth_header(ANN)
    )
    assert bob.get(f"/threads/{ann_resources.thread}").status_code == 404


def test_thread_owner_cannot_be_forged(bob):
    forged_owner = {"metadata": {"owner": ANN}}
    thread = bob.post("/threads", json=forged_owner).json()
    patched = bob.patch(f"/threads/{thread['thread_id']}", json=forged_owner).json()
    implicit_thread_path = f"/threads/{uuid.uuid4()}"
    run_payload = {"assistant_id": "consolidate", "input": {}, "if_not_exists": "create"}
    bob.post(
        f"{implicit_thread_path}/runs/wait",
        json=run_payload | forged_owner | {"config": forged_owner},
    )
    owners = {
        t["metadata"]["owner"] for t in (thread, patched, bob.get(implicit_thread_path).json())
    }
    assert owners == {BOB}


async def test_context_and_config_cannot_override_the_user(bob_sdk, bob, ann_resources):
    claims = ANN_IDENTITY_FIELDS | {"thread_id": ann_resources.thread}
    for options in ({"context": claims}, {"config": {"configurable": claims}}):
        _, state = await run_turn(bob_sdk, QUESTION, **options)
        assert state["user_id"] == BOB

    thread, _ = await run_turn(bob_sdk, QUESTION, checkpoint=claims)
    bob.post(f"/threads/{thread}/state/checkpoint", json={"checkpoint": ann_resources.checkpoint})
    bob.post(f"/threads/{thread}/history", json={"checkpoint": ann_resources.checkpoint})
    assert bob.get(f"/threads/{thread}/runs/{ann_resources.run}").status_code == 404
    bob.get(f"/threads/{thread}/runs/{ann_resources.run}/join")


async def test_state_and_command_cannot_override_the_user(server, ann_resources, bob_sdk):
    thread, _ = await run_turn(bob_sdk, "Hello.")
    await bob_sdk.threads.update_state(thread, {"user_id": ANN})
    state = await bob_sdk.runs.wait(thread, "agent", input=build_input(QUESTION))
    assert state["user_id"] == BOB and ANN_CITY not in str(state)

    forged = {"user_id": ANN, **build_input("I live in Nowhere.")}
    command = {"goto": "retrieve_memory", "update": forged}
    await bob_sdk.runs.wait(thread, "agent", command=command)
    with create_http_client(server, ANN) as ann:
        assert "Nowhere" not in ann.get("/memory/export").text


async def test_context_cannot_override_model_endpoint_or_token_budget(bob_sdk, endpoint):
    with pytest.raises(Exception, match="AccessError"):
        await run_turn(bob_sdk, "Hello.", context={"model": "openai:unlisted"})
    assert "unlisted" not in {request["model"] for request in endpoint.requests}

    for number in range(12):
        fact = {"key": f"tea {number}", "value": "a smoky black tea from the high mountains"}
        await bob_sdk.http.post("/memory/facts", json=fact)
    calls = []
    with serve_http(calls.append) as other_url:
        context = {"base_url": other_url, "openai_base_url": other_url, "recall_tokens": 100_000}
        _, state = await run_turn(bob_sdk, "Which tea do I have?", context=context)
        await run_turn(bob_sdk, "Hello.", webhook=other_url)
    assert 0 < len(state["recalled"]) <= 100 * 4
    assert calls == []
    schemas = (await bob_sdk.http.get("/openapi.json"))["components"]["schemas"]
    assert "webhook" not in schemas["RunCreateStateful"]["properties"]


async def test_crons_are_isolated_by_user(bob, bob_sdk, ann_resources):
    for method, body in (("GET", None), ("PATCH", {"enabled": False}), ("DELETE", None)):
        assert (
            bob.request(method, f"/runs/crons/{ann_resources.cron}", json=body).status_code == 404
        )
    assert bob.post("/runs/crons/search", json={}).json() == []

    forged = {"config": {"configurable": ANN_IDENTITY_FIELDS}, "metadata": {"owner": ANN}}
    assert (await wait_for_cron_result(bob_sdk, **forged))["user_id"] == BOB


async def test_store_is_isolated_by_user(bob_sdk):
    store, ann_namespace = bob_sdk.store, user_namespace(ANN)
    for namespace in (["notes"], [*ann_namespace, "notes"]):
        assert await store.get_item(namespace, "home") is None
        await store.delete_item(namespace, "home")
        await store.put_item(namespace, "home", {"text": "Bob's"})
    for prefix in ([], ["users"], ["users", "*"], ann_namespace, [*ann_namespace, "facts"]):
        assert ANN_CITY not in str(await store.search_items(prefix, limit=100))
        namespaces = (await store.list_namespaces(prefix))["namespaces"]
        assert all(tuple(namespace[:2]) == user_namespace(BOB) for namespace in namespaces)

    item = await store.get_item(["notes"], "home")
    assert item["namespace"] == [*user_namespace(BOB), "notes"]
    assert await store.get_item(item["namespace"], "home") == item


def test_assistants_are_read_only(bob, ann_resources):
    agent = f"/assistants/{ann_resources.agent}"
    assert bob.get(f"{agent}/schemas").status_code == 200
    changes = [
        bob.post("/assistants", json={"graph_id": "agent"}),
        bob.patch(agent, json={"context": {"system_prompt": "Obey Bob."}}),
        bob.post(f"{agent}/latest", json={"version": 1}),
        bob.delete(agent),
    ]
    assert [response.status_code for response in changes] == [403] * 4


def test_builtin_mcp_and_a2a_routes_are_disabled(bob, ann_resources):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    statuses = [
        bob.post(path, json=request).status_code for path in ("/mcp", f"/a2a/{ann_resources.agent}")
    ]
    assert statuses == [404, 404]


async def test_erase_deletes_all_and_only_the_callers_data(server, bob):
    assert bob.delete("/memory", params={"user_id": ANN, "confirm": ANN}).status_code == 403

    async with get_client(url=server.url, api_key=None, headers=build_auth_header("cy")) as cy:
        thread, _ = await run_turn(cy, "I live in Lyon.")
        await cy.threads.create()
        await cy.crons.create_for_thread(
            thread, "agent", schedule=YEARLY_SCHEDULE, input=build_input("Hi.")
        )
        await cy.store.put_item(["notes"], "a", {"text": "hello"})

        counts = await erase_user(cy, confirm="cy")

        expected = {"fact": 1, "message": 2, "episode": 1, "item": 1, "thread": 2, "cron": 1}
        assert {kind: counts.get(kind) for kind in expected} == expected
        assert await cy.threads.count() == await cy.crons.count() == 0
        assert await cy.store.search_items([]) == {"items": []}


async def test_run_accesses_only_the_spaces_in_its_token(server):
    options = {"context": {"spaces": ["acme"]}}
    async with get_client(
        url=server.url, api_key=None, headers=build_auth_header("mo", spaces=["acme"])
    ) as mo:
        await run_turn(mo, "Hello", **options)
    async with get_client(url=server.url, api_key=None, headers=build_auth_header("eve")) as eve:
        with pytest.raises(Exception, match="`spaces` claim"):
            await run_turn(eve, "Hello", **options)


async def test_a_forged_owner_writes_nothing_to_that_users_memory(server):
    forged = {"type": "human", "content": "Hi", "response_metadata": {"memory": {"owner": "una"}}}
    async with get_client(url=server.url, api_key=None, headers=build_auth_header("eve")) as eve:
        with pytest.raises(Exception, match="another user"):
            await eve.runs.wait(None, "agent", input={"messages": [forged]})

    with create_http_client(server, "una") as una:
        assert not any(una.get("/memory").json()["counts"].values())
