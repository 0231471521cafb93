"""Redaction rules for card, bank account and social security numbers."""

import re
import string
from collections.abc import Callable

from stdnum import iban, luhn

from recall_agent.memory.redaction.rule import Rule, is_labelled_as_id

# Issuer prefixes with their lengths. Timestamps and most ids fail here, before the checksum.
_CARD_PATTERN = re.compile(
    r"4\d{12}|3[0689]\d{12}|3[47]\d{13}|(?:2[2-7]|35|[4-6]\d)\d{14}|[46]\d{18}"
)
_SEP = r"[\s.\-‐‑–]{1,3}"
_SSN_LABEL = r"(?i:ssn|social(?:[ _-]security)?)"
_CARD_LENGTHS, _IBAN_LENGTHS = range(13, 20), range(15, 35)
_LETTERS_AS_NUMBERS = {ord(letter): str(int(letter, 36)) for letter in string.ascii_letters}
_GROUP_PATTERN = re.compile(r"\w+")


def _find_longest_valid_prefix(
    candidate: str, lengths: range, is_valid: Callable[[str], bool]
) -> str:
    """Return the longest valid run of leading groups. An expiry date or a word may follow it."""
    compact = longest = ""
    for group in _GROUP_PATTERN.finditer(candidate):
        compact += group[0]
        if len(compact) in lengths and is_valid(compact):
            longest = candidate[: group.end()]
    return longest


def _is_card_number(digits: str) -> bool:
    ascii_digits = str(int(digits)).zfill(len(digits))
    return bool(_CARD_PATTERN.fullmatch(ascii_digits)) and luhn.is_valid(ascii_digits)


def _extract_card_number(match: re.Match[str]) -> str:
    card = _find_longest_valid_prefix(match["value"], _CARD_LENGTHS, _is_card_number)
    return "" if card and is_labelled_as_id(match) else card


def _is_iban(number: str) -> bool:
    # The library also verifies the checksum, but is ten times slower to reject invalid codes.
    has_valid_checksum = int((number[4:] + number[:4]).translate(_LETTERS_AS_NUMBERS)) % 97 == 1
    return has_valid_checksum and iban.is_valid(number, check_country=False)


def _extract_iban(match: re.Match[str]) -> str:
    return _find_longest_valid_prefix(match["value"], _IBAN_LENGTHS, _is_iban)


def _extract_unless_id(match: re.Match[str]) -> str:
    return "" if is_labelled_as_id(match) else match["value"]


# Candidates are matched in a lookahead, so that an invalid one does not consume an overlapping one.
NUMBER_RULES = (
    Rule(
        "IBAN",
        r"""\b(?=(?P<value> [A-Za-z]{2} [0-9]{2} (?:[\s-]?[A-Za-z0-9]){11,30} ))""",
        _extract_iban,
    ),
    Rule(
        "card number",
        rf"""(?=\d{{4}}) (?<![A-Za-z\d+]) (?<!\d\.)
        (?=(?P<value> \d{{13,19}} | \d{{4,8}} (?:{_SEP}\d{{4,8}}){{1,3}} (?:{_SEP}\d{{1,3}})? )
           (?![A-Za-z\d]) )""",
        _extract_card_number,
    ),
    Rule(
        "social security number",
        r"""(?P<value> \d (?<![A-Za-z\d+-]\d) (?<!\d[ ]\d) \d\d ([-‑– ]) \d\d \2 \d{4} )
        (?![A-Za-z\d] | -\d)""",
        _extract_unless_id,
    ),
    Rule(
        "social security number",
        rf"{_SSN_LABEL} \D{{0,24}} (?P<value> \d{{3}} [-. ]? \d\d [-. ]? \d{{4}} ) (?!\d)",
        keywords=("ssn", "social"),
    ),
)
