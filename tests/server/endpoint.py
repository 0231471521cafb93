"""A scripted chat model that implements the OpenAI chat completions API."""

import json
import re
import threading

from recall_agent.testing import claim

REPLY = ("Duly ", "noted.")
BLOCKING_MESSAGE = "Take your time."
WRONG_KEY_MESSAGE = "Refuse my key."


class ScriptedEndpoint:
    """A `serve_http` handler that returns `REPLY` and extracts a city from "I live in ..."."""

    def __init__(self) -> None:
        self.requests: list[dict] = []
        self.blocked_requests, self.unblock_event = threading.Semaphore(0), threading.Event()

    def get_prompt(self, message: str) -> str:
        """Return the latest prompt that contains `message`, serialized as JSON."""
        prompts = (json.dumps(request["messages"]) for request in reversed(self.requests))
        return next(prompt for prompt in prompts if message in prompt)

    def __call__(self, request: dict) -> tuple:
        last_message = json.dumps(request["messages"][-1])
        if get_requested_schema(request) == "Notes":
            matches = re.findall(r"User: (I live in (\w+))", last_message)
            return build_response(
                request, [build_notes_call([(quote, "city", city) for quote, city in matches])]
            )
        self.requests.append(request)
        if WRONG_KEY_MESSAGE in last_message:
            return "application/json", json.dumps({"error": {"message": "No such key."}}), 401
        if BLOCKING_MESSAGE in last_message:
            self.blocked_requests.release()
            self.unblock_event.wait(120)
        return build_response(request, [{"content": token} for token in REPLY])


def get_requested_schema(request: dict) -> str | None:
    """Return the name of the structured output schema in `request`, or None."""
    if response_format := request.get("response_format"):
        return response_format["json_schema"]["name"]
    choice = request.get("tool_choice")
    return choice["function"]["name"] if isinstance(choice, dict) else None


def build_notes_call(claims: list[tuple[str, str, str]]) -> dict:
    """Build a `Notes` tool call with one fact per (quote, key, value) in `claims`."""
    facts = [claim(*arguments) for arguments in claims]
    function = {"name": "Notes", "arguments": json.dumps({"facts": facts})}
    return {"tool_calls": [{"index": 0, "id": "call", "type": "function", "function": function}]}


def build_response(request: dict, deltas: list[dict]) -> tuple[str, str]:
    def serialize_choice(**choice) -> str:
        return json.dumps({"model": request["model"], "choices": [{"index": 0, **choice}]})

    if not request.get("stream"):
        text = "".join(delta.get("content", "") for delta in deltas)
        message = {"role": "assistant", **deltas[0], "content": text}
        return "application/json", serialize_choice(message=message, finish_reason="stop")
    chunks = [serialize_choice(delta={"role": "assistant", **delta}) for delta in deltas]
    chunks += [serialize_choice(delta={}, finish_reason="stop"), "[DONE]"]
    return "text/event-stream", "".join(f"data: {chunk}\n\n" for chunk in chunks)
