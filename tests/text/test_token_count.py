from hypothesis import given
from hypothesis import strategies as st

from recall_agent.text.token_count import count_tokens, truncate_text


def test_a_character_of_chinese_japanese_or_korean_is_a_token():
    assert [count_tokens(text) for text in ("", "bees", "我养蜜蜂", "ミツバチ", "꿀벌")] == [
        0,
        1,
        4,
        4,
        2,
    ]


@given(st.text(), st.integers(0, 20))
def test_truncation_keeps_the_longest_prefix_that_fits(text, max_tokens):
    truncated = truncate_text(text, max_tokens)
    assert count_tokens(truncated) <= max_tokens
    if count_tokens(text) <= max_tokens:
        assert truncated == text
    elif truncated:
        assert text.startswith(truncated[:-1])
        assert count_tokens(text[: len(truncated)] + "…") > max_tokens
