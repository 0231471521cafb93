"""The local model as a LangChain chat model."""

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import PrivateAttr

from recall_agent.errors import ModelOutputError
from recall_agent.models.local.prompts import (
    SINGLE_LINE_JSON,
    Chat,
    Json,
    add_schema_bounds,
    convert_to_chat,
    find_requested_tool,
)
from recall_agent.models.local.worker import Worker, download_model

MAX_CALL_TOKENS = 1_024


class LocalChatModel(BaseChatModel):
    """SmolLM2 through mistral.rs. A grammar built from a tool's schema keeps its calls valid."""

    repo: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    max_tokens: int = 256
    _worker: Worker = PrivateAttr(default_factory=Worker)

    @property
    def _llm_type(self) -> str:
        return "local"

    def download(self) -> None:
        download_model(self.repo)

    def load(self) -> None:
        """Download and load the weights now, instead of on the first call."""
        self._worker.start(self.repo)

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: str | None = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        functions = [convert_to_openai_tool(tool)["function"] for tool in tools]
        return self.bind(tools=functions, tool_choice=tool_choice)

    def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
        return generate_from_stream(self._stream(*args, **kwargs))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: object = None,
        *,
        tools: Sequence[Json] = (),
        tool_choice: str | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        self.load()
        chat = convert_to_chat(messages)
        if tools and tool_choice not in (None, "auto", "none"):
            tool = next((tool for tool in tools if tool["name"] == tool_choice), tools[0])
            yield ChatGenerationChunk(message=self._generate_tool_call(tool, chat))
            return
        can_call_tool = tool_choice != "none" and messages[-1].type == "human"
        if can_call_tool and (tool_request := find_requested_tool(tools, chat)):
            yield ChatGenerationChunk(message=self._generate_tool_call(*tool_request))
            return
        limit = kwargs.get("max_tokens", self.max_tokens)
        for chunk in self._worker.stream_reply(messages=chat, max_tokens=limit, stop_seqs=stop):
            yield ChatGenerationChunk(message=chunk)

    def _generate_tool_call(self, tool: Json, chat: Chat) -> AIMessageChunk:
        schema = add_schema_bounds(tool["parameters"])
        grammar = json.dumps(schema | {"x-guidance": SINGLE_LINE_JSON})
        stream = self._worker.stream_reply(
            messages=chat, max_tokens=MAX_CALL_TOKENS, grammar_type="json_schema", grammar=grammar
        )
        chunks = list(stream)
        if chunks[-1].response_metadata["finish_reason"] == "length":
            raise ModelOutputError(
                f"The local model's tool call was truncated at {MAX_CALL_TOKENS:,} tokens."
            )
        arguments = "".join(chunk.text for chunk in chunks)
        call = tool_call_chunk(name=tool["name"], args=arguments, id=secrets.token_hex(8), index=0)
        return AIMessageChunk(
            content="",
            tool_call_chunks=[call],
            usage_metadata=chunks[-1].usage_metadata,
            response_metadata=chunks[-1].response_metadata,
        )
