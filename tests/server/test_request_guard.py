import httpx
import pytest

from tests.server.helpers import SECRET, STUDIO_ORIGIN, build_auth_header


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({}, 200),
        ({"Host": "127.0.0.1:2024"}, 200),
        ({"Host": "[::1]:2024"}, 200),
        ({"Origin": "http://localhost:2024"}, 200),
        ({"Origin": STUDIO_ORIGIN}, 200),
        ({"Origin": "https://apac.smith.langchain.com"}, 200),
        ({"Origin": "https://aws.smith.langchain.com"}, 200),
        ({"Origin": "https://example.org"}, 403),
        ({"Origin": f"{STUDIO_ORIGIN}.example.org"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "example.org:2024"}, 403),
        ({"Host": "localhost.example.org"}, 403),
        ({"Host": "example.org:2024", "Origin": "http://example.org:2024"}, 403),
    ],
)
async def test_without_authentication_only_studio_and_same_origin_are_allowed(
    http, headers, expected_status
):
    assert (await http.get("/inspector", headers=headers)).status_code == expected_status


async def get_remote_client_status(app, **headers):
    transport = httpx.ASGITransport(app, client=("192.0.2.7", 1234))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        return (await client.get("/memory/users", headers=headers)).status_code


async def test_without_authentication_remote_client_is_rejected(app):
    assert await get_remote_client_status(app) == 403


@pytest.mark.settings(trusted_backend=True)
async def test_trusted_backend_is_allowed_but_cross_origin_request_is_not(app):
    assert await get_remote_client_status(app, Host="agent:8000") == 200
    assert await get_remote_client_status(app, Origin="https://example.org") == 403


@pytest.mark.settings(jwt_secret=SECRET, trusted_backend=True)
async def test_with_authentication_only_the_token_determines_access(app):
    assert await get_remote_client_status(app) == 401
    assert (
        await get_remote_client_status(app, Host="agent.example", **build_auth_header("kim")) == 200
    )


@pytest.mark.settings(trusted_backend=True)
async def test_trusted_backend_must_specify_the_user_id(http):
    response = await http.post("/memory/facts", json={"key": "city", "value": "Porto"})

    assert response.is_client_error and "user_id" in response.text
    assert (await http.post("/memory/mcp?space=acme", json={})).status_code == 422
    for path in ("/memory?user_id=dana", "/memory?space=acme", "/memory/users"):
        assert (await http.get(path)).is_success
