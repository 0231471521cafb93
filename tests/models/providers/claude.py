"""Claude 5.5, through Anthropic's Messages API and through Bedrock's Converse API."""

import json
import struct
import zlib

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

CACHE_LOOKBACK_BLOCKS = 20
FORCED_TOOL_ERROR = 'tool_choice: type "tool" and "any" are not supported for this model.'


class Claude(Provider):
    def get_cache_prefix_lengths(self, request):
        require(len(request.cache_breakpoints) <= 4, "A maximum of 4 blocks with cache_control.")
        lookup_lengths = [
            prefix_length - offset
            for prefix_length in request.cache_breakpoints
            for offset in range(CACHE_LOOKBACK_BLOCKS)
        ]
        return [length for length in lookup_lengths if length > 0], request.cache_breakpoints

    def add_reasoning(self, request, signature):
        require(
            signature == request.compute_signature(),
            "The block is bound to a different conversation.",
        )
        request.add_part("reasoning", signature)

    def add_text(self, request, role, text, is_breakpoint=False):
        require(text.strip(), "Text content blocks must be non-empty.")
        request.add_part(role, text, is_breakpoint)

    def get_stop_reason(self, completion):
        return (
            "max_tokens"
            if completion.is_truncated
            else "tool_use"
            if completion.calls
            else "end_turn"
        )


def to_content_blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Anthropic(Claude):
    model = "anthropic:claude-opus-5-5"
    keep_alive = encode_sse({"type": "ping"}, with_event_names=True)

    def build_environment(self, url):
        return {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": API_KEY}

    def parse_request(self, path, body):
        require(body.get("tool_choice", {}).get("type") not in ("tool", "any"), FORCED_TOOL_ERROR)
        tools = body.get("tools", [])
        request = Request(body, body.get("stream"), [tool["name"] for tool in tools])
        cache_controls = [tool.pop("cache_control") for tool in tools if "cache_control" in tool]
        request.add_part("tools", tools, cache_controls)
        for message in [{"role": "system", "content": body.get("system", [])}, *body["messages"]]:
            for block in to_content_blocks(message["content"]):
                is_breakpoint = "cache_control" in block
                if block["type"] == "thinking":
                    require(not is_breakpoint, "cache_control cannot be set for thinking blocks.")
                    self.add_reasoning(request, block["signature"])
                elif block["type"] == "tool_use":
                    self.add_call(request, block["name"], block["input"])
                elif block["type"] == "tool_result":
                    request.add_part("result", block["content"], is_breakpoint)
                else:
                    require(block.keys() <= {"type", "text", "cache_control"}, "Extra inputs.")
                    self.add_text(request, message["role"], block["text"], is_breakpoint)
        if "cache_control" in body and len(request.parts) not in request.cache_breakpoints:
            request.cache_breakpoints.append(len(request.parts))
        return request

    def encode_response(self, request, completion):
        blocks = [{"type": "thinking", "thinking": "", "signature": request.compute_signature()}]
        blocks += [{"type": "text", "text": completion.text}] * bool(completion.text)
        for name, arguments in completion.calls:
            id = self.register_call(name, arguments)
            blocks.append({"type": "tool_use", "id": id, "name": name, "input": arguments})
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
        message = {"id": f"msg_{len(self.requests)}", "type": "message", "role": "assistant"}
        message |= {"model": request.body["model"], "usage": usage}
        stop = {"stop_reason": self.get_stop_reason(completion), "stop_sequence": None}
        if not request.stream:
            return encode_json(message | stop | {"content": blocks})
        events = [{"type": "message_start", "message": message | {"content": []}}]
        for index, block in enumerate(blocks):
            start_fields, delta = self.split_start_and_delta(block)
            events += [
                {
                    "type": "content_block_start",
                    "index": index,
                    "content_block": block | start_fields,
                },
                {"type": "content_block_delta", "index": index, "delta": delta},
                {"type": "content_block_stop", "index": index},
            ]
        events += [
            {"type": "message_delta", "delta": stop, "usage": usage},
            {"type": "message_stop"},
        ]
        return encode_sse(*events, with_event_names=True)

    def split_start_and_delta(self, block):
        if block["type"] == "thinking":
            return {"signature": ""}, {"type": "signature_delta", "signature": block["signature"]}
        if block["type"] == "text":
            return {"text": ""}, {"type": "text_delta", "text": block["text"]}
        arguments = json.dumps(block["input"])
        return {"input": {}}, {"type": "input_json_delta", "partial_json": arguments}

    def build_error_body(self, error):
        return {"type": "error", "error": {"type": "error", "message": error.message}}


def encode_frame(kind, body):
    """Encode one message of Amazon's binary event stream."""
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name, 7, len(value)) + value
        for name, value in {b":message-type": b"event", b":event-type": kind.encode()}.items()
    )
    payload = json.dumps(body).encode()
    prelude = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


class Bedrock(Claude):
    model = "bedrock:us.anthropic.claude-sonnet-5-5"
    keep_alive = "application/vnd.amazon.eventstream", encode_frame("contentBlockStop", {})

    def build_environment(self, url):
        keys = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": API_KEY}
        return keys | {"AWS_ENDPOINT_URL": url, "AWS_REGION": "us-east-1"}

    def parse_request(self, path, body):
        config = body.get("toolConfig", {})
        require(config.get("toolChoice", {}).keys() <= {"auto"}, FORCED_TOOL_ERROR)
        names = [tool["toolSpec"]["name"] for tool in config.get("tools", [])]
        request = Request(body, path.endswith("/converse-stream"), names)
        request.add_part("tools", config.get("tools", []))
        for message in [{"role": "system", "content": body.get("system", [])}, *body["messages"]]:
            for block in message["content"]:
                [(kind, value)] = block.items()
                if kind == "cachePoint":
                    request.cache_breakpoints.append(len(request.parts))
                elif kind == "reasoningContent":
                    self.add_reasoning(request, value["reasoningText"]["signature"])
                elif kind == "toolUse":
                    self.add_call(request, value["name"], value["input"])
                elif kind == "toolResult":
                    request.add_part("result", value["content"])
                else:
                    self.add_text(request, message["role"], value)
        return request

    def encode_response(self, request, completion):
        reasoning = {"text": "", "signature": request.compute_signature()}
        calls = [
            {"toolUseId": self.register_call(name, arguments), "name": name, "input": arguments}
            for name, arguments in completion.calls
        ]
        usage = {"inputTokens": INPUT_TOKENS, "outputTokens": OUTPUT_TOKENS}
        usage["totalTokens"] = sum(usage.values())
        stop, metadata = (
            {"stopReason": self.get_stop_reason(completion)},
            {"usage": usage, "metrics": {}},
        )
        texts = [{"text": completion.text}] * bool(completion.text)
        if not request.stream:
            blocks = [{"reasoningContent": {"reasoningText": reasoning}}, *texts]
            message = {"role": "assistant", "content": blocks + [{"toolUse": c} for c in calls]}
            return encode_json({"output": {"message": message}} | stop | metadata)
        events = [encode_frame("messageStart", {"role": "assistant"})]
        deltas = [{"reasoningContent": {"signature": reasoning["signature"]}}, *texts]
        for index, delta in enumerate(deltas):
            events.append(
                encode_frame("contentBlockDelta", {"contentBlockIndex": index, "delta": delta})
            )
        for index, call in enumerate(calls, len(deltas)):
            position, arguments = {"contentBlockIndex": index}, json.dumps(call.pop("input"))
            events += [
                encode_frame("contentBlockStart", position | {"start": {"toolUse": call}}),
                encode_frame(
                    "contentBlockDelta", position | {"delta": {"toolUse": {"input": arguments}}}
                ),
            ]
        events += [encode_frame("messageStop", stop), encode_frame("metadata", metadata)]
        return self.keep_alive[0], b"".join(events)

    def build_error_body(self, error):
        return {"message": error.message}
