"""Purges deleted and erased text from a thread's state. All functions are pure.

A message is overwritten under its id and never removed, since a removal does not reach a parent
graph. Tool calls keep their results, so that every provider still accepts the thread.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, ToolCall, ToolMessage

from recall_agent.memory.masking.hashes import HashedPhraseMatcher
from recall_agent.memory.records import DELETED_PLACEHOLDER
from recall_agent.threads.deletions import ThreadDeletions
from recall_agent.threads.metadata import (
    BOOKKEEPING_TOOL_NAMES,
    MEMORY_TOOL_NAMES,
    METADATA_KEY,
    SUMMARY_SOURCE,
    MessageMetadata,
    Messages,
    PlanStep,
    ThreadState,
    TurnMetadata,
    decode_thread_metadata,
    drop_message_metadata,
    get_message_time,
    get_untrusted_source,
    split_turns,
    update_message_metadata,
)

# The fields of `MemoryState` that hold text from the last turn.
TURN_STATE_KEYS = (
    "recalled",
    "profile",
    "learned",
    "rejected",
    "lesson",
    "untrusted_items",
    "recorded_steps",
)
# The fields of a content block that are not text, and that a mask would corrupt.
_OPAQUE_BLOCK_KEYS = {"type", "id", "base64", "mime_type"}


def purge_thread_state(
    state: ThreadState, deletions: ThreadDeletions, *, is_running: bool = False
) -> dict[str, Any]:
    """Return the update that removes `deletions` from `state`. It is empty if `state` is clean.

    Args:
        state: A thread's latest state.
        deletions: The deletions that apply to the thread.
        is_running: Whether the last turn is in progress. Its values are masked, but it is not
            erased, as the model would have nothing to answer.

    Returns:
        The changed fields. Its `messages` overwrite those with their ids.
    """
    before: Messages = state.get("messages", [])
    memory_state, turns = _get_memory_state(state), split_turns(before)
    started_at = memory_state.get("started_at") if "memory_status" in memory_state else None
    last_start = datetime.fromisoformat(started_at) if started_at else None
    purged = [*_purge_turns(turns, deletions, last_start, is_running)]
    plan = [PlanStep(step=step, done=False) for step in deletions.open_steps]
    fields: dict[str, Any] = {"summary": "", "plan": plan}
    # The last request that memory has seen carries the thread's metadata.
    for turn in [turn for turn in purged if TurnMetadata(turn[0]).has_thread_metadata][-1:]:
        # A running turn can still repeat what it was shown, so a later purge must not skip it.
        time = get_message_time(turn[0])
        is_exposed = deletions.list_exposures(time) or deletions.is_erased(time)
        watermark = "" if is_running and is_exposed else deletions.watermark
        turn[0] = update_message_metadata(turn[0], plan=plan, purged=watermark)
    if not is_running:
        fields |= {k: type(memory_state[k])() for k in TURN_STATE_KEYS if memory_state.get(k)}
    # The middleware keeps a copy of the request during a turn.
    if memory_state is not state and (request := memory_state.get("request")):
        copy = next(_purge_turns([[request]], deletions, None, is_running))[0]
        fields["request"] = next((t[0] for t in purged if t[0].id == request.id), copy)
    after = (message for turn in purged for message in turn)
    changed = [new for new, old in zip(after, before, strict=True) if new is not old and new != old]
    return _build_memory_update(state, fields) | ({"messages": changed} if changed else {})


def is_state_purged(state: ThreadState, deletions: ThreadDeletions) -> bool:
    """Return whether `state` has the watermark of `deletions`, and no deleted message came back."""
    messages = state.get("messages", [])
    return decode_thread_metadata(messages, state).watermark == deletions.watermark and all(
        MessageMetadata(m).is_deleted for m in messages if m.id in deletions.deleted_ids
    )


def _purge_turns(
    turns: list[list[AnyMessage]],
    deletions: ThreadDeletions,
    last_start: datetime | None,
    is_running: bool,
) -> Iterator[list[AnyMessage]]:
    """Yield each of `turns`, purged. `last_start` dates the turns of release 0.2."""
    times = [get_message_time(turn[0]) for turn in turns]
    # A turn without a time precedes the next one that has a time.
    erased = (index for index, time in enumerate(times) if deletions.is_erased(time or last_start))
    last_erased_index = max(erased, default=-1)
    for index, (request, *output) in enumerate(turns):
        if request.id in deletions.private_ids:
            request = update_message_metadata(request, private=True)
        request, matcher = strip_derived_text(request), deletions.build_matcher(times[index])
        if is_running and index == len(turns) - 1:
            yield [request, *(mask_message(message, matcher) for message in output)]
        elif index <= last_erased_index or request.id in deletions.deleted_ids:
            yield [*map(erase_message, (request, *output))]
        elif request.id in deletions.deleted_output_ids or any(
            message.id in deletions.deleted_ids for message in output
        ):
            yield [request, *map(erase_message, output)]
        elif deletions.is_after_deletions(times[index]):
            yield [request, *output]
        else:
            yield [request, *(mask_message(strip_derived_text(m), matcher) for m in output)]


def mask_message(message: AnyMessage, matcher: HashedPhraseMatcher) -> AnyMessage:
    """Mask the matches in a reply, its tool calls or a tool's result, and keep all the rest."""
    names = ("content", "additional_kwargs", "artifact", "tool_calls", "invalid_tool_calls")
    old = {name: value for name in names if (value := getattr(message, name, None))}
    new = {
        name: [call | {"args": _mask_value(call["args"], matcher)} for call in value]
        if name.endswith("tool_calls")
        else _mask_value(value, matcher, is_content=name == "content")
        for name, value in old.items()
    }
    if new == old:
        return message
    if isinstance(message, AIMessage):
        # Providers sign reasoning, and repeat the arguments in content blocks of their own.
        new |= {"content": matcher.mask_text(str(message.text)), "additional_kwargs": {}}
    return message.model_copy(update=new)


def _mask_value(value: Any, matcher: HashedPhraseMatcher, *, is_content: bool = False) -> Any:
    """Mask the strings in `value`. A number or an object with a match becomes the placeholder."""
    match value:
        case str() if is_content and value.startswith("data:") and ";base64," in value[:100]:
            return value
        case str():
            return matcher.mask_text(value)
        case dict():
            return {
                _mask_value(key, matcher): item
                if is_content and key in _OPAQUE_BLOCK_KEYS
                else _mask_value(item, matcher, is_content=is_content)
                for key, item in value.items()
            }
        case list():
            return [_mask_value(item, matcher, is_content=is_content) for item in value]
    return value if matcher.mask_text(text := str(value)) == text else DELETED_PLACEHOLDER


def strip_derived_text(message: AnyMessage) -> AnyMessage:
    """Remove what may repeat a deleted record: summaries, plans and memory tool messages."""
    is_result = isinstance(message, ToolMessage) and message.name in MEMORY_TOOL_NAMES
    if is_result or get_untrusted_source(message) == SUMMARY_SOURCE:
        return erase_message(message)
    if isinstance(message, AIMessage) and any(map(_has_derived_arguments, message.tool_calls)):
        calls = [c | {"args": {}} if _has_derived_arguments(c) else c for c in message.tool_calls]
        # Providers repeat the arguments in content blocks of their own.
        fields = {"content": message.text, "additional_kwargs": {}, "tool_calls": calls}
        return message.model_copy(update=fields)
    return drop_message_metadata(message, "summary", "plan")


def _has_derived_arguments(call: ToolCall) -> bool:
    return bool(call["args"]) and call["name"] in BOOKKEEPING_TOOL_NAMES


def erase_message(message: AnyMessage) -> AnyMessage:
    if MessageMetadata(message).is_deleted:
        return message
    source = get_untrusted_source(message) or ""
    message = drop_message_metadata(message, "summary", "plan", "consent", "unstored")
    stored = MessageMetadata(update_message_metadata(message, forgotten=True, source=source)).stored
    fields: dict[str, object] = {
        "additional_kwargs": {},
        "response_metadata": {METADATA_KEY: stored},
    }
    if isinstance(message, AIMessage):
        calls = [call | {"args": {}} for call in message.tool_calls]
        fields |= {"tool_calls": calls, "invalid_tool_calls": []}
    elif isinstance(message, ToolMessage):
        fields["artifact"] = None
    return message.model_copy(update={"content": DELETED_PLACEHOLDER, **fields})


def build_empty_state(state: ThreadState) -> dict[str, Any]:
    """Return the update that erases every message and resets the fields derived from them."""
    memory_state = _get_memory_state(state)
    names = (name for name in (*TURN_STATE_KEYS, "summary", "plan") if memory_state.get(name))
    update = _build_memory_update(state, {name: type(memory_state[name])() for name in names})
    return update | {"messages": [*map(erase_message, state["messages"])]}


def _build_memory_update(state: ThreadState, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the update that sets these fields of `MemoryState`, where they differ."""
    memory_state = _get_memory_state(state)
    if "memory_status" not in memory_state:
        return {}  # The same names mean something else in this graph.
    changed = {k: v for k, v in fields.items() if (v or None) != (memory_state.get(k) or None)}
    return {"memory": changed} if changed and memory_state is not state else changed


def _get_memory_state(state: ThreadState) -> ThreadState:
    """Return the fields of `MemoryState`, which the middleware keeps under one key."""
    nested = state.get("memory")
    return nested if isinstance(nested, dict) and "memory_status" in nested else state
