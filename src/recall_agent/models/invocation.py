"""Chat model invocation: timeouts, structured output and detection of incomplete replies."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, SystemMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.utils.function_calling import convert_to_openai_function, convert_to_openai_tool
from langchain_core.utils.json import parse_json_markdown
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp
from pydantic import BaseModel, SecretStr

from recall_agent.errors import ModelOutputError, RecallError
from recall_agent.models.error_mapping import (
    BAD_REQUEST_STATUSES,
    INCOMPLETE_FINISH_REASONS,
    NO_FINISH_REASON,
    get_http_status,
    map_model_error,
)
from recall_agent.models.factory import get_model_name, has_base_class
from recall_agent.models.tracing import Job, trace_model_call
from recall_agent.settings import Settings

_NO_STREAM_CONFIG: RunnableConfig = {"tags": [TAG_NOSTREAM]}
_FORCED_FORMAT_ERROR = re.compile(r"tool.?choice|response.?format", re.IGNORECASE)
# Models that rejected a forced output format, so that each costs only one failed call.
_unforceable: WeakValueDictionary[int, BaseChatModel] = WeakValueDictionary()

Json = dict[str, Any]


@asynccontextmanager
async def guard_model_call(model: BaseChatModel, settings: Settings) -> AsyncIterator[None]:
    """Apply `settings.model_timeout` to the whole block, and map its errors to `ModelError`."""
    # The local model has no timeout, since its first call may download and load it.
    timeout = None if has_base_class(model, "LocalChatModel") else settings.model_timeout
    try:
        async with asyncio.timeout(timeout):
            yield
    except RecallError, GraphBubbleUp:
        raise
    except Exception as error:  # Providers share no exception class.
        fields = [*vars(model).values(), settings.openai_api_key]
        keys = [field.get_secret_value() for field in fields if isinstance(field, SecretStr)]
        raise map_model_error(error, keys) from error


async def invoke_structured[Output: BaseModel](
    schema: type[Output],
    model: BaseChatModel,
    prompt: Sequence[AnyMessage],
    settings: Settings,
    job: Job = "extraction",
) -> tuple[Output, int]:
    """Return the reply parsed as `schema`, and its token usage. It is traced, but not streamed."""
    with trace_model_call(job, model) as record_usage:
        async with guard_model_call(model, settings):
            reply = await _request_structured_reply(schema, model, prompt)
        record_usage(reply)
        return _parse_reply(reply, schema), get_token_usage(reply)


def describe_incomplete_reply(reply: AIMessage) -> str | None:
    """Return why the model did not finish `reply`, or None if it did."""
    metadata = reply.response_metadata
    keys = ("normalized_finish_reason", "finish_reason", "done_reason")
    reason = next((metadata[key] for key in keys if metadata.get(key)), None)
    if reason is None:
        # With a custom base URL, LangChain treats an interrupted stream as complete.
        return NO_FINISH_REASON if metadata.get("model_provider") == "openai" else None
    if reason == "other" and metadata.get("finish_reason") in INCOMPLETE_FINISH_REASONS:
        reason = metadata["finish_reason"]
    return INCOMPLETE_FINISH_REASONS.get(reason)


def validate_reply(reply: AIMessage) -> str | None:
    """Return why a text `reply` is incomplete, or None if it is complete.

    Raises:
        ModelOutputError: It is incomplete, and has a tool call or no text. LangChain completes
            truncated JSON, so truncated arguments would pass for valid ones.
    """
    problem = describe_incomplete_reply(reply)
    if problem and (reply.tool_calls or reply.invalid_tool_calls or not reply.text.strip()):
        raise ModelOutputError(f"{problem} No tool was run.")
    return problem


def get_token_usage(reply: AIMessage) -> int:
    return reply.usage_metadata["total_tokens"] if reply.usage_metadata else 0


async def _request_structured_reply(
    schema: type[BaseModel], model: BaseChatModel, prompt: Sequence[AnyMessage]
) -> AIMessage:
    """Force the output format. If `model` rejects that, use an instruction now and from then on."""
    if not _can_force_format(model):
        return await _invoke_with_instruction(schema, model, prompt)
    try:
        return await _invoke_with_forced_format(schema, model, prompt)
    except Exception as error:
        is_bad_request = get_http_status(error) in BAD_REQUEST_STATUSES
        if not is_bad_request and not _FORCED_FORMAT_ERROR.search(str(error)):
            raise
    reply = await _invoke_with_instruction(schema, model, prompt)
    _unforceable[id(model)] = model
    return reply


def _can_force_format(model: BaseChatModel) -> bool:
    # Claude 5.5 and later reject `tool_choice`, which not every profile declares. Claude follows
    # the instruction without it.
    allowed = (model.profile or {}).get("tool_choice", True)
    return allowed and "claude" not in get_model_name(model) and id(model) not in _unforceable


async def _invoke_with_forced_format(
    schema: type[BaseModel], model: BaseChatModel, prompt: Sequence[AnyMessage]
) -> AIMessage:
    # Ollama and llama.cpp ignore `tool_choice`, and LM Studio rejects it. All of them support
    # `response_format`.
    base_url = has_base_class(model, "ChatOpenAI") and getattr(model, "openai_api_base", None)
    if has_base_class(model, "ChatOllama") or (
        base_url and not getattr(model, "use_responses_api", None)
    ):
        json_model = model.bind(response_format=build_response_format(schema), stream=False)
        instruction = describe_response_format(schema)
        return await json_model.ainvoke(_add_instruction(prompt, instruction), _NO_STREAM_CONFIG)
    bound = model.bind_tools([json.loads(_serialize_tool(schema))], tool_choice=schema.__name__)
    return await bound.ainvoke(prompt, _NO_STREAM_CONFIG)


async def _invoke_with_instruction(
    schema: type[BaseModel], model: BaseChatModel, prompt: Sequence[AnyMessage]
) -> AIMessage:
    instruction = f"Answer only by calling {schema.__name__}, once, even with nothing to report."
    bound = model.bind_tools([json.loads(_serialize_tool(schema))])
    return await bound.ainvoke(_add_instruction(prompt, instruction), _NO_STREAM_CONFIG)


@cache
def _serialize_tool(schema: type[BaseModel]) -> str:
    """Return the tool schema as JSON, since it is slow to build and a provider may mutate it."""
    return json.dumps(convert_to_openai_tool(schema))


def _add_instruction(prompt: Sequence[AnyMessage], instruction: str) -> list[AnyMessage]:
    first, *rest = prompt
    if isinstance(first, SystemMessage):
        return [SystemMessage(f"{first.text}\n{instruction}"), *rest]
    return [SystemMessage(instruction), *prompt]


def _parse_reply[Output: BaseModel](reply: AIMessage, schema: type[Output]) -> Output:
    if problem := describe_incomplete_reply(reply):
        raise ModelOutputError(problem)
    try:
        calls = [call["args"] for call in reply.tool_calls if call["name"] == schema.__name__]
        data = (
            _merge_arguments(calls) if calls else parse_json_markdown(reply.text, parser=json.loads)
        )
        output = schema.model_validate(data)
        # If every field has a default, an unrelated object would validate as an empty result.
        if reply.invalid_tool_calls or (data and data.keys().isdisjoint(schema.model_fields)):
            raise ValueError(f"The reply does not match {schema.__name__}.")
    except ValueError, RecursionError:
        raise ModelOutputError(
            "The extraction model's answer was empty, truncated or invalid."
        ) from None
    return output


def _merge_arguments(calls: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Merge the arguments of `calls`, since some models make one call per list item."""
    merged: dict[str, Any] = {}
    for arguments in calls:
        for field, value in arguments.items():
            previous = merged.get(field)
            both_lists = isinstance(previous, list) and isinstance(value, list)
            merged[field] = previous + value if both_lists else previous or value
    return merged


def build_response_format(schema: type[BaseModel]) -> Json:
    """Return `response_format` without descriptions, which `describe_response_format` supplies."""
    name = schema.__name__
    parameters = convert_to_openai_function(schema)["parameters"]
    json_schema = {"title": name, **_strip_annotations(parameters)}
    return {"type": "json_schema", "json_schema": {"name": name, "schema": json_schema}}


def describe_response_format(schema: type[BaseModel]) -> str:
    """Return the descriptions in `schema` as prose, since some servers never show it to a model."""
    function = convert_to_openai_function(schema)
    rule = f"{function['description']} Answer with {schema.__name__} alone, as a JSON object."
    fields = _format_descriptions(function["parameters"])
    return "\n".join([f"{rule} Leave out an optional field unless it applies.", *fields]).strip()


def _strip_annotations(node: Json) -> Json:
    stripped = {key: value for key, value in node.items() if key not in ("description", "default")}
    if "properties" in node:
        properties = node["properties"].items()
        stripped["properties"] = {name: _strip_annotations(child) for name, child in properties}
    if "items" in node:
        stripped["items"] = _strip_annotations(node["items"])
    return stripped


def _format_descriptions(node: Json) -> Iterator[str]:
    for name, field in node.get("properties", {}).items():
        if description := field.get("description"):
            choices = f" ({'|'.join(field['enum'])})" if "enum" in field else ""
            yield f"{name}{choices}: {description}"
        yield from _format_descriptions(field.get("items", field))
