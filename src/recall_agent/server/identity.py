"""Authenticates a caller, and resolves the memories that they may use."""

import asyncio
import json
from dataclasses import dataclass, replace
from datetime import UTC, tzinfo
from functools import cache
from typing import Annotated

import jwt
from fastapi import Depends, Header, HTTPException, Query, Request
from langgraph_sdk.auth.types import MinimalUserDict

from recall_agent.client.access import SpaceAccess, SpaceMember, build_permissions
from recall_agent.client.memory import Memory
from recall_agent.client.user_memory import UserMemory
from recall_agent.errors import AccessError, InputError
from recall_agent.settings import LOCAL_USER, Settings, derive_user_key

# Disjoint, to prevent algorithm confusion: a public key must never be used as an HMAC secret.
SECRET_ALGORITHM = "HS256"
JWKS_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "EdDSA"]
CLOCK_SKEW_SECONDS = 5


async def authenticate_token(settings: Settings, authorization: str | None) -> MinimalUserDict:
    """Verify the bearer token in `authorization`, and return its subject and permissions.

    Raises:
        HTTPException: 401 if the token is missing or invalid, 503 if the JWKS cannot be loaded.
    """
    scheme, _, token = (authorization or "").partition(" ")
    if scheme.lower() != "bearer":
        raise _build_unauthorized_error("Missing header `Authorization: Bearer <token>`.")
    try:
        return await asyncio.to_thread(_decode_token, settings, token.strip())
    except (jwt.PyJWKClientConnectionError, jwt.PyJWKSetError, json.JSONDecodeError) as error:
        raise HTTPException(503, "No signing keys could be read from RECALL_JWKS_URL.") from error
    except (jwt.PyJWTError, InputError) as error:
        raise _build_unauthorized_error(f"The token was refused: {error}") from None


def _decode_token(settings: Settings, token: str) -> MinimalUserDict:
    key: jwt.Key | jwt.PyJWK
    is_symmetric = jwt.get_unverified_header(token).get("alg") == SECRET_ALGORITHM
    if settings.jwt_secret and (is_symmetric or not settings.jwks_url):
        key = jwt.Key.from_secret(settings.jwt_secret.get_secret_value(), SECRET_ALGORITHM)
        algorithms = [SECRET_ALGORITHM]
    else:
        key = _get_jwks_client(str(settings.jwks_url)).get_signing_key_from_jwt(token)
        algorithms = JWKS_ALGORITHMS
    claims = jwt.decode(
        token,
        key,
        algorithms,
        options={"require": ["exp", "sub"]},
        audience=settings.jwt_audience,
        issuer=settings.jwt_issuer,
        leeway=CLOCK_SKEW_SECONDS,
    )
    derive_user_key(claims["sub"])  # Raises InputError if it is not a valid user id.
    client_ids = settings.jwt_client_ids.replace(",", " ").split()
    if client_ids and claims.get("client_id", claims.get("azp")) not in client_ids:
        raise InputError("its `client_id` or `azp` claim is not in RECALL_JWT_CLIENT_IDS.")
    permissions = build_permissions(
        claims.get(settings.jwt_spaces_claim), claims.get(settings.jwt_write_spaces_claim)
    )
    return {"identity": claims["sub"], "permissions": permissions}


@cache
def _get_jwks_client(url: str) -> jwt.PyJWKClient:
    # Cloudflare, which serves many key sets, can refuse urllib's own user agent.
    return jwt.PyJWKClient(url, timeout=5, headers={"User-Agent": "recall-agent"})


def _build_unauthorized_error(reason: str) -> HTTPException:
    return HTTPException(401, reason, headers={"WWW-Authenticate": "Bearer"})


@dataclass(frozen=True)
class Principal:
    """The caller and their permissions. With `space=None`, each getter returns `user`."""

    memory: Memory
    user_id: str | None
    access: SpaceAccess
    actor: str = "http"
    time_zone: tzinfo = UTC

    @property
    def user(self) -> UserMemory:
        if self.user_id is None:
            raise InputError("`user_id` is required. Without it, all users would share one memory.")
        user = self.memory.user(self.user_id, actor=self.actor)
        if not self.access.is_auth_enabled:
            return user
        writable_spaces = list(filter(self.access.can_write, self.access.claimed_spaces))
        return replace(user, writable_spaces=writable_spaces)

    def get_readable_memory(self, space: str | None) -> UserMemory:
        if space is None:
            return self.user
        self.access.require(space)
        return self.memory.space(space, actor=self.actor)

    def get_writable_memory(self, space: str | None) -> UserMemory | SpaceMember:
        if space is None or not self.access.is_auth_enabled:
            return self.get_readable_memory(space)
        self.access.require(space, write=True)
        return SpaceMember(self.get_readable_memory(space), self.user.id)

    def get_owned_memory(self, space: str | None) -> UserMemory:
        if space is not None and self.access.is_auth_enabled:
            raise AccessError("Only the operator can do this in a space. A member can add facts.")
        return self.get_readable_memory(space)


async def resolve_principal(
    request: Request,
    user_id: Annotated[str | None, Query(description="The user, if authentication is off.")] = None,
    authorization: Annotated[str | None, Header(include_in_schema=False)] = None,
) -> Principal:
    memory: Memory = request.app.state.memory
    if not memory.settings.is_auth_enabled:
        if user_id is None and not memory.settings.trusted_backend:
            user_id = LOCAL_USER
        return Principal(memory, user_id, SpaceAccess(is_auth_enabled=False))
    token = await authenticate_token(memory.settings, authorization)
    if user_id not in (None, token["identity"]):
        raise AccessError("`user_id` must equal the token's subject, or be omitted.")
    access = SpaceAccess(is_auth_enabled=True, permissions=token["permissions"])
    return Principal(memory, token["identity"], access)


CurrentPrincipal = Annotated[Principal, Depends(resolve_principal)]


async def _get_space_parameter(
    request: Request,
    space: Annotated[str | None, Query(description="A space, in place of the user.")] = None,
) -> str | None:
    if space is not None and "user_id" in request.query_params:
        raise InputError("Give either user_id or space.")
    return space


SpaceParameter = Annotated[str | None, Depends(_get_space_parameter)]


async def _get_caller_memory(principal: CurrentPrincipal) -> UserMemory:
    return principal.user


async def _get_readable_memory(principal: CurrentPrincipal, space: SpaceParameter) -> UserMemory:
    return principal.get_readable_memory(space)


async def _get_writable_memory(
    principal: CurrentPrincipal, space: SpaceParameter
) -> UserMemory | SpaceMember:
    return principal.get_writable_memory(space)


async def _get_owned_memory(principal: CurrentPrincipal, space: SpaceParameter) -> UserMemory:
    return principal.get_owned_memory(space)


Caller = Annotated[UserMemory, Depends(_get_caller_memory)]
ReadableMemory = Annotated[UserMemory, Depends(_get_readable_memory)]
WritableMemory = Annotated[UserMemory | SpaceMember, Depends(_get_writable_memory)]
OwnedMemory = Annotated[UserMemory, Depends(_get_owned_memory)]
