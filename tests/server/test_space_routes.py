import pytest

from recall_agent.server.store import MemoryStore
from tests.server.helpers import SECRET, build_auth_header

STANDUP_FACT = {"entity": "team", "key": "standup", "value": "9:30"}


@pytest.fixture
async def space(memory, http):
    http.params = {"space": "acme"}
    space = memory.space("acme")
    await space.add_document("policy.md", "Standup is at 9:30.")
    return space


def build_member_header(name):
    return build_auth_header(name, spaces=["acme"], write_spaces=["acme"])


async def list_fact_values(space):
    return [fact.value for fact in await space.facts()]


async def test_without_authentication_the_caller_is_the_operator(http, memory, space):
    await http.post("/memory/facts", json=STANDUP_FACT | {"type": "instruction"})
    assert [fact.value for fact in await space.profile()] == ["9:30"]
    assert [d["name"] for d in (await http.get("/memory/documents")).json()] == ["policy.md"]
    assert (await http.get("/memory", params={"user_id": "dana"})).status_code == 422
    assert (await http.delete("/memory/space", params={"confirm": "local"})).status_code == 422
    http.params = {}
    assert (await http.get("/memory/spaces")).json() == ["acme"]
    assert (await http.delete("/memory/space?confirm=local")).status_code == 422
    assert (await http.delete("/memory/space?space=acme&confirm=acme")).json()["fact"] == 1
    assert await memory.spaces() == await memory.users() == []


async def test_the_store_searches_a_spaces_documents(memory, space):
    [item] = await MemoryStore(memory).asearch(("spaces", "acme"), query="When is standup?")
    assert (item.namespace[2], item.value["name"]) == ("documents", "policy.md")


@pytest.mark.settings(jwt_secret=SECRET)
class TestWithAuthentication:
    async def test_no_route_grants_space_access_without_the_claim(self, app, http, space):
        non_member_header = build_auth_header("acme", spaces=["other"], write_spaces=["acme"])
        statuses = {}
        for path, methods in app.openapi()["paths"].items():
            for method in methods:
                response = await http.request(method, path, headers=non_member_header)
                statuses[method, path] = response.status_code
        assert {path for (_, path), status in statuses.items() if status != 403} == {
            "/memory/commitments/due",  # It takes no space.
            "/memory/health",
            "/memory/spaces",
            "/memory/users",
        }

    async def test_search_includes_only_claimed_spaces(self, http, space):
        http.params, search_request = {}, {"query": "When is standup?", "spaces": ["acme"]}
        allowed = await http.post(
            "/memory/search", json=search_request, headers=build_member_header("dana")
        )
        assert [item["space"] for item in allowed.json()["items"]] == ["acme"]
        rejected = await http.post(
            "/memory/search", json=search_request, headers=build_auth_header("dana")
        )
        assert rejected.status_code == 403

    async def test_reader_has_read_only_access(self, app, http, space):
        http.headers.update(build_auth_header("dana", spaces=["acme"]))
        assert "9:30" in (await http.get("/memory/export")).text
        for path, methods in app.openapi()["paths"].items():
            is_read = path in ("/memory/search", "/memory/answer")
            for method in () if is_read else set(methods) - {"get"}:
                assert (await http.request(method, path)).status_code == 403, path

    async def test_member_adds_corrects_and_deletes_their_own_facts(self, http, space):
        http.headers.update(build_member_header("dana"))
        fact = (await http.post("/memory/facts", json=STANDUP_FACT | {"many": True})).json()
        fact = (await http.patch(f"/memory/facts/{fact['id']}", json={"value": "ten"})).json()
        assert (fact["author"], await list_fact_values(space)) == ("dana", ["ten"])

        await http.post("/memory/forget", json={"id": fact["id"], "dry_run": True})
        assert await list_fact_values(space) == ["ten"]
        await http.post("/memory/forget", json={"id": fact["id"]})
        assert await list_fact_values(space) == []

    async def test_member_cannot_modify_other_authors_records(self, http, space):
        other_authors_facts = [
            await space.set_fact(**STANDUP_FACT),
            await space.contribute("kim", "team", "bot", "Hal"),
        ]
        http.headers.update(build_member_header("dana"))
        for fact in other_authors_facts:
            assert (
                await http.patch(f"/memory/facts/{fact.id}", json={"value": "x"})
            ).status_code == 403
            assert (await http.post("/memory/forget", json={"id": fact.id})).status_code == 403
        for extra in ({"type": "instruction"}, {"importance": 1}, {"key": "rule"}):
            assert (await http.post("/memory/facts", json=STANDUP_FACT | extra)).status_code == 422
        for method, path in (("post", "messages"), ("delete", "space"), ("delete", "documents")):
            assert (await http.request(method, f"/memory/{path}")).status_code == 403

        await http.post("/memory/facts", json=STANDUP_FACT)
        deletion = await http.post("/memory/forget", json={"entity": "team"})
        assert deletion.json()["counts"] == {"fact": 1}
        assert (await list_fact_values(space), len(await space.documents())) == (["9:30", "Hal"], 1)
