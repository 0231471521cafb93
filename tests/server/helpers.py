"""JWT builders, stub HTTP servers on loopback, and LangGraph SDK helpers."""

import asyncio
import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt

from recall_agent import Message
from recall_agent.memory.records import derive_id, derive_passage_id, get_current_time
from recall_agent.memory.records.diagnostics import NearMiss, RejectedClaim
from recall_agent.memory.records.episodes import TurnRecord

SECRET = "a made-up secret, long enough for the tests, for HS512 too........"
YEARLY_SCHEDULE = "0 3 1 1 *"
STUDIO_ORIGIN = "https://smith.langchain.com"


def build_auth_header(sub, key=SECRET, algorithm="HS256", kid=None, **claims) -> dict[str, str]:
    """Build an Authorization header with a JWT. Claims whose value is None are omitted."""
    claims = {"sub": sub, "exp": time.time() + 3600, **claims}
    payload = {name: value for name, value in claims.items() if value is not None}
    token = jwt.encode(
        payload,
        key and jwt.Key.load(key, algorithm),
        algorithm,
        headers={"kid": kid} if kid else None,
    )
    return {"Authorization": f"Bearer {token}"}


@contextmanager
def serve_http(handler, received_headers=None) -> Iterator[str]:
    """Serve `handler(json or None) -> (content type, text[, status])` and yield the base URL."""

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            if received_headers is not None:
                received_headers.append(self.headers)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            content_type, text, *status = handler(json.loads(body) if body else None)
            with suppress(ConnectionError):  # The caller was cancelled.
                self.send_response(*status or [200])
                self.send_header("Content-Type", content_type)
                self.end_headers()
                self.wfile.write(text.encode())

        do_GET = do_POST = handle_request

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def build_input(text: str) -> dict:
    return {"messages": [{"role": "user", "content": text}]}


async def run_turn(client, text: str, **options) -> tuple[str, dict]:
    """Run one turn in a new thread, and return the thread id and the final state."""
    thread = (await client.threads.create())["thread_id"]
    state = await client.runs.wait(thread, "agent", input=build_input(text), **options)
    assert state["memory_errors"] == []
    return thread, state


async def erase_user(client, **query) -> dict[str, int]:
    return (await client.http.client.delete("/memory", params=query)).raise_for_status().json()


async def wait_for_cron_result(client, **options) -> dict:
    """Create a consolidation cron and return the final state of its first run."""
    options["metadata"] = {"job": "upkeep", **options.get("metadata", {})}
    cron = await client.crons.create(
        "consolidate", schedule="* * * * * *", input={}, on_run_completed="keep", **options
    )
    thread_filter = {"status": "idle", "metadata": {"job": "upkeep"}}
    try:
        threads = await wait_until(lambda: client.threads.search(**thread_filter))
    finally:
        await client.crons.delete(cron["cron_id"])
    return min(threads, key=lambda thread: thread["created_at"])["values"]


async def wait_until(condition):
    """Poll the async `condition` and return its first truthy result. Times out after 60 s."""
    async with asyncio.timeout(60):
        while not (result := await condition()):
            await asyncio.sleep(0.2)
    return result


async def add_turn_with_diagnostics(user) -> str:
    """Store a request with one rejected claim and two near misses, and return its passage's id."""
    fact, time = await user.set_fact("user", "city", "Porto"), get_current_time()
    await user.add_messages([Message(id="m", thread="t", role="user", content="Hello")])
    fields = {"at": time, "thread": "t", "message_id": "m"}
    near_misses = [NearMiss(id=fact.id, score=0.5), NearMiss(id=derive_id("gone"), score=0.4)]
    records = [
        RejectedClaim(
            id=derive_id("claim"), claim="pet: parrot", reason="Not in the message.", **fields
        ),
        TurnRecord(id=derive_id("turn"), near_misses=near_misses, **fields),
    ]
    await user._run(lambda repository: repository.add(records, "test"))
    return derive_passage_id("t", "m")
