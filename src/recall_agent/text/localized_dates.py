"""Finds the date ranges that a query names in languages other than English.

dateparser supplies each language's vocabulary and parses the phrases. Its own search is not used,
because it matches many short words as dates. Language detection and parsing run only if the text
contains a date phrase.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from functools import cache
from typing import Any

import regex

from recall_agent.text.analyzer import extract_terms
from recall_agent.text.date_ranges import Interval, expand_to_unit

_UNITS = ("day", "week", "month", "year")
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
_ENGLISH_STOP_WORD = re.compile(r"(?i)\b(the|what|when|where|which|who|how|you|did|with|and)\b")
# For a short text, the top-ranked language may be a close relative of the correct one.
MAX_LANGUAGES, MAX_LIKELIHOOD_GAP = 3, 15


def find_non_english_date_ranges(
    text: str, terms: Collection[str], now: datetime
) -> list[Interval]:
    if _ENGLISH_STOP_WORD.search(text):
        return []
    candidates = {code for term in terms for code in _index_languages_by_term().get(term, ())}
    if not any(_compile_date_pattern(language).search(text.lower()) for language in candidates):
        return []
    from py3langid import rank

    # "Hier" is yesterday in French and here in German.
    ranking = rank(text)[:MAX_LANGUAGES]
    for language, likelihood in ranking:
        is_likely = likelihood >= ranking[0][1] - MAX_LIKELIHOOD_GAP and language in candidates
        if is_likely and (intervals := list(_parse_intervals(text.lower(), language, now))):
            return intervals
    return []


def _parse_intervals(text: str, language: str, now: datetime) -> Iterator[Interval]:
    from dateparser.date import DateDataParser

    today = now.replace(hour=0, minute=0, second=0, microsecond=0)
    settings: Any = {"RELATIVE_BASE": today.replace(tzinfo=None), "PREFER_DATES_FROM": "past"}
    # Only the Japanese locale parses a day with no year, as in 5月3日.
    parser = DateDataParser([language, "ja"], settings=settings)
    for phrase in _compile_date_pattern(language).finditer(text):
        parsed = parser.get_date_data(phrase[0])
        if parsed.date_obj and parsed.period in _UNITS and 1900 < parsed.date_obj.year < 2200:
            yield expand_to_unit(parsed.period, datetime.combine(parsed.date_obj, today.timetz()))


@cache
def _load_locales() -> dict[str, dict[str, Any]]:
    """Return dateparser's locale data for each language except English."""
    from dateparser.data.languages_info import language_order
    from dateparser.languages.loader import default_loader

    locales = default_loader.get_locale_map(languages=[x for x in language_order if x != "en"])
    return {language: locale.info for language, locale in locales.items()}


@cache
def _index_languages_by_term() -> dict[str, set[str]]:
    """Map the longest term of each date phrase to the languages that have that phrase."""
    languages = defaultdict(set)
    for language, locale in _load_locales().items():
        months = _list_translations(locale, _MONTHS)
        for phrase in [*_list_day_phrases(locale), *months, *_list_offset_patterns(locale)]:
            languages[max(extract_terms(phrase), key=len, default="")].add(language)
    # A locale that lacks a translation falls back on the English word.
    english_terms = extract_terms(
        f"today yesterday tomorrow last next {_MONTHS} {_WEEKDAYS} {' '.join(_UNITS)}"
    )
    return {term: codes for term, codes in languages.items() if term not in english_terms}


@cache
def _compile_date_pattern(language: str) -> regex.Pattern[str]:
    locale = _load_locales()[language]
    if "no_word_spacing" in locale or language in ("ko", "th"):
        boundary, count = "", r"\d+"
        calendar = r"(?:\d{4} ?[年년] ?)?\d\d? ?[月월](?: ?\d\d? ?[日일])?"
    else:
        boundary, count = r"\b", r"\w+"
        # A two-letter word may separate the parts, as in "3 de mayo de 2023".
        separator = r"\.? (?:\w\w )?"
        months = "|".join(map(regex.escape, _list_translations(locale, _MONTHS)))
        calendar = rf"(?:\d\d?{separator})?(?:{months})(?:{separator}\d{{4}})?"
    offsets = (phrase.replace("#", count) for phrase in _list_offset_patterns(locale))
    days = map(regex.escape, _list_day_phrases(locale))
    phrases = sorted([*days, *offsets], key=len, reverse=True)
    return regex.compile(f"{boundary}(?:{'|'.join([calendar, *phrases])}){boundary}")


def _list_day_phrases(locale: dict[str, Any]) -> list[str]:
    return _list_relative_phrases(locale, "relative-type") + _list_translations(locale, _WEEKDAYS)


def _list_offset_patterns(locale: dict[str, Any]) -> list[str]:
    """Return patterns such as "vor # tagen", where "#" is a placeholder for the count."""
    patterns = _list_relative_phrases(locale, "relative-type-regex")
    return [re.sub(r"\(\\d[^)]*\)", "#", pattern) for pattern in patterns]


def _list_relative_phrases(locale: dict[str, Any], table: str) -> list[str]:
    """Return the phrases of `table` with a unit in `_UNITS`, which excludes hours and minutes."""
    entries = locale.get(table, {}).items()
    return [p.lower() for key, phrases in entries if set(key.split()) & {*_UNITS} for p in phrases]


def _list_translations(locale: dict[str, Any], english_names: str) -> list[str]:
    """Translate `english_names`, omitting abbreviations, which are often ordinary words too."""
    names = []
    for forms in (locale.get(name, []) for name in english_names.split()):
        max_length = max(map(len, forms), default=0)
        names += [form.lower() for form in forms if len(form) >= max(min(max_length, 4), 2)]
    return names
