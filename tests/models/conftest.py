import os
from contextlib import ExitStack
from functools import cache

import botocore.session
import pytest

from recall_agent.models.factory import load_model
from recall_agent.settings import Settings
from tests.models.providers.base import serve_provider
from tests.models.providers.claude import Anthropic, Bedrock
from tests.models.providers.gemini import Gemini
from tests.models.providers.ollama import Ollama
from tests.models.providers.openai import ChatCompletions, Responses

PROVIDERS = (Anthropic, Bedrock, Responses, ChatCompletions, Gemini, Ollama)
PROVIDER_VARIABLE_PREFIXES = (
    "ANTHROPIC_",
    "AWS_",
    "AZURE_",
    "GEMINI_",
    "GOOGLE_",
    "OLLAMA_",
    "LANGSMITH_G",
)

# Each boto3 session would otherwise parse the same service descriptions again.
get_shared_loader = cache(botocore.session.create_loader)


@pytest.fixture
def start_provider(monkeypatch, tmp_path):
    """Return a function that starts a fake provider and points the environment only at it."""
    for name in [name for name in os.environ if name.startswith(PROVIDER_VARIABLE_PREFIXES)]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(botocore.session, "create_loader", get_shared_loader)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))

    def start_provider(provider_class, model=None, **fields):
        provider = provider_class()
        provider.url = stack.enter_context(serve_provider(provider))
        for name, value in provider.build_environment(provider.url).items():
            monkeypatch.setenv(name, value)
        provider.settings = Settings(
            model=model or provider_class.model, data_dir=tmp_path, **fields
        )
        load_model.cache_clear()
        provider.chat_model = load_model(provider.settings, provider.settings.model)
        return provider

    with ExitStack() as stack:
        yield start_provider
    load_model.cache_clear()


@pytest.fixture(params=PROVIDERS)
def provider_class(request):
    return request.param


@pytest.fixture
def provider(start_provider, provider_class):
    return start_provider(provider_class)
