"""LangGraph's `auth`: authorization for threads, runs, crons and store items."""

from typing import Any

from langgraph_sdk import Auth

from recall_agent.client.access import SpaceAccess
from recall_agent.memory.records.store_items import encode_label
from recall_agent.server.identity import authenticate_token
from recall_agent.server.request_guard import load_server_settings
from recall_agent.server.store import SPACES, build_space_namespace, user_namespace
from recall_agent.settings import LOCAL_USER

OWNER_KEY = "owner"

settings = load_server_settings()
auth = Auth()


@auth.authenticate
async def authenticate(authorization: str | None) -> Auth.types.MinimalUserDict | str:
    """Return the caller. Without authentication, `RequestGuard` admits only the operator."""
    if not settings.is_auth_enabled:
        return LOCAL_USER
    return await authenticate_token(settings, authorization)


async def allow_access(ctx: Auth.types.AuthContext, value: Any) -> bool:
    return True


async def deny_access(ctx: Auth.types.AuthContext, value: Any) -> bool:
    return False


async def restrict_to_owner(ctx: Auth.types.AuthContext, value: Any) -> Auth.types.FilterType:
    """Overwrite the `owner` metadata of a write with the caller's id, and filter on that id."""
    owner_filter = {OWNER_KEY: ctx.user.identity}
    if ctx.action in ("create", "create_run", "update"):
        value.setdefault("metadata", {}).update(owner_filter)
    if ctx.action == "create_run":
        # For a thread that the run creates, the config's metadata overrides the run's.
        config = value["kwargs"].setdefault("config", {})
        config["metadata"] = (config.get("metadata") or {}) | owner_filter
    return owner_filter


async def prefix_user_namespace(ctx: Auth.types.AuthContext, value: Any) -> bool:
    """Prepend the caller's namespace to `value["namespace"]`, unless it has that prefix."""
    prefix, namespace = user_namespace(ctx.user.identity), tuple(value["namespace"] or ())
    value["namespace"] = namespace if namespace[: len(prefix)] == prefix else prefix + namespace
    return True


async def authorize_store_access(ctx: Auth.types.AuthContext, value: Any) -> bool:
    """Restrict the caller to their own namespace and the spaces in their token.

    In a space, only `facts` is writable. The caller's id is appended to it as the author.
    """
    namespace, access = tuple(value["namespace"] or ()), SpaceAccess(True, ctx.permissions)
    spaces_by_prefix = {build_space_namespace(name): name for name in access.claimed_spaces}
    if namespace[:2] not in spaces_by_prefix:
        is_space_facts = namespace[:1] == (SPACES,) and namespace[2:] == ("facts",)
        return not is_space_facts and await prefix_user_namespace(ctx, value)
    if ctx.action not in ("put", "delete"):
        return True
    value["namespace"] = (*namespace, encode_label(ctx.user.identity))
    return namespace[2:] == ("facts",) and access.can_write(spaces_by_prefix[namespace[:2]])


if settings.is_auth_enabled:
    auth.on(deny_access)
    auth.on.threads(restrict_to_owner)
    auth.on.crons(restrict_to_owner)
    auth.on.store(authorize_store_access)
    auth.on.assistants.read(allow_access)
    auth.on.assistants.search(allow_access)
else:
    auth.on(allow_access)
