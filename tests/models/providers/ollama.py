"""Ollama's native protocol, which has no forced tool choice."""

from tests.models.providers.base import INPUT_TOKENS, OUTPUT_TOKENS, Provider, Request, encode_json

EMPTY_MESSAGE = {"role": "assistant", "content": ""}


class Ollama(Provider):
    model = "ollama:qwen3:8b"
    keep_alive = (
        "application/x-ndjson",
        encode_json({"message": EMPTY_MESSAGE, "done": False})[1] + b"\n",
    )

    def build_environment(self, url):
        return {"OLLAMA_HOST": url}

    def parse_request(self, path, body):
        tools = body.get("tools", [])
        names = [tool["function"]["name"] for tool in tools]
        request = Request(body, tools=[body["format"]["title"]] if "format" in body else names)
        request.add_part("tools", tools)
        for message in body["messages"]:
            if message.get("content") or message["role"] == "tool":
                request.add_part(
                    message["role"].replace("tool", "result"), message.get("content", "")
                )
            for call in message.get("tool_calls", []):
                self.add_call(request, call["function"]["name"], call["function"]["arguments"])
        return request

    def encode_response(self, request, completion):
        if "format" in request.body:
            completion = completion.to_json_response()
        message = EMPTY_MESSAGE | {"content": completion.text}
        if completion.calls:
            for call in completion.calls:
                self.register_call(*call)
            message["tool_calls"] = [
                {"function": {"name": name, "arguments": args}} for name, args in completion.calls
            ]
        finish_fields = {
            "done": True,
            "done_reason": "length" if completion.is_truncated else "stop",
        }
        usage = {"prompt_eval_count": INPUT_TOKENS, "eval_count": OUTPUT_TOKENS}
        return encode_json({"message": message} | finish_fields | usage)

    def build_error_body(self, error):
        return {"error": error.message}
