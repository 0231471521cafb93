import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from fastapi import HTTPException

from recall_agent.server.identity import authenticate_token
from recall_agent.settings import Settings
from tests.server.helpers import SECRET, build_auth_header, serve_http

RSA_KEY = rsa.generate_private_key(65537, 2048)
EC_KEY = ec.generate_private_key(ec.SECP256R1())
JWKS = {
    "keys": [
        {"kid": "r", **jwt.algorithms.RSAAlgorithm.to_jwk(RSA_KEY.public_key(), as_dict=True)},
        {"kid": "e", **jwt.algorithms.ECAlgorithm.to_jwk(EC_KEY.public_key(), as_dict=True)},
    ]
}


async def authenticate_headers(headers, **settings):
    """Return the authenticated user id, or the HTTP status code if authentication fails."""
    try:
        return (await authenticate_token(Settings(**settings), headers.get("Authorization")))[
            "identity"
        ]
    except HTTPException as error:
        return error.status_code


@pytest.fixture(scope="module")
def jwks_url():
    with serve_http(lambda _: ("application/json", json.dumps(JWKS))) as url:
        yield url


async def test_the_user_is_the_subject():
    assert (
        await authenticate_headers(build_auth_header("auth0|k.im"), jwt_secret=SECRET)
        == "auth0|k.im"
    )


INVALID_HEADERS = {
    "no header": {},
    "another scheme": {"Authorization": "Basic a2ltOg=="},
    "no token": {"Authorization": "Bearer"},
    "not a token": {"Authorization": "Bearer né.e.e"},
    "another secret": build_auth_header("kim", SECRET[::-1]),
    "unsigned": build_auth_header("kim", None, "none"),
    "another algorithm": build_auth_header("kim", algorithm="HS512"),
    "a key in place of the secret": build_auth_header("kim", RSA_KEY, "RS256", "r"),
    "expired": build_auth_header("kim", exp=time.time() - 60),
    "never expires": build_auth_header("kim", exp=None),
    "not yet valid": build_auth_header("kim", nbf=time.time() + 3000),
    "for an audience that is not set": build_auth_header("kim", aud="another-app"),
    "no subject": build_auth_header(None),
    "a blank subject": build_auth_header(" "),
    "a number as subject": build_auth_header(7),
    "a control character in the subject": build_auth_header("kim\n"),
}


@pytest.mark.parametrize("name", INVALID_HEADERS)
async def test_invalid_token_is_rejected(name):
    assert await authenticate_headers(INVALID_HEADERS[name], jwt_secret=SECRET) == 401


@pytest.mark.parametrize(
    ("aud", "iss", "expected"),
    [
        ("app", "us", "kim"),
        ("x", "us", 401),
        (None, "us", 401),
        ("app", "u", 401),
        ("app", None, 401),
    ],
)
async def test_audience_and_issuer_must_match_where_set(aud, iss, expected):
    settings = {"jwt_secret": SECRET, "jwt_audience": "app", "jwt_issuer": "us"}
    assert (
        await authenticate_headers(build_auth_header("kim", aud=aud, iss=iss), **settings)
        == expected
    )


async def test_jwks_accepts_only_its_own_keys(jwks_url):
    unknown_key = ec.generate_private_key(ec.SECP256R1())
    tokens = [
        build_auth_header("kim", RSA_KEY, "RS256", "r"),
        build_auth_header("kim", EC_KEY, "ES256", "e"),
        build_auth_header("kim", unknown_key, "ES256", "e"),
        build_auth_header("kim", EC_KEY, "ES256", "r"),
        build_auth_header("kim", EC_KEY, "ES256", "unknown"),
        build_auth_header("kim", kid="r"),
    ]
    assert [await authenticate_headers(t, jwks_url=jwks_url) for t in tokens] == [
        "kim",
        "kim",
        *[401] * 4,
    ]


async def test_secret_and_jwks_can_be_combined(jwks_url):
    for token in (build_auth_header("kim"), build_auth_header("kim", RSA_KEY, "RS256", "r")):
        assert await authenticate_headers(token, jwks_url=jwks_url, jwt_secret=SECRET) == "kim"


@pytest.mark.parametrize("response_body", ["<html>Welcome</html>", '{"keys": []}'])
async def test_invalid_jwks_response_returns_503(response_body):
    with serve_http(lambda _: ("text/html", response_body)) as url:
        assert (
            await authenticate_headers(
                build_auth_header("kim", RSA_KEY, "RS256", "r"), jwks_url=url
            )
            == 503
        )


async def test_unreachable_jwks_returns_503():
    with serve_http(None) as url:
        pass
    assert (
        await authenticate_headers(build_auth_header("kim", RSA_KEY, "RS256", "r"), jwks_url=url)
        == 503
    )


async def test_jwks_request_sets_the_user_agent():
    received_headers = []
    with serve_http(lambda _: ("application/json", json.dumps(JWKS)), received_headers) as url:
        assert (
            await authenticate_headers(
                build_auth_header("kim", RSA_KEY, "RS256", "r"), jwks_url=url
            )
            == "kim"
        )
    assert [headers["User-Agent"] for headers in received_headers] == ["recall-agent"]


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ({"client_id": "web"}, "kim"),
        ({"azp": "https://app.example.org"}, "kim"),
        ({"client_id": "another app", "azp": "web"}, 401),
        ({"azp": "https://app.example.org.example.com"}, 401),
        ({"client_id": ["web"]}, 401),
        ({}, 401),
    ],
)
async def test_only_the_listed_clients_are_accepted(claims, expected):
    settings = {"jwt_secret": SECRET, "jwt_client_ids": "web, https://app.example.org"}
    assert await authenticate_headers(build_auth_header("kim", **claims), **settings) == expected


async def test_only_the_configured_claims_grant_spaces():
    claim_names = {"jwt_spaces_claim": "cognito:groups", "jwt_write_spaces_claim": "org_id"}
    claims = {"cognito:groups": ["a", "b"], "org_id": "b", "spaces": ["c"], "write_spaces": ["a"]}
    header = build_auth_header("kim", **claims)["Authorization"]

    user = await authenticate_token(Settings(jwt_secret=SECRET, **claim_names), header)

    assert user["permissions"] == ["spaces:a", "spaces:b", "write_spaces:b"]
