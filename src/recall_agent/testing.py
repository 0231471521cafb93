"""A scripted chat model, for testing an agent against real memory without an API key."""

import uuid
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage, ToolCall
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field

JOBS = ("reply", "notes", "forget", "summary")

Answer = str | AIMessage | BaseException | Callable[[list[BaseMessage]], Any]


def call(tool: str, **arguments: Any) -> ToolCall:
    """Build a tool call with a random id.

    Args:
        tool: The tool's name.
        **arguments: The tool's arguments.

    Returns:
        A tool call to pass to `calls`.
    """
    return {"name": tool, "args": arguments, "id": uuid.uuid4().hex}


def calls(*tool_calls: ToolCall) -> AIMessage:
    """Build a reply that calls tools.

    Args:
        *tool_calls: Results of `call`.

    Returns:
        An answer for the job `reply`.
    """
    return AIMessage(content="", tool_calls=list(tool_calls))


def claim(quote: str, key: str, value: str, entity: str = "user", **fields: Any) -> dict[str, Any]:
    """Build one extracted fact.

    Args:
        quote: The text in the user's message that grounds the fact.
        key: The fact key, such as "city".
        value: The fact's value.
        entity: The subject of the fact.
        **fields: Other fields of `Claim`.

    Returns:
        A claim to pass to `notes`.
    """
    return {"quote": quote, "entity": entity, "key": key, "value": value, **fields}


def notes(*claims: dict[str, Any], **fields: Any) -> AIMessage:
    """Build an extraction result.

    Args:
        *claims: Results of `claim`.
        **fields: Other fields of `Notes`.

    Returns:
        An answer for the job `notes`.
    """
    return calls(call("Notes", facts=list(claims), **fields))


def picks(*words: str, **fields: Any) -> Answer:
    """Build a selection of items to delete.

    Args:
        *words: An item is selected if it contains any of these substrings.
        **fields: Other fields of `Forget`.

    Returns:
        An answer for the job `forget`.
    """

    def select_items(prompt: list[BaseMessage]) -> AIMessage:
        lines = (line for line in prompt[-1].text.splitlines() if line.startswith("Item "))
        items = [n for n, line in enumerate(lines, 1) if any(word in line for word in words)]
        return calls(call("Forget", items=items, **fields))

    return select_items


class ScriptedModel(BaseChatModel):
    """A chat model that returns queued answers for each of `JOBS`, and records its prompts.

    An answer is a string, an `AIMessage`, an exception to raise, or a function of the prompt that
    returns one of these. A call with no answer available raises `AssertionError`.
    """

    queues: dict[str, deque[Any]] = Field(default_factory=lambda: {job: deque() for job in JOBS})
    prompts: dict[str, list[Any]] = Field(default_factory=lambda: {job: [] for job in JOBS})
    default_answers: dict[str, Any] = {}
    unexpected: list[str] = []

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def will(self, job: str, *answers: Answer) -> None:
        """Queue answers for a job.

        Args:
            job: One of `JOBS`.
            *answers: One answer per expected call, in order.
        """
        self.queues[job].extend(answers)

    def always(self, job: str, answer: Answer) -> None:
        """Set the default `answer` for `job`, which is used whenever its queue is empty."""
        self.default_answers[job] = answer

    def last_prompt(self, job: str = "reply") -> str:
        """Return the text and tool calls of the most recent prompt for `job`."""
        return "\n".join(f"{m.text} {getattr(m, 'tool_calls', '')}" for m in self.prompts[job][-1])

    def verify(self) -> None:
        """Check that the calls matched the script.

        Raises:
            AssertionError: A call had no answer, or a queued answer is unused.
        """
        assert not self.unexpected, f"unexpected calls: {self.unexpected}"
        assert not any(self.queues.values()), f"unused answers: {self.queues}"

    def bind_tools(
        self, tools: Sequence[Any], **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        schemas = (tool for tool in tools if not isinstance(tool, BaseTool))
        names = {convert_to_openai_tool(schema)["function"]["name"] for schema in schemas}
        return self.bind(job=next((n.lower() for n in ("Notes", "Forget") if n in names), "reply"))

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: object = None,
        **kwargs: Any,
    ) -> ChatResult:
        job = kwargs.get("job") or ("reply" if messages[0].type == "system" else "summary")
        self.prompts[job].append(messages)
        if not self.queues[job] and job not in self.default_answers:
            self.unexpected.append(job)
            raise AssertionError(f"unexpected call for {job}")
        answer = self.queues[job].popleft() if self.queues[job] else self.default_answers[job]
        answer = answer(messages) if callable(answer) else answer
        if isinstance(answer, BaseException):
            raise answer
        message = AIMessage(answer) if isinstance(answer, str) else answer.model_copy(deep=True)
        message.usage_metadata = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
        message.response_metadata.setdefault("model_name", "scripted")
        return ChatResult(generations=[ChatGeneration(message=message)])
