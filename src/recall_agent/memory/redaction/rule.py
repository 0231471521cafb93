"""A redaction rule: a pattern that matches candidates, and a function that validates them."""

import re
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

# Markers are stored in redacted text, so the prefix must not change.
MARKER_PREFIX = "[redacted"

_ID_LABEL_PATTERN = re.compile(
    r"\b(?:order|invoice|tracking|ticket|reference|ref|serial|part|commit|hash|checksum|id)"
    r"""(?:[ _-]?(?:id|number|no\.?|is|was))*[\s"':=#]*$""",
    re.IGNORECASE,
)


class SecretSpan(NamedTuple):
    start: int
    end: int
    marker: str


def to_lowercase(text: str) -> str:
    """Lowercase `text` and preserve its length. `str.lower` maps "İ" to two characters."""
    return text.replace("İ", "i").lower()


def is_labelled_as_id(match: re.Match[str]) -> bool:
    """Return whether a label such as "order number" directly precedes `match`."""
    start = match.start()
    return bool(_ID_LABEL_PATTERN.search(match.string, max(0, start - 30), start))


class Rule:
    """A detector for one type of secret.

    Args:
        name: The type of secret, as it appears in the marker.
        pattern: A verbose regular expression with a group named `value`. It must scan a bounded
            length or consume what it scans: a long scan that fails makes the time quadratic.
        extract_secret: Returns the prefix of `value` that is a secret, or "" if there is none.
        keywords: An optimization. If given, `pattern` runs only on text that contains one.
    """

    def __init__(
        self,
        name: str,
        pattern: str,
        extract_secret: Callable[[re.Match[str]], str] = itemgetter("value"),
        keywords: tuple[str, ...] = (),
    ) -> None:
        self.marker = f"{MARKER_PREFIX} {name}]"
        self._pattern = re.compile(pattern, re.VERBOSE)
        self._extract_secret = extract_secret
        self._keywords = keywords

    def find_secrets(self, text: str, lowercase: str) -> list[SecretSpan]:
        if self._keywords and not any(map(lowercase.__contains__, self._keywords)):
            return []
        return [
            SecretSpan(match.start("value"), match.start("value") + len(secret), self.marker)
            for match in self._pattern.finditer(text)
            if (secret := self._extract_secret(match))
        ]
