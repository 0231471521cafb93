"""Chat model selection, and construction with provider-specific options."""

import re
from functools import lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from recall_agent.errors import AccessError, SettingsError
from recall_agent.settings import Settings

# Importing LangChain takes a second, so commands that call no model must not import it.
if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel


DEFAULT_MODEL = "gpt-5.4-mini"
LOCAL_MODEL = "local"
MAX_RETRIES = 2
# The default is 4,096 on Bedrock and for a model newer than its package. It includes reasoning.
MAX_CLAUDE_OUTPUT_TOKENS = 32_000
# Tokens that Ollama's context window needs beyond the prompt, for tool schemas and the reply.
OLLAMA_RESERVED_TOKENS = 8_000
# Some providers charge more for each token of a longer prompt.
MAX_DEFAULT_PROMPT_TOKENS = 200_000
NO_MODEL_ERROR = (
    "No chat model is set up. Either set OPENAI_API_KEY (or OPENAI_BASE_URL) in .env, "
    "or run `uv sync --extra local` to try a small model on this machine."
)

_OPENAI_HOSTS = (".openai.com", ".azure.com")
# From GPT-5.6 on, Chat Completions refuses tools unless reasoning is off.
_NEEDS_RESPONSES_API = re.compile(r"(ft:)?gpt-(5\.([6-9]|\d\d)|[6-9])")


def resolve_model_name(
    settings: Settings, requested: str | None = None, *, for_memory: bool = False
) -> str:
    """Return `requested`, or else the configured name of the chat or the extraction model.

    Raises:
        AccessError: `requested`, which comes from a client, is not a name that `settings` allows.
        SettingsError: No model is configured.
    """
    allowed = [settings.model, settings.memory_model, *settings.allowed_models.split(",")]
    if requested and requested in [name.strip() for name in allowed if name]:
        return requested
    configured = (for_memory and settings.memory_model) or settings.model
    name = configured or _get_default_model_name(settings)
    if requested and requested != name:
        raise AccessError(f"The model {requested[:100]!r} is not in RECALL_ALLOWED_MODELS.")
    return name


def is_local_model(name: str) -> bool:
    return name.partition(":")[0] == LOCAL_MODEL


@lru_cache(maxsize=16)
def load_model(settings: Settings, name: str, pid: int | None = None) -> BaseChatModel:
    """Build and cache the model `name`. This blocks, so call it in a worker thread.

    `pid` is only a cache key, so that a forked process does not use its parent's connections.
    """
    provider, _, model = name.partition(":")
    if is_local_model(name):
        return _build_local_model(model)
    try:
        return _build_hosted_model(settings, provider if model else "openai", model or name)
    except (ImportError, ValueError) as error:
        # A colon does not imply a provider: `llama3.2:3b` and `ft:...` are model names.
        if str(error).startswith("Unsupported provider"):
            return load_model(settings, f"openai:{name}", pid)
        raise SettingsError(
            f"Cannot set up the model {name}: {_format_setup_error(error)}"
        ) from error


def has_base_class(model: BaseChatModel, class_name: str) -> bool:
    """Check the class of `model` by name, since the provider's package may not be installed."""
    return any(base.__name__ == class_name for base in type(model).__mro__)


def get_model_name(model: BaseChatModel) -> str:
    """Return the provider's name for `model`, or else its class name."""
    names = (getattr(model, field, None) for field in ("model_name", "model_id", "model"))
    return next((name for name in names if isinstance(name, str)), type(model).__name__)


def get_prompt_budget(model: BaseChatModel, settings: Settings) -> int:
    """Return RECALL_PROMPT_TOKENS if it is set, or else a budget from the profile of `model`.

    A third of the context window is left for tool schemas, the reply and the estimate's error.
    """
    # Ollama's window is the requested `num_ctx`, whatever the model could take.
    window = not has_base_class(model, "ChatOllama") and (model.profile or {}).get(
        "max_input_tokens"
    )
    if not window or "prompt_tokens" in settings.model_fields_set:
        return settings.prompt_tokens
    return min(window * 2 // 3, MAX_DEFAULT_PROMPT_TOKENS)


def _get_default_model_name(settings: Settings) -> str:
    if settings.openai_api_key or settings.openai_base_url:
        return DEFAULT_MODEL
    if find_spec("mistralrs"):
        return LOCAL_MODEL
    raise SettingsError(NO_MODEL_ERROR)


def _build_local_model(repo: str) -> BaseChatModel:
    if not find_spec("mistralrs"):
        raise SettingsError("The local model needs its extra: run `uv sync --extra local`.")
    from recall_agent.models.local.model import LocalChatModel

    return LocalChatModel(repo=repo) if repo else LocalChatModel()


def _build_hosted_model(settings: Settings, provider: str, model: str) -> BaseChatModel:
    from langchain.chat_models import init_chat_model

    # LangChain's `bedrock` uses an older API, on which most models cannot call tools.
    provider = "bedrock_converse" if provider == "bedrock" else provider
    options = _build_provider_options(settings, provider, model)
    chat_model: BaseChatModel = init_chat_model(model, model_provider=provider, **options)
    # The Responses API stores requests by default, and LangChain also selects it for some models.
    if getattr(chat_model, "use_responses_api", False):
        return chat_model.model_copy(update={"store": False})
    return chat_model


def _build_provider_options(settings: Settings, provider: str, model: str) -> dict[str, Any]:
    """Omit `temperature` and a low token limit, since reasoning models fail with either."""
    defaults = {"timeout": settings.model_timeout, "max_retries": MAX_RETRIES}
    match provider:
        case "openai":
            api_options = _build_openai_api_options(settings, model)
            return defaults | _build_openai_client_options(settings) | api_options
        case "azure_openai":
            return defaults | _build_openai_api_options(settings, model) | {"store": False}
        case "google_genai":
            # Its `max_retries` includes the first attempt, and it sends a default temperature.
            return defaults | {"max_retries": MAX_RETRIES + 1, "temperature": None}
        case "ollama":
            # The default context is as low as 4,096 tokens, and prompts are silently truncated.
            context = settings.prompt_tokens + OLLAMA_RESERVED_TOKENS
            return {"client_kwargs": {"timeout": settings.model_timeout}, "num_ctx": context}
        case _ if "claude" in model:
            return defaults | {"max_tokens": MAX_CLAUDE_OUTPUT_TOKENS}
    return defaults


def _build_openai_client_options(settings: Settings) -> dict[str, Any]:
    key = settings.openai_api_key.get_secret_value() if settings.openai_api_key else ""
    url = settings.openai_base_url
    if not key and not url:
        raise SettingsError("This model needs OPENAI_API_KEY or OPENAI_BASE_URL. Set one in .env.")
    if not (key.isascii() and key.isprintable()):
        raise SettingsError("OPENAI_API_KEY must be printable ASCII. Paste it again.")
    return {
        # The client requires a key, even for a server without authentication.
        "api_key": key or "none",
        "base_url": url and str(url),
        # OpenAI would store a copy that deletion cannot reach. Other servers may reject `store`.
        "store": False if not url or str(url.host).endswith(_OPENAI_HOSTS) else None,
    }


def _build_openai_api_options(settings: Settings, model: str) -> dict[str, Any]:
    options: dict[str, Any] = {"stream_usage": True, "stream_chunk_timeout": settings.model_timeout}
    if _NEEDS_RESPONSES_API.match(model):
        # With `store` off, the reasoning must be sent back together with a tool result.
        options |= {"use_responses_api": True, "include": ["reasoning.encrypted_content"]}
    return options


def _format_setup_error(error: Exception) -> str:
    """Format `error` without the input that pydantic would quote, which contains the API key."""
    if isinstance(error, ValidationError):
        return "; ".join(" ".join(detail["msg"].split()) for detail in error.errors())
    return str(error)
