"""Checks a normalized number or date against the digits of its quote, in any locale."""

import unicodedata
from collections.abc import Iterable, Iterator, Set
from datetime import date
from decimal import Decimal
from itertools import combinations, pairwise

import regex

# A text with more numbers is a table, in which some product would match by chance.
MAX_NUMBERS_TO_MULTIPLY = 4
MAX_NUMBER_LENGTH = 25

NUMBER_PATTERN = regex.compile(
    r"(?:\d{1,3}(?:[\p{Zs}'’]\d{3}){1,6}(?!\d)|\d++|(?<![\w.])(?=\.\d))(?:[.,٫٬．，]\d++)*+"
)
_TIME_PATTERN = regex.compile(r"(?i)(?<!\d)\d\d?(?::\d\d|(?:\.\d\d)? ?[ap]\.?m\b| ?(?:Uhr|時|点))")
_YEAR_PATTERN = regex.compile(r"(?:19|20)\d\d")
# The text between the two parts of an amount such as "4 euros 50", "1h30" or "3万5千".
_COMPOUND_GAP_PATTERN = regex.compile(r" ?[^\s\d,;]{1,12} ?(?:\p{L}{1,3} )?")
_FRACTION_PATTERN = regex.compile(r" ?([¼-¾⅐-⅞])")
# The suffixes that scale a number, by power of ten. One that ends in "*" matches as a prefix.
_SCALE_SUFFIXES = {
    -2: "%* ¢* c p ct cent cents pence centim* céntim* centav*",
    2: "hundred 百* 백*",
    3: "k к grand thousand* tausend tsd duizend tusen tusind tuhat* mil mille mila mii bin ezer "
    "tys tysi* tis tisíc* rb ribu ngàn nghìn тыс* тис* χιλ* 千* 천* ألف الف آلاف هزار אלף "
    "हजार हज़ार হাজার พัน*",
    4: "万* 萬* 만* หมื่น*",
    5: "lac lacs lakh* लाख লাখ แสน*",
    6: "m mm mn mi mil mio mln millio* milló* millon* milh* milio* milj* milyon jt juta tr triệu "
    "млн миллион* мільйон* εκατομ* 百万* 백만* مليون ملايين میلیون מיליון ล้าน*",
    7: "cr crore* करोड़ কোটি 千万* 천만*",
    8: "億* 亿* 억*",
    9: "b bn billion* bilh* md mrd mld milliard* miliar* milyar tỷ млрд миллиард* مليار",
}
_SCALE_PATTERNS = {
    exponent: regex.compile(
        r"(?i)\s?(?:\L<prefixes>|\L<words>(?!\p{L}))",
        prefixes=[suffix[:-1] for suffix in suffixes.split() if suffix.endswith("*")] or ["\0"],
        words=[suffix for suffix in suffixes.split() if not suffix.endswith("*")] or ["\0"],
    )
    for exponent, suffixes in _SCALE_SUFFIXES.items()
}


def normalize_digits(digits: str) -> str:
    """Return `digits`, of any script, in ASCII."""
    return "".join(str(unicodedata.digit(digit)) for digit in digits)


def parse_number(number: str) -> list[Decimal]:
    """Return the values that a match of `NUMBER_PATTERN` has in any locale, likeliest first.

    "1,250" is 1250 or 1.25. A list or a date, such as "1,2,3", gives each of its parts.
    """
    if len(number) > MAX_NUMBER_LENGTH:
        return []
    groups = [normalize_digits(group) or "0" for group in regex.split(r"\D", number)]
    separators = regex.findall(r"\D", number)
    values = []
    if _is_grouped_integer(groups, separators):
        values.append(Decimal("".join(groups)))
    has_fraction = (
        separators and separators[-1] in ".,٫．，" and separators[-1] not in separators[:-1]
    )
    if has_fraction and _is_grouped_integer(groups[:-1], separators[:-1]):
        values.append(Decimal(f"{''.join(groups[:-1])}.{groups[-1]}"))
    if separators == ["."]:
        values.reverse()
    if not values or any(map(str.isspace, separators)):
        values += map(Decimal, groups)
    return values


def _is_grouped_integer(groups: list[str], separators: list[str]) -> bool:
    """Return whether `groups` form an integer, in groups of three or, as in India, of two."""
    if not separators:
        return True
    has_valid_lengths = len(groups[-1]) == 3 and all(len(g) in (2, 3) for g in groups[1:])
    return has_valid_lengths and len(set(separators)) == 1 and not groups[0].startswith("0")


def find_numbers(text: str) -> set[Decimal]:
    """Return every value that a number in `text` can have. "50k" gives 50 and 50000."""
    return {value for match in NUMBER_PATTERN.finditer(text) for value in _iter_values(match)}


def remove_numbers(text: str, values: Set[Decimal]) -> str:
    """Return `text` without the numbers that can have one of `values`."""
    return NUMBER_PATTERN.sub(lambda m: m[0] if values.isdisjoint(_iter_values(m)) else " ", text)


def parse_quantity(quantity: object) -> Decimal:
    """Return a number, or the one number in a text such as "€4,20" or "50k". Otherwise NaN."""
    if isinstance(quantity, int | float | Decimal) and not isinstance(quantity, bool):
        value = Decimal(str(quantity))
    elif len(matches := [*NUMBER_PATTERN.finditer(text := str(quantity))]) == 1:
        value = next(iter(parse_number(matches[0][0])), Decimal("NaN"))
        value *= 1000 if regex.match(r"[kK]\b", text[matches[0].end() :]) else 1
        value *= -1 if text.startswith(("-", "−")) else 1
    else:
        return Decimal("NaN")
    # An event's id hashes its quantity, so 4.2 and 4.20 must have one form.
    return Decimal(f"{value.normalize():f}")


def _iter_values(match: regex.Match[str]) -> Iterator[Decimal]:
    exponents = [e for e, p in _SCALE_PATTERNS.items() if p.match(match.string, match.end())]
    fraction = _FRACTION_PATTERN.match(match.string, match.end())
    for value in parse_number(match[0]):
        yield from (value.scaleb(exponent) for exponent in (0, *exponents))
        if fraction:
            yield value + Decimal(unicodedata.numeric(fraction[1]))


def _iter_derived_values(text: str) -> Iterator[Decimal]:
    """Yield the amounts that take two numbers, such as "1h30" and "3 tickets at 4.50"."""
    matches = list(NUMBER_PATTERN.finditer(text))
    for first, second in pairwise(matches):
        gap = text[first.end() : second.start()]
        if _COMPOUND_GAP_PATTERN.fullmatch(gap):
            for major in _iter_values(first):
                for minor in _iter_values(second):
                    if gap == "/" and minor:
                        yield major / minor
                    elif minor < 100:
                        yield from (major + minor / 100, major + minor / 60, major * 60 + minor)
                    elif major > minor and major not in parse_number(first[0]):
                        yield major + minor
    if len(matches) <= MAX_NUMBERS_TO_MULTIPLY:
        for first, second in combinations(matches, 2):
            yield from (a * b for a in _iter_values(first) for b in _iter_values(second))


def is_number_contradicted(number: Decimal, quote: str, date_phrases: Iterable[str] = ()) -> bool:
    """Return whether `quote` has digits, and none of its readings is `number`.

    The digits of a time of day, or of one of `date_phrases`, contradict nothing.
    """
    derived = (round(float(value), 2) for value in _iter_derived_values(quote))
    if abs(number) in find_numbers(quote) or abs(float(number)) in derived:
        return False
    for phrase in date_phrases:
        quote = quote.replace(phrase, " ")
    return bool(NUMBER_PATTERN.search(_TIME_PATTERN.sub(" ", quote)))


def is_date_contradicted(day: date, quote: str) -> bool:
    """Return whether `quote` names a year in digits, with a year or a day other than `day`."""
    numbers = [normalize_digits(digits) for digits in regex.findall(r"(?<!\d)\d{1,4}(?!\d)", quote)]
    years = {int(number) for number in numbers if _YEAR_PATTERN.fullmatch(number)}
    days = {int(number) for number in numbers if int(number) <= 31}
    return bool(years) and (day.year not in years or bool(days and day.day not in days))
