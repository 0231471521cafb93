"""Base classes of the fake providers. Each implements a wire protocol and validates requests."""

import hashlib
import itertools
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

API_KEY = "made-up-key-0123456789"
INPUT_TOKENS, OUTPUT_TOKENS = 7, 3


class Part(NamedTuple):
    """A block of a prompt. `kind` is tools, system, user, assistant, call, result or reasoning."""

    kind: str
    text: str


@dataclass
class Request:
    """A protocol-independent request. `cache_breakpoints` are prefix lengths, in parts."""

    body: dict
    stream: bool = False
    tools: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    cache_breakpoints: list[int] = field(default_factory=list)
    cached_part_count: int = 0

    def add_part(self, kind, text, is_breakpoint=False):
        self.parts.append(Part(kind, text if isinstance(text, str) else json.dumps(text)))
        if is_breakpoint:
            self.cache_breakpoints.append(len(self.parts))

    def list_texts(self, *kinds):
        return [part.text for part in self.parts if not kinds or part.kind in kinds]

    def compute_signature(self):
        """Return the SHA-256 digest of the parts parsed so far."""
        return hashlib.sha256(json.dumps(self.parts).encode()).hexdigest()


@dataclass
class Completion:
    """The model's output. `calls` are (tool name, arguments) pairs."""

    text: str = ""
    calls: list[tuple[str, dict]] = field(default_factory=list)
    is_truncated: bool = False

    def to_json_response(self):
        """Return the first call's arguments as JSON text, as a response format requires."""
        return (
            Completion(json.dumps(self.calls[0][1]), [], self.is_truncated) if self.calls else self
        )


class ProviderError(Exception):
    def __init__(self, message, status=400):
        self.message, self.status = message, status


def require(condition, message):
    if not condition:
        raise ProviderError(message)


def encode_sse(*items, with_event_names=False):
    lines = (
        f"event: {i.get('type')}\n" * with_event_names + f"data: {json.dumps(i)}\n\n" for i in items
    )
    return "text/event-stream", "".join(lines).encode()


def encode_json(body):
    return "application/json", json.dumps(body).encode()


class Provider:
    """A fake provider. `generate(request)` returns a `Completion` or raises `ProviderError`."""

    model: str
    keep_alive = "text/event-stream", b": keep-alive\n\n"

    def __init__(self):
        self.generate = lambda request: Completion("Noted.")
        self.requests, self.errors = [], []
        self.is_stalled = False
        self._issued_calls, self._cache, self._call_numbers = set(), set(), itertools.count(1)

    def build_environment(self, url) -> dict[str, str]:
        """Return the environment variables that point the provider's SDK at `url`."""
        raise NotImplementedError

    def parse_request(self, path, body) -> Request:
        raise NotImplementedError

    def encode_response(self, request, completion) -> tuple[str, bytes]:
        raise NotImplementedError

    def build_error_body(self, error) -> dict:
        return {"error": {"message": error.message}}

    def get_cache_prefix_lengths(self, request):
        """Return the prefix lengths to look up in the cache, and those to store in it."""
        lengths = range(1, len(request.parts) + 1)
        return lengths, lengths

    def register_call(self, name, arguments):
        id = f"call_{next(self._call_numbers)}"
        self._issued_calls.add((name, json.dumps(arguments, sort_keys=True)))
        return id

    def add_call(self, request, name, arguments):
        call = (name, json.dumps(arguments, sort_keys=True))
        require(call in self._issued_calls, f"The model never made the call {call}.")
        request.add_part("call", call)

    def handle_request(self, path, body):
        try:
            request = self.parse_request(path, body)
            calls, results = request.list_texts("call"), request.list_texts("result")
            require(len(calls) == len(results), "Each call needs its result.")
            require(request.parts[-1].kind in ("user", "result"), "No prefill is supported.")
            lookup_lengths, stored_lengths = self.get_cache_prefix_lengths(request)
            cache_hits = [n for n in lookup_lengths if tuple(request.parts[:n]) in self._cache]
            request.cached_part_count = max(cache_hits, default=0)
            self._cache |= {tuple(request.parts[:n]) for n in stored_lengths}
            self.requests.append(request)
            return 200, *self.encode_response(request, self.generate(request))
        except ProviderError as error:
            self.errors.append(error.message)
            return error.status, *encode_json(self.build_error_body(error))


@contextmanager
def serve_provider(provider) -> Iterator[str]:
    shutdown_event = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_stalled = provider.is_stalled
            response = (
                (200, *provider.keep_alive)
                if is_stalled
                else provider.handle_request(self.path, body)
            )
            status, content_type, content = response
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", content_type)
                self.send_header("Retry-After-Ms", "1")
                self.end_headers()
                self.wfile.write(content)
                while provider.is_stalled and not shutdown_event.wait(0.1):
                    self.wfile.write(content)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            shutdown_event.set()
            server.shutdown()
