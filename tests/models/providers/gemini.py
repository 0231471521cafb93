"""Gemini 3, under a model alias from which LangChain cannot infer the version."""

from itertools import pairwise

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

SKIP_VALIDATION_SIGNATURE = "skip_thought_signature_validator"


class Gemini(Provider):
    model = "google_genai:gemini-flash-latest"
    keep_alive = "text/event-stream", b"\n"

    def build_environment(self, url):
        return {"GOOGLE_GEMINI_BASE_URL": url, "GOOGLE_API_KEY": API_KEY}

    def parse_request(self, path, body):
        tools = body.get("tools", [])
        names = [
            declaration["name"] for tool in tools for declaration in tool["functionDeclarations"]
        ]
        request = Request(body, ":streamGenerateContent" in path, names)
        request.add_part("tools", tools)
        for part in body.get("systemInstruction", {}).get("parts", []):
            request.add_part("system", part["text"])
        has_unsigned_call = False
        for previous, content in pairwise([{"role": "model"}, *body["contents"]]):
            expected_signature = request.compute_signature()
            if calls := [part for part in content["parts"] if "functionCall" in part]:
                require(previous["role"] == "user", "A call must follow a user's turn or a result.")
                signature = calls[0].get("thoughtSignature")
                require(
                    signature in (expected_signature, SKIP_VALIDATION_SIGNATURE, None),
                    "This thought had another prefix.",
                )
                has_unsigned_call |= not signature
                if signature == expected_signature:
                    request.add_part("reasoning", signature)
            for part in content["parts"]:
                if call := part.get("functionCall"):
                    self.add_call(request, call["name"], call["args"])
                elif result := part.get("functionResponse"):
                    request.add_part("result", result["response"])
                else:
                    request.add_part(content["role"].replace("model", "assistant"), part["text"])
                    # Only the current turn is checked.
                    has_unsigned_call &= content["role"] != "user"
        require(not has_unsigned_call, "Function call is missing a thought_signature.")
        return request

    def encode_response(self, request, completion):
        calls = [{"functionCall": {"name": name, "args": args}} for name, args in completion.calls]
        for call in completion.calls:
            self.register_call(*call)
        for call in calls[:1]:
            call["thoughtSignature"] = request.compute_signature()
        content = {
            "role": "model",
            "parts": [{"text": completion.text}] * bool(completion.text) + calls,
        }
        candidate = {
            "content": content,
            "finishReason": "MAX_TOKENS" if completion.is_truncated else "STOP",
        }
        usage = {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS}
        usage["totalTokenCount"] = sum(usage.values())
        body = {"candidates": [candidate], "usageMetadata": usage}
        return encode_sse(body) if request.stream else encode_json(body)

    def build_error_body(self, error):
        return {
            "error": {
                "code": error.status,
                "message": error.message,
                "status": "FAILED",
            }
        }
