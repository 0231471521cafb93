"""The agent on `langgraph dev` with default options: no authentication, hot reload enabled."""

import asyncio
import uuid

import httpx
import pytest
from langgraph_sdk import get_client
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from recall_agent.server.store import user_namespace
from tests.server.endpoint import BLOCKING_MESSAGE, REPLY, WRONG_KEY_MESSAGE
from tests.server.helpers import (
    STUDIO_ORIGIN,
    YEARLY_SCHEDULE,
    build_input,
    erase_user,
    run_turn,
    wait_for_cron_result,
    wait_until,
)

OPTIONS, VARIABLES = (), {"RECALL_MAX_FACTS": "2"}


@pytest.fixture
async def client(server):
    async with get_client(url=server.url, api_key=None) as client:
        yield client


async def test_extracted_fact_is_in_the_prompt_after_a_restart(server, client, endpoint):
    _, state = await run_turn(client, "I live in Porto.", context={"user_id": "dana"})
    assert "Porto" in state["learned"][0]

    server.stop()
    server.start()

    await run_turn(client, "Which city do I live in?", context={"user_id": "dana"})
    assert "Porto" in endpoint.get_prompt("Which city do I live in?")


async def search_memory(client, user_id, query):
    results = await client.http.post(f"/memory/search?user_id={user_id}", json={"query": query})
    return str(results)


async def test_memory_reflects_edit_and_regeneration_from_use_stream(client):
    options = {"context": {"user_id": "editor"}}
    thread, _ = await run_turn(client, "Hello.", **options)
    head = (await client.threads.get_state(thread))["checkpoint"]
    for city in ("Riga", "Vilnius"):
        await client.runs.wait(
            thread, "agent", input=build_input(f"I live in {city}."), checkpoint=head, **options
        )
    history = await client.threads.get_history(thread, limit=10)
    before_reply = next(state["checkpoint"] for state in history if state["next"] == ["plan"])

    state = await client.runs.wait(thread, "agent", checkpoint=before_reply, **options)

    assert state["memory_errors"] == []
    messages = (await client.threads.get_state(thread))["values"]["messages"]
    expected = ["Hello.", "Duly noted.", "I live in Vilnius.", "Duly noted."]
    assert [message["content"] for message in messages] == expected
    page = await client.http.get("/memory/records?kind=message&user_id=editor")
    visible = [record["text"] for record in page["records"] if not record["hidden"]]
    assert sorted(visible) == ["Duly noted.", "Duly noted.", "Hello.", "I live in Vilnius."]
    results = await search_memory(client, "editor", "Which city do I live in?")
    assert "Vilnius" in results and "Riga" not in results


@pytest.mark.parametrize(("strategy", "is_kept"), [("rollback", False), ("interrupt", True)])
async def test_rolled_back_run_is_not_retrieved(client, endpoint, strategy, is_kept):
    options = {"context": {"user_id": strategy}}
    thread = (await client.threads.create())["thread_id"]
    await client.runs.create(
        thread, "agent", input=build_input(f"I live in Tartu. {BLOCKING_MESSAGE}"), **options
    )
    assert await asyncio.to_thread(endpoint.blocked_requests.acquire, timeout=60)

    await client.runs.wait(
        thread, "agent", input=build_input("Hello."), multitask_strategy=strategy, **options
    )

    assert ("Tartu" in await search_memory(client, strategy, "Which city do I live in?")) is is_kept
    messages = (await client.threads.get_state(thread))["values"]["messages"]
    contents = [message["content"] for message in messages]
    assert contents == [f"I live in Tartu. {BLOCKING_MESSAGE}"] * is_kept + [
        "Hello.",
        "Duly noted.",
    ]


async def test_rollback_of_a_later_turn_restores_the_threads_messages(client, endpoint):
    options = {"context": {"user_id": "later rollback"}}
    thread, _ = await run_turn(client, "One.", **options)
    await client.runs.create(thread, "agent", input=build_input(BLOCKING_MESSAGE), **options)
    assert await asyncio.to_thread(endpoint.blocked_requests.acquire, timeout=60)

    await client.runs.wait(
        thread, "agent", input=build_input("Two."), multitask_strategy="rollback", **options
    )

    messages = (await client.threads.get_state(thread))["values"]["messages"]
    assert [message["content"] for message in messages[::2]] == ["One.", "Two."]


async def test_deleting_a_run_keeps_its_messages(client):
    options = {"context": {"user_id": "run deleter"}}
    thread = (await client.threads.create())["thread_id"]
    await client.runs.wait(thread, "agent", input={"messages": "One."}, **options)
    [run] = await client.runs.list(thread)
    await client.runs.wait(thread, "agent", input={"messages": "Two."}, **options)

    await client.runs.delete(thread, run["run_id"])

    state = await client.runs.wait(thread, "agent", input={"messages": "Three."}, **options)
    assert [message["content"] for message in state["messages"][::2]] == ["One.", "Two.", "Three."]


async def test_resume_inherits_the_threads_user_and_new_input_does_not(client):
    thread = (await client.threads.create())["thread_id"]
    options = {"config": {"configurable": {"user_id": "pauser"}}, "interrupt_before": ["plan"]}
    await client.runs.wait(thread, "agent", input=build_input("Hello."), **options)

    state = await client.runs.wait(thread, "agent")

    assert (state["user_id"], state["messages"][-1]["content"]) == ("pauser", "".join(REPLY))
    with pytest.raises(Exception, match="another user"):
        await client.runs.wait(thread, "agent", input=build_input("Who am I?"))


async def test_with_no_context_the_user_is_local(client):
    _, state = await run_turn(client, "I live in Ghent.")
    assert state["user_id"] == "local"
    results = await client.store.search_items([*user_namespace("local"), "facts"])
    assert [item["value"]["value"] for item in results["items"]] == ["Ghent"]


@pytest.mark.parametrize("subgraphs", [False, True])
async def test_only_the_replys_tokens_stream(client, subgraphs):
    options = {"stream_subgraphs": subgraphs, "context": {"user_id": f"streamer {subgraphs}"}}
    modes = ["messages-tuple", "values"]
    run = client.runs.stream(
        None, "agent", input=build_input("I live in Oslo."), stream_mode=modes, **options
    )
    parts = [part async for part in run]
    chunks = [part.data[0] for part in parts if part.event.startswith("messages")]
    assert tuple(chunk["content"] for chunk in chunks if chunk["content"]) == REPLY
    assert not any(chunk.get("tool_calls") for chunk in chunks)
    assert [part for part in parts if part.event == "values"][-1].data["learned"]


async def test_model_error_cause_is_reported_to_the_client(client):
    options = {"input": build_input(WRONG_KEY_MESSAGE), "context": {"user_id": "keyless"}}
    with pytest.raises(Exception, match="API key is missing or wrong"):
        await client.runs.wait(None, "agent", **options)
    *_, error, _ = [part async for part in client.runs.stream(None, "agent", **options)]
    assert error.event == "error" and "API key is missing or wrong" in error.data["message"]


async def start_run_as_use_stream(client, text, thread=None, **params):
    """Send the command `run.start`, and return the thread's id and its state after the run."""
    thread = thread or str(uuid.uuid4())
    params |= {"assistant_id": "agent", "input": build_input(text)}
    command = {"id": 1, "method": "run.start", "params": params}
    response = await client.http.post(f"/threads/{thread}/commands", json=command)
    await client.runs.join(thread, response["result"]["run_id"])
    return thread, (await client.threads.get_state(thread))["values"]


async def test_use_stream_sets_the_user_and_the_options_through_the_config(client):
    options = {"user_id": "streaming user", "incognito": True}
    _, default_state = await start_run_as_use_stream(client, "Hello.", context=options)
    assert (default_state["user_id"], default_state["incognito"]) == ("local", False)

    config = {"configurable": options}
    thread, _ = await start_run_as_use_stream(client, "I live in Brno.", config=config)
    _, state = await start_run_as_use_stream(client, "Go on.", thread, config=config)

    assert (state["user_id"], state["memory_status"]) == ("streaming user", "off")
    assert "streaming user" not in await client.http.get("/memory/users")


async def test_store_item_with_ttl_is_rejected_naming_the_parameter(client):
    with pytest.raises(httpx.HTTPStatusError, match="`ttl`") as error_info:
        await client.store.put_item(["notes"], "expiring", {"text": "hello"}, ttl=5)

    assert error_info.value.response.status_code == 422
    assert (await client.store.search_items(["notes"]))["items"] == []


async def test_assistant_schemas_have_messages_and_field_descriptions(client):
    [agent] = await client.assistants.search(graph_id="agent")
    schemas = await client.assistants.get_schemas(agent["assistant_id"])
    for name in ("input_schema", "output_schema", "state_schema"):  # For Studio's chat mode.
        assert "HumanMessage" in str(schemas[name]["properties"]["messages"]["items"])
    context_fields = schemas["context_schema"]["properties"]
    assert {
        "user_id",
        "timezone",
        "model",
        "system_prompt",
        "recall_tokens",
    } <= context_fields.keys()
    assert all(field.get("description") for field in context_fields.values())


async def test_thread_access_is_denied_to_another_user(client):
    thread, _ = await run_turn(client, "Hello.", context={"user_id": "first"})
    with pytest.raises(Exception, match="AccessError"):
        await client.runs.wait(
            thread, "agent", input=build_input("Hi."), context={"user_id": "second"}
        )


async def test_a_cron_consolidates_its_users_memory(client):
    user_params = {"user_id": "busy"}
    for key, value in (("pet", "a tortoise"), ("job", "baker"), ("car", "a red van")):
        await client.http.post(
            "/memory/facts", json={"key": key, "value": value}, params=user_params
        )
    result = await wait_for_cron_result(client, context=user_params)
    assert (result["user_id"], result["dropped"]) == ("busy", 1)


async def create_yearly_cron(client, assistant="consolidate", **options):
    return (await client.crons.create(assistant, schedule=YEARLY_SCHEDULE, input={}, **options))[
        "cron_id"
    ]


async def list_cron_ids(client):
    return {cron["cron_id"] for cron in await client.crons.search(limit=1_000)}


async def test_erase_deletes_crons_that_would_run_as_the_user(client):
    lee, other = {"user_id": "lee"}, {"user_id": "other"}
    assistant = (await client.assistants.create("agent", context=lee))["assistant_id"]
    reassigned_to_lee, reassigned_to_other = (
        await create_yearly_cron(client, context=other),
        await create_yearly_cron(client, context=lee),
    )
    await client.crons.update(reassigned_to_lee, context=lee)
    await client.crons.update(reassigned_to_other, context=other)
    lee_crons = {
        reassigned_to_lee,
        await create_yearly_cron(client, assistant),
        await create_yearly_cron(client, config={"configurable": lee}),
    }
    other_crons = {
        reassigned_to_other,
        await create_yearly_cron(client, assistant, context=other),
        await create_yearly_cron(client),
    }

    assert (await erase_user(client, user_id="lee", confirm="lee"))["cron"] == len(lee_crons)

    assert (lee_crons | other_crons) & await list_cron_ids(client) == other_crons


async def test_erase_deletes_a_thread_whose_first_run_is_pending(client):
    assistant = await client.assistants.create("agent", context={"user_id": "early"})
    thread = (await client.threads.create())["thread_id"]
    await client.runs.create(
        thread, assistant["assistant_id"], input=build_input("Hi."), after_seconds=600
    )

    await erase_user(client, user_id="early", confirm="early")

    assert await client.threads.search(ids=[thread]) == []


async def test_erase_deletes_one_users_threads_crons_items_and_memory(client):
    threads, crons = {}, {}
    for name in ("kim", "kim2"):
        context = {"user_id": name}
        threads[name], _ = await run_turn(client, "I live in Lyon.", context=context)
        crons[name] = await create_yearly_cron(client, context=context)
        await client.store.put_item([*user_namespace(name), "notes"], "a", {"text": "hello"})
    await client.threads.create()
    await client.threads.copy(threads["kim"])

    with pytest.raises(httpx.HTTPStatusError, match="422"):
        await erase_user(client, misspelt_user_id="kim", confirm="kim")
    counts = await erase_user(client, user_id="kim", confirm="kim")

    expected = {"fact": 1, "message": 2, "episode": 1, "item": 1, "thread": 2, "cron": 1}
    assert {kind: counts.get(kind) for kind in expected} == expected
    for name, expected_count in (("kim", 0), ("kim2", 1)):
        assert len(await client.threads.search(ids=[threads[name]])) == expected_count
        assert (crons[name] in await list_cron_ids(client)) == expected_count
        assert (
            bool((await client.store.search_items(user_namespace(name)))["items"]) == expected_count
        )


async def test_running_turn_does_not_recreate_an_erased_user(client, endpoint):
    thread = (await client.threads.create())["thread_id"]
    for thread_id, text in (
        (thread, BLOCKING_MESSAGE),
        (thread, "Queued behind it."),
        (None, BLOCKING_MESSAGE),
    ):
        await client.runs.create(
            thread_id, "agent", input=build_input(text), context={"user_id": "late"}
        )
    for _ in range(2):
        assert await asyncio.to_thread(endpoint.blocked_requests.acquire, timeout=60)

    counts = await erase_user(client, user_id="late", confirm="late")
    endpoint.unblock_event.set()

    await run_turn(client, "Time passes.")
    assert counts["thread"] == 2
    assert "late" not in await client.http.get("/memory/users")


def test_cors_allows_only_studio_and_request_guard_covers_langgraph_routes(server):
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
    with httpx.Client(base_url=server.url) as http:
        allowed = http.options("/threads", headers={"Origin": STUDIO_ORIGIN, **preflight})
        assert allowed.headers["Access-Control-Allow-Origin"] == STUDIO_ORIGIN
        studio_headers = {"Origin": STUDIO_ORIGIN, "x-auth-scheme": "langsmith"}
        assert http.post("/threads/search", json={}, headers=studio_headers).status_code == 200
        for untrusted_headers in ({"Origin": "https://example.org"}, {"Host": "example.org"}):
            for path in ("/threads/search", "/store/items/search", "/internal/truncate"):
                rejected = http.post(path, json={}, headers=untrusted_headers)
                assert rejected.status_code == 403
                assert "Access-Control-Allow-Origin" not in rejected.headers
    websocket_url = f"ws://127.0.0.1:{server.port}/threads/{uuid.uuid4()}/stream/events"
    with pytest.raises(InvalidStatus, match="403"):
        connect(websocket_url, origin="https://example.org")


async def test_openapi_includes_memory_routes_and_inspector_is_served(server, client):
    paths = (await client.http.get("/openapi.json"))["paths"]
    assert {"/threads", "/memory/search", "/memory/forget", "/memory/health"} <= paths.keys()
    assert paths["/memory"].keys() == {"get", "delete"}
    assert (
        "default-src 'none'"
        in httpx.get(f"{server.url}/inspector").headers["Content-Security-Policy"]
    )


async def test_code_edits_trigger_reload_and_memory_writes_do_not(server, client):
    async def list_reload_lines():
        return [line for line in server.log_path.read_text().splitlines() if "Reloading" in line]

    await run_turn(client, "I live in Turin.", context={"user_id": "new"})
    assert any((server.directory / ".recall").iterdir())
    (server.directory / "edited.py").touch()
    [reload_line] = await wait_until(list_reload_lines)
    assert ".recall" not in reload_line
    assert "edited.py" in reload_line


async def test_the_operator_consolidates_a_space(server):
    client = get_client(url=server.url)
    for value in ("a cat", "cats"):
        fact = {"entity": "team", "key": "likes", "value": value}
        await client.http.post("/memory/facts?space=acme", json=fact)
    result = await client.runs.wait(None, "consolidate", input={"space": "acme"})
    assert result["merged"] == 1
