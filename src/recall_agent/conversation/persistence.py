"""Stores a turn's messages, facts, episode and thread summary."""

import json
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any

import regex
from langchain_core.messages import AIMessage, AnyMessage, ToolCall

from recall_agent.client.jobs import extract_latest
from recall_agent.client.session import MemorySession, StoredThread
from recall_agent.conversation.attachments import format_attachments
from recall_agent.conversation.conversation import Conversation
from recall_agent.conversation.executed_calls import get_executed_call
from recall_agent.conversation.privacy import (
    build_privacy_filter,
    build_redactor,
    strip_private_text,
)
from recall_agent.conversation.trust import label_repeated_content
from recall_agent.errors import AccessError, InputError
from recall_agent.langgraph_compat import is_reviewer_decision
from recall_agent.memory.extraction.acceptance import ExtractionResult
from recall_agent.memory.extraction.schema import Rejection
from recall_agent.memory.records import (
    MAX_MESSAGE_LENGTH,
    UNDATED,
    Bookmark,
    Episode,
    Fact,
    Message,
    Step,
    derive_bookmark_id,
    derive_episode_id,
    extract_text,
    get_current_time,
    validate_model,
)
from recall_agent.text.reasoning import strip_reasoning_tags
from recall_agent.text.token_count import CHARACTERS_PER_TOKEN, truncate_middle, truncate_text
from recall_agent.threads.metadata import (
    BOOKKEEPING_TOOL_NAMES,
    MessageMetadata,
    Messages,
    TurnMetadata,
    get_message_time,
    get_untrusted_source,
    list_untrusted_sources,
    pair_tool_results,
    update_message_metadata,
)

MAX_EXCERPT_TOKENS, MAX_OUTCOME_TOKENS = 100, 150
MAX_UNTRUSTED_SOURCES = 5
# The stored key, in `response_metadata`, of a notice that the task was not finished.
GAVE_UP_KEY = "gave_up"
_TOOL_NAME_PATTERN = regex.compile(r"[\w.-]{1,64}")


def store_pending_turns(session: MemorySession, conversation: Conversation) -> Conversation:
    """Store the current turn so far, and finish any earlier one that is still pending."""
    conversation = label_repeated_content(conversation)
    finished, previous_id = [], ""
    for turn in conversation.turns:
        request = turn[0]
        if (metadata := TurnMetadata(request)).is_pending:
            turn_session = session.with_start_time(get_message_time(request) or get_current_time())
            _store_messages(turn_session, conversation, turn, previous_id)
            if turn is not conversation.turn:
                if len(turn) > 1 and not metadata.is_private:
                    turn_session.record_episode(build_episode(conversation, turn))
                finished.append(update_message_metadata(request, unstored=False))
        previous_id = str(turn[-1].id)
    return conversation.with_updates(finished)


def _store_messages(
    session: MemorySession, conversation: Conversation, turn: Messages, previous_id: str
) -> None:
    request, redact_text = turn[0], build_redactor(conversation)
    started_at = get_message_time(request) or get_current_time()

    def build_message(text: str, **fields: Any) -> Message:
        # A redaction marker can be longer than the secret that it replaces.
        content = truncate_middle(
            redact_text(text), MAX_MESSAGE_LENGTH // CHARACTERS_PER_TOKEN - 10
        )
        return validate_model(Message, thread=conversation.thread, content=content, **fields)

    text = strip_private_text(extract_text(request.content))
    if not TurnMetadata(request).is_private:
        text = "\n".join(filter(None, [text, *format_attachments(request)]))
    fields = {"id": request.id, "name": request.name, "at": started_at, "follows": previous_id}
    messages = [build_message(text, role="user", **fields)]
    for reply in _list_storable_replies(conversation, turn):
        sources = list_untrusted_sources(turn[: turn.index(reply) + 1])
        sources = sources or TurnMetadata(request).untrusted_sources
        origins = [_sanitize_tool_name(name) for name in sources[-MAX_UNTRUSTED_SOURCES:]]
        fields = {
            "id": reply.id,
            "at": get_message_time(reply) or started_at,
            "follows": request.id,
        }
        labels = {"from_tool": bool(origins), "origins": origins}
        messages.append(build_message(_get_reply_text(reply), role="assistant", **fields | labels))
    held_ids = {str(message.id) for message in conversation.messages}
    session.add_messages(messages, held_ids, conversation.run.branched_at)


def _list_storable_replies(conversation: Conversation, turn: Messages) -> Messages:
    if TurnMetadata(turn[0]).is_private:
        return []
    filter_text = build_privacy_filter(conversation)
    return [
        message
        for message in turn
        if message.type == "ai"
        and not (get_untrusted_source(message) or MessageMetadata(message).is_deleted)
        and not message.response_metadata.get(GAVE_UP_KEY)
        and filter_text(_get_reply_text(message)).strip()
    ]


def _get_reply_text(reply: AnyMessage) -> str:
    """Return the text of `reply` without reasoning, and any structured answer as JSON."""
    calls = reply.tool_calls if isinstance(reply, AIMessage) else []
    answer_id = MessageMetadata(reply).answer_call_id
    answers = (_format_arguments(call) for call in calls if answer_id and call["id"] == answer_id)
    return "\n".join(filter(None, [strip_reasoning_tags(reply.text), *answers]))


def _format_arguments(call: ToolCall) -> str:
    return json.dumps(call["args"], ensure_ascii=False, default=str)


def build_episode(conversation: Conversation, turn: Messages) -> Episode:
    request, last = turn[0], turn[-1]
    if len(turn) > 2 and MessageMetadata(turn[-2]).answer_call_id:
        last = turn[-2]
    redact_text = build_redactor(conversation)
    recorded = conversation.state.get("recorded_steps", {}) if turn is conversation.turn else {}
    step_by_id = {id: Step(**step) for id, step in recorded.items()}
    steps = [*(step_by_id | _build_steps(conversation, turn)).values()]
    has_reply = last.type == "ai" and last in _list_storable_replies(conversation, turn)
    outcome = redact_text(_get_reply_text(last)) if has_reply else ""
    started_at = get_message_time(request) or get_current_time()
    # A reply does not prove success. Only the user's feedback sets `success` to true.
    gave_up = bool(last.response_metadata.get(GAVE_UP_KEY))
    has_failed = gave_up or (bool(steps) and not steps[-1].ok)
    return Episode(
        id=derive_episode_id(conversation.thread, str(request.id)),
        at=started_at,
        thread=conversation.thread,
        message_id=str(request.id),
        reply_id=last.id if has_reply else None,
        task=truncate_middle(redact_text(request.text), MAX_EXCERPT_TOKENS),
        steps=steps,
        outcome=truncate_middle(outcome, MAX_OUTCOME_TOKENS),
        success=False if has_failed else None,
        gave_up=gave_up,
        seconds=((get_message_time(last) or get_current_time()) - started_at).total_seconds(),
        tags=sorted({step.tool for step in steps}),
        from_tool=bool(TurnMetadata(request).untrusted_sources or list_untrusted_sources(turn)),
    )


def record_steps(conversation: Conversation) -> Conversation:
    """Copy the turn's steps and untrusted sources to the state, which no summary replaces."""
    if not conversation.is_persisted or conversation.turn_metadata.is_private:
        return conversation
    recorded = conversation.state.get("recorded_steps", {})
    if not (steps := _build_steps(conversation, conversation.turn, skip=recorded)):
        return conversation
    conversation = label_repeated_content(conversation)
    request, sources = conversation.request, conversation.untrusted_sources
    is_labelled = sources == conversation.turn_metadata.untrusted_sources
    return conversation.with_updates(
        [] if is_labelled else [update_message_metadata(request, origins=sources)],
        recorded_steps=recorded | {id: step.model_dump() for id, step in steps.items()},
    )


def _build_steps(
    conversation: Conversation, turn: Messages, skip: Collection[str] = ()
) -> dict[str, Step]:
    """Return the steps of `turn` by an id of their call, except those whose id is in `skip`."""
    steps, filter_text = {}, build_privacy_filter(conversation)

    def build_excerpt(text: str) -> str:
        return truncate_text(filter_text(text), MAX_EXCERPT_TOKENS)

    for message, results in pair_tool_results(turn):
        metadata = MessageMetadata(message)
        for index, call in enumerate(message.tool_calls if isinstance(message, AIMessage) else []):
            id, result = f"{message.id}/{index}", results.get(call["id"] or "")
            is_answer = metadata.answer_call_id and call["id"] == metadata.answer_call_id
            if id in skip or is_answer or call["name"] in BOOKKEEPING_TOOL_NAMES:
                continue
            executed = get_executed_call(call, result)
            ok = result is not None and result.status != "error"
            text = result.text if result else "It was cut off."
            is_kept = executed["name"] in metadata.trusted_tools
            if result and is_reviewer_decision(result.additional_kwargs):
                text, is_kept = f"A reviewer answered: {text}", True
            steps[id] = Step(
                tool=_sanitize_tool_name(executed["name"]),
                arguments=build_excerpt(_format_arguments(executed)),
                ok=ok,
                error="" if ok else build_excerpt(text),
                result=build_excerpt(text) if ok and is_kept else "",
            )
    return steps


def _sanitize_tool_name(name: str) -> str:
    """Reject a sentence in place of a name, which a prompt injection can make a model write."""
    return name if _TOOL_NAME_PATTERN.fullmatch(name.replace(" ", "_", 2)) else "unknown"


def record_turn(session: MemorySession, conversation: Conversation) -> bool:
    """Store the turn's episode and the thread summary. Return False if its request is missing."""
    episode, stored = build_episode(conversation, conversation.turn), session.load_stored_thread()
    task, shown_ids = episode.task, conversation.shown_ids
    for quote in filter(None, (fact.quote for fact in stored.thread_facts)):
        task = task.replace(quote, "…")
    fields = {"task": task, "lesson": conversation.state.get("lesson", ""), "shown": shown_ids}
    bookmark = _build_bookmark(conversation, stored, episode.at)
    if not session.record_episode(episode.model_copy(update=fields), bookmark):
        return False
    # The version is empty until the first deletion, and costs one count.
    if session.load_deletion_version() and session.has_deletions_since(episode.at, shown_ids):
        session.delete_turn_output(episode, bookmark, [str(m.id) for m in conversation.turn[1:]])
    return True


def restore_bookmark(session: MemorySession, conversation: Conversation) -> None:
    """Rebuild the thread summary from the remaining turns, if it was deleted with this one."""
    stored = session.load_stored_thread()
    if stored.requests and not stored.bookmark:
        session.add_bookmark(_build_bookmark(conversation, stored, get_current_time()))


def _build_bookmark(conversation: Conversation, stored: StoredThread, time: datetime) -> Bookmark:
    # A summary would carry a fact that is limited to this thread into the next one.
    summary = "" if stored.thread_facts else conversation.summary[0]
    *earlier, request = stored.requests or [""]
    open_steps = (step["step"] for step in conversation.state.get("plan", []) if not step["done"])
    steps = [*filter(None, map(build_privacy_filter(conversation), open_steps))]
    return Bookmark(
        id=derive_bookmark_id(conversation.thread),
        at=time,
        thread=conversation.thread,
        summary="\n".join([summary, *(f"The user said: {text}" for text in earlier)]).strip(),
        request=request,
        unfinished=steps,
        planned_in=_find_plan_sources(conversation, set(steps), stored.bookmark),
        from_tool=bool(conversation.untrusted_sources and (summary or steps)),
    )


def _find_plan_sources(
    conversation: Conversation, steps: set[str], previous: Bookmark | None
) -> list[str]:
    """Return the ids of the requests whose turns may have written `steps`."""
    old_steps, since = (set(previous.unfinished), previous.at) if previous else (set(), UNDATED)
    ids = set(previous.planned_in) if previous and steps & old_steps else set()
    if steps - old_steps:
        requests = (turn[0] for turn in conversation.turns)
        newer = (request for request in requests if (get_message_time(request) or since) > since)
        ids |= {str(request.id) for request in (*newer, conversation.request)}
    return sorted(ids)


async def extract_and_share(
    conversation: Conversation, episode: Episode | None = None, *, force: bool = False
) -> ExtractionResult:
    """Extract facts, and copy those meant for a space. `force` ignores RECALL_LEARN_EVERY."""
    model, spaces = await conversation.load_memory_model(), conversation.options.spaces
    result = await extract_latest(
        conversation.user,
        model,
        episode,
        thread=conversation.thread,
        spaces=spaces,
        writable_spaces=conversation.writable_spaces,
        force=force,
    )
    # A turn extracts from any thread, and its state then holds what was learned there.
    if ids := [p.id for p in result.passages if p.thread != conversation.thread]:
        await conversation.record_links(ids)
    for space, fact in result.to_share:
        try:
            result.shared.append((space, await _share_fact(conversation, space, fact)))
        except (AccessError, InputError) as error:
            result.rejected.append(Rejection(claim=f"Sharing {fact.text}", reason=str(error)))
    return result


async def _share_fact(conversation: Conversation, space: str, fact: Fact) -> Fact:
    is_from_this_thread = fact.source and fact.source.thread == conversation.thread
    if space not in conversation.options.spaces or not is_from_this_thread:
        raise AccessError("This conversation has no such space.")
    conversation.run.access.require(space, write=True)
    if space not in conversation.writable_spaces:
        raise AccessError("The user may only read this space.")
    return await conversation.run_in_session(MemorySession.share_fact, space, fact)


def build_extraction_artifact(result: ExtractionResult) -> dict[str, Any]:
    shared = (f"{fact.text} (shared with {space})" for space, fact in result.shared)
    return {
        "learned": [*format_facts(result.facts), *shared],
        "rejected": [f"{rejection.claim}. {rejection.reason}" for rejection in result.rejected],
        "tokens": result.tokens,
    }


def format_facts(facts: Iterable[Fact]) -> list[str]:
    return [f.text + " (adopted)" * f.adopted + " (unconfirmed)" * (not f.confirmed) for f in facts]
