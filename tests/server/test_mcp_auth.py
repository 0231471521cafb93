import json

import pytest

from tests.server.helpers import SECRET, STUDIO_ORIGIN, build_auth_header

METADATA_PATH = "/.well-known/oauth-protected-resource/memory/mcp"
ISSUER = "https://login.example.org"


@pytest.mark.settings(jwt_secret=SECRET)
@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({}, 401),
        ({"Origin": "https://app.example.org"}, 401),
        ({"Origin": "http://localhost:2024"}, 401),
        ({"Origin": STUDIO_ORIGIN}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "https://example.org", **build_auth_header("dana")}, 403),
        ({"Origin": "http://example.org", "Host": "example.org", **build_auth_header("dana")}, 403),
    ],
)
async def test_only_configured_origins_reach_authentication(http, monkeypatch, headers, expected):
    cors = {"allow_origins": ["https://app.example.org"]}
    monkeypatch.setenv("LANGGRAPH_HTTP", json.dumps({"cors": cors}))
    assert (await http.post("/memory/mcp", json={}, headers=headers)).status_code == expected


@pytest.mark.settings(jwt_secret=SECRET, jwt_issuer=ISSUER, public_url="https://example.org")
async def test_a_client_with_no_token_discovers_the_issuer(http):
    challenge = (await http.post("/memory/mcp", json={})).headers["WWW-Authenticate"]
    metadata = (await http.get(METADATA_PATH)).json()

    assert challenge == f'Bearer resource_metadata="https://example.org{METADATA_PATH}"'
    assert metadata["resource"] == "https://example.org/memory/mcp"
    assert metadata["authorization_servers"] == [ISSUER]


async def test_there_is_no_metadata_without_authentication(http):
    assert (await http.get(METADATA_PATH)).status_code == 404
