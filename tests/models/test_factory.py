import json

import pytest

from recall_agent.errors import AccessError, SettingsError
from recall_agent.models import factory
from recall_agent.models.factory import DEFAULT_MODEL, load_model, resolve_model_name
from recall_agent.settings import Settings
from recall_agent.storage.embedder import Embedder
from tests.models.providers.base import API_KEY
from tests.models.providers.claude import Anthropic, Bedrock
from tests.models.providers.ollama import Ollama
from tests.models.providers.openai import ChatCompletions, Responses
from tests.server.helpers import serve_http


def test_a_key_or_base_url_selects_the_hosted_model_and_the_default_is_local():
    assert resolve_model_name(Settings(openai_api_key=API_KEY)) == DEFAULT_MODEL
    assert resolve_model_name(Settings(openai_base_url="http://127.0.0.1:1/v1")) == DEFAULT_MODEL
    assert resolve_model_name(Settings()) == "local"


def test_the_error_for_no_key_and_no_local_extra_names_both_fixes(monkeypatch):
    monkeypatch.setattr(factory, "find_spec", lambda name: None)
    with pytest.raises(SettingsError, match=r"OPENAI_API_KEY.*--extra local"):
        resolve_model_name(Settings())


def test_memory_model_overrides_model_for_memory_calls():
    settings = Settings(model="big", memory_model="small")
    assert (resolve_model_name(settings), resolve_model_name(settings, for_memory=True)) == (
        "big",
        "small",
    )
    assert resolve_model_name(Settings(model="big"), for_memory=True) == "big"


def test_a_client_can_select_only_allowed_models():
    settings = Settings(openai_api_key=API_KEY, allowed_models="one, two,")
    for name in ("one", "two", DEFAULT_MODEL):
        assert resolve_model_name(settings, name) == name
    for name in ("on", "one, two", " ", "local", "local:/some/folder"):
        with pytest.raises(AccessError, match="RECALL_ALLOWED_MODELS"):
            resolve_model_name(settings, name)


@pytest.mark.parametrize(
    ("name", "expected_name"), [("llama3.2:3b", "llama3.2:3b"), ("openai:mistral:7b", "mistral:7b")]
)
def test_only_a_known_provider_is_split_off_a_name(name, expected_name):
    assert (
        load_model(Settings(openai_base_url="http://127.0.0.1:1/v1"), name).model_name
        == expected_name
    )


@pytest.mark.parametrize(
    ("fields", "name", "cause"),
    [
        ({}, "gpt-5.5", "needs OPENAI_API_KEY"),
        ({"openai_api_key": "“pasted”"}, "gpt-5.5", "Paste it again"),
        ({}, "cohere:command", "langchain-cohere"),
    ],
)
def test_a_model_configuration_error_names_its_cause(fields, name, cause):
    with pytest.raises(SettingsError, match=cause):
        load_model(Settings(**fields), name)


def test_a_model_is_built_once():
    model = load_model(Settings(openai_api_key=API_KEY), DEFAULT_MODEL)
    assert model is load_model(Settings(openai_api_key=API_KEY), DEFAULT_MODEL)


@pytest.mark.parametrize(
    "url", [None, "https://eu.api.openai.com/v1", "https://a.openai.azure.com"]
)
def test_openai_response_storage_is_disabled(url):
    assert (
        load_model(Settings(openai_api_key=API_KEY, openai_base_url=url), "gpt-5.5").store is False
    )


@pytest.mark.parametrize("name", ["gpt-5.6", "gpt-5.6-luna", "gpt-6.1-sol", "gpt-5.5-pro"])
async def test_the_responses_api_is_used_where_required_with_storage_disabled(start_provider, name):
    assert (await start_provider(Responses, name).chat_model.ainvoke("Hello")).text == "Noted."


@pytest.mark.parametrize("name", [DEFAULT_MODEL, "gpt-35-turbo", "gpt-oss:20b", "openai/gpt-5.6"])
async def test_a_compatible_server_gets_chat_completions_without_openai_only_fields(
    start_provider, name
):
    assert (
        await start_provider(ChatCompletions, name).chat_model.ainvoke("Hello")
    ).text == "Noted."


async def test_azure_gets_the_same_options_as_openai(start_provider):
    class Azure(Responses):
        def build_environment(self, url):
            version = {"OPENAI_API_VERSION": "2025-04-01-preview"}
            return version | {"AZURE_OPENAI_ENDPOINT": url, "AZURE_OPENAI_API_KEY": API_KEY}

        def parse_request(self, path, body):
            return super().parse_request(path.partition("?")[0], body)

    assert (
        await start_provider(Azure, "azure_openai:gpt-5.6").chat_model.ainvoke("Hello")
    ).text == "Noted."


async def test_a_stream_reports_usage_and_sets_no_temperature(provider):
    first, *rest = [chunk async for chunk in provider.chat_model.astream("Hello")]
    reply = first + rest
    assert (reply.text, reply.usage_metadata["total_tokens"]) == ("Noted.", 10)
    assert "temperature" not in str(provider.requests[0].body)


async def test_claude_gets_a_large_output_limit_even_if_unknown_to_its_integration(start_provider):
    anthropic, bedrock = (
        start_provider(Anthropic, "anthropic:claude-sonnet-9"),
        start_provider(Bedrock),
    )
    for provider in (anthropic, bedrock):
        await provider.chat_model.ainvoke("Hello")
    assert anthropic.requests[0].body["max_tokens"] == 32_000
    assert bedrock.requests[0].body["inferenceConfig"]["maxTokens"] == 32_000


async def test_ollamas_context_window_fits_the_longest_prompt(start_provider):
    ollama = start_provider(Ollama, prompt_tokens=50_000)
    await ollama.chat_model.ainvoke("Hello")
    assert ollama.requests[0].body["options"]["num_ctx"] > 50_000


def test_an_embedding_server_needs_no_key():
    vectors = json.dumps({"data": [{"index": 0, "embedding": [0.6, 0.8]}]})
    with serve_http(lambda request: ("application/json", vectors)) as url:
        embedder = Embedder(Settings(openai_base_url=url, embedder="openai:nomic-embed-text"))
        assert embedder.embed_query("Hello").values == [0.6, 0.8]
