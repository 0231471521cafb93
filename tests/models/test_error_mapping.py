import socket

import pytest
from langgraph.errors import GraphInterrupt

from recall_agent.errors import ModelError, ModelOutputError
from recall_agent.models import factory
from recall_agent.models.invocation import guard_model_call
from tests.models.providers.base import API_KEY, ProviderError
from tests.models.providers.claude import Anthropic, Bedrock
from tests.models.providers.gemini import Gemini
from tests.models.providers.ollama import Ollama
from tests.models.providers.openai import ChatCompletions


@pytest.fixture
def no_retries(monkeypatch):
    """Disable retries, because some SDKs back off for seconds between attempts."""
    monkeypatch.setattr(factory, "MAX_RETRIES", 0)


async def capture_model_error(provider, message=None, status=400):
    def reject_request(request):
        raise ProviderError(message, status)

    provider.generate = reject_request
    with pytest.raises(ModelError) as raised:
        async with guard_model_call(provider.chat_model, provider.settings):
            async for _ in provider.chat_model.astream("Hello"):
                pass
    return raised.value


@pytest.mark.usefixtures("no_retries")
async def test_a_provider_error_is_one_line_with_its_cause_and_without_the_key(
    provider, provider_class
):
    causes = {
        400: (ModelOutputError, "bad image"),
        401: (ModelError, "key is missing or wrong"),
        403: (ModelError, "bad image"),
        404: (ModelError, "RECALL_MODEL"),
        429: (ModelError, "rate limit or quota"),
        500: (ModelError, "bad image"),
    }
    echoed_key = "" if provider_class is Ollama else API_KEY
    for status, (expected, cause) in causes.items():
        error = await capture_model_error(provider, f"bad image\n{echoed_key}", status)
        assert (type(error), cause in str(error)) == (expected, True), error
        assert API_KEY not in str(error) and "\n" not in str(error)


@pytest.mark.parametrize(
    ("provider_class", "message", "cause"),
    [
        (Gemini, "API key not valid. API_KEY_INVALID", "key is missing or wrong"),
        (Anthropic, "Your credit balance is too low to access the API.", "quota"),
        (Bedrock, "The provided model identifier is invalid.", "RECALL_MODEL"),
    ],
)
async def test_an_account_error_is_not_reported_as_invalid_input(provider, message, cause):
    error = await capture_model_error(provider, message)
    assert type(error) is ModelError and cause in str(error)


async def test_an_exceeded_context_length_is_reported(start_provider):
    error = await capture_model_error(start_provider(ChatCompletions), "context_length_exceeded")
    assert type(error) is ModelOutputError and "too long" in str(error)


@pytest.mark.parametrize("provider_class", [Anthropic, Bedrock, ChatCompletions, Gemini])
async def test_a_server_error_is_retried_twice(provider):
    await capture_model_error(provider, "overloaded", 503)
    assert len(provider.requests) == 3


@pytest.mark.usefixtures("no_retries")
async def test_an_unreachable_server_is_reported(start_provider, provider_class):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"

        class UnreachableProvider(provider_class):
            def build_environment(self, url):
                return super().build_environment(f"http://{address}")

        assert "Cannot reach the model" in str(
            await capture_model_error(start_provider(UnreachableProvider))
        )


async def test_the_timeout_covers_the_whole_call_despite_keep_alives(
    start_provider, provider_class
):
    provider = start_provider(provider_class, model_timeout=1)
    provider.is_stalled = True
    assert "RECALL_MODEL_TIMEOUT" in str(await capture_model_error(provider))
    provider.is_stalled = False  # The event loop waits for Bedrock's reader thread.


async def test_a_graph_interrupt_propagates_unchanged(start_provider):
    provider = start_provider(ChatCompletions)
    with pytest.raises(GraphInterrupt):
        async with guard_model_call(provider.chat_model, provider.settings):
            raise GraphInterrupt
