"""Separates a model's answer from the reasoning that some servers leave in its text."""

import re

# An unclosed tag means that the output was truncated before the answer.
_LEADING_REASONING = re.compile(r"(?s)\A(?:\s*<(think|thinking)>.*?(?:</\1>\s*|\Z))+")


def strip_reasoning_tags(text: str) -> str:
    """Return `text` without its leading `<think>` blocks. A later tag is part of the answer."""
    return _LEADING_REASONING.sub("", text)
