"""The jobs that call the extraction model: extracting facts, and selecting what to delete."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage, SystemMessage

from recall_agent.errors import ErasedError, ModelOutputError
from recall_agent.memory.deletion.selection import (
    CONFIRMATION_INSTRUCTIONS,
    SELECTION_INSTRUCTIONS,
    DeletionCandidate,
    DeletionScope,
    Forget,
)
from recall_agent.memory.extraction.acceptance import ExtractionResult, accept_notes
from recall_agent.memory.extraction.prompt import (
    FIELD_INSTRUCTIONS,
    build_instructions,
    build_prompt_entries,
    format_guide,
)
from recall_agent.memory.extraction.queue import (
    ExtractionBatch,
    TurnContext,
    list_backlog,
    load_batch,
    load_newest_batch,
    load_priority_batch,
    record_failure,
)
from recall_agent.memory.extraction.quotes import Quote
from recall_agent.memory.extraction.schema import Claim, Guide, Notes, SmallModelNotes
from recall_agent.memory.records import Episode, Message
from recall_agent.memory.records.facts import COMMITMENT, EVENT
from recall_agent.models.factory import has_base_class
from recall_agent.models.heuristics import (
    are_heuristics_enabled,
    build_small_model_prompt,
    find_private_quotes,
    review_claim,
)
from recall_agent.models.invocation import invoke_structured
from recall_agent.settings import Settings

if TYPE_CHECKING:
    from recall_agent.client.user_memory import UserMemory


MAX_CONSECUTIVE_FAILURES = 3


async def extract_backlog(
    user: UserMemory, on_progress: Callable[[int, int], None] | None
) -> ExtractionResult:
    backlog = await user._run(list_backlog)
    total, failure_count, last_error = ExtractionResult(), 0, None
    for completed, ids in enumerate(backlog, 1):
        if batch := await user._run(load_batch, ids):
            model = await user.memory.chat_model(for_memory=True)
            try:
                total, failure_count = total + await _extract_batch(user, batch, model), 0
            except ModelOutputError as error:
                total.failed += len(batch.messages)
                failure_count, last_error = failure_count + 1, error
            except ErasedError:
                break
        if on_progress:
            on_progress(completed, len(backlog))
        have_all_failed = completed == len(backlog) and not total.read
        if last_error and (failure_count == MAX_CONSECUTIVE_FAILURES or have_all_failed):
            raise last_error
    return total


async def extract_latest(
    user: UserMemory,
    model: BaseChatModel,
    episode: Episode | None = None,
    *,
    thread: str = "",
    spaces: Sequence[str] = (),
    writable_spaces: Sequence[str] = (),
    force: bool = False,
) -> ExtractionResult:
    """Extract from the newest pending messages, in at most one call.

    The steps of `episode` are shown for a lesson. The messages of `thread` can change the facts
    of `writable_spaces`. `force` ignores RECALL_LEARN_EVERY.
    """
    turn = TurnContext(thread, episode, spaces, writable_spaces)
    if batch := await user._run(load_newest_batch, turn, force=force):
        return await _extract_batch(user, batch, model)
    return ExtractionResult()


async def extract_messages(
    user: UserMemory, messages: Sequence[Message]
) -> AsyncIterator[ExtractionResult]:
    """Yield each batch's result until `messages` are processed. The backlog stays pending."""
    while messages and (batch := await user._run(load_priority_batch, messages)):
        yield await _extract_batch(user, batch, await user.memory.chat_model(for_memory=True))


async def _extract_batch(
    user: UserMemory, batch: ExtractionBatch, model: BaseChatModel
) -> ExtractionResult:
    guide, settings = user.memory.guide, user.memory.settings
    is_small_model = are_heuristics_enabled(model, settings)
    request_notes = _request_small_model_notes if is_small_model else _request_notes
    if is_small_model:
        types = {
            name: text for name, text in guide.types.items() if name not in (EVENT, COMMITMENT)
        }
        guide = replace(guide, types=types)
        batch = replace(batch, known=[fact for fact in batch.known if not fact.item_id])
    try:
        notes, token_count = await request_notes(
            model, settings, guide, build_prompt_entries(batch)
        )
        reviewer = _apply_heuristics if is_small_model else None
        result = await user._run(accept_notes, guide, batch, notes, reviewer)
    except ModelOutputError:
        await user._run(record_failure, batch)
        raise
    finally:
        await user.report_pending_messages()
    return result.model_copy(update={"tokens": token_count})


async def _request_notes(
    model: BaseChatModel, settings: Settings, guide: Guide, entries: Sequence[str]
) -> tuple[Notes, int]:
    prompt = SystemMessage(build_instructions(guide)), HumanMessage("\n".join(entries))
    return await invoke_structured(Notes, model, prompt, settings)


async def _request_small_model_notes(
    model: BaseChatModel, settings: Settings, guide: Guide, entries: Sequence[str]
) -> tuple[Notes, int]:
    # The local model follows only the examples.
    field_text = "" if has_base_class(model, "LocalChatModel") else FIELD_INSTRUCTIONS
    prompt = build_small_model_prompt(format_guide(guide), guide.types, entries, field_text)
    notes, token_count = await invoke_structured(SmallModelNotes, model, prompt, settings)
    return notes.model_copy(update={"private": find_private_quotes(entries)}), token_count


def _apply_heuristics(claim: Claim, quote: Quote) -> Claim:
    question = " ".join(reply.text for reply in quote.message.preceding_replies)
    changes = review_claim(claim.model_dump(), quote.sentences.text, quote.message.text, question)
    return claim.model_copy(update=changes)


async def select_for_deletion(
    model: BaseChatModel,
    settings: Settings,
    requests: Sequence[str],
    candidates: Sequence[DeletionCandidate],
    *,
    is_confirmation: bool = False,
) -> tuple[list[str], DeletionScope, int]:
    """Return the ids that the last of `requests` asks to delete, its scope, and the tokens used."""
    *earlier, last = (" ".join(text.split()) for text in requests)
    lines = [f"Item {number}: {item.line}" for number, item in enumerate(candidates, 1)]
    lines += [f"Earlier message: {text}" for text in earlier]
    lines += [CONFIRMATION_INSTRUCTIONS] * is_confirmation + [f"Last message: {last}"]
    prompt = SystemMessage(SELECTION_INSTRUCTIONS), HumanMessage("\n".join(lines))
    answer, token_count = await invoke_structured(Forget, model, prompt, settings, "deletion")
    ids = [item.id for number, item in enumerate(candidates, 1) if number in answer.items]
    return ids, answer.scope, token_count
