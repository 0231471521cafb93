"""Builds the prompt with its stable parts first, so that providers can cache the prefix.

Within a turn the prompt only grows, since a provider may sign the model's reasoning together with
all that came before. After a deletion, and at its limit, it is rebuilt without that reasoning.
"""

from collections.abc import Collection, Iterator
from html import escape
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, SystemMessage, ToolMessage

from recall_agent.client.read_tools import READ_TOOLS
from recall_agent.conversation import prompts
from recall_agent.conversation.conversation import Conversation
from recall_agent.conversation.prompt_budget import (
    PromptFitter,
    Turn,
    count_message_tokens,
    derive_result_ids,
)
from recall_agent.models.factory import get_prompt_budget
from recall_agent.models.provider_messages import add_cache_breakpoints, strip_reasoning
from recall_agent.text.token_count import count_tokens
from recall_agent.threads.metadata import (
    MEMORY_TOOL_NAMES,
    MessageMetadata,
    Messages,
    ThreadState,
    get_message_time,
    list_call_ids,
    list_memory_artifacts,
    pair_tool_results,
)

READ_RESULT_TOOL_NAME = "read_tool_result"
READING_TOOL_NAMES = {READ_RESULT_TOOL_NAME, *READ_TOOLS}


def build_prompt(
    conversation: Conversation,
    model: BaseChatModel,
    system_prompt: str | list[Any],
    tool_names: Collection[str],
) -> list[AnyMessage]:
    """Return the system message, the earlier turns that fit, and this turn with its context."""
    summary, summarized_count = conversation.summary
    profile, context, deletion_index = select_turn_context(conversation.turn, conversation.state)
    summary = "" if deletion_index else summary
    memory_text = join_sections(
        prompts.MEMORY_RULES, profile, format_tagged_section("summary", summary)
    )
    system = _build_system_message(system_prompt, memory_text)
    preamble = join_sections(context, format_turn_status(conversation))

    # What a memory tool returned in an earlier turn may have been deleted since.
    earlier = [
        _simplify_messages(turn, omitted_tools=MEMORY_TOOL_NAMES)
        for turn in list_readable_turns(conversation, summarized_count)[:-1]
    ]
    before_deletion = _simplify_messages(conversation.turn[:deletion_index], READING_TOOL_NAMES)
    current = [*before_deletion, *conversation.turn[deletion_index:]]
    turns = [list(_complete_tool_calls(turn)) for turn in (*earlier, current)]
    reserved_tokens = count_message_tokens([system]) + count_tokens(preamble)
    can_read_back = READ_RESULT_TOOL_NAME in tool_names
    *earlier, current = _fit_turns(conversation, model, turns, reserved_tokens, can_read_back)
    prefix = [system, *(message for turn in earlier for message in turn)]
    prompt = [*prefix, _prepend_text(current[0], preamble), *current[1:]]
    return add_cache_breakpoints(model, prompt, len(prefix))


def select_turn_context(turn: Messages, state: ThreadState) -> tuple[str, str, int]:
    """Return the profile, the recalled context, and the index of the last deletion or 0."""
    for index in reversed(range(len(turn))):
        for artifact in (a for a in list_memory_artifacts([turn[index]]) if "forgot" in a):
            return artifact["profile"], "", index
    return state.get("profile", ""), state.get("recalled", ""), 0


def list_readable_turns(conversation: Conversation, start: int = 0) -> list[Turn]:
    """Return the turns from index `start` that the model may see. The current one comes last."""
    artifacts = list_memory_artifacts(conversation.turn)
    deleted_ids = {id for a in artifacts if "forgot" in a for id in a["messages"]}
    earlier = (
        turn
        for turn in conversation.turns[start:-1]
        if not ((metadata := MessageMetadata(turn[0])).is_deleted or metadata.is_filtered)
        and deleted_ids.isdisjoint(message.id for message in turn)
    )
    return [*earlier, conversation.turn]


def _fit_turns(
    conversation: Conversation,
    model: BaseChatModel,
    turns: list[Turn],
    reserved_tokens: int,
    can_read_back: bool,
) -> list[Turn]:
    """Under the middleware the agent owns its history, so only what can be read back is masked."""
    if conversation.is_under_middleware and not can_read_back:
        return turns
    result_ids = derive_result_ids(conversation.messages) if can_read_back else {}
    budget = get_prompt_budget(model, conversation.settings)
    fitter = PromptFitter(budget, reserved_tokens, result_ids)
    if not fitter.is_over_budget(turns):
        return turns
    turns = fitter.mask_results([*turns[:-1], _simplify_messages(turns[-1])])
    return turns if conversation.is_under_middleware else fitter.drop_turns(turns)


def format_tagged_section(name: str, text: str) -> str:
    return text and f"<{name}>\n{escape(text, quote=False)}\n</{name}>"


def _build_system_message(system_prompt: str | list[Any], memory_text: str) -> SystemMessage:
    """A list of content blocks stays a list, since blocks can carry cache breakpoints."""
    if isinstance(system_prompt, str):
        return SystemMessage(join_sections(system_prompt, memory_text))
    return SystemMessage([*system_prompt, {"type": "text", "text": f"\n\n{memory_text}"}])


def format_turn_status(conversation: Conversation) -> str:
    """Format the plan, the date and memory's status, as they were at the start of the turn."""
    state, metadata = conversation.state, conversation.turn_metadata
    status = {
        "nothing found": "" if state.get("knows_user") else prompts.NOTHING_KNOWN,
        "unavailable": prompts.MEMORY_UNAVAILABLE,
        "off": prompts.INCOGNITO,
    }.get(state.get("memory_status", ""), "")
    spaces = prompts.SPACES.format(names=", ".join(conversation.writable_spaces) or "none")
    today = f"Today is {get_message_time(conversation.request) or conversation.now():%A, %Y-%m-%d}."
    remarks = [today, status, spaces if conversation.options.spaces else "", metadata.confirmation]
    plan = [] if conversation.has_deleted else metadata.plan
    steps = "\n".join(f"[{'x' if step['done'] else ' '}] {step['step']}" for step in plan)
    return join_sections(
        format_tagged_section("plan", steps), f"({' '.join(filter(None, remarks))})"
    )


def _prepend_text(request: AnyMessage, text: str) -> AnyMessage:
    if isinstance(request.content, str):
        return request.model_copy(update={"content": join_sections(text, request.content)})
    return request.model_copy(
        update={"content": [{"type": "text", "text": text}, *request.content]}
    )


def _simplify_messages(messages: Messages, omitted_tools: Collection[str] = ()) -> list[AnyMessage]:
    """Return `messages` without reasoning blocks, and without the calls of `omitted_tools`."""
    simplified: list[AnyMessage] = []
    for message, results in pair_tool_results(messages):
        if not isinstance(message, AIMessage):
            simplified.append(message)
            continue
        calls = [call for call in message.tool_calls if call["name"] not in omitted_tools]
        # A step with no remaining call is dropped: Gemini refuses a call after a model's text.
        if calls or not message.tool_calls:
            simplified.append(strip_reasoning(message.model_copy(update={"tool_calls": calls})))
            simplified += results.values()
    return simplified


def _complete_tool_calls(messages: Messages) -> Iterator[AnyMessage]:
    """Give each tool call exactly one result, which a cancelled run may have failed to do."""
    for message, results in pair_tool_results(messages):
        if not isinstance(message, AIMessage):
            yield message
            continue
        ids, invalid_ids = list_call_ids(message), {c["id"] for c in message.invalid_tool_calls}
        if ids or message.content:
            yield message
        for id in ids:
            error = prompts.CALL_UNREADABLE if id in invalid_ids else prompts.CALL_CANCELLED
            yield results.get(id) or ToolMessage(content=error, tool_call_id=id, status="error")


def join_sections(*sections: str | None) -> str:
    return "\n\n".join(filter(None, sections))
