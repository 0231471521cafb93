import json
import socket

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings

from recall_agent import Memory
from recall_agent.errors import ModelError
from recall_agent.settings import Settings
from recall_agent.storage.default_encoder import DEFAULT_MODEL_FILE
from recall_agent.storage.embedder import Embedder
from tests.server.helpers import serve_http

DEFAULT_EMBEDDER = Embedder(Settings())
ADDRESS_VARIABLES = """OPENAI_BASE_URL OLLAMA_HOST GOOGLE_GEMINI_BASE_URL AWS_ENDPOINT_URL
    AZURE_OPENAI_ENDPOINT"""
CREDENTIAL_VARIABLES = """GOOGLE_API_KEY AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_REGION
    AWS_DEFAULT_REGION AZURE_OPENAI_API_KEY OPENAI_API_VERSION"""


class AnisotropicEmbeddings(Embeddings):
    """The default model with a constant offset, so that vectors are anisotropic like E5's."""

    def embed_query(self, text):
        return [*DEFAULT_EMBEDDER.embed_query(text).values, 2.0]

    def embed_documents(self, texts):
        return [self.embed_query(text) for text in texts]


def test_related_texts_have_higher_similarity():
    bees, tax = DEFAULT_EMBEDDER.embed_documents(["I keep bees.", "The tax return is due."])
    honey = DEFAULT_EMBEDDER.embed_query("Who makes honey?")
    assert np.dot(honey.values, bees.values) > np.dot(honey.values, tax.values) + 0.2


def test_a_vector_does_not_depend_on_its_batch():
    batch_vectors = DEFAULT_EMBEDDER.embed_documents(
        ["I keep bees.", "Something much longer. " * 200, ""]
    )
    assert batch_vectors[0] == DEFAULT_EMBEDDER.embed_query("I keep bees.")


def test_the_vector_size_is_detected():
    assert DEFAULT_EMBEDDER.vector_space.size == 384
    assert Embedder(Settings(), DeterministicFakeEmbedding(size=48)).vector_space.size == 48


def test_the_similarity_baseline_is_calibrated_per_model():
    assert DEFAULT_EMBEDDER.baseline < 0.1
    assert Embedder(Settings(), AnisotropicEmbeddings()).baseline == pytest.approx(0.8, abs=0.03)


def test_a_model_loads_from_a_directory(tmp_path):
    expected = DEFAULT_EMBEDDER.embed_query("I keep bees.").values
    files = ["*.json", DEFAULT_MODEL_FILE]
    snapshot_download(DEFAULT_EMBEDDER.name, allow_patterns=files, local_dir=tmp_path)
    (tmp_path / files[1]).rename(tmp_path / "onnx/model.onnx")
    vector = Embedder(Settings(embedder=str(tmp_path))).embed_query("I keep bees.")
    assert vector.values == pytest.approx(expected, abs=1e-6)


def test_a_failure_names_the_embedder(tmp_path):
    with pytest.raises(ModelError, match=tmp_path.name):
        Embedder(Settings(embedder=str(tmp_path))).embed_query("anything")


@pytest.fixture
def embedding_requests(monkeypatch):
    """Serve OpenAI's embeddings route with the default model, and yield the received texts."""
    texts = []

    def handle_request(request):
        texts.extend(request["input"])
        vectors = DEFAULT_EMBEDDER.embed_documents(request["input"])
        data = [{"index": n, "embedding": vector.values} for n, vector in enumerate(vectors)]
        return "application/json", json.dumps({"data": data})

    with serve_http(handle_request) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        yield texts


@pytest.mark.parametrize(
    ("name", "query_prefix", "document_prefix"),
    [
        ("intfloat/multilingual-e5-large", "query: ", "passage: "),
        ("nomic-embed-text:v1.5", "search_query: ", "search_document: "),
        ("Snowflake/snowflake-arctic-embed-l-v2.0", "query: ", ""),
        ("mxbai-embed-large", "Represent this sentence for searching relevant passages: ", ""),
        ("e5-large/text-embedding-3-small", "", ""),
    ],
)
def test_a_model_gets_its_prefixes(embedding_requests, name, query_prefix, document_prefix):
    embedder = Embedder(Settings(embedder=f"openai:{name}"))

    embedder.embed_query("a"), embedder.embed_documents(["b"])

    assert embedding_requests == [f"{query_prefix}a", f"{document_prefix}b"]
    assert (embedder.name == f"openai:{name}") is (not document_prefix)


async def test_a_memory_without_prefixes_keeps_its_vectors_until_reembedded(embedding_requests):
    settings = Settings(embedder="openai:e5-small-v2")
    async with Memory.open("data", settings=settings) as memory:
        memory.embedder = Embedder(settings, prefixed=False)
        await memory.user("dana").set_fact("user", "hobby", "bees")

    async with Memory.open("data", settings=settings) as memory:
        user = memory.user("dana")
        await user.set_fact("user", "city", "Porto")
        assert "bees" in (await user.recall("my hobby")).text
        assert not any(text.startswith(("query", "passage")) for text in embedding_requests)

        assert await user.reembed() == 2
        assert "bees" in (await user.recall("my hobby")).text
        assert {"passage: The user's hobby: bees", "query: my hobby"} <= set(embedding_requests)


@pytest.mark.parametrize(
    "provider", ["openai", "azure_openai", "ollama", "google_genai", "bedrock"]
)
def test_a_hosted_embedder_times_out(provider, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        url = f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}"
        for name in ADDRESS_VARIABLES.split():
            monkeypatch.setenv(name, url)
        for name in CREDENTIAL_VARIABLES.split():
            monkeypatch.setenv(name, "made-up")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        embedder = Embedder(Settings(embedder=f"{provider}:amazon.titan", model_timeout=1))

        with pytest.raises(ModelError, match="timed out"):
            embedder.embed_query("anything")
