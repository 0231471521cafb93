from hypothesis import given
from hypothesis import strategies as st

from recall_agent.text.chunking import MAX_PASSAGE_LENGTH, split_passages


@given(st.lists(st.sampled_from(["word " * 9, "x" * 300, ". ", "\n\n", "。", " "])).map("".join))
def test_splitting_is_bounded_and_lossless(text: str) -> None:
    passages = split_passages(text)
    assert "".join(passages) == text
    assert all(0 < len(passage) <= MAX_PASSAGE_LENGTH for passage in passages)


def test_a_short_message_is_not_split() -> None:
    assert split_passages("I moved. It rains.") == ["I moved. It rains."]


def test_passages_are_split_at_sentence_boundaries() -> None:
    passages = split_passages("The bees swarmed again, so we moved the hive. " * 50)
    assert len(passages) > 1
    assert all(passage.endswith("hive. ") for passage in passages)
