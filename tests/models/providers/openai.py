"""GPT-5.6 through the Responses API, and other servers through Chat Completions."""

import json

from tests.models.providers.base import (
    API_KEY,
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    Provider,
    Request,
    encode_json,
    encode_sse,
    require,
)


def to_content_blocks(content):
    return [{"text": content}] if isinstance(content, str) else content or []


class ChatCompletions(Provider):
    """The strictest compatible server: rejects a named `tool_choice` and OpenAI-only fields."""

    model = "qwen3:8b"
    allowed_fields = {"model", "messages", "stream", "stream_options", "tools", "response_format"}

    def build_environment(self, url):
        return {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": API_KEY}

    def parse_request(self, path, body):
        require(path == "/v1/chat/completions", f"No route {path}.")
        require(body.pop("tool_choice", "auto") in ("auto", "none"), "Invalid tool_choice.")
        require(body.keys() <= self.allowed_fields, "This field is unavailable now.")
        tools = body.get("tools", [])
        request = Request(body, body.get("stream"), [tool["function"]["name"] for tool in tools])
        request.add_part("tools", tools)
        if "response_format" in body:
            request.tools = [body["response_format"]["json_schema"]["name"]]
        for message in body["messages"]:
            for block in to_content_blocks(message["content"]):
                require(block.keys() <= {"type", "text"}, f"Unknown fields in {block}.")
                request.add_part(message["role"].replace("tool", "result"), block["text"])
            for call in message.get("tool_calls", []):
                function = call["function"]
                self.add_call(request, function["name"], json.loads(function["arguments"]))
        return request

    def encode_response(self, request, completion):
        if "response_format" in request.body:
            completion = completion.to_json_response()
        message = {"role": "assistant", "content": completion.text}
        for index, (name, arguments) in enumerate(completion.calls):
            call = {"index": index, "id": self.register_call(name, arguments), "type": "function"}
            function = {"name": name, "arguments": json.dumps(arguments)}
            message.setdefault("tool_calls", []).append(call | {"function": function})
        finish_reason = (
            "length" if completion.is_truncated else "tool_calls" if completion.calls else "stop"
        )
        choice = {"finish_reason": finish_reason, "delta" if request.stream else "message": message}
        usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
        usage["total_tokens"] = sum(usage.values())
        body = {"model": request.body["model"], "choices": [{"index": 0, **choice}], "usage": usage}
        return encode_sse(body) if request.stream else encode_json(body)


class Responses(Provider):
    model = "gpt-5.6-terra"
    build_environment = ChatCompletions.build_environment

    def get_cache_prefix_lengths(self, request):
        """Match only at breakpoints. The last message, and so each step, is an implicit one."""
        kinds = [part.kind for part in request.parts]
        request_end = len(kinds) - kinds[::-1].index("user")
        step_ends = [n for n in range(request_end, len(kinds) + 1) if kinds[n - 1] != "call"]
        return request.cache_breakpoints + step_ends, [*request.cache_breakpoints[-3:], len(kinds)]

    def parse_request(self, path, body):
        require(path.endswith("/responses"), "Function tools with reasoning need /v1/responses.")
        require(body.get("store") is False, "A copy of this request would be kept.")
        tools = body.get("tools", [])
        request = Request(body, body.get("stream"), [tool["name"] for tool in tools])
        request.add_part("tools", tools)
        has_reasoning = False
        for item in body["input"]:
            if item["type"] == "reasoning":
                signature = item.get("encrypted_content")
                require(
                    signature == request.compute_signature(), "This reasoning had another prefix."
                )
                request.add_part("reasoning", signature)
                has_reasoning = True
            elif item["type"] == "function_call":
                require(
                    has_reasoning or "id" not in item, "Item provided without its reasoning item."
                )
                self.add_call(request, item["name"], json.loads(item["arguments"]))
            elif item.get("role") == "assistant":
                require("id" not in item, "Items are not persisted when store is false.")
                require("prompt_cache_breakpoint" not in json.dumps(item), "Unknown parameter.")
                text = "".join(block["text"] for block in item["content"])
                request.add_part("assistant", [item.get("phase"), text])
            else:
                has_reasoning = False
                for block in to_content_blocks(item.get("content", item.get("output"))):
                    is_breakpoint = "prompt_cache_breakpoint" in block
                    request.add_part(item.get("role", "result"), block["text"], is_breakpoint)
        return request

    def encode_response(self, request, completion):
        number = len(self.requests)
        reasoning = {"summary": [], "encrypted_content": request.compute_signature()}
        items = [{"type": "reasoning", "id": f"rs_{number}", **reasoning}]
        if completion.text:
            text = {"type": "output_text", "text": completion.text, "annotations": []}
            phase = "commentary" if completion.calls else "final_answer"
            message = {"type": "message", "id": f"msg_{number}", "role": "assistant"}
            items.append(message | {"status": "completed", "phase": phase, "content": [text]})
        for name, arguments in completion.calls:
            id = self.register_call(name, arguments)
            call = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name}
            items.append(call | {"arguments": json.dumps(arguments)})
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
        usage["total_tokens"] = sum(usage.values())
        status = "incomplete" if completion.is_truncated else "completed"
        response_fields = {
            "id": f"resp_{number}",
            "object": "response",
            "model": request.body["model"],
        }
        response = response_fields | {"status": status, "output": items, "usage": usage}
        response["incomplete_details"] = (
            {"reason": "max_output_tokens"} if completion.is_truncated else None
        )
        if not request.stream:
            return encode_json(response)
        events = [{"type": "response.created", "response": response_fields | {"output": []}}]
        for index, item in enumerate(items):
            events += [event | {"output_index": index} for event in self.iter_item_events(item)]
        return encode_sse(
            *events, {"type": f"response.{status}", "response": response}, with_event_names=True
        )

    def iter_item_events(self, item):
        empty_fields, item_id = (
            {"content": [], "arguments": "", "encrypted_content": None},
            item["id"],
        )
        initial_item = {field: empty_fields.get(field, value) for field, value in item.items()}
        yield {"type": "response.output_item.added", "item": initial_item}
        if item["type"] == "message":
            text, position = item["content"][0]["text"], {"item_id": item_id, "content_index": 0}
            yield {"type": "response.output_text.delta", "delta": text, **position}
            yield {"type": "response.output_text.done", "text": text, **position}
        elif item["type"] == "function_call":
            kind = "response.function_call_arguments.delta"
            yield {"type": kind, "item_id": item_id, "delta": item["arguments"]}
        yield {"type": "response.output_item.done", "item": item}
