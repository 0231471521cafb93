"""Runs the default embedding model directly on ONNX Runtime, once fastembed has downloaded it.

The vectors equal fastembed's. Importing fastembed takes a third of a command's time, and its
batching adds a tenth to each query.
"""

import os
from collections.abc import Callable
from pathlib import Path

Encoder = Callable[[str], list[float]]

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
# 8-bit weights take half the time and a quarter of the memory, with the same recall.
DEFAULT_MODEL_FILE = "onnx/model_quantized.onnx"
MAX_TOKENS = 512
# Its `Embedder.baseline`, which would take six embeddings to measure in each process.
DEFAULT_MODEL_BASELINE = 0.0308


def find_default_model() -> Path | None:
    """Return the model's directory in the Hugging Face cache, or None if it is not downloaded."""
    from huggingface_hub.constants import HF_HUB_CACHE

    snapshots = Path(HF_HUB_CACHE, f"models--{DEFAULT_MODEL.replace('/', '--')}", "snapshots")
    for directory in sorted(snapshots.glob("*/")):
        if (directory / DEFAULT_MODEL_FILE).exists() and (directory / "tokenizer.json").exists():
            return directory
    return None


def load_default_encoder(directory: Path) -> Encoder:
    # ONNX Runtime reads this at import. fastembed sets it too.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import numpy as np
    import onnxruntime  # type: ignore[import-untyped]
    from tokenizers import Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json")).compile()
    truncation = Truncation(max_length=MAX_TOKENS)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # Each text length would add a memory plan.
    session = onnxruntime.InferenceSession(
        directory / DEFAULT_MODEL_FILE, options, providers=["CPUExecutionProvider"]
    )

    def encode(text: str) -> list[float]:
        ids = np.array([tokenizer.encode(text, padding=None, truncation=truncation).ids], np.int64)
        zeros = np.zeros(ids.shape, np.int64)
        inputs = {"input_ids": ids, "attention_mask": zeros + 1, "token_type_ids": zeros}
        total = session.run(None, inputs)[0][0].sum(axis=0, dtype=np.float64)
        vector: list[float] = (total / (total @ total) ** 0.5).tolist()
        return vector

    return encode
