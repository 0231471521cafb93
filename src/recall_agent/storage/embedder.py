"""Dense vectors, from an ONNX model through fastembed or from any LangChain `Embeddings`."""

from __future__ import annotations

import hashlib
import math
import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, cached_property, partial
from itertools import combinations
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import regex
from cachetools import LRUCache

from recall_agent.errors import ModelError
from recall_agent.settings import Settings
from recall_agent.storage.default_encoder import (
    DEFAULT_MODEL,
    DEFAULT_MODEL_BASELINE,
    DEFAULT_MODEL_FILE,
    Encoder,
    find_default_model,
    load_default_encoder,
)
from recall_agent.storage.process_local import ProcessLocal
from recall_agent.storage.protocol import DenseVector, VectorSpace

if TYPE_CHECKING:
    import numpy as np
    from langchain_core.embeddings import Embeddings
    from numpy.typing import NDArray


UNRELATED_TEXTS = (
    "My train was late again this morning.",
    "How do I sort a list of numbers?",
    "She plays the violin on Sundays.",
    "What is the boiling point of ethanol?",
    "We need more onions for the soup.",
    "Can you explain how a mortgage works?",
)
# `UNRELATED_TEXTS[0]` in Chinese, Russian and Arabic.
TRANSLATIONS = (
    "今天早上我的火车又晚点了。",
    "Сегодня утром мой поезд снова опоздал.",
    "تأخر قطاري مرة أخرى هذا الصباح.",
)
MIN_TRANSLATION_SIMILARITY = 0.3
# Below this readable fraction, a dense score is mostly noise.
MIN_READABLE_FRACTION = 0.5
MAX_CACHED_VECTORS = 128
# Stored names: they determine the embedder name in the header, and the dense vector's name.
PREFIXED_NAME_SUFFIX = " with prefixes"
VECTOR_NAME_PREFIX = "dense-"

_LETTER, _LATIN_LETTER = regex.compile(r"\p{L}"), regex.compile(r"\p{Latin}")
_load_lock = ProcessLocal(threading.Lock)
_pool = ProcessLocal(lambda: ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "embedder"))


class Prefixes(NamedTuple):
    query: str = ""
    document: str = ""


_RETRIEVAL_PREFIXES = Prefixes("Represent this sentence for searching relevant passages: ")

_INSTRUCTION_PREFIXES = Prefixes("Instruct: Given a message, retrieve relevant memories\nQuery:")

# The first pattern that matches a model's lowercase name applies.
_PREFIXES_BY_PATTERN = {
    r"qwen3-embedding|papr-embed-code|\be5-.*instruct": _INSTRUCTION_PREFIXES,
    r"\be5-(small|base|large)": Prefixes("query: ", "passage: "),
    r"nomic-embed-text|modernbert-embed": Prefixes("search_query: ", "search_document: "),
    r"embeddinggemma": Prefixes("task: search result | query: ", "title: none | text: "),
    r"arctic-embed(2|.*-v2)": Prefixes("query: "),
    r"arctic-embed|mxbai-embed-large|\bbge-(small|base|large)-en$": _RETRIEVAL_PREFIXES,
}


def find_prefixes(model_name: str) -> Prefixes:
    """Return the prefixes of a repository, directory or `provider:model`, by its last segment."""
    name = re.split(r"[/\\]", model_name.lower().rstrip("/\\"))[-1]
    matches = (value for pattern, value in _PREFIXES_BY_PATTERN.items() if re.search(pattern, name))
    return next(matches, Prefixes())


class Embedder:
    """Embeds text. The model loads on first use, so listing and exporting never load it."""

    def __init__(
        self, settings: Settings, embeddings: Embeddings | None = None, *, prefixed: bool = True
    ) -> None:
        self._settings = settings
        self._embeddings = embeddings
        self._client = ProcessLocal(self._build_client)
        self._recent_vectors = ProcessLocal(
            lambda: (LRUCache[object, DenseVector](MAX_CACHED_VECTORS), threading.Lock())
        )
        self._model_name = _derive_embedder_name(embeddings) if embeddings else settings.embedder
        has_prefixes = prefixed and not embeddings
        self._prefixes = find_prefixes(self._model_name) if has_prefixes else Prefixes()
        # A document prefix changes the stored vectors, so it is part of the embedder's name.
        self.name = self._model_name + PREFIXED_NAME_SUFFIX * bool(self._prefixes.document)
        self.vector_name = derive_vector_name(self.name)

    @cached_property
    def unprefixed(self) -> Embedder | None:
        """This model without prefixes, as in release 0.3.0. None if it has no document prefix."""
        return Embedder(self._settings, prefixed=False) if self._prefixes.document else None

    @cached_property
    def vector_space(self) -> VectorSpace:
        return VectorSpace(self.vector_name, len(self._unrelated_vectors[0]))

    @cached_property
    def baseline(self) -> float:
        """The median cosine of unrelated texts: near 0 for some models, over 0.7 for others."""
        return DEFAULT_MODEL_BASELINE if self.name == DEFAULT_MODEL else self.measure_baseline()

    def measure_baseline(self) -> float:
        documents = queries = self._unrelated_vectors
        if self._prefixes.query:
            queries = [self.embed_query(text).values for text in UNRELATED_TEXTS]
        pairs = combinations(range(len(documents)), 2)
        cosines = (compute_cosine(queries[i], documents[j]) for i, j in pairs)
        return min(max(median(cosines), 0), 0.95)

    def normalize_similarity[T: (float, NDArray[np.float64])](self, cosine: T) -> T:
        """Rescale `cosine` so that identical texts score 1 and unrelated texts 0."""
        return (cosine - self.baseline) / (1 - self.baseline)

    @cached_property
    def is_multilingual(self) -> bool:
        """Whether any of `TRANSLATIONS` scores above `MIN_TRANSLATION_SIMILARITY`."""
        original = self._unrelated_vectors[0]
        translated = (self.embed_query(text).values for text in TRANSLATIONS)
        return any(
            self.normalize_similarity(compute_cosine(original, vector)) > MIN_TRANSLATION_SIMILARITY
            for vector in translated
        )

    def get_readable_fraction(self, text: str) -> float:
        """Return a weight from 0 to 1 for how much of `text` the model can embed.

        An English-only model embeds non-Latin scripts as noise.
        """
        if text.isascii() or not (letter_count := len(_LETTER.findall(text))):
            return 1
        latin_fraction = len(_LATIN_LETTER.findall(text)) / letter_count
        return 1 if latin_fraction == 1 or self.is_multilingual else latin_fraction**2

    def supports_script(self, text: str) -> bool:
        return self.get_readable_fraction(text) >= MIN_READABLE_FRACTION

    @cached_property
    def _unrelated_vectors(self) -> list[list[float]]:
        return [vector.values for vector in self.embed_documents(UNRELATED_TEXTS)]

    def embed_documents(self, texts: Sequence[str]) -> list[DenseVector]:
        if len(texts) == 1:
            return [self._embed_cached(texts[0], as_query=False)]
        return self._embed(texts, as_query=False) if texts else []

    def embed_query(self, text: str) -> DenseVector:
        return self._embed_cached(text, as_query=True)

    def _embed_cached(self, text: str, *, as_query: bool) -> DenseVector:
        """A turn embeds its request three times: to store it, to retrieve and to extract."""
        is_symmetric = self._is_onnx and self._prefixes.query == self._prefixes.document
        # A digest, so that the cache holds no text that was deleted.
        digest = hashlib.sha256(text.encode(errors="replace")).digest()
        key, (vectors, lock) = (digest, as_query and not is_symmetric), self._recent_vectors.get()
        with lock:
            vector = vectors.get(key)
        if vector is None:
            [vector] = self._embed([text], as_query=as_query)
            with lock:
                vectors[key] = vector
        return vector

    @cached_property
    def _is_onnx(self) -> bool:
        name = self._model_name
        return not self._embeddings and (":" not in name or Path(name).is_dir())

    def _embed(self, texts: Sequence[str], *, as_query: bool) -> list[DenseVector]:
        prefix = self._prefixes.query if as_query else self._prefixes.document
        texts, name = [prefix + text for text in texts], self._model_name
        try:
            if self._is_onnx:
                with _load_lock.get():
                    encode = _load_onnx_encoder(name)
                # One text per inference: batching is no faster on a CPU, and with quantized weights
                # each vector would depend on the other texts in its batch.
                vectors = list((_pool.get().map if len(texts) > 1 else map)(encode, texts))
            elif self._embeddings or name.startswith("huggingface:"):  # Loading may take minutes.
                vectors = self._call_embeddings(texts, as_query)
            else:
                call = partial(self._call_embeddings, texts, as_query)
                vectors = _call_with_timeout(call, self._settings.model_timeout)
        except Exception as error:  # Providers share no exception class.
            raise ModelError(f"The embedder {name} failed: {error}") from error
        return [DenseVector(self.vector_name, vector) for vector in vectors]

    def _call_embeddings(self, texts: list[str], as_query: bool) -> list[list[float]]:
        if as_query:
            return [self._client.get().embed_query(text) for text in texts]
        return self._client.get().embed_documents(texts)

    def _build_client(self) -> Embeddings:
        from langchain.embeddings import init_embeddings

        if self._embeddings:
            return self._embeddings
        timeout, base_url = self._settings.model_timeout, self._settings.openai_base_url
        # Texts are already short, and OpenAI's length check would download a tokenizer.
        openai_options = {"timeout": timeout, "check_embedding_ctx_length": False}
        options: dict[str, dict[str, Any]] = {
            "openai": {
                **openai_options,
                # The client requires a key, even for a server without authentication.
                "api_key": self._settings.openai_api_key or (base_url and "none"),
                "base_url": base_url and str(base_url),
            },
            "azure_openai": openai_options,
            "ollama": {"client_kwargs": {"timeout": timeout}},
        }
        provider = self._model_name.partition(":")[0]
        return init_embeddings(self._model_name, **options.get(provider, {}))


def _call_with_timeout[T](function: Callable[[], T], timeout: float) -> T:
    """Call `function` with a total `timeout`, as some clients have none or only one per read.

    The thread is a daemon, so a call that never returns cannot block process exit.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:  # noqa: BLE001  `future.result` raises it.
            future.set_exception(error)

    threading.Thread(target=run, name="hosted-embedder", daemon=True).start()
    if not wait([future], timeout).done:
        raise TimeoutError(f"it timed out after RECALL_MODEL_TIMEOUT ({timeout:g} s).")
    return future.result()


def derive_vector_name(embedder_name: str) -> str:
    return VECTOR_NAME_PREFIX + hashlib.sha256(embedder_name.encode()).hexdigest()[:12]


def compute_cosine(left: list[float], right: list[float]) -> float:
    return math.sumprod(left, right) / (math.hypot(*left) * math.hypot(*right) or 1)


def _derive_embedder_name(embeddings: Embeddings) -> str:
    model = getattr(embeddings, "model", None) or getattr(embeddings, "model_name", None)
    return type(embeddings).__name__ + (f":{model}" if isinstance(model, str) else "")


@cache
def _load_onnx_encoder(name: str) -> Encoder:
    if name == DEFAULT_MODEL and (directory := find_default_model()):
        return load_default_encoder(directory)
    return load_fastembed_encoder(name)


def load_fastembed_encoder(name: str) -> Encoder:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub.constants import HF_HUB_CACHE

    if name.lower() not in {m["model"].lower() for m in TextEmbedding.list_supported_models()}:
        file = DEFAULT_MODEL_FILE if name == DEFAULT_MODEL else "onnx/model.onnx"
        # fastembed only reports `dim`; `Embedder.vector_space` measures the real size.
        TextEmbedding.add_custom_model(
            name, PoolingType.MEAN, True, ModelSource(hf=name), dim=0, model_file=file
        )
    model = TextEmbedding(
        name,
        # fastembed's default cache is a temporary directory, which each reboot would clear.
        cache_dir=HF_HUB_CACHE,
        threads=1,
        specific_model_path=name if Path(name).is_dir() else None,
    )
    return lambda text: next(vector.tolist() for vector in model.embed(text))
