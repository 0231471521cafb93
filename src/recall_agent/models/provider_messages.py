"""Provider-specific preparation of history messages: reasoning removal and prompt caching."""

from collections.abc import Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage

from recall_agent.langgraph_compat import GEMINI_SIGNATURES_KEY
from recall_agent.models.factory import get_model_name, has_base_class

Block = dict[str, Any]

_ANTHROPIC_MARKER: Block = {"cache_control": {"type": "ephemeral"}}
_BEDROCK_MARKER: Block = {"cachePoint": {"type": "default"}}
_OPENAI_MARKER: Block = {"prompt_cache_breakpoint": {"mode": "explicit"}}

# Google's "skip_thought_signature_validator", in the Base64 alphabet that LangChain stores.
_GEMINI_SKIP_SIGNATURE = "skip/thought/signature/validator"


def strip_reasoning(message: AIMessage) -> AIMessage:
    """Return `message` with only its text and tool calls.

    Signed reasoning is valid only after the prompt prefix that produced it.
    """
    stripped = AIMessage(
        message.text,
        id=message.id,
        name=message.name,
        tool_calls=message.tool_calls,
        invalid_tool_calls=message.invalid_tool_calls,
    )
    # Gemini rejects an unsigned call, and LangChain handles that only for versioned model names.
    if signatures := message.additional_kwargs.get(GEMINI_SIGNATURES_KEY):
        placeholders = dict.fromkeys(signatures, _GEMINI_SKIP_SIGNATURE)
        stripped.additional_kwargs[GEMINI_SIGNATURES_KEY] = placeholders
    # Without its `phase`, GPT treats commentary between steps as a final answer.
    texts = [block for block in message.content_blocks if block["type"] == "text"]
    if phases := [phase for text in texts if (phase := text.get("phase"))]:
        stripped.content = [{"type": "text", "text": str(message.text), "phase": phases[-1]}]
        stripped.response_metadata["output_version"] = "v1"
    return stripped


def add_cache_breakpoints(
    model: BaseChatModel, prompt: Sequence[AnyMessage], stable_count: int
) -> list[AnyMessage]:
    """Return `prompt` with the cache breakpoints that the provider of `model` needs.

    The next turn resends the first `stable_count` messages unchanged. At most three breakpoints are
    added, which leaves one of a provider's four for other code.
    """
    if any(map(_has_breakpoint, prompt)):
        return list(prompt)
    if has_base_class(model, "ChatAnthropic"):
        return _add_markers(prompt, _find_claude_indexes(prompt, stable_count), _ANTHROPIC_MARKER)
    if has_base_class(model, "ChatBedrockConverse") and "claude" in get_model_name(model):
        return _add_markers(prompt, _find_claude_indexes(prompt, stable_count), _BEDROCK_MARKER)
    if has_base_class(model, "BaseChatOpenAI"):
        cache_profile = (model.profile or {}).get("cache") or {}
        if cache_profile.get("explicit"):
            return _add_markers(prompt, _find_gpt_indexes(prompt, stable_count), _OPENAI_MARKER)
    # Other providers match the longest prefix automatically, or have no cache.
    return list(prompt)


def _find_claude_indexes(prompt: Sequence[AnyMessage], stable_count: int) -> set[int]:
    """Select the ends of the system message, the earlier turns and this step.

    Claude searches backward from each breakpoint for a cached prefix.
    """
    indexes = [index for index, message in enumerate(prompt) if _has_trailing_text(message)]
    return _find_last_indexes_before([1, stable_count, len(prompt)], indexes)


def _find_gpt_indexes(prompt: Sequence[AnyMessage], stable_count: int) -> set[int]:
    """Select the ends of the system message, the previous request and the earlier turns.

    GPT adds a breakpoint for each step itself, and matches only at breakpoints, so the previous
    turn's breakpoint is kept.
    """
    indexes = [i for i, m in enumerate(prompt) if _has_trailing_text(m) and m.type != "ai"]
    requests = [i for i, m in enumerate(prompt[:stable_count]) if m.type == "human"]
    return _find_last_indexes_before([1, *requests[-1:], stable_count], indexes)


def _find_last_indexes_before(ends: Sequence[int], indexes: Sequence[int]) -> set[int]:
    return {max(before) for end in ends if (before := [i for i in indexes if i < end])}


def _add_markers(
    prompt: Sequence[AnyMessage], indexes: set[int], marker: Block
) -> list[AnyMessage]:
    messages = []
    for index, message in enumerate(prompt):
        # Send every message as blocks, so that its format is unchanged when a breakpoint moves.
        blocks = _get_blocks(message)
        if index in indexes:
            last = blocks[-1]
            blocks[-1:] = [last, marker] if marker is _BEDROCK_MARKER else [last | marker]
        messages.append(message.model_copy(update={"content": blocks}) if blocks else message)
    return messages


def _get_blocks(message: AnyMessage) -> list[Block]:
    parts = [message.content] if isinstance(message.content, str) else message.content
    return [
        {"type": "text", "text": part} if isinstance(part, str) else part for part in parts if part
    ]


def _has_trailing_text(message: AnyMessage) -> bool:
    """Check for a final text block, as reasoning, empty text and some files reject a breakpoint."""
    return any(
        last.get("type") == "text" and last["text"].strip() for last in _get_blocks(message)[-1:]
    )


def _has_breakpoint(message: AnyMessage) -> bool:
    markers = _ANTHROPIC_MARKER | _BEDROCK_MARKER | _OPENAI_MARKER
    return any(not markers.keys().isdisjoint(block) for block in _get_blocks(message))
