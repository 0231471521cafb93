"""Remote backend behaviour: request limits, partially created collections and network failures."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from recall_agent.errors import StorageError
from recall_agent.memory.transfer import SAMPLE
from recall_agent.settings import Settings
from recall_agent.storage.protocol import KEYWORD_FIELDS, NUMBER_FIELDS, Query, match_any
from recall_agent.storage.remote import RemoteBackend
from recall_agent.storage.remote.connection import MAX_ATTEMPTS
from recall_agent.storage.remote.tenant_collection import SHORT_ID_FIELD, TENANT_FIELD
from tests.storage.points import KIM, LEE, VECTOR_SPACE, build_point, list_point_numbers

COUNT_RESPONSE = json.dumps({"result": {"count": 7}, "status": "ok", "time": 0})


@pytest.fixture
def open_mock_collection():
    """Return a factory of (collection, requests) on an HTTP server with scripted responses."""
    pending_responses, requests = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            requests.append(self)
            status, body = pending_responses.pop(0)
            self.send_response(status)
            self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(body.encode())

    def open_mock_collection(*responses, **settings):
        pending_responses.extend(responses)
        url = f"http://127.0.0.1:{http_server.server_port}/behind/proxy/"
        return RemoteBackend(Settings(qdrant_url=url, **settings)).get_collection(KIM), requests

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        yield open_mock_collection
        http_server.shutdown()


def test_transient_failures_are_retried(open_mock_collection):
    collection, requests = open_mock_collection(
        (503, "busy"), (429, "slow down"), (200, COUNT_RESPONSE)
    )
    assert collection.count([]) == 7
    expected_path = f"/behind/proxy/collections/recall-{KIM}/points/count"
    assert requests[-1].path == expected_path


def test_responses_are_requested_uncompressed_to_avoid_qdrant_latency(open_mock_collection):
    collection, requests = open_mock_collection((200, COUNT_RESPONSE))
    collection.count([])
    assert [request.headers["Accept-Encoding"] for request in requests] == ["identity"]


def test_a_replicated_read_needs_a_majority_and_survives_one_lost_replica(open_mock_collection):
    replica_error = (500, "The replica set does not have enough active replicas")
    collection, requests = open_mock_collection(
        (200, COUNT_RESPONSE), replica_error, (200, COUNT_RESPONSE), qdrant_replicas=3
    )

    assert [collection.count([]), collection.count([])] == [7, 7]

    consistencies = [request.path.partition("consistency=")[2] for request in requests]
    assert consistencies == ["majority", "majority", "quorum"]


def test_a_point_that_only_the_ranking_replica_has_is_not_returned(open_mock_collection):
    live_id, deleted_id = build_point(1).id, build_point(2).id
    ranked = [{"points": [{"id": id, "version": 1, "score": 0.5} for id in (deleted_id, live_id)]}]
    confirmed = [{"id": live_id, "payload": {"n": 1}}]
    responses = ((200, json.dumps({"result": result})) for result in (ranked, confirmed))
    collection, requests = open_mock_collection(*responses, qdrant_replicas=3)

    assert collection.query([Query([], 5, {1: 1.0})]) == [[(live_id, {"n": 1}, 0.5)]]
    assert requests[-1].path.endswith("consistency=majority")


def test_retries_are_bounded(open_mock_collection):
    collection, requests = open_mock_collection(*[(500, "broken")] * 10)
    with pytest.raises(StorageError, match="500: broken"):
        collection.count([])
    assert len(requests) == MAX_ATTEMPTS


@pytest.mark.parametrize("status", [200, 404])
def test_a_non_qdrant_response_is_not_treated_as_an_empty_collection(open_mock_collection, status):
    collection, _ = open_mock_collection(
        *[(status, "<h1>This page doesn't exist</h1>")] * MAX_ATTEMPTS
    )
    with pytest.raises(StorageError):
        collection.count([])


@pytest.mark.filterwarnings("ignore:Api key is used with an insecure connection")
def test_an_authentication_error_names_the_setting_but_not_the_key(open_mock_collection):
    collection, requests = open_mock_collection(
        (401, "Invalid API key"), qdrant_api_key="made-up-key"
    )
    with pytest.raises(StorageError, match="QDRANT_API_KEY") as error_info:
        collection.count([])
    assert [request.headers["api-key"] for request in requests] == ["made-up-key"]
    assert "made-up-key" not in str(error_info.value)


def test_an_unresponsive_server_times_out():
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        address = f"127.0.0.1:{unresponsive_server.getsockname()[1]}"
        backend = RemoteBackend(Settings(qdrant_url=f"http://{address}", qdrant_timeout=1))
        with pytest.raises(StorageError, match=f"{address}.*timed out"):
            backend.check()


@pytest.mark.parametrize("layout", ["per-user", "shared"])
def test_a_batch_over_the_request_limit_is_split(open_remote_backend, layout):
    collection = open_remote_backend(qdrant_layout=layout).get_collection(KIM)
    collection.prepare(VECTOR_SPACE)
    collection.upsert([build_point(n, text="é" * 500_000) for n in range(36)])
    assert collection.count([]) == 36


@pytest.mark.parametrize("layout", ["per-user", "shared"])
def test_missing_payload_indexes_are_created(open_remote_backend, layout):
    backend = open_remote_backend(qdrant_layout=layout)
    collection = backend.get_collection(KIM)
    collection.create(VECTOR_SPACE)
    collection.upsert([build_point(1, kind="fact", time=1)])
    [points] = collection.query([Query([match_any("kind", "fact")], 5, order_by="time")])
    assert list_point_numbers(points) == [1]
    indexed = backend.client.get_collection(collection.name).payload_schema
    assert {*KEYWORD_FIELDS, *NUMBER_FIELDS} <= set(indexed)


def test_the_shared_layout_is_one_collection_indexed_by_tenant(open_remote_backend):
    backend = open_remote_backend(qdrant_layout="shared", qdrant_shards=3)
    for key in (KIM, LEE):
        backend.get_collection(key).prepare(VECTOR_SPACE)
    assert backend.get_collection(KIM).name == backend.get_collection(LEE).name
    info = backend.client.get_collection(backend.get_collection(KIM).name)
    assert info.payload_schema[TENANT_FIELD].params.is_tenant
    assert (info.config.params.shard_number, info.config.hnsw_config.m) == (3, 0)


def test_a_legacy_point_without_a_short_id_is_found_by_prefix(open_remote_backend):
    backend = open_remote_backend(qdrant_layout="shared")
    collection = backend.get_collection(KIM)
    collection.prepare(VECTOR_SPACE)
    collection.upsert([build_point(1), build_point(2)])
    stored, _ = backend.client.scroll(collection.name)
    backend.client.delete_payload(collection.name, [SHORT_ID_FIELD], [p.id for p in stored])
    assert collection.find_ids_by_prefix(build_point(1).id[:8]) == [build_point(1).id]


def test_writes_need_a_majority_of_replicas_in_old_collections_too(open_remote_backend):
    backend = open_remote_backend()
    backend.settings = backend.settings.model_copy(update={"qdrant_replicas": 3})
    collection = backend.get_collection(KIM)

    def get_write_consistency():
        return backend.client.get_collection(collection.name).config.params.write_consistency_factor

    collection.prepare(VECTOR_SPACE)
    assert get_write_consistency() == 2
    backend.client.update_collection(
        collection.name, collection_params={"write_consistency_factor": 1}
    )
    collection.upsert([build_point(1)])
    assert get_write_consistency() == 2


def test_a_high_collection_count_logs_a_warning(open_remote_backend, monkeypatch, caplog):
    monkeypatch.setattr("recall_agent.storage.remote.collection.COLLECTION_WARNING_COUNT", 1)
    backend = open_remote_backend()
    backend.get_collection(KIM).prepare(VECTOR_SPACE)
    assert "RECALL_QDRANT_LAYOUT=shared" in caplog.text
    assert "RECALL_QDRANT_LAYOUT=shared" in backend.check()


async def test_retrieval_takes_at_most_three_round_trips(user, memory):
    if not memory.settings.qdrant_url:
        pytest.skip("Set RECALL_TEST_QDRANT_URL to test against a Qdrant server.")
    await user.import_file(SAMPLE)
    requests = []
    memory.backend.client.http.client.add_middleware(
        lambda request, send: requests.append(request) or send(request)
    )
    for query in ("Where do I live?", "What did my sister say last March about jazz?"):
        requests.clear()
        assert (await user.recall(query, profile_tokens=300)).items
        # With replicas, a majority confirms the points of each round trip.
        assert 1 <= len(requests) <= (3 if memory.settings.qdrant_replicas == 1 else 6)
