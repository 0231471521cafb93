import httpx
import pytest

from recall_agent.server.app_factory import create_app
from tests.server.dev_server import DevServer
from tests.server.endpoint import ScriptedEndpoint
from tests.server.helpers import serve_http


@pytest.fixture
def app(memory):
    return create_app(memory)


@pytest.fixture
async def http(app):
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost:2024") as client:
        yield client


@pytest.fixture(scope="module")
def endpoint():
    return ScriptedEndpoint()


@pytest.fixture(scope="module")
def server(request, endpoint, tmp_path_factory):
    """Run one `langgraph dev` per test module, with that module's `OPTIONS` and `VARIABLES`."""
    with serve_http(endpoint) as url:
        variables = {"OPENAI_BASE_URL": url, **request.module.VARIABLES}
        server = DevServer(tmp_path_factory.mktemp("dev"), *request.module.OPTIONS, **variables)
        server.start()
        yield server
        endpoint.unblock_event.set()
        server.stop()
