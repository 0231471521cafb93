"""`MemoryMiddleware`: the same turn as the graph's nodes, for `create_agent`."""

import asyncio
import operator
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any, NotRequired

from langchain.agents import get_pending_tool_calls
from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
)
from langchain.agents.middleware.types import ExtendedModelResponse, OmitFromInput, PrivateStateAttr
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.channels import UntrackedValue
from langgraph.config import get_config
from langgraph.runtime import Runtime
from langgraph.types import Command

from recall_agent.client.memory import Memory
from recall_agent.client.sync import run_sync
from recall_agent.conversation import MEMORY_TOOLS, Conversation, Update, read_tool_result
from recall_agent.conversation.executed_calls import ArgumentRecorder, annotate_result
from recall_agent.conversation.model_call import (
    annotate_reply,
    mark_gave_up,
    prepare_prompt,
    report_incomplete_reply,
)
from recall_agent.conversation.model_failures import observe_model_calls
from recall_agent.conversation.nested_state import (
    IDLE_FIELDS,
    STATE_KEY,
    adapt_tool,
    bind_runtime,
    create_binding,
    finish_turn,
    nest_update,
    restore_turn,
)
from recall_agent.conversation.persistence import record_steps
from recall_agent.conversation.runtime import HOST_MODEL_KEY, open_bound_conversation
from recall_agent.conversation.tool_results import ToolResult
from recall_agent.conversation.turn import (
    accept_turn,
    list_new_requests,
    open_turn,
    run_deferred_deletions,
)
from recall_agent.errors import InputError
from recall_agent.models.factory import get_prompt_budget
from recall_agent.models.invocation import validate_reply
from recall_agent.models.tracing import trace_model_call
from recall_agent.threads.metadata import (
    MEMORY_TOOL_NAMES,
    get_message_time,
    get_untrusted_source,
    list_call_ids,
    split_turns,
    update_message_metadata,
)


class ModelHandle:
    """Holds the model of a run's last call. Streams and traces serialize this, not the model.

    It is mutable, since a model call that raises cannot update the state.
    """

    __slots__ = ("model",)

    def __init__(self) -> None:
        self.model: BaseChatModel | None = None


class MiddlewareState(AgentState[Any]):
    # Under one key, so that nothing collides with the agent's own state.
    memory: NotRequired[Annotated[Update, OmitFromInput, operator.or_]]
    # It is never checkpointed, so no other run sees it.
    memory_host_model: NotRequired[Annotated[ModelHandle, PrivateStateAttr, UntrackedValue]]


class MemoryMiddleware(AgentMiddleware[MiddlewareState, Any]):
    """Retrieves at the agent's first model call, and extracts after its last.

    List it after middleware that selects the model or replaces the system prompt, and before
    guardrails.

    Args:
        memory: None selects the project's shared memory.
        tools: Whether to give the agent the memory tools and `read_tool_result`.
        **defaults: Fields of `RunOptions`, such as `user_id`. A run's context overrides them.

    Raises:
        TypeError: A name in `defaults` is not a field of `RunOptions`.
    """

    state_schema = MiddlewareState

    def __init__(
        self, memory: Memory | None = None, *, tools: bool = True, **defaults: Any
    ) -> None:
        self._binding = create_binding(memory, defaults, is_middleware=True)
        own_tools = [*MEMORY_TOOLS, read_tool_result] if tools else []
        self.tools = [adapt_tool(tool, self._binding) for tool in own_tools]

    @property
    def name(self) -> str:
        """Differs from the class name, since deepagents would replace its `MemoryMiddleware`."""
        return f"Recall{type(self).__name__}"

    async def abefore_agent(self, state: MiddlewareState, runtime: Runtime[Any]) -> Update:
        conversation = await self._open_turn(state, runtime)
        return nest_update(conversation, state) | {HOST_MODEL_KEY: ModelHandle()}

    async def aafter_agent(self, state: MiddlewareState, runtime: Runtime[Any]) -> Update:
        fields = state.get("memory", {})
        if not (fields.get("request_id") or fields.get("request")):
            # An earlier middleware ended the run in its `before_agent`.
            return _reject_turn(await self._open_turn(state, runtime), state)
        conversation = await open_bound_conversation(self._binding, restore_turn(state), runtime)
        if not (_has_begun(conversation) or conversation.host_model):
            return _reject_turn(conversation, state)
        conversation = _label_notice(conversation)
        async with self._handle_rollbacks():
            if not _has_begun(conversation):
                # Every model call raised, and an outer middleware gave up.
                conversation = await accept_turn(conversation)
            return nest_update(await finish_turn(conversation), state)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ExtendedModelResponse[Any]:
        async with self._handle_rollbacks():
            call = await self._prepare_call(request)
            with call.observe() as build_response:
                return build_response(await handler(call.request))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        call = self._prepare_tool_call(request)
        async with self._handle_rollbacks():
            return call.build_result(await handler(call.request))

    def before_agent(self, state: MiddlewareState, runtime: Runtime[Any]) -> Update:
        return run_sync(self.abefore_agent(state, runtime))

    def after_agent(self, state: MiddlewareState, runtime: Runtime[Any]) -> Update:
        return run_sync(self.aafter_agent(state, runtime))

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ExtendedModelResponse[Any]:
        call = run_sync(self._prepare_call(request))
        with call.observe() as build_response:
            return build_response(handler(call.request))

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]
    ) -> ToolResult:
        call = self._prepare_tool_call(request)
        return call.build_result(handler(call.request))

    async def _open_turn(self, state: Mapping[str, Any], runtime: Runtime[Any]) -> Conversation:
        """Check the user and purge deleted text. Nothing is stored until the filters have run."""
        fields, turns = {**state.get(STATE_KEY, {}), **IDLE_FIELDS}, split_turns(state["messages"])
        has_request = bool(turns) and turns[-1][0].type == "human"
        if not has_request:
            empty_request = HumanMessage("", id=str(uuid.uuid4()))
            fields |= {"request": empty_request, "request_index": len(state["messages"])}
        restored = restore_turn({**state, STATE_KEY: fields})
        conversation = await open_turn(
            await open_bound_conversation(self._binding, restored, runtime)
        )
        request = conversation.request
        untimed_ids = {turn[0].id for turn in turns if not get_message_time(turn[0])}
        return conversation.with_updates(
            request_id=request.id,
            request=None if has_request else request,
            new_request_ids=[m.id for m in list_new_requests(conversation) if m.id in untimed_ids],
        )

    async def _prepare_call(self, request: ModelRequest[Any]) -> _ModelCall:
        """Begin the turn if this is its first call, and add memory to the prompt."""
        _validate_tool_names(request.tools)
        state: dict[str, Any] = {HOST_MODEL_KEY: ModelHandle(), **request.state}
        state[HOST_MODEL_KEY].model = request.model
        opened = await open_bound_conversation(self._binding, restore_turn(state), request.runtime)
        conversation = opened if _has_begun(opened) else await accept_turn(opened)
        conversation = await run_deferred_deletions(conversation)
        conversation = await opened.memory.run_in_executor(record_steps, conversation)
        conversation = conversation.with_updates(
            request=conversation.request,
            has_begun=True,
            prompt_budget=get_prompt_budget(request.model, conversation.settings),
        )
        # Outer middleware may have changed the messages for this call alone.
        held = {message.id: message for message in state["messages"]}
        current = {message.id: message for message in conversation.messages}
        messages = [
            _merge_changes(message, held[message.id], current[message.id])
            if message.id in held
            else message
            for message in request.messages
        ]
        restored = restore_turn({"messages": messages, STATE_KEY: conversation.state})
        system, *messages = await prepare_prompt(
            replace(conversation, messages=restored["messages"]),
            request.model,
            request.system_message.content if request.system_message else "",
            request.tools,
        )
        assert isinstance(system, SystemMessage)
        overridden = request.override(system_message=system, messages=messages)
        return _ModelCall(overridden, conversation, state[HOST_MODEL_KEY])

    def _prepare_tool_call(self, request: ToolCallRequest) -> _ToolCall:
        """Make `user_memory(runtime)` work in the agent's own tools too."""
        recorder = ArgumentRecorder()
        tool = request.tool and recorder.attach(request.tool)
        runtime = bind_runtime(request.runtime, self._binding)
        if request.tool_call["name"] not in MEMORY_TOOL_NAMES:
            # A tool may pass the state to a subagent, whose checkpointer cannot save a model.
            runtime.state.pop(HOST_MODEL_KEY, None)
        return _ToolCall(replace(request, tool=tool, runtime=runtime), recorder)

    @asynccontextmanager
    async def _handle_rollbacks(self) -> AsyncIterator[None]:
        """Middleware cannot add a callback to its agent, so each hook catches the cancellation."""
        try:
            yield
        except asyncio.CancelledError as error:
            await self._binding.rollbacks.handle_error(
                str(get_config()["metadata"].get("run_id")), error
            )
            raise


@dataclass(frozen=True)
class _ModelCall:
    request: ModelRequest[Any]
    conversation: Conversation
    handle: ModelHandle

    @contextmanager
    def observe(self) -> Iterator[Callable[[ModelResponse[Any]], ExtendedModelResponse[Any]]]:
        """Trace the call inside the block. Yields the function that annotates its response."""
        with (
            trace_model_call("reply", self.request.model) as record_usage,
            observe_model_calls() as observer,
        ):

            def build_response(response: ModelResponse[Any]) -> ExtendedModelResponse[Any]:
                for message in response.result:
                    record_usage(message)
                return self._annotate_response(response, has_failed=observer.has_failed)

            yield build_response

    def _annotate_response(
        self, response: ModelResponse[Any], *, has_failed: bool
    ) -> ExtendedModelResponse[Any]:
        conversation, result = self.conversation, [*response.result]
        is_structured = response.structured_response is not None
        for index, message in enumerate(result):
            if not isinstance(message, AIMessage):
                continue
            problem = report_incomplete_reply(conversation, validate_reply(message))
            has_answer = is_structured or not list_call_ids(message)
            conversation = conversation.with_updates(**problem, has_answer=has_answer)
            message = annotate_reply(message, conversation, self.request.tools)
            if is_structured and isinstance(last := result[-1], ToolMessage):
                message = update_message_metadata(
                    message, answer_call=last.tool_call_id, trusted=[last.name or ""]
                )
            result[index] = mark_gave_up(message) if has_failed else message
        update = nest_update(conversation, self.request.state) | {HOST_MODEL_KEY: self.handle}
        return ExtendedModelResponse(replace(response, result=result), Command(update=update))


@dataclass(frozen=True)
class _ToolCall:
    request: ToolCallRequest
    recorder: ArgumentRecorder

    def build_result(self, result: ToolResult) -> ToolResult:
        call, state = self.request.tool_call, self.request.state
        if isinstance(result, Command) and isinstance(result.update, dict):
            # A subagent returns its whole state, which must not replace this turn's fields.
            update = {key: value for key, value in result.update.items() if key != STATE_KEY}
            result = replace(result, update=update)
        replies = (m for m in reversed(state["messages"]) if isinstance(m, AIMessage))
        calls = (c for message in replies for c in message.tool_calls)
        requested = next((c for c in calls if c["id"] == call["id"]), call)
        if self.recorder.arguments is not None:
            return annotate_result(result, requested, call | {"args": self.recorder.arguments})
        reviewed = (c for c in get_pending_tool_calls(state) if c["id"] == call["id"])
        return annotate_result(result, requested, next(reviewed, call))


def _has_begun(conversation: Conversation) -> bool:
    """A turn that release 0.3 began, and that waits for an approval, lacks the field."""
    return bool(conversation.state.get("has_begun", conversation.state.get("request")))


def _reject_turn(conversation: Conversation, state: Mapping[str, Any]) -> Update:
    """Mark the requests of a run that ended before any model call, so that no turn reads them."""
    ids = conversation.state.get("new_request_ids", [])
    requests = [
        update_message_metadata(m, filtered=True) for m in conversation.messages if m.id in ids
    ]
    rejected = conversation.with_updates(requests, **IDLE_FIELDS, memory_status="off")
    return nest_update(rejected, state)


def _merge_changes(outer: Any, held: Any, current: Any) -> Any:
    """Return `current`, memory's version of `held`, or `outer`'s content with its metadata."""
    if outer is held or current.content != held.content:
        return current
    return outer.model_copy(update={"response_metadata": current.response_metadata})


def _label_notice(conversation: Conversation) -> Conversation:
    """If other middleware wrote the last message before any final answer, the task failed."""
    last = conversation.turn[-1]
    is_foreign = last.type == "ai" and not (get_message_time(last) or get_untrusted_source(last))
    if is_foreign and not conversation.state.get("has_answer"):
        return conversation.with_updates([mark_gave_up(last)])
    return conversation


def _validate_tool_names(tools: Iterable[Any]) -> None:
    """Reject another tool with a memory tool's name, whose results would be trusted as memory."""
    for tool in tools:
        if isinstance(tool, BaseTool) and tool.name in MEMORY_TOOL_NAMES:
            module = getattr(getattr(tool, "coroutine", None), "__module__", "")
            if not module.startswith("recall_agent."):
                raise InputError(
                    f"The tool name `{tool.name}` is reserved by MemoryMiddleware. Rename it."
                )
