"""Requests to a Qdrant server, with timeouts, retries and error mapping."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import httpx
from qdrant_client import QdrantClient
from qdrant_client.common.client_exceptions import ResourceExhaustedResponse
from qdrant_client.http.exceptions import ApiException, UnexpectedResponse
from tenacity import Retrying, retry_if_exception, stop_after_attempt, stop_after_delay, wait_random

from recall_agent.errors import StorageError, UnknownVectorError
from recall_agent.settings import Settings
from recall_agent.storage.process_local import ProcessLocal

MAX_ATTEMPTS = 4
# The server's limit is 32 MB, and JSON can double a string's size.
MAX_REQUEST_BYTES = 8 * 2**20


class CollectionNotFoundError(StorageError):
    """The collection does not exist."""


class CollectionExistsError(StorageError):
    """Another writer has just created the collection."""


class MissingIndexError(StorageError):
    """A field has no index yet."""


class ReplicaUnavailableError(StorageError):
    """Too few replicas responded for the requested read consistency."""


# Matched by text: by status alone, any web server's 404 would mean an empty memory.
_ERROR_CLASS_BY_TEXT = {
    "` doesn't exist": CollectionNotFoundError,
    "not have enough active replicas": ReplicaUnavailableError,
    "read operations failed": ReplicaUnavailableError,
    "already exists": CollectionExistsError,
    "Index required": MissingIndexError,
    "No range index": MissingIndexError,
    "Not existing vector name": UnknownVectorError,
    "is not configured in this collection": UnknownVectorError,
    "Vector params for": UnknownVectorError,
}


class Connection:
    def __init__(self, settings: Settings) -> None:
        url, key = settings.qdrant_url, settings.qdrant_api_key
        assert url
        self.settings = settings
        self.address = f"{url.host}:{url.port}"
        self.majority_write_collections: set[str] = set()
        """Names of the collections whose write consistency is known to be a majority."""
        build_client = partial(
            QdrantClient,
            str(url),
            port=url.port,
            api_key=key.get_secret_value() if key else None,
            timeout=settings.qdrant_timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32),
            check_compatibility=False,
            # Qdrant chunks a compressed response, and the last chunk waits 40 ms for a TCP ACK.
            headers={"Accept-Encoding": "identity"},
            # Skips the client's scan of each request for text to embed. Only vectors are sent.
            cloud_inference=True,
        )
        self._client = ProcessLocal(build_client)

    @property
    def client(self) -> QdrantClient:
        return self._client.get()

    def call[**P, T](self, request: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `request`, which must be idempotent, and retry it on transient errors."""
        is_majority_read = kwargs.get("consistency") == "majority"
        retrying = Retrying(
            retry=retry_if_exception(lambda error: _is_retryable(error, is_majority_read)),
            stop=stop_after_attempt(MAX_ATTEMPTS) | stop_after_delay(self.settings.qdrant_timeout),
            wait=wait_random(0.1, 0.4),
            reraise=True,
        )
        try:
            return retrying(request, *args, **kwargs)
        except UnexpectedResponse as error:
            reason = error.content.decode(errors="replace")[:300]
            if error.status_code in (401, 403):
                reason += " Check QDRANT_API_KEY."
            message = f"Qdrant at {self.address} returned HTTP {error.status_code}: {reason}"
            raise _classify_error(error)(message) from error
        except (ApiException, ResourceExhaustedResponse, ValueError) as error:
            raise StorageError(f"Cannot use Qdrant at {self.address}: {error}") from error

    def list_collection_names(self) -> list[str]:
        return [entry.name for entry in self.call(self.client.get_collections).collections]

    def close(self) -> None:
        self.client.close()


def _classify_error(error: UnexpectedResponse) -> type[StorageError]:
    reason = error.content.decode(errors="replace")[:300]
    return next((cls for text, cls in _ERROR_CLASS_BY_TEXT.items() if text in reason), StorageError)


def _is_retryable(error: BaseException, is_majority_read: bool) -> bool:
    if isinstance(error, UnexpectedResponse):
        # If a majority read lacks a replica, the caller falls back to a quorum read.
        is_transient = error.status_code in (408, 429, 500, 502, 503, 504)
        return is_transient and not (
            is_majority_read and _classify_error(error) is ReplicaUnavailableError
        )
    return isinstance(error, ApiException | ResourceExhaustedResponse)


def split_requests[T](items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Yield batches of `items`, halving until each fits in `MAX_REQUEST_BYTES` or is one item."""
    if len(items) > 1 and len(json.dumps(items, default=repr)) > MAX_REQUEST_BYTES:
        yield from split_requests(items[: len(items) // 2])
        yield from split_requests(items[len(items) // 2 :])
    elif items:
        yield items
