"""Short-term memory: replaces the oldest turns of a long prompt with a summary."""

import asyncio
from collections.abc import Sequence
from importlib import import_module

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.prompts import ChatPromptTemplate
from langgraph.constants import TAG_NOSTREAM

from recall_agent.conversation import prompts
from recall_agent.conversation.conversation import Conversation
from recall_agent.conversation.failures import Stage
from recall_agent.conversation.privacy import build_privacy_filter
from recall_agent.conversation.prompt_budget import count_message_tokens
from recall_agent.conversation.state import Update
from recall_agent.errors import ModelOutputError
from recall_agent.models.invocation import get_token_usage, guard_model_call
from recall_agent.models.tracing import trace_model_call
from recall_agent.text.reasoning import strip_reasoning_tags
from recall_agent.text.token_count import truncate_middle
from recall_agent.threads.metadata import (
    MessageMetadata,
    Messages,
    TurnMetadata,
    update_message_metadata,
)

MAX_MESSAGE_TOKENS = 1_000


async def shorten_history(conversation: Conversation) -> Update:
    """Drop the oldest turns from the prompt, past RECALL_HISTORY_TOKENS. The thread keeps them.

    Args:
        conversation: The result of `open_conversation`.

    Returns:
        The state update with the new `summary`, or an empty one if the history fits.
    """
    settings, run_in_executor = conversation.settings, conversation.memory.run_in_executor
    turns = conversation.turns[conversation.summary[1] :]
    if len(turns) <= settings.history_turns:
        return {}
    limits = settings.history_tokens, settings.history_turns
    count = await run_in_executor(count_turns_to_summarize, turns, *limits)
    # These messages may hold what was just deleted, until the end of the turn.
    if not count or conversation.has_deleted:
        return {}
    failures = conversation.create_failure_log()
    with failures.capture(Stage.SUMMARIZATION):
        text, token_count = "", 0
        if settings.history == "summary":
            transcript = await run_in_executor(_format_transcript, conversation, turns[:count])
            text, token_count = await _summarize_transcript(conversation, transcript)
        return {
            "messages": [update_message_metadata(turns[count][0], summary=text)],
            "summary": text,
            "tokens": conversation.add_token_usage("summary", token_count),
        }
    return failures.build_update()


def count_turns_to_summarize(turns: Sequence[Messages], max_tokens: int, kept_count: int) -> int:
    """Return the number of leading `turns` to replace with a summary, or 0 if they all fit.

    Counts turns until the rest fit in `max_tokens // 2`, or only `kept_count` remain. Returns 0 if
    that saves less than `max_tokens // 4`, so that large recent turns do not cause a summary each.
    """
    sizes = [count_message_tokens(turn) for turn in turns]
    size, count = sum(sizes), 0
    if size > max_tokens:
        while size > max_tokens // 2 and count < len(turns) - kept_count:
            size, count = size - sizes[count], count + 1
    return count if sum(sizes[:count]) >= max_tokens // 4 else 0


def _format_transcript(conversation: Conversation, turns: Sequence[Messages]) -> str:
    """Omit tool results and private turns, since the summary is stored in memory."""
    filter_text = build_privacy_filter(conversation)
    messages = (
        message for turn in turns if not TurnMetadata(turn[0]).is_private for message in turn
    )
    lines = (
        f"{message.name or 'User' if message.type == 'human' else 'Assistant'}: "
        + truncate_middle(filter_text(strip_reasoning_tags(message.text)), MAX_MESSAGE_TOKENS)
        for message in messages
        if message.type in ("human", "ai")
        and message.text
        and not MessageMetadata(message).is_deleted
    )
    return truncate_middle("\n".join(lines), conversation.settings.prompt_tokens)


async def _summarize_transcript(conversation: Conversation, transcript: str) -> tuple[str, int]:
    settings, (previous, _) = conversation.settings, conversation.summary
    if not transcript:
        return previous, 0
    # langmem takes seconds to import, and most threads never need it.
    langmem = await asyncio.to_thread(import_module, "langmem.short_term")
    model, limit = await conversation.load_memory_model(), settings.summary_tokens
    token_counts: list[int] = []
    prompt = ChatPromptTemplate([("placeholder", "{messages}"), ("user", prompts.SUMMARY_REQUEST)])
    prompt = prompt.partial(summary=previous or "none", words=limit * 3 // 5)

    async def extract_reply_text(reply: AIMessage) -> AIMessage:
        record_usage(reply)
        token_counts.append(get_token_usage(reply))
        return AIMessage(content=strip_reasoning_tags(reply.text).strip())

    with trace_model_call("summary", model) as record_usage:
        async with guard_model_call(model, settings):
            # These limits make langmem take the one message whole; it would truncate in a turn.
            result = await langmem.asummarize_messages(
                [HumanMessage(content=transcript, id="turns")],
                running_summary=None,
                model=model.with_config(tags=[TAG_NOSTREAM]) | extract_reply_text,
                max_tokens=2 * settings.prompt_tokens + limit,
                max_tokens_before_summary=1,
                max_summary_tokens=limit,
                initial_summary_prompt=prompt,
            )
    if not result.running_summary.summary:
        raise ModelOutputError("The summary came back empty.")
    return truncate_middle(result.running_summary.summary, limit), sum(token_counts)
