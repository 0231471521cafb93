import pytest

from recall_agent.settings import Settings
from recall_agent.storage.default_encoder import (
    DEFAULT_MODEL,
    find_default_model,
    load_default_encoder,
)
from recall_agent.storage.embedder import Embedder, load_fastembed_encoder


def test_vectors_equal_those_of_fastembed():
    expected_encoder = load_fastembed_encoder(DEFAULT_MODEL)
    encode = load_default_encoder(find_default_model())
    for text in ("", "Où est le café ? 猫 🐝 [SEP] \x00", "I keep bees. " * 200):
        assert encode(text) == pytest.approx(expected_encoder(text), abs=1e-6)


def test_stored_baseline_equals_the_measured_one():
    embedder = Embedder(Settings())
    assert embedder.baseline == pytest.approx(embedder.measure_baseline(), abs=0.01)
