"""Estimates token counts in any script without a tokenizer, since each model has its own."""

import math
from bisect import bisect_right

CHARACTERS_PER_TOKEN = 4
# Scripts that need more UTF-8 bytes also need more tokens. At this ratio, a Chinese, Japanese or
# Korean character is one token.
CHARACTERS_PER_EXTRA_BYTE = 1.5


def count_tokens(text: str) -> int:
    return math.ceil(estimate_tokens(text))


def estimate_tokens(text: str) -> float:
    """Return the unrounded token count of `text`, which is additive over its substrings."""
    extra_bytes = 0 if text.isascii() else len(text.encode("utf-8", "replace")) - len(text)
    return (len(text) + CHARACTERS_PER_EXTRA_BYTE * extra_bytes) / CHARACTERS_PER_TOKEN


def truncate_text(text: str, max_tokens: int) -> str:
    """Return `text` if it fits in `max_tokens`, otherwise a prefix that ends in an ellipsis."""
    max_length = max(max_tokens, 0) * CHARACTERS_PER_TOKEN
    if len(text) <= max_length and count_tokens(text) <= max_tokens:
        return text
    prefix_count = bisect_right(
        range(max_length), max_tokens, key=lambda length: count_tokens(text[:length] + "…")
    )
    return text[: prefix_count - 1] + "…" if prefix_count else ""


def split_text(text: str, max_tokens: int) -> list[str]:
    """Split `text` into consecutive parts of at most `max_tokens`, at line breaks if possible."""
    parts, start = [], 0
    while start < len(text):
        part = text[start : start + max_tokens * CHARACTERS_PER_TOKEN]
        while len(part) > 1 and (token_count := count_tokens(part)) > max_tokens:
            part = part[: max(len(part) * max_tokens // token_count, 1)]
        if start + len(part) < len(text):
            part = part[: part.rfind("\n", len(part) // 2) + 1 or None]
        parts.append(part)
        start += len(part)
    return parts


def truncate_middle(text: str, max_tokens: int) -> str:
    """Fit `text` in `max_tokens` by removing its middle, since the ends usually matter most."""
    if count_tokens(text) <= max_tokens:
        return text
    half_tokens = max(max_tokens // 2 - 1, 1)
    return f"{truncate_text(text, half_tokens)}\n{truncate_text(text[::-1], half_tokens)[::-1]}"
