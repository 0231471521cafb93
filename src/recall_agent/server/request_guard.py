"""Prevents an accidentally unprotected server, with checks at startup and on each request."""

import re
import sys
from dataclasses import dataclass

from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from recall_agent.errors import SettingsError
from recall_agent.langgraph_compat import is_dev_server, is_loopback_request
from recall_agent.project import shared_memory
from recall_agent.settings import Settings

STUDIO_ORIGINS = tuple(
    f"https://{region}smith.langchain.com" for region in ("", "eu.", "apac.", "aws.")
)
LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
LOOPBACK_ADDRESSES = ("127.0.0.1", "::1")
# `langgraph dev` serves these without authentication. They read any thread, or delete all threads.
DEV_ROUTE_PATTERN = re.compile(r"/(internal|deploy)(/.*)?", re.DOTALL)


def load_server_settings() -> Settings:
    """Return the process's settings. If they are invalid, exit with a message and no traceback."""
    try:
        settings = shared_memory().settings
    except SettingsError as error:
        sys.exit(str(error))
    if is_dev_server():
        return settings
    if not (settings.is_auth_enabled or settings.trusted_backend):
        sys.exit(
            "A production server needs authentication: set RECALL_JWT_SECRET or RECALL_JWKS_URL. "
            "If only your own back end can reach it, set RECALL_TRUSTED_BACKEND=true."
        )
    if not settings.qdrant_url:
        sys.exit("A production server needs QDRANT_URL: its container's disk is ephemeral.")
    return settings


@dataclass
class RequestGuard:
    """The outermost ASGI middleware, which also covers LangGraph's unauthenticated routes."""

    app: ASGIApp
    settings: Settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_exempt = scope["type"] == "lifespan" or is_loopback_request(scope)
        if not is_exempt and (reason := self.find_rejection_reason(HTTPConnection(scope))):
            await JSONResponse({"detail": reason}, 403)(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def find_rejection_reason(self, request: HTTPConnection) -> str | None:
        if self.settings.is_auth_enabled:
            path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
            is_dev_route = DEV_ROUTE_PATTERN.fullmatch(path)
            return "This route is disabled when authentication is on." if is_dev_route else None
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        # Check `Host` too: with DNS rebinding, any web page can resolve its domain to 127.0.0.1.
        is_loopback = request.client and request.client.host in LOOPBACK_ADDRESSES
        if not (self.settings.trusted_backend or (is_loopback and LOOPBACK_HOST.fullmatch(host))):
            return "Without authentication, the client address and `Host` must be localhost."
        if origin not in (None, f"http://{host}", f"https://{host}", *STUDIO_ORIGINS):
            return "Without authentication, `Origin` must be that of Studio or the inspector."
        return None
