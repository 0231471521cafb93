"""Reranking with a fastembed cross-encoder, which scores a query and a text jointly."""

import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from recall_agent.errors import ModelError
from recall_agent.storage.process_local import ProcessLocal

if TYPE_CHECKING:
    from fastembed.rerank.cross_encoder import TextCrossEncoder

_load_lock = ProcessLocal(threading.Lock)


def score_relevance(model_name: str, query: str, texts: Sequence[str]) -> list[float]:
    """Return the relevance logit of each of `texts` for `query`, from the model `model_name`."""
    try:
        with _load_lock.get():
            model = _load_cross_encoder(model_name)
        # A batch is padded to its longest text, which is slower on a CPU.
        return list(model.rerank(query, texts, batch_size=1))
    except Exception as error:  # fastembed, the hub and ONNX share no exception class.
        raise ModelError(f"The reranker {model_name} failed: {error}") from error


@cache
def _load_cross_encoder(name: str) -> TextCrossEncoder:
    from fastembed.common.model_description import ModelSource
    from fastembed.rerank.cross_encoder import TextCrossEncoder
    from huggingface_hub.constants import HF_HUB_CACHE

    if name.lower() not in {m["model"].lower() for m in TextCrossEncoder.list_supported_models()}:
        TextCrossEncoder.add_custom_model(name, ModelSource(hf=name))
    path = name if Path(name).is_dir() else None
    return TextCrossEncoder(name, cache_dir=HF_HUB_CACHE, threads=1, specific_model_path=path)
