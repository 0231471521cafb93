import gc
import os
import shutil
import signal
import uuid
from collections import Counter
from functools import cache, lru_cache
from pathlib import Path

import httpx
import pytest
from hypothesis import settings as hypothesis_settings

from recall_agent import Memory, Message
from recall_agent.settings import Settings
from recall_agent.storage import embedder
from recall_agent.testing import ScriptedModel, notes
from tests.startup import sitecustomize

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

# Creating a shard calls fsync hundreds of times, which is free on tmpfs.
_TMPFS_DIRECTORY = Path("/dev/shm")
if _TMPFS_DIRECTORY.is_dir() and shutil.disk_usage(_TMPFS_DIRECTORY).free > 2**30:
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(_TMPFS_DIRECTORY))

# Tests must not use the developer's API keys, servers or tracing configuration.
for name in list(os.environ):
    if name.startswith(("RECALL_", "OPENAI_", "QDRANT_")) and not name.startswith("RECALL_TEST_"):
        del os.environ[name]
# With it, a test's `uv sync` in a generated project would overwrite the developer's environment.
os.environ.pop("UV_PROJECT_ENVIRONMENT", None)
os.environ |= {"LANGSMITH_TRACING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}

# Each subprocess would otherwise compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
_python_path = [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _python_path))

# A shell starts a background job with SIGINT ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Each worker takes whole files. These take longest, so they start first and no worker is left idle.
SLOW_FILES = [
    "tests/cli/test_scaffold.py",
    "tests/server/test_thread_store.py",
    "tests/models/local/test_model.py",
    "tests/conversation/test_random_conversations.py",
    "tests/test_docs.py",
    "tests/server/test_dev_server.py",
    "tests/cli/test_chat.py",
    "tests/models/test_conversations.py",
    "tests/server/test_inspector.py",
    "tests/server/test_auth.py",
    "tests/storage/test_fork.py",
    "tests/conversation/test_summarization.py",
    "tests/memory/transfer/test_import_export.py",
    "tests/storage/edge/test_lock_holder.py",
    "tests/memory/test_time_complexity.py",
    "tests/server/test_mcp.py",
    "tests/server/test_trusted_backend.py",
    "tests/test_langgraph_compat.py",
    "tests/server/test_startup.py",
]


def pytest_configure(config):
    # Otherwise xdist sorts the files by their test count alone.
    config.option.loadscopereorder = False


def pytest_collection_modifyitems(items):
    """Order the files: `SLOW_FILES`, and then the others by descending test count."""
    paths = {item: item.nodeid.partition("::")[0] for item in items}
    by_test_count = (path for path, _ in Counter(paths.values()).most_common())
    order = list(dict.fromkeys([*SLOW_FILES, *by_test_count]))
    items.sort(key=lambda item: order.index(paths[item]))


def pytest_collection_finish():
    # Everything so far is an import, which later collections need not scan.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def cache_embeddings():
    """Run the real model once for each distinct text. Its output is deterministic."""
    load_encoder = embedder._load_onnx_encoder
    with pytest.MonkeyPatch.context() as patch:
        load_cached_encoder = cache(lambda name: lru_cache(8_192)(load_encoder(name)))
        patch.setattr(embedder, "_load_onnx_encoder", load_cached_encoder)
        yield


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path, monkeypatch):
    """Run in `tmp_path`, so that no test reads the developer's `.env` or data directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def settings(request, tmp_path):
    """Settings for embedded storage, or for the Qdrant server at RECALL_TEST_QDRANT_URL.

    The keyword arguments of `@pytest.mark.settings` override fields.
    """
    marker = request.node.get_closest_marker("settings")
    fields = {
        "data_dir": tmp_path / "data",
        "qdrant_url": os.environ.get("RECALL_TEST_QDRANT_URL"),
        "qdrant_layout": os.environ.get("RECALL_TEST_QDRANT_LAYOUT", "per-user"),
        "qdrant_replicas": os.environ.get("RECALL_TEST_QDRANT_REPLICAS", "1"),
        "qdrant_prefix": f"test_{uuid.uuid4().hex[:12]}",
    }
    settings = Settings(**fields | (marker.kwargs if marker else {}))
    yield settings
    if url := fields["qdrant_url"]:
        for collection in httpx.get(f"{url}/collections").json()["result"]["collections"]:
            if collection["name"].startswith(settings.qdrant_prefix):
                httpx.delete(f"{url}/collections/{collection['name']}")


@pytest.fixture
def model():
    model = ScriptedModel()
    yield model
    model.verify()


@pytest.fixture
async def memory(settings, model):
    async with Memory.open(settings=settings, model=model) as memory:
        yield memory


@pytest.fixture
def user(memory):
    return memory.user("dana@example.org")


@pytest.fixture
def extract_claims(user, model):
    """Add `content` as a user message, extract the scripted `claims`, and return the result."""

    async def extract_claims(content, *claims, after=None, **fields):
        if after:
            await user.add_messages([Message(role="assistant", content=after, **fields)])
        await user.add_messages([Message(role="user", content=content, **fields)])
        model.will("notes", notes(*claims))
        return await user.learn()

    return extract_claims
