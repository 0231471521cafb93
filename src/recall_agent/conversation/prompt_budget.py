"""Fits a prompt's messages in a token budget. All functions are pure."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from langchain_core.messages import AIMessage, AnyMessage, ToolMessage

from recall_agent.conversation import prompts
from recall_agent.conversation.attachments import count_attachment_tokens
from recall_agent.text.token_count import count_tokens, split_text, truncate_middle
from recall_agent.threads.metadata import MEMORY_TOOL_NAMES, Messages

MESSAGE_OVERHEAD_TOKENS = 5
MIN_MESSAGE_TOKENS = 25
PAGES_PER_BUDGET = 4

Turn = list[AnyMessage]


def count_message_tokens(messages: Messages) -> int:
    """Estimate the tokens of `messages`, with their tool calls and attachments."""
    return _count_text_tokens(messages) + sum(map(count_attachment_tokens, messages))


def _count_text_tokens(messages: Messages) -> int:
    total = 0
    for message in messages:
        total += MESSAGE_OVERHEAD_TOKENS + count_tokens(message.text)
        if isinstance(message, AIMessage):
            total += sum(count_tokens(repr(call)) for call in message.tool_calls)
            if not isinstance(message.content, str):
                reasoning = (b for b in message.content_blocks if b["type"] == "reasoning")
                total += sum(count_tokens(block.get("reasoning", "")) for block in reasoning)
    return total


def derive_result_ids(messages: Messages) -> dict[str, str]:
    """Return the id under which `read_tool_result` finds each result, by message id.

    It is the id of the call, numbered if a server has reused it. The result of a memory tool has
    none, since it may hold text that was deleted later.
    """
    ids, counts = {}, Counter[str]()
    for message in messages:
        if isinstance(message, ToolMessage) and message.name not in MEMORY_TOOL_NAMES:
            call_id = message.tool_call_id
            counts[call_id] += 1
            ids[str(message.id)] = call_id + f"#{counts[call_id]}" * (counts[call_id] > 1)
    return ids


def build_page(
    result: AnyMessage, result_id: str | None, page: int, prompt_tokens: int
) -> str | list[str | dict[str, object]]:
    """Return the content of one `page` of `result`, counted from 1, and how to read the next."""
    pages = split_text(result.text, prompt_tokens // PAGES_PER_BUDGET) or [""]
    if not 1 <= page <= len(pages):
        raise IndexError(f"`page` must be from 1 to {len(pages)}; got {page}.")
    text = pages[page - 1]
    if page < len(pages):
        footer = prompts.MORE_PAGES if result_id else prompts.TRUNCATED_RESULT
        text += "\n" + footer.format(id=result_id, page=page, count=len(pages), next=page + 1)
    return _replace_text(result, text).content if page == 1 else text


class PromptFitter:
    """Shortens the turns of a prompt.

    Args:
        prompt_tokens: The budget of the whole prompt.
        reserved_tokens: The part of it that the system message and the context take.
        result_ids: From `derive_result_ids`. Empty if the model cannot read a result back.
    """

    def __init__(
        self, prompt_tokens: int, reserved_tokens: int, result_ids: Mapping[str, str]
    ) -> None:
        self._prompt_tokens = prompt_tokens
        self._budget = prompt_tokens - reserved_tokens
        self._result_ids = result_ids

    def is_over_budget(self, turns: Sequence[Turn]) -> bool:
        return sum(map(self._count_tokens, turns)) > self._get_budget(turns)

    def mask_results(self, turns: Sequence[Turn]) -> list[Turn]:
        """Page each result that alone is too large, and mask the oldest until `turns` fit.

        The masked tokens are rounded up to a multiple of half the budget. The same results are
        then masked for many steps, and the provider's cached prefix stays valid.
        """
        budget = self._get_budget(turns)
        turns = [[self._page_result(m, budget) for m in turn] for turn in turns]
        overflow = sum(map(self._count_tokens, turns)) - budget
        batch_tokens = self._prompt_tokens // 2
        remaining = math.ceil(overflow / batch_tokens) * batch_tokens
        current, newest = turns[-1], _find_newest_results(turns[-1])
        for turn in turns:
            for index in range(newest.start if turn is current else len(turn)):
                if remaining > 0:
                    remaining -= self._mask_result(turn, index)
        self._fit_newest_results(current, newest, budget)
        return turns

    def drop_turns(self, turns: Sequence[Turn]) -> list[Turn]:
        """Return the last `turns` that fit. Long messages of the last two may be truncated."""
        budget = self._get_budget(turns)
        *earlier, current = turns
        if self._count_tokens(current) > budget:
            current = self._truncate_messages(current, budget * 3 // 4)
        selected, budget = [current], budget - self._count_tokens(current)
        for turn in reversed(earlier):
            fitted = self._truncate_messages(turn, budget) if len(selected) == 1 else turn
            budget -= self._count_tokens(fitted)
            if budget < 0:
                break
            selected.insert(0, fitted)
        return selected

    def _get_budget(self, turns: Sequence[Turn]) -> int:
        """Subtract the user's attachments, up to half. They cannot be shortened, and a large one
        must not push out the conversation about it."""
        attached = (m for turn in turns for m in turn if not isinstance(m, ToolMessage))
        return self._budget - min(sum(map(count_attachment_tokens, attached)), self._budget // 2)

    @staticmethod
    def _count_tokens(messages: Messages) -> int:
        results = (message for message in messages if isinstance(message, ToolMessage))
        return _count_text_tokens(messages) + sum(map(count_attachment_tokens, results))

    def _fit_newest_results(self, turn: Turn, indexes: range, budget: int) -> None:
        """Page the largest results of the last step, and then mask all but one, until they fit."""
        # A very long request is truncated later, and leaves them at least half of the budget.
        limit = max(budget - self._count_tokens(turn[: indexes.start]), budget // 2)
        by_size = sorted(indexes, key=lambda index: -self._count_tokens([turn[index]]))
        for index in by_size:
            if self._count_tokens(turn[indexes.start :]) > limit:
                turn[index] = self._page_result(turn[index], limit // 2)
        for index in by_size[:-1]:
            if self._count_tokens(turn[indexes.start :]) > limit:
                self._mask_result(turn, index)

    def _page_result(self, message: AnyMessage, max_tokens: int) -> AnyMessage:
        if not isinstance(message, ToolMessage) or count_tokens(message.text) <= max_tokens:
            return message
        result_id = self._result_ids.get(str(message.id))
        content = build_page(message, result_id, 1, self._prompt_tokens)
        return message.model_copy(update={"content": content})

    def _mask_result(self, turn: Turn, index: int) -> int:
        """Replace `turn[index]`, if it is a result, with a marker. Return the tokens saved."""
        if not isinstance(result := turn[index], ToolMessage):
            return 0
        result_id = self._result_ids.get(str(result.id))
        marker = prompts.MASKED_RESULT.format(id=result_id) if result_id else prompts.DROPPED_RESULT
        masked = result.model_copy(update={"content": marker})
        saved = self._count_tokens([result]) - self._count_tokens([masked])
        if saved > 0:
            turn[index] = masked
        return max(saved, 0)

    def _truncate_messages(self, turn: Turn, max_tokens: int) -> Turn:
        """Remove the middle of the longest messages until all fit. Tool results stay whole."""
        fitted, limit = turn, max(max_tokens, 2 * MIN_MESSAGE_TOKENS)
        while self._count_tokens(fitted) > max_tokens and limit > MIN_MESSAGE_TOKENS:
            limit = limit * 4 // 5
            fitted = [
                m if m.type == "tool" else _replace_text(m, truncate_middle(m.text, limit))
                for m in turn
            ]
        return fitted


def _find_newest_results(turn: Turn) -> range:
    """Return the indexes after the last tool calls of `turn`, which the model has yet to read."""
    replies = [index for index, message in enumerate(turn) if isinstance(message, AIMessage)]
    return range(replies[-1] + 1 if replies else len(turn), len(turn))


def _replace_text(message: AnyMessage, text: str) -> AnyMessage:
    if text == message.text:
        return message
    attachments = [b for b in message.content if isinstance(b, dict) and b.get("type") != "text"]
    content = [{"type": "text", "text": text}, *attachments] if attachments else text
    return message.model_copy(update={"content": content})
