"""The memory tools. Each records what it did in the artifact of its result."""

from typing import Annotated, Any

from langchain_core.tools import BaseTool, ToolException, tool
from langgraph.prebuilt import ToolRuntime
from pydantic import BeforeValidator

from recall_agent.client.read_tools import READ_TOOLS, ReadTool, ToolContext, use_default_if_empty
from recall_agent.client.session import MemorySession
from recall_agent.conversation import prompts
from recall_agent.conversation.conversation import Conversation
from recall_agent.conversation.deletion import Artifact, handle_forget_request
from recall_agent.conversation.persistence import (
    build_extraction_artifact,
    extract_and_share,
    format_facts,
)
from recall_agent.conversation.runtime import open_for_tool
from recall_agent.memory.extraction.schema import Claim
from recall_agent.memory.records import Fact, normalize_name

artifact_tool = tool(response_format="content_and_artifact")
DefaultIfEmpty = BeforeValidator(use_default_if_empty)


def build_read_tool(schema: type[ReadTool]) -> BaseTool:
    """Return `schema` as a tool of the agent, which links the turn to what the model is shown."""

    @tool(schema.get_name(), args_schema=schema, response_format="content_and_artifact")
    async def run_tool(runtime: ToolRuntime[Any, Any], **arguments: Any) -> tuple[str, Artifact]:
        conversation = await open_for_tool(runtime)
        context = ToolContext(
            conversation.user,
            conversation.now(),
            conversation.recall_tokens,
            conversation.spaces,
            conversation.thread,
            skip={str(conversation.request.id)},
        )
        result = await schema(**arguments).run(context)
        if result.items:
            await conversation.record_shown(result.items)
        shown_ids = [item.id for item in result.items if not item.space]
        is_untrusted = any(item.from_outside for item in result.items)
        return result.text, {"shown": shown_ids, "outside": is_untrusted}

    return run_tool


@artifact_tool
async def remember(
    runtime: ToolRuntime[Any, Any],
    quote: str,
    key: str,
    value: str,
    entity: Annotated[str, DefaultIfEmpty] = "user",
    many: Annotated[bool | None, DefaultIfEmpty] = None,
) -> tuple[str, Artifact]:
    """Keep a fact that the user asks you to remember. `quote` is their exact words.

    With `many`, the key's earlier values stay.
    """
    claim = Claim(quote=quote, entity=entity, key=key, value=value, importance=4, many=many)
    return await _store_claim(await open_for_tool(runtime), claim)


@artifact_tool
async def correct(
    runtime: ToolRuntime[Any, Any],
    quote: str,
    key: str,
    wrong_value: str,
    value: str,
    entity: Annotated[str, DefaultIfEmpty] = "user",
    misnamed: Annotated[bool, DefaultIfEmpty] = False,
) -> tuple[str, Artifact]:
    """Replace a remembered fact that the user says is wrong. `quote` is their exact words.

    With `misnamed`, both values are the same person or thing, whose facts take the new name.
    """
    conversation = await open_for_tool(runtime)
    confirmed = await conversation.user.facts(entity=entity)
    unconfirmed = await conversation.user.facts(entity=entity, confirmed=False)
    matches = [
        fact
        for fact in (*confirmed, *unconfirmed)
        # The wrong part of an event or a commitment can be its quantity or its date.
        if fact.normalized_value == normalize_name(wrong_value)
        or (fact.item_id and fact.key == key)
    ]
    if not matches:
        raise ToolException(f"No fact about {entity} has that value.")
    old = max(matches, key=lambda fact: (fact.key == key, not fact.item_id))
    claim = Claim(
        quote=quote, entity=old.entity, key=old.key, value=value, replaces=1, renames=misnamed
    )
    return await _store_claim(conversation, claim, old)


@artifact_tool
async def forget(runtime: ToolRuntime[Any, Any], what: str) -> tuple[str, Artifact]:
    """Delete from memory what the user asks you to forget. `what` describes it."""
    return await handle_forget_request(await open_for_tool(runtime), what)


async def _store_claim(
    conversation: Conversation, claim: Claim, replaced: Fact | None = None
) -> tuple[str, Artifact]:
    if not conversation.is_persisted:
        raise ToolException("Not stored: only the user's own words are remembered.")
    run, request_id = conversation.run_in_session, str(conversation.request.id)
    is_event_or_commitment = bool(replaced and replaced.item_id)
    if conversation.has_seen_untrusted or conversation.writable_spaces or is_event_or_commitment:
        # Untrusted content may have chosen the arguments, and they cannot name a space, a
        # quantity or a due date.
        # So extraction runs on the request now, instead of after the reply.
        if conversation.awaits_model:
            return prompts.CHECKED_LATER, {}
        result = await extract_and_share(conversation, force=True)
        facts = result.facts or await run(MemorySession.find_facts_from, request_id)
    else:
        guide = conversation.memory.guide
        result = await run(MemorySession.accept_claim, guide, request_id, claim, replaced)
        facts = result.facts
    artifact = build_extraction_artifact(result)
    stored = "; ".join(artifact["learned"] or format_facts(facts))
    outcome = f"Stored: {stored}." if stored else "Not stored."
    return " ".join([outcome, *artifact["rejected"]]), artifact


MEMORY_TOOLS: list[BaseTool] = [
    *map(build_read_tool, READ_TOOLS.values()),
    remember,
    correct,
    forget,
]
