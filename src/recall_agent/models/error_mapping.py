"""Mapping of provider exceptions to one-line errors that name the cause and omit API keys."""

from collections.abc import Sequence

from langchain_core import exceptions

from recall_agent.errors import ModelError, ModelOutputError

MAX_DETAIL_LENGTH = 300
# Shorter keys are placeholders, such as "none", and are not redacted.
MIN_KEY_LENGTH = 8
BAD_REQUEST_STATUSES = (400, 413, 422)
TRUNCATED_OUTPUT = "The model's answer was truncated at its output limit."
NO_FINISH_REASON = "The model's answer was truncated: its stream ended with no finish reason."
INCOMPLETE_FINISH_REASONS = {
    "length": TRUNCATED_OUTPUT,
    "context_exceeded": "The model's answer was truncated at the limit of its context window.",
    "content_filter": "The model's answer was truncated by the provider's content filter.",
    "refusal": "The model refused to answer.",
    "error": "The model's answer was truncated by an error at the provider.",
    "incomplete": "The model's answer was truncated by the provider.",
}

_STATUS_BY_CLASS = {
    exceptions.ModelInvalidRequestError: 400,
    exceptions.ModelAuthenticationError: 401,
    exceptions.ModelPermissionDeniedError: 403,
    exceptions.ModelNotFoundError: 404,
    exceptions.ModelRateLimitError: 429,
}
# Account errors that providers report with a misleading status. Classified as invalid input, they
# would make extraction dead-letter valid messages.
_STATUS_BY_TEXT = {
    "API_KEY_INVALID": 401,  # Gemini
    "Anthropic authentication failed": 401,
    "credit balance is too low": 429,  # Anthropic
    "specified API usage limits": 429,  # Anthropic
    "UnrecognizedClientException": 401,  # Bedrock
    "Unable to locate credentials": 401,  # Bedrock
    "model identifier is invalid": 404,  # Bedrock
    "on-demand throughput": 404,  # Bedrock
}


def map_model_error(error: Exception, api_keys: Sequence[str]) -> ModelError:
    """Convert `error` to a `ModelError`, or a `ModelOutputError` if the input caused it.

    `api_keys` are redacted from the message, since a proxy may echo them.
    """
    status, detail = get_http_status(error), _format_detail(error, api_keys)
    # Match by name, since httpx and botocore errors lack LangChain's base classes.
    class_name = type(error).__name__
    if "Timeout" in class_name:
        return ModelError("The model call timed out. RECALL_MODEL_TIMEOUT sets the limit.")
    if "Connect" in class_name:
        return ModelError(
            f"Cannot reach the model{_format_address(error)}. Check the network, and "
            "OPENAI_BASE_URL or your provider's own address."
        )
    if isinstance(error, exceptions.ContextOverflowError):
        return ModelOutputError(f"The input is too long for the model: {detail}")
    if isinstance(error, exceptions.IncompleteStreamError):
        return ModelError(NO_FINISH_REASON)
    if class_name == "LengthFinishReasonError":
        return ModelOutputError(TRUNCATED_OUTPUT)
    is_filtered = class_name == "ContentFilterFinishReasonError"
    if is_filtered or isinstance(error, exceptions.ModelRefusalError):
        return ModelOutputError(f"The model gave no usable answer: {detail}")
    if status in BAD_REQUEST_STATUSES:
        return ModelOutputError(f"The model refused the request: {detail}")
    if status == 401:
        # Omit `detail`: the provider's message quotes part of the key.
        return ModelError(
            "The model's API key is missing or wrong. Check OPENAI_API_KEY, "
            "or your provider's own key."
        )
    if status == 404:
        return ModelError(f"No such model{_format_address(error)}. Check RECALL_MODEL: {detail}")
    if status == 429:
        return ModelError(f"The model's rate limit or quota is exceeded: {detail}")
    return ModelError(f"The model failed: {detail}")


def get_http_status(error: BaseException | None) -> int | None:
    """Return the HTTP status that the text or class of `error` implies, else the reported one."""
    implied = [status for text, status in _STATUS_BY_TEXT.items() if text in str(error)]
    implied += [status for cls, status in _STATUS_BY_CLASS.items() if isinstance(error, cls)]
    if implied:
        return implied[0]
    if isinstance(boto_response := getattr(error, "response", None), dict):
        error_status: int | None = boto_response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return error_status
    return getattr(error, "status_code", None)


def _format_detail(error: BaseException, api_keys: Sequence[str]) -> str:
    """Return the provider's message on one line, truncated and with `api_keys` redacted."""
    body = getattr(error, "body", None)
    text = str((isinstance(body, dict) and body.get("message")) or error) or type(error).__name__
    for key in api_keys:
        if len(key) >= MIN_KEY_LENGTH:
            text = text.replace(key, "[key]")
    return " ".join(text.split())[:MAX_DETAIL_LENGTH]


def _format_address(error: BaseException) -> str:
    url = getattr(getattr(error, "request", None), "url", None)
    return f" at {url.netloc.decode()}" if url and hasattr(url, "netloc") else ""
