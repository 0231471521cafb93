import os
import uuid

import pytest

from recall_agent.settings import Settings
from recall_agent.storage.edge import EdgeBackend, shard
from recall_agent.storage.remote import RemoteBackend


@pytest.fixture
def edge_backend(tmp_path):
    backend = EdgeBackend(tmp_path / "data")
    yield backend
    backend.close()


@pytest.fixture
def open_remote_backend():
    """Return a factory of backends on the test server, with a per-test collection prefix."""
    url = os.environ.get("RECALL_TEST_QDRANT_URL")
    if not url:
        pytest.skip("Set RECALL_TEST_QDRANT_URL to test against a Qdrant server.")
    prefix = f"test_{uuid.uuid4().hex[:12]}"
    replicas = os.environ.get("RECALL_TEST_QDRANT_REPLICAS", "1")
    backends = []

    def open_remote_backend(**overrides):
        settings = Settings(
            qdrant_url=url, qdrant_prefix=prefix, qdrant_replicas=replicas, **overrides
        )
        backends.append(RemoteBackend(settings))
        return backends[-1]

    client = open_remote_backend().client
    yield open_remote_backend
    for collection in client.get_collections().collections:
        if collection.name.startswith(prefix):
            client.delete_collection(collection.name)
    for backend in backends:
        backend.close()


@pytest.fixture(params=["embedded", "embedded-indexed", "per-user", "shared"])
def backend(request, monkeypatch):
    if request.param == "embedded-indexed":
        monkeypatch.setattr(shard, "IDLE_INDEXING_THRESHOLD", 0)
    if request.param.startswith("embedded"):
        return request.getfixturevalue("edge_backend")
    return request.getfixturevalue("open_remote_backend")(qdrant_layout=request.param)
