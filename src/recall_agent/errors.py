"""Exceptions whose messages are safe to show to a user, classified by what must be fixed."""


class RecallError(RuntimeError):
    """The base class of every error that this package raises deliberately.

    LangGraph's server forwards the message of a `RuntimeError` to the client, and hides most
    others.
    """


class InputError(RecallError, ValueError):
    """An argument or input is invalid."""


class NotFoundError(InputError):
    """The requested record does not exist."""


class AccessError(RecallError):
    """The caller is not authorized for the operation."""


class ErasedError(RecallError):
    """The user was erased after the operation began, so its writes are rejected."""


class SettingsError(RecallError):
    """A setting in the environment or `.env` is missing or invalid."""


class StorageError(RecallError):
    """Qdrant or the disk failed."""


class CorruptionError(StorageError):
    """One memory's shard cannot be opened. Other shards may be intact."""


class UnknownVectorError(StorageError):
    """A search named a dense vector that the collection does not have."""


class ModelError(RecallError):
    """A chat model, embedder or reranker failed."""


class ModelOutputError(ModelError):
    """The model was reachable, but rejected this input or returned unusable output."""
