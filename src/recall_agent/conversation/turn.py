"""The first and last steps of a turn: retrieval, storage, extraction and the episode."""

import asyncio
import json
import logging
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from time import perf_counter

from langchain_core.messages import AnyMessage

from recall_agent.client.session import MemorySession, run_in_session
from recall_agent.conversation.conversation import Conversation
from recall_agent.conversation.deletion import (
    purge_deleted_turn,
    resolve_confirmation,
    run_deferred_forget_calls,
    sync_thread,
)
from recall_agent.conversation.failures import FailureLog, Stage
from recall_agent.conversation.persistence import (
    build_episode,
    build_extraction_artifact,
    extract_and_share,
    record_turn,
    restore_bookmark,
    store_pending_turns,
)
from recall_agent.conversation.privacy import strip_private_text
from recall_agent.conversation.prompt_builder import format_tagged_section
from recall_agent.conversation.runtime import NO_USER_ERROR
from recall_agent.conversation.state import Update
from recall_agent.conversation.trust import label_repeated_content
from recall_agent.errors import InputError, NotFoundError
from recall_agent.memory.extraction.acceptance import ExtractionResult
from recall_agent.memory.records import Episode, Fact, derive_episode_id, replace_surrogates
from recall_agent.memory.redaction import secrets_in
from recall_agent.threads.metadata import (
    Messages,
    StoredMetadata,
    ThreadMetadata,
    TurnMetadata,
    get_message_time,
    get_untrusted_source,
    list_memory_artifacts,
    list_untrusted_sources,
    update_message_metadata,
    upgrade_pending_requests,
)

MAX_RECENT_MESSAGES = 4

turn_logger = logging.getLogger("recall_agent.turns")


async def begin_turn(opened: Conversation) -> Update:
    """Apply earlier deletions to the thread, store the request, and retrieve its context.

    Args:
        opened: The result of `open_conversation`.

    Returns:
        The state update. A failure of memory is listed in its `memory_errors`.

    Raises:
        InputError: The run names no user, or has no message from the user.
    """
    return (await accept_turn(opened, is_open=False)).build_update_since(opened)


async def open_turn(opened: Conversation) -> Conversation:
    """Do the part of `begin_turn` that stores and embeds nothing, before any filter has run."""
    conversation = await opened.memory.run_in_executor(_initialize_turn, opened)
    # A failure is reported by `accept_turn`, which repeats this.
    with opened.create_failure_log(is_empty=True).capture(Stage.RETRIEVAL):
        conversation, _ = await conversation.run_in_session(sync_thread, conversation)
    return conversation


async def accept_turn(opened: Conversation, *, is_open: bool = True) -> Conversation:
    """Store the new requests, and retrieve the context. `is_open` means that `open_turn` ran."""
    failures = opened.create_failure_log(is_empty=True)
    conversation = await opened.memory.run_in_executor(_accept_requests, opened, is_open)
    with failures.capture(Stage.RETRIEVAL):
        conversation, thread_facts = await conversation.run_in_session(sync_thread, conversation)
        if not conversation.incognito:
            with failures.capture(Stage.STORAGE):
                conversation = await _store_request(conversation)
            with failures.capture(Stage.DELETION):
                conversation = await resolve_confirmation(conversation)
            conversation = await _retrieve_context(conversation, thread_facts)
    return conversation.with_updates(
        **failures.build_update(),
        started_at=conversation.now().isoformat(),
        saw_tool_output=conversation.has_seen_untrusted,
    )


async def run_deferred_deletions(conversation: Conversation) -> Conversation:
    """Run the `forget` calls of a resumed run, which needed the model that it had yet to pick."""
    if not conversation.uses_host_model or conversation.incognito:
        return conversation
    failures = conversation.create_failure_log()
    with failures.capture(Stage.DELETION):
        return await run_deferred_forget_calls(conversation)
    return conversation.with_updates(**failures.build_update())


async def store_and_learn(opened: Conversation) -> Update:
    """Store the reply, and extract facts from the pending messages.

    Args:
        opened: The result of `open_conversation`.

    Returns:
        The state update, with `learned`, `rejected` and any `memory_errors`.
    """
    conversation, artifacts = opened, list_memory_artifacts(opened.turn)
    failures, lesson = opened.create_failure_log(), ""
    if opened.is_persisted:
        with failures.capture(Stage.STORAGE):
            conversation, episode = await opened.run_in_session(_store_reply, opened)
            if not opened.options.learn_in_background:
                with failures.capture(Stage.EXTRACTION):
                    result = await _extract_from_turn(conversation, episode)
                    artifacts.append(build_extraction_artifact(result))
                    lesson = result.lesson if episode.steps else ""

    def collect_values(key: str) -> list[str]:
        return [value for artifact in artifacts for value in artifact.get(key, [])]

    return {
        **conversation.build_update_since(opened),
        **failures.build_update(),
        "learned": list(
            dict.fromkeys([*opened.state.get("learned", []), *collect_values("learned")])
        ),
        "rejected": collect_values("rejected"),
        "tokens": opened.add_token_usage("learning", sum(a.get("tokens", 0) for a in artifacts)),
        "lesson": lesson,
    }


async def end_turn(opened: Conversation) -> Update:
    """Store the episode and the thread summary, and purge a request that was deleted.

    Args:
        opened: The result of `open_conversation`.

    Returns:
        The state update.
    """
    conversation, failures = opened, opened.create_failure_log()
    if opened.turn_metadata.is_private:
        # Steps that were planned in a private turn must not reach the next thread summary.
        conversation = opened.with_updates(plan=opened.turn_metadata.plan)
    elif opened.turn_metadata.plan != (plan := opened.state.get("plan", [])):
        conversation = opened.with_updates([update_message_metadata(opened.request, plan=plan)])
    if not opened.incognito and (Stage.STORAGE not in failures.stages or opened.has_deleted):
        with failures.capture(Stage.EPISODE):
            conversation = await opened.run_in_session(_finalize_turn, conversation)
        if opened.is_persisted and opened.options.learn_in_background:
            opened.memory.start_background_task(_extract_in_background(opened))
    if opened.memory.server_thread_purger:
        await opened.memory.server_thread_purger(opened.user, opened.thread)
    opened.run.rollbacks.discard(opened.run.id)
    _log_turn(opened, failures)
    return {
        **conversation.build_update_since(opened),
        **failures.build_update(),
        "saw_tool_output": opened.has_seen_untrusted,
        # If storing failed, the next turn needs them to label this one.
        **({} if Stage.STORAGE in failures.stages else {"untrusted_items": []}),
    }


def _initialize_turn(conversation: Conversation) -> Conversation:
    """Write the thread's metadata on each new request, and reset the per-turn state."""
    if not conversation.run.has_user_id:
        raise InputError(NO_USER_ERROR)
    previous, state = conversation.thread_metadata, conversation.state
    new_turns = [conversation.turn, *takewhile(_is_new_turn, reversed(conversation.turns[:-1]))]
    interrupted = _annotate_interrupted_request(conversation, len(new_turns))
    sources = [*previous.untrusted_sources, *list_untrusted_sources(conversation.messages)]
    sources += TurnMetadata(interrupted).untrusted_sources if interrupted else []
    metadata = previous._replace(
        user_id=conversation.user.id,
        thread_id=conversation.thread,
        timezone=str(conversation.now().tzinfo),
        is_incognito=conversation.incognito,
        untrusted_sources=list(dict.fromkeys(sources)),
        plan=[] if all(step["done"] for step in previous.plan) else previous.plan,
    )
    # If another agent has answered first, the request is not new, and keeps its time.
    time = (
        conversation.steps_taken and get_message_time(conversation.request)
    ) or conversation.now()
    messages = [_annotate_request(turn[0], time.isoformat(), metadata) for turn in new_turns]
    for request, request_time in upgrade_pending_requests(conversation.turns[:-1], state):
        annotated = _annotate_request(request, request_time, metadata)
        messages.append(_mark_pending(conversation, annotated))
    if interrupted:
        messages.append(interrupted)
    initialized = conversation.with_updates(
        messages,
        user_id=conversation.user.id,
        thread_id=conversation.thread,
        incognito=metadata.is_incognito,
        plan=metadata.plan,
        summary=conversation.summary[0],
        memory_status="off" if metadata.is_incognito else "unavailable",
        **{"unstored": {}} if state.get("unstored") else {},
        **{"profile": "", "recalled": "", "lesson": "", "recall_ms": 0.0, "knows_user": False},
        **{"shown_ids": [], "learned": [], "rejected": [], "tokens": {}},
        **{"untrusted_items": [], "memory_errors": [], "failed_stages": []},
    )
    return replace(initialized, user=initialized.user.with_start_time(time))


def _is_new_turn(turn: Messages) -> bool:
    return all(message.type == "human" for message in turn) and not get_message_time(turn[0])


def list_new_requests(conversation: Conversation) -> list[AnyMessage]:
    """Return the requests of this run, to which `_initialize_turn` gave one time."""
    time = get_message_time(conversation.request)
    requests = (turn[0] for turn in reversed(conversation.turns))
    return [*takewhile(lambda request: get_message_time(request) == time, requests)][::-1]


def _accept_requests(conversation: Conversation, is_open: bool) -> Conversation:
    # A filter may have replaced the request with a new message.
    if not (is_open and get_message_time(conversation.request)):
        conversation = _initialize_turn(conversation)
    requests = list_new_requests(conversation)
    return conversation.with_updates([_mark_pending(conversation, m) for m in requests])


def _annotate_request(request: AnyMessage, time: str, metadata: ThreadMetadata) -> AnyMessage:
    encodable = request.model_copy(update={"content": replace_surrogates(request.content)})
    return update_message_metadata(encodable, **metadata.encode() | StoredMetadata(at=time))


def _mark_pending(conversation: Conversation, request: AnyMessage) -> AnyMessage:
    text, is_delegated = request.text, conversation.run.is_delegated
    fields = StoredMetadata(
        filtered=False,
        unstored=not (conversation.incognito or is_delegated or get_untrusted_source(request)),
        private=TurnMetadata(request).is_private or strip_private_text(text) != text,
        has_secret=bool(secrets_in(text)),
    )
    if is_delegated:
        fields["source"] = "another agent"
    return update_message_metadata(request, **fields)


def _annotate_interrupted_request(
    conversation: Conversation, new_turn_count: int
) -> AnyMessage | None:
    """If the previous turn never ended, label it while the state still has what it was shown."""
    earlier = conversation.turns[:-new_turn_count]
    if not (earlier and len(turn := earlier[-1]) > 1 and TurnMetadata(turn[0]).is_pending):
        return None
    return label_repeated_content(replace(conversation, messages=turn)).request


async def _store_request(conversation: Conversation) -> Conversation:
    """Store the new requests, and register their removal in case the run is rolled back."""
    user, thread, run = conversation.user, conversation.thread, conversation.run
    task = asyncio.ensure_future(conversation.run_in_session(store_pending_turns, conversation))
    ids = [str(request.id) for request in list_new_requests(conversation)]

    async def hide_requests() -> None:
        await asyncio.wait([task])
        await run_in_session(user, thread, MemorySession.hide_messages, ids)

    if run.id:
        run.rollbacks.register(run.id, hide_requests)
    return await asyncio.shield(task)


async def _retrieve_context(conversation: Conversation, thread_facts: list[Fact]) -> Conversation:
    turns = conversation.turns[conversation.summary[1] :]
    # A filter may have blocked an earlier request that got no reply.
    new_ids = {request.id for request in list_new_requests(conversation)}
    accepted = (
        turn
        for turn in turns[:-1]
        if (len(turn) > 1 or turn[0].id in new_ids) and not TurnMetadata(turn[0]).is_filtered
    )
    earlier = [m for turn in accepted for m in turn if m.type in ("human", "ai") and m.content]
    start = perf_counter()
    result = await conversation.user.recall(
        conversation.request.text,
        max_tokens=conversation.recall_tokens,
        profile_tokens=conversation.settings.profile_tokens,
        instruction_tokens=conversation.instruction_tokens,
        at=conversation.now(),
        thread=conversation.thread,
        recent=[message.text for message in earlier[-MAX_RECENT_MESSAGES:] if message.text],
        spaces=conversation.spaces,
        skip={str(message.id) for turn in turns for message in turn},
    )
    items = [*result.profile_items, *result.items]
    if items or conversation.is_persisted:
        await conversation.record_shown(items, result.near_misses)
    untrusted_items = [item.text for item in items if item.from_outside]
    untrusted_items += [fact.text for fact in thread_facts if fact.is_untrusted]
    thread_section = format_tagged_section(
        "this_chat", "\n".join(f"- {f.text}" for f in thread_facts)
    )
    return conversation.with_updates(
        untrusted_items=untrusted_items,
        profile="\n\n".join(filter(None, [result.profile, thread_section])),
        recalled=result.text,
        recall_ms=round((perf_counter() - start) * 1000, 1),
        shown_ids=[item.id for item in items if not item.space],
        knows_user=result.knows_user,
        memory_status="recalled" if result.items else "nothing found",
    )


def _store_reply(
    session: MemorySession, conversation: Conversation
) -> tuple[Conversation, Episode]:
    if conversation.run.branched_at:
        # A run that regenerates a reply skips `begin_turn`.
        conversation, _ = sync_thread(session, conversation)
    conversation = store_pending_turns(session, conversation)
    return conversation, build_episode(conversation, conversation.turn)


async def _extract_from_turn(conversation: Conversation, episode: Episode) -> ExtractionResult:
    """Extract facts, and store any feedback that the request gives on the previous turn."""
    has_episode = not (conversation.has_deleted or conversation.turn_metadata.is_private)
    result = await extract_and_share(conversation, episode if has_episode else None)
    if has_episode and result.previous_task_worked is not None and len(conversation.turns) > 1:
        previous_id = derive_episode_id(conversation.thread, str(conversation.turns[-2][0].id))
        lesson = "" if episode.steps else result.lesson
        with suppress(NotFoundError):  # The previous episode was deleted.
            await conversation.user.feedback(
                previous_id, success=result.previous_task_worked, text=episode.task, lesson=lesson
            )
    return result


async def _extract_in_background(conversation: Conversation) -> None:
    with conversation.create_failure_log().capture(Stage.EXTRACTION):
        run_in_executor = conversation.memory.run_in_executor
        episode = await run_in_executor(build_episode, conversation, conversation.turn)
        # A deletion during the turn has deleted its output, which the steps would bring back.
        if await conversation.run_in_session(MemorySession.is_episode_deleted, episode):
            episode = episode.model_copy(update={"steps": [], "outcome": ""})
        result = await _extract_from_turn(conversation, episode)
        if episode.steps and result.lesson:
            with suppress(NotFoundError):
                await conversation.user.feedback(episode.id, lesson=result.lesson)


def _finalize_turn(session: MemorySession, conversation: Conversation) -> Conversation:
    if conversation.is_persisted:
        is_recorded = conversation.turn_metadata.is_private or record_turn(session, conversation)
        request = update_message_metadata(conversation.request, unstored=False)
        conversation = conversation.with_updates([request])
        if not is_recorded:
            # The request is not in memory: it asked for a deletion, was private or had no text.
            conversation, _ = sync_thread(session, conversation)
            restore_bookmark(session, conversation)
            conversation = purge_deleted_turn(session, conversation)
    return conversation


def _log_turn(conversation: Conversation, failures: FailureLog) -> None:
    state = conversation.state
    metrics = {name: state.get(name) for name in ("memory_status", "recall_ms", "tokens")}
    counts = {name: len(state.get(name, [])) for name in ("shown_ids", "learned", "rejected")}
    entry = {"run": conversation.run.id, **metrics, **counts, "failed": failures.stages}
    turn_logger.info("%s", json.dumps(entry))
