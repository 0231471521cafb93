"""Redacts a secret that a later message repeats without a label.

Secrets are cached in process memory only. A stored hash of a password or PIN could be reversed by
brute force.
"""

import re
import threading
from collections.abc import Mapping, Set

from cachetools import TTLCache

from recall_agent.memory.redaction import KnownSecrets
from recall_agent.memory.redaction.rule import MARKER_PREFIX

CACHE_TTL_SECONDS = 3_600
MAX_CACHED_THREADS = 10_000
MAX_CACHED_MESSAGES_PER_THREAD = 64

SecretsByMessage = Mapping[str, Set[str]]

_WORD_PATTERN = re.compile(r"""[^\s"'`“”‘’()\[\]<>,;\u3000-\u9fff，]+""")
_CANDIDATE_PATTERNS = {
    f"{MARKER_PREFIX} password]": re.compile(
        r"(?!https?:)(?=.*[^\W\d_])(?=.*(?:\d|[!#$%&*+@]\w)).{6,}"
    ),
    f"{MARKER_PREFIX} PIN]": re.compile(r"\d{3,8}"),
}

_cache: TTLCache[object, SecretsByMessage] = TTLCache(MAX_CACHED_THREADS, CACHE_TTL_SECONDS)
_cache_lock = threading.Lock()


def merge_cached_secrets(thread_key: object, secrets: SecretsByMessage) -> SecretsByMessage:
    """Cache `secrets` under `thread_key`, and return them with those cached earlier."""
    with _cache_lock:
        merged = dict(_cache.get(thread_key, {}))
        for message_id, values in secrets.items():
            merged[message_id] = merged.pop(message_id, frozenset()) | values
        if merged:
            _cache[thread_key] = dict(list(merged.items())[-MAX_CACHED_MESSAGES_PER_THREAD:])
    return merged


def find_candidate_secrets(reply: str, redacted_request: str) -> set[str]:
    """Return the words of `reply` that could be the password or PIN in `redacted_request`."""
    patterns = [p for marker, p in _CANDIDATE_PATTERNS.items() if marker in redacted_request]
    words = _split_words(reply) - _split_words(redacted_request) if patterns else set()
    return {word for word in words if any(pattern.fullmatch(word) for pattern in patterns)}


def is_same_text(stored: str, text: str) -> bool:
    """Return whether `stored` equals `text`, except for words redacted as repeated secrets."""
    if stored == text or KnownSecrets.marker not in stored:
        return stored == text
    stored_words, words = (t.replace(KnownSecrets.marker, "\0").split() for t in (stored, text))
    return len(stored_words) == len(words) and all(
        old == new or "\0" in old for old, new in zip(stored_words, words, strict=True)
    )


def _split_words(text: str) -> set[str]:
    return {word.strip("*_.:?") for word in _WORD_PATTERN.findall(text)}
