"""Telemetry for chat model calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage

from recall_agent.models.factory import get_model_name
from recall_agent.telemetry import trace_inference

type Job = Literal["reply", "extraction", "deletion", "summary", "answer"]

# The values of `gen_ai.provider.name` that differ from the name of LangChain's package.
_PROVIDER_BY_PACKAGE = {
    "aws": "aws.bedrock",
    "google_genai": "gcp.gemini",
    "google_vertexai": "gcp.vertex_ai",
    "mistralai": "mistral_ai",
    "xai": "x_ai",
}


@contextmanager
def trace_model_call(job: Job, model: BaseChatModel) -> Iterator[Callable[[BaseMessage], None]]:
    """Record a call of `model`. Yields a function that records the token usage of its reply."""
    package = type(model).__module__.partition(".")[0].removeprefix("langchain_")
    provider = _PROVIDER_BY_PACKAGE.get(package, package)
    with trace_inference(job, provider, get_model_name(model)) as record_tokens:

        def record_usage(reply: BaseMessage) -> None:
            if isinstance(reply, AIMessage) and (usage := reply.usage_metadata):
                record_tokens(usage["input_tokens"], usage["output_tokens"])

        yield record_usage
