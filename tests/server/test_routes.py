import json

import pytest

from recall_agent.memory.transfer import SAMPLE
from recall_agent.server.routes import MAX_BODY_BYTES, MAX_PAGE_SIZE
from tests.server.helpers import SECRET, build_auth_header

UNKNOWN_ID = "00000000-0000-4000-8000-000000000001"


@pytest.fixture
async def sample_user(memory):
    user = memory.user("local")
    await user.import_file(SAMPLE)
    return user


async def post_fact(http, key, value, **options):
    response = await http.post("/memory/facts", json={"key": key, "value": value}, **options)
    assert response.status_code == 201, response.text
    return response.json()


async def test_fact_is_created_retrieved_corrected_and_deleted(http):
    fact = await post_fact(http, "city", "Leeds")
    await http.patch(f"/memory/facts/{fact['id']}", json={"value": "Porto"})

    search_result = (
        await http.post("/memory/search", json={"query": "Which city am I in?"})
    ).json()
    assert "Porto" in search_result["text"]
    history = (await http.get("/memory/history", params={"key": "city"})).json()
    assert [(f["value"], bool(f["valid_until"])) for f in history] == [("Leeds", 1), ("Porto", 0)]

    preview = await http.post("/memory/forget", json={"id": history[1]["id"], "dry_run": True})
    assert preview.json()["counts"] == {"fact": 2}
    assert "Porto" in (await http.get("/memory/export")).text
    await http.post("/memory/forget", json={"id": history[1]["id"]})
    assert "Porto" not in (await http.get("/memory/export")).text
    audit = (await http.get("/memory/records", params={"kind": "audit"})).json()["records"]
    assert {entry["actor"] for entry in audit} == {"http"}


async def test_pagination_returns_every_record_once(http, sample_user):
    ids, query = [], {"kind": "message", "limit": 4}
    while True:
        page = (await http.get("/memory/records", params=query)).json()
        ids += [record["id"] for record in page["records"]]
        if not page["next"]:
            break
        query["cursor"] = page["next"]
    assert len(ids) == len(set(ids)) == (await http.get("/memory")).json()["counts"]["message"]


async def test_why_returns_the_source_message_and_replaced_versions(http, sample_user):
    *_, porto_fact = await sample_user.history("user", "city")
    explanation = (await http.get("/memory/why", params={"id": porto_fact.id})).json()
    assert porto_fact.quote in explanation["message"]["text"]
    assert [fact["value"] for fact in explanation["replaced"]] == ["Leeds"]


async def test_limited_graph_has_no_dangling_edges(http, sample_user):
    graph = (await http.get("/memory/graph", params={"limit": 4})).json()
    names = {entity["name"] for entity in graph["entities"]}
    assert len(names) == 4
    assert {r[endpoint] for r in graph["relations"] for endpoint in ("source", "target")} == names


async def test_feedback_is_stored(http, sample_user):
    episode, *_ = await sample_user.episodes(success=True)
    feedback = {"success": False, "text": "Too salty."}
    await http.post(f"/memory/episodes/{episode.id}/feedback", json=feedback)
    stored = await sample_user.get(episode.id)
    assert (stored.success, stored.feedback) == (False, "Too salty.")


async def test_the_export_can_be_imported(http, sample_user, memory, tmp_path):
    (file := tmp_path / "memory.jsonl").write_bytes((await http.get("/memory/export")).content)
    await memory.user("copy").import_file(file)
    assert await memory.user("copy").facts() == await sample_user.facts()
    assert b'"export_end"' in file.read_bytes().splitlines()[-1]


@pytest.mark.settings(max_recall_tokens=60)
async def test_search_cannot_exceed_the_configured_token_budget(http, sample_user):
    search_request = {"query": "What can I cook for Mira?", "max_tokens": 100_000}
    assert (
        0 < len((await http.post("/memory/search", json=search_request)).json()["text"]) <= 60 * 4
    )


async def test_without_authentication_the_query_parameter_selects_the_user(http):
    for user_id in ("team/7", "k.im"):
        await post_fact(http, "id", user_id, params={"user_id": user_id})
    page = (await http.get("/memory/records", params={"user_id": "team/7"})).json()
    assert [fact["value"] for fact in page["records"]] == ["team/7"]
    assert (await http.get("/memory/users")).json() == ["k.im", "team/7"]
    assert (await http.get("/memory/users", params={"after": "k.im"})).json() == ["team/7"]


BAD_REQUESTS = [
    ("GET", "?user_id=", None, 422, "user id"),
    ("GET", "/records?kind=secret", None, 422, "query.kind"),
    ("GET", f"/records?limit={MAX_PAGE_SIZE + 1}", None, 422, "query.limit"),
    ("GET", "/records?cursor=nan", None, 422, "cursor"),
    ("GET", "/graph?depth=99", None, 422, "depth"),
    ("GET", f"/why?id={UNKNOWN_ID}", None, 404, UNKNOWN_ID),
    ("GET", "/why?id=nonsense", None, 404, "nonsense"),
    ("PATCH", f"/facts/{UNKNOWN_ID}", '{"value": "x"}', 404, UNKNOWN_ID),
    ("POST", f"/episodes/{UNKNOWN_ID}/feedback", "{}", 404, UNKNOWN_ID),
    ("POST", "/facts", "{", 422, "JSON"),
    ("POST", "/facts", '{"key": "city"}', 422, "body.value"),
    ("POST", "/facts", '{"key": "!", "value": " "}', 422, "a key and a value"),
    ("POST", "/facts", '{"key": "k", "value": "v", "importance": NaN}', 422, "body.importance"),
    ("POST", "/facts", '{"key": "k", "value": "v", "\\ud83d": 1}', 422, "body"),
    ("POST", "/facts", json.dumps({"key": "k", "value": "v" * MAX_BODY_BYTES}), 413, "Large"),
    ("POST", "/forget", "{}", 422, "one of"),
    ("POST", "/forget", '{"entity": "user", "dryrun": true}', 422, "body.dryrun"),
]


async def test_bad_request_reports_the_cause_and_changes_nothing(http, memory):
    for method, path, body, status, cause in BAD_REQUESTS:
        headers = {"Content-Type": "application/json"}
        response = await http.request(method, f"/memory{path}", content=body, headers=headers)
        assert (response.status_code, cause in response.text) == (status, True), response.text
    assert await memory.users() == []


async def test_storage_failure_returns_503(http, memory):
    assert (await http.get("/memory/health")).json() == {"ok": True, "sign_in": False}
    await memory.close()
    for path in ("/health", "/records", "/export"):
        assert (await http.get(f"/memory{path}")).status_code == 503


@pytest.mark.settings(jwt_secret=SECRET)
class TestWithAuthentication:
    async def test_every_route_except_health_requires_a_token_including_new_routes(self, app, http):
        app.get("/added/by/a/fork")(lambda: "private")
        routes = [(m, path) for path, methods in app.openapi()["paths"].items() for m in methods]
        statuses = {(m, path): (await http.request(m, path)).status_code for m, path in routes}
        assert statuses.pop(("get", "/memory/health")) == 200
        assert ("get", "/added/by/a/fork") in statuses
        assert set(statuses.values()) == {401}

    async def test_another_users_records_are_inaccessible(self, http):
        fact_id = (await post_fact(http, "city", "Porto", headers=build_auth_header("ann")))["id"]
        await post_fact(http, "city", "Leeds", headers=build_auth_header("bob"))
        http.headers.update(build_auth_header("bob"))

        assert (await http.get("/memory/export?user_id=ann")).status_code == 403
        assert (await http.get(f"/memory/why?id={fact_id}")).status_code == 404
        assert (
            await http.patch(f"/memory/facts/{fact_id}", json={"value": "x"})
        ).status_code == 404
        assert (await http.post("/memory/forget", json={"id": fact_id})).status_code == 404
        assert (await http.get("/memory/users")).json() == ["bob"]
        assert "Porto" not in (await http.get("/memory/export")).text


async def test_dry_run_query_parameter_is_rejected_and_deletes_nothing(http):
    fact = await post_fact(http, "city", "Porto")
    response = await http.post("/memory/forget?dry_run=true", json={"id": fact["id"]})
    assert (response.status_code, "dry_run" in response.text) == (422, True)
    assert "Porto" in (await http.get("/memory/export")).text
