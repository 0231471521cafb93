"""Operator settings from the environment or `.env`, and the derivation of storage keys."""

import hashlib
import unicodedata
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, HttpUrl, PositiveFloat, PositiveInt, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from recall_agent.errors import InputError, SettingsError

LOCAL_USER = "local"
MAX_USER_ID_LENGTH = 2_000
# Stored prefix, so that spaces can be listed without opening every user's collection.
SPACE_KEY_PREFIX = "00000000"


class Settings(BaseSettings):
    """The configuration of a `Memory`. `.env.example` documents each field."""

    model_config = SettingsConfigDict(
        env_prefix="RECALL_",
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        str_strip_whitespace=True,
        validate_by_name=True,
        extra="ignore",
        frozen=True,
    )

    openai_api_key: SecretStr | None = Field(None, validation_alias="OPENAI_API_KEY")
    openai_base_url: HttpUrl | None = Field(None, validation_alias="OPENAI_BASE_URL")
    model: str | None = None
    memory_model: str | None = None
    allowed_models: str = ""
    small_model_aids: bool = False
    model_timeout: PositiveInt = 120
    embedder: str = "Xenova/all-MiniLM-L6-v2"
    reranker: str | None = None

    max_steps: PositiveInt = 50
    tool_timeout: PositiveFloat = 300
    max_recall_tokens: int = Field(4_000, ge=1, le=100_000)
    profile_tokens: int = Field(300, ge=0, le=100_000)
    instruction_tokens: int = Field(1_000, ge=0, le=100_000)
    prompt_tokens: int = Field(24_000, ge=1_000)
    history: Literal["summary", "window"] = "summary"
    history_tokens: PositiveInt = 3_000
    history_turns: PositiveInt = 3
    summary_tokens: PositiveInt = 250

    redact: bool = True
    learn_every: PositiveInt = 1
    max_facts: PositiveInt | None = None

    data_dir: Path = Path(".recall")
    qdrant_url: HttpUrl | None = Field(None, validation_alias="QDRANT_URL")
    qdrant_api_key: SecretStr | None = Field(None, validation_alias="QDRANT_API_KEY")
    qdrant_layout: Literal["per-user", "shared"] = "per-user"
    qdrant_prefix: str = Field("recall", pattern=r"^[A-Za-z0-9_]{1,64}$")
    qdrant_shards: PositiveInt = 1
    qdrant_replicas: PositiveInt = 1
    qdrant_timeout: PositiveInt = 10

    jwt_secret: SecretStr | None = Field(None, min_length=32)
    jwks_url: HttpUrl | None = None
    jwt_audience: str | None = None
    jwt_issuer: str | None = None
    jwt_client_ids: str = ""
    jwt_spaces_claim: str = "spaces"
    jwt_write_spaces_claim: str = "write_spaces"
    public_url: HttpUrl | None = None
    trusted_backend: bool = False

    @property
    def is_auth_enabled(self) -> bool:
        return bool(self.jwt_secret or self.jwks_url)

    @classmethod
    def load(cls, **overrides: Any) -> Settings:
        """Load the settings from the environment and `.env`.

        Args:
            **overrides: Field values that take precedence over the environment.

        Returns:
            The validated settings.

        Raises:
            SettingsError: `.env` is not UTF-8, or a value is invalid. Unlike `Settings()`, the
                message names the environment variable.
        """
        try:
            return cls(**overrides)
        except UnicodeDecodeError:
            raise SettingsError("Cannot read .env: save it as UTF-8.") from None
        except ValidationError as error:
            details = (f"{get_variable_name(str(e['loc'][0]))}: {e['msg']}" for e in error.errors())
            raise SettingsError("Invalid setting. " + "; ".join(details)) from None


def get_variable_name(field: str) -> str:
    """Return the name of the environment variable that sets `field`."""
    info = Settings.model_fields.get(field)
    return f"RECALL_{field.upper()}" if info and not info.validation_alias else field.upper()


def derive_user_key(user_id: str) -> str:
    """Hash `user_id` to a key for directory and collection names.

    Raw ids could collide or be invalid there, because of case, slashes or length.
    """
    _validate_name(user_id, "A user id")
    return hashlib.sha256(user_id.encode()).hexdigest()[:32]


def derive_space_key(name: str) -> str:
    """Hash a space's `name` to a key. The NUL prefix, invalid in a user id, prevents collisions."""
    _validate_name(name, "A space's name")
    return (SPACE_KEY_PREFIX + hashlib.sha256(f"\0{name}".encode()).hexdigest())[:32]


def _validate_name(name: str, label: str) -> None:
    if not name.strip() or len(name) > MAX_USER_ID_LENGTH:
        raise InputError(
            f"{label} must be non-blank and at most {MAX_USER_ID_LENGTH:,} characters; "
            f"got {len(name):,}."
        )
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise InputError(f"{label} must not contain control characters or surrogates.")
