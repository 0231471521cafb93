"""The manual's route example is a server module, so it runs with the server's environment."""

import httpx

from recall_agent.project import shared_memory
from tests.test_docs import ROOT, find_code_blocks


async def test_the_route_example_serves_its_route_beside_the_built_in_ones(monkeypatch):
    monkeypatch.setenv("LANGSMITH_LANGGRAPH_API_VARIANT", "local_dev")
    [source], namespace = find_code_blocks(ROOT / "docs/forking.md", "py"), {}
    shared_memory.cache_clear()
    try:
        exec(source, namespace)
        transport = httpx.ASGITransport(namespace["app"])
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            assert (await client.get("/version")).json() == "1.0"
            assert (await client.get("/memory/records")).status_code == 200
    finally:
        await shared_memory().close()
        shared_memory.cache_clear()
