"""The web application that LangGraph's server and `recall-agent inspect` share."""

import asyncio
import logging
import socket
from importlib.resources import files
from urllib.parse import urlencode

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from recall_agent.client.memory import Memory
from recall_agent.errors import (
    AccessError,
    InputError,
    NotFoundError,
    RecallError,
    SettingsError,
    StorageError,
)
from recall_agent.memory.records import replace_surrogates
from recall_agent.project import shared_memory
from recall_agent.server import event_routes
from recall_agent.server.identity import resolve_principal
from recall_agent.server.mcp import create_mcp_router, metadata_router
from recall_agent.server.request_guard import RequestGuard
from recall_agent.server.routes import reject_unknown_parameters, router
from recall_agent.settings import LOCAL_USER

STATUS_BY_ERROR = {NotFoundError: 404, InputError: 422, AccessError: 403, RecallError: 503}
ASSETS = {
    "/inspector": ("index.html", "text/html"),
    "/inspector/style.css": ("style.css", "text/css"),
    **{
        f"/inspector/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("main", "views", "events", "rows", "kit")
    },
}
# Trusted Types make the browser itself refuse to parse any string as HTML.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)

logger = logging.getLogger(__name__)


def create_server_app() -> FastAPI:
    """Create the app for `http.app` of langgraph.json, on the project's shared memory.

    Returns:
        The app. A route that you add to it requires the same authentication as `/memory`.
    """
    # These import LangChain, which `recall-agent inspect` does not need.
    from recall_agent.server.erasure import erase_user
    from recall_agent.server.thread_store import ServerThreadPurger, vacuum_on_shutdown

    # No lifespan closes the memory: it would end before the server's last runs do.
    memory = shared_memory()
    memory.server_thread_purger = ServerThreadPurger()
    app = create_app(memory)
    dependencies = [Depends(reject_unknown_parameters)]
    app.delete("/memory", tags=["Memory"], dependencies=dependencies)(erase_user)
    app.include_router(APIRouter(lifespan=vacuum_on_shutdown))
    return app


def create_app(memory: Memory) -> FastAPI:
    """Create the app that serves `memory` over HTTP and MCP, and in the inspector."""
    # FastAPI's documentation pages load their scripts from the network.
    app = FastAPI(title="recall-agent", docs_url=None, redoc_url=None)
    app.state.memory = memory
    app.add_middleware(RequestGuard, settings=memory.settings)
    app.add_exception_handler(RecallError, _handle_error)
    app.add_exception_handler(RequestValidationError, _handle_error)
    for path, (name, media_type) in ASSETS.items():
        _add_asset(app, path, (files(__package__) / "inspector" / name).read_bytes(), media_type)
    app.get("/memory/health", tags=["Memory"], openapi_extra={"security": []})(check_health)
    app.include_router(metadata_router)
    app.include_router(create_mcp_router())  # It authenticates its callers itself.
    # Every route added after this line requires authentication, including a fork's routes.
    app.router.dependencies.append(Depends(resolve_principal))
    app.include_router(router)
    app.include_router(event_routes.router)
    return app


async def serve_inspector(memory: Memory, port: int, user: str | None, space: str | None) -> None:
    """Serve the app on 127.0.0.1, without a LangGraph server. `port` 0 selects a free port."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise SettingsError(f"Cannot listen on port {port}, so pick another: {error}") from None
    fragment = urlencode({name: id for name, id in (("user", user), ("space", space)) if id})
    with listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/inspector#{fragment}".rstrip("#")
        print(f"The inspector is at {url} (Ctrl-C stops it)", flush=True)
        server = uvicorn.Server(uvicorn.Config(create_app(memory), log_level="warning"))
        try:
            await server.serve([listener])
        except asyncio.CancelledError:  # Outside the main thread, uvicorn handles no signal.
            if server.started:
                await server.shutdown([listener])
            raise


async def check_health(request: Request) -> dict[str, bool]:
    """Check that the storage is reachable. No token is required."""
    memory: Memory = request.app.state.memory
    try:
        await memory.user(LOCAL_USER).counts()
    except StorageError as error:
        logger.warning("Memory is unavailable: %s", error)
        raise HTTPException(503, "Memory is unavailable. See the server's log.") from None
    return {"ok": True, "sign_in": memory.settings.is_auth_enabled}


def _add_asset(app: FastAPI, path: str, content: bytes, media_type: str) -> None:
    headers = {
        "Content-Security-Policy": CONTENT_SECURITY_POLICY,
        "X-Content-Type-Options": "nosniff",
    }

    @app.get(path, include_in_schema=False)
    async def get_asset() -> Response:
        return Response(content, headers=headers, media_type=media_type)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        error = InputError("; ".join(problems))
    status = next(status for cls, status in STATUS_BY_ERROR.items() if isinstance(error, cls))
    return JSONResponse({"detail": replace_surrogates(str(error))}, status)
