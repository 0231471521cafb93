"""Deletes on the user's request, and applies earlier deletions to the live thread."""

from typing import Any

from langchain_core.messages import AIMessage

from recall_agent.client.jobs import select_for_deletion
from recall_agent.client.session import MemorySession
from recall_agent.conversation import prompts
from recall_agent.conversation.conversation import Conversation
from recall_agent.conversation.failures import Stage
from recall_agent.conversation.persistence import (
    build_extraction_artifact,
    extract_and_share,
    format_facts,
    store_pending_turns,
)
from recall_agent.conversation.privacy import build_redactor
from recall_agent.errors import AccessError
from recall_agent.memory.deletion.execution import DeletionResult
from recall_agent.memory.deletion.selection import DeletionSelection
from recall_agent.memory.extraction.acceptance import ExtractionResult
from recall_agent.memory.extraction.quotes import mask_pasted_text
from recall_agent.memory.records import Fact, Passage
from recall_agent.models.heuristics import are_heuristics_enabled
from recall_agent.text.formatting import format_counts
from recall_agent.text.token_count import truncate_middle
from recall_agent.threads.metadata import (
    MessageMetadata,
    get_untrusted_source,
    list_memory_artifacts,
    update_message_metadata,
)
from recall_agent.threads.purge import erase_message, is_state_purged, purge_thread_state

MAX_SHOWN_REQUESTS = 3
MAX_REQUEST_TOKENS = 300
MAX_PREVIEW_ITEMS = 20

Artifact = dict[str, Any]


async def handle_forget_request(conversation: Conversation, hint: str) -> tuple[str, Artifact]:
    """Delete what the request names, or ask for confirmation. `hint` only widens the search."""
    if not conversation.is_persisted:
        raise AccessError("Only the user's own message can have something forgotten.")
    if conversation.awaits_model:
        return prompts.NOT_DELETED_YET, {"deferred": hint}
    run, settings = conversation.run_in_session, conversation.settings
    request_ids, texts = await conversation.memory.run_in_executor(
        _list_last_requests, conversation
    )
    candidates = await run(MemorySession.find_deletion_candidates, texts, hint, request_ids)
    request_passage_id = candidates[-1].id
    model = await conversation.load_memory_model()
    ids, scope, token_count = await select_for_deletion(model, settings, texts, candidates)
    always_confirms = are_heuristics_enabled(model, settings)
    if scope == "items" and (not ids or (always_confirms and ids == [request_passage_id])):
        return conversation.turn_metadata.confirmation or prompts.NOT_ASKED, {"tokens": token_count}

    ids = [id for id in ids if id != request_passage_id]
    selection = DeletionSelection(ids=ids, scope=scope, requests=[str(conversation.request.id)])
    preview = await run(MemorySession.delete_selection, selection, dry_run=True)
    if (ids or scope != "items") and (preview.broad or always_confirms):
        items = (await run(MemorySession.describe_selection, selection))[:MAX_PREVIEW_ITEMS]
        await conversation.record_links([item.record_id for item in items if item.id])
        lines = "\n".join(f"- {item.line}" for item in items)
        text = prompts.PREVIEW.format(counts=format_counts(preview.counts), items=lines)
        return text, {"pending": selection.model_dump(), "tokens": token_count}

    text, result, artifact = await _delete_selection(conversation, selection)
    passages = (record for record in result.records if isinstance(record, Passage))
    return text, artifact | {
        "forgot": True,
        "messages": sorted({p.message_id for p in passages if p.thread == conversation.thread}),
        "profile": await conversation.load_profile(),
        "tokens": token_count + artifact["tokens"],
    }


async def run_deferred_forget_calls(conversation: Conversation) -> Conversation:
    """Replace the result of each `forget` call that was deferred for lack of a model."""
    for message in conversation.turn:
        for hint in [a["deferred"] for a in list_memory_artifacts([message]) if "deferred" in a]:
            content, artifact = await handle_forget_request(conversation, hint)
            result = message.model_copy(update={"content": content, "artifact": artifact})
            conversation = conversation.with_updates([result])
    return conversation


async def resolve_confirmation(conversation: Conversation) -> Conversation:
    """If the previous turn asked to confirm a deletion, act on the user's answer."""
    artifacts = list_memory_artifacts(conversation.turns[-2]) if len(conversation.turns) > 1 else []
    pending = [DeletionSelection(**a["pending"]) for a in artifacts if "pending" in a]
    if not pending or not conversation.is_persisted or conversation.turn_metadata.confirmation:
        return conversation
    request = conversation.request
    selection = DeletionSelection(
        ids=list(dict.fromkeys(id for selection in pending for id in selection.ids)),
        scope=pending[-1].scope,
        requests=[*pending[-1].requests, str(request.id)],
    )
    _, texts = await conversation.memory.run_in_executor(_list_last_requests, conversation)
    model = await conversation.load_memory_model()
    candidates = await conversation.run_in_session(MemorySession.describe_selection, selection)
    confirmed_ids, _, token_count = await select_for_deletion(
        model, conversation.settings, texts, candidates, is_confirmation=True
    )
    if not confirmed_ids:
        declined = update_message_metadata(request, consent=prompts.DECLINED)
        return conversation.with_updates([declined], tokens={"forgetting": token_count})
    selection = selection.model_copy(update={"ids": confirmed_ids})
    text, _, artifact = await _delete_selection(conversation, selection)
    conversation, _ = await conversation.run_in_session(sync_thread, conversation)
    return conversation.with_updates(
        [update_message_metadata(conversation.request, consent=f"{prompts.AGREED} {text}")],
        learned=artifact["learned"],
        tokens={"forgetting": token_count + artifact["tokens"]},
    )


async def _delete_selection(
    conversation: Conversation, selection: DeletionSelection
) -> tuple[str, DeletionResult, Artifact]:
    """Extract the request's other facts, and then delete `selection` and the request itself."""
    failures, extracted = conversation.create_failure_log(is_empty=True), ExtractionResult()
    with failures.capture(Stage.EXTRACTION_BEFORE_DELETION):
        await conversation.run_in_session(store_pending_turns, conversation)
        extracted = await extract_and_share(conversation, force=True)
    result = await conversation.run_in_session(MemorySession.delete_selection, selection)
    has_items = selection.ids or selection.scope != "items"
    template = prompts.FORGOTTEN if has_items else prompts.ONLY_THE_REQUEST
    text = (prompts.NOT_ALL_FORGOTTEN if result.remaining else template).format(
        counts=format_counts(result.counts),
        remaining=format_counts({"record": len(result.remaining)}),
    )
    deleted_ids = {record.id for record in result.records}
    artifact = build_extraction_artifact(extracted) | {
        "learned": format_facts(fact for fact in extracted.facts if fact.id not in deleted_ids),
        "rejected": [],  # A rejected claim may repeat what was just deleted.
    }
    return " ".join([text, *failures.messages]), result, artifact


def _list_last_requests(conversation: Conversation) -> tuple[list[str], list[str]]:
    """Return the ids of the user's last requests, and their text without pastes and secrets."""
    requests = [turn[0] for turn in conversation.turns[-MAX_SHOWN_REQUESTS:]]
    requests = [m for m in requests if m.type == "human" and not get_untrusted_source(m)]
    requests = [m for m in requests if not MessageMetadata(m).is_filtered]
    redact_text = build_redactor(conversation)
    texts = (" ".join(mask_pasted_text(redact_text(m.text)).split()) for m in requests)
    return [str(m.id) for m in requests], [truncate_middle(t, MAX_REQUEST_TOKENS) for t in texts]


def sync_thread(
    session: MemorySession, conversation: Conversation
) -> tuple[Conversation, list[Fact]]:
    """Return the conversation purged of deleted text, and the facts limited to its thread.

    The current turn keeps its text, or the model would have nothing to answer. Hidden messages
    that the conversation holds become visible again.
    """
    messages, metadata = conversation.messages, conversation.thread_metadata
    version = session.load_deletion_version()
    tombstones, thread_facts = session.load_thread_records(
        messages,
        restore_hidden=conversation.is_persisted,
        has_branched=bool(conversation.run.branched_at),
    )
    # A client can send a deleted message again, which then has no metadata.
    unseen_ids = {m.id for m in messages if not MessageMetadata(m).stored} if tombstones else ()
    is_resent = any(tombstone.message_id in unseen_ids for tombstone in tombstones)
    if version == metadata.deletion_version and not is_resent:
        return conversation, thread_facts
    deletions = session.find_thread_deletions(messages, tombstones)
    state = {**conversation.state, "messages": messages}
    if deletions.watermark and not is_state_purged(state, deletions):
        update = purge_thread_state(state, deletions, is_running=True)
        conversation = conversation.with_updates(**update)
    is_purged = conversation.thread_metadata.watermark == deletions.watermark
    request = update_message_metadata(conversation.request, checked=version if is_purged else "")
    return conversation.with_updates([request], tombstones_seen=len(tombstones)), thread_facts


def purge_deleted_turn(session: MemorySession, conversation: Conversation) -> Conversation:
    """If the request was deleted, purge its turn. The unread last reply stays, masked."""
    is_private = conversation.turn_metadata.is_private
    if is_private or not session.is_message_deleted(str(conversation.request.id)):
        return conversation
    *rest, last = conversation.turn
    if isinstance(last, AIMessage):
        last = last.model_copy(update={"content": str(last.text), "additional_kwargs": {}})
    else:
        last = erase_message(last)
    messages = [*map(erase_message, rest), last]
    return conversation.with_updates(messages, profile="", recalled="", rejected=[])
