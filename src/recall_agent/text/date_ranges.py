"""Finds the days, weeks, months and years that a text names, in English or in digits.

Regular expressions find the phrases, because date search libraries match "may" and "sat" and split
"May 2023" in two. dateutil then parses the calendar dates.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from dateutil.parser import parse
from dateutil.relativedelta import relativedelta

Interval = tuple[datetime, datetime]
_PhraseParser = Callable[[re.Match[str], datetime, bool], list[Interval]]

# Two-digit years follow POSIX: 69 to 99 are in the 20th century.
_MAX_TWO_DIGIT_YEAR = 2068

_UNITS = {
    "day": relativedelta(days=1),
    "week": relativedelta(weeks=1),
    "month": relativedelta(months=1),
    "year": relativedelta(years=1),
}
_WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_NUMBER_WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_COUNTS = {"a": 1, "a couple of": 2, "a few": 3} | {
    word: n for n, word in enumerate(_NUMBER_WORDS, 1)
}
_DIRECTIONS = {"last": -1, "past": -1, "previous": -1, "this": 0, "next": 1, "coming": 1}
_DAY_OFFSETS = {
    "day before yesterday": -2,
    "yesterday": -1,
    "last night": -1,
    "today": 0,
    "tonight": 0,
    "this morning": 0,
    "this afternoon": 0,
    "this evening": 0,
    "tomorrow": 1,
    "day after tomorrow": 2,
}

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_DAY = r"(?:[0-2]?\d|3[01])(?:st|nd|rd|th)?"
_YEAR = r"(?:19|20)\d\d"
_YEAR_SUFFIX = rf"\.?(?:,? ?|-| of )(?P<year>{_YEAR}|'\d\d)"
_WEEKDAY_PREFIX = rf"(?:(?:{'|'.join(_WEEKDAYS)}),? (?:the )?)?"
_DIRECTION = rf"(?P<direction>{'|'.join(_DIRECTIONS)})"
_AMOUNT = rf"(?P<count>\d{{1,3}}|{'|'.join(_COUNTS)}) (?P<unit>{'|'.join(_UNITS)})s?"
_AFTER_PREPOSITION = r"(?:(?<=\bin )|(?<=\bof )|(?<=\bduring )|(?<=\bsince )|(?<=\buntil ))"


@dataclass(frozen=True)
class DateRange:
    phrase: str
    start: datetime
    end: datetime
    """Exclusive."""
    is_relative: bool
    """Whether the phrase is relative to today: true for "tomorrow", false for "Tuesday"."""


def find_date_ranges(text: str, now: datetime, *, prefer_future: bool = False) -> list[DateRange]:
    """Return the date ranges in `text`, in order of occurrence and in the time zone of `now`.

    With `prefer_future`, "on Friday" or "in March" resolves to the next occurrence instead of the
    previous one. A date that is valid both day first and month first, such as 03/04/2023, yields
    both ranges.
    """
    today = now.replace(hour=0, minute=0, second=0, microsecond=0)
    matches: list[tuple[int, DateRange]] = []
    for pattern, parser in _RULES:
        for match in pattern.finditer(text):
            # Mask the match, so that "May 2023" is not matched again inside "3 May 2023".
            text = text[: match.start()] + "_" * len(match[0]) + text[match.end() :]
            is_relative = parser in _RELATIVE_PARSERS
            with suppress(ValueError, OverflowError):  # outside the range of `datetime`
                for interval in parser(match, today, prefer_future):
                    matches.append((match.start(), DateRange(match[0], *interval, is_relative)))
    return [date_range for _, date_range in sorted(matches, key=lambda pair: pair[0])]


def _parse_calendar_date(
    unit: str, match: re.Match[str], today: datetime, prefer_future: bool
) -> list[Interval]:
    phrase = re.sub(r"(?i),|\bthe\b|\bof\b|(?<=[a-z])\.|\.(?= ?[a-z])", " ", match[0])
    phrase, year = phrase.replace("'", " 20"), match.groupdict().get("year") or ""
    # With dots the day comes first. With other separators either order is possible.
    day_first_options = [False, True] if re.match(r"\d\d?[/-]\d", phrase) else [False]
    intervals = []
    for day_first in [True] if re.match(r"\d\d?\.\d", phrase) else day_first_options:
        with suppress(ValueError):  # invalid date
            # Default to a leap year, so that 29 February parses without a year.
            leap_year = today.replace(2024, 1, 1)
            date = parse(phrase.replace(".", "/"), default=leap_year, dayfirst=day_first)
            if 0 < len(year) < 4 and date.year > _MAX_TWO_DIGIT_YEAR:
                date -= _UNITS["year"] * 100
            if not year:
                date = _find_occurrence(
                    today, prefer_future, relativedelta(month=date.month, day=date.day)
                )
            intervals.append(expand_to_unit(unit, date))
    return list(dict.fromkeys(intervals))


def _parse_relative_day(
    match: re.Match[str], today: datetime, prefer_future: bool
) -> list[Interval]:
    return [expand_to_unit("day", today + _UNITS["day"] * _DAY_OFFSETS[match[0].lower()])]


def _parse_offset(match: re.Match[str], today: datetime, prefer_future: bool) -> list[Interval]:
    sign = -1 if match[0].lower().endswith("ago") else 1
    unit = match["unit"].lower()
    return [expand_to_unit(unit, today + _UNITS[unit] * (sign * _parse_count(match)))]


def _parse_window(match: re.Match[str], today: datetime, prefer_future: bool) -> list[Interval]:
    unit_count = _get_direction(match) * _parse_count(match)
    other_end = today + _UNITS[match["unit"].lower()] * unit_count
    return [(min(today, other_end), max(today, other_end) + _UNITS["day"])]


def _parse_relative_unit(
    match: re.Match[str], today: datetime, prefer_future: bool
) -> list[Interval]:
    unit = match["unit"].lower()
    if unit != "weekend":
        return [expand_to_unit(unit, today + _UNITS[unit] * _get_direction(match))]
    _, monday = expand_to_unit("week", today + _UNITS["week"] * _get_direction(match))
    return [(monday - _UNITS["day"] * 2, monday)]


def _parse_weekday(match: re.Match[str], today: datetime, prefer_future: bool) -> list[Interval]:
    direction = _get_direction(match)
    forward = direction > 0 if direction else prefer_future
    weekday = _WEEKDAYS.index(match["weekday"].lower())
    offset = relativedelta(days=direction - (0 if forward else 6), weekday=weekday)
    return [expand_to_unit("day", today + offset)]


def _parse_month_name(match: re.Match[str], today: datetime, prefer_future: bool) -> list[Interval]:
    direction = _get_direction(match)
    month = relativedelta(month=_MONTHS.index(match["month"][:3].lower()) + 1)
    origin = today.replace(day=1) + _UNITS["month"] * direction
    forward = direction > 0 if direction else prefer_future
    return [expand_to_unit("month", _find_occurrence(origin, forward, month))]


def _find_occurrence(origin: datetime, forward: bool, time_of_year: relativedelta) -> datetime:
    """Return the next `time_of_year` from `origin` if `forward`, otherwise the previous one."""
    this_year = origin + time_of_year
    if this_year == origin or (this_year > origin) == forward:
        return this_year
    return origin + _UNITS["year"] * (1 if forward else -1) + time_of_year


def expand_to_unit(unit: str, day: datetime) -> Interval:
    """Return the start and exclusive end of the calendar `unit` that contains `day`."""
    start = {
        "day": day,
        "week": day - _UNITS["day"] * day.weekday(),
        "month": day.replace(day=1),
        "year": day.replace(month=1, day=1),
    }[unit]
    return start, start + _UNITS[unit]


def _get_direction(match: re.Match[str]) -> int:
    return _DIRECTIONS[(match["direction"] or "this").lower()]


def _parse_count(match: re.Match[str]) -> int:
    return _COUNTS.get(match["count"].lower()) or int(match["count"])


_parse_day, _parse_month, _parse_year = (
    partial(_parse_calendar_date, unit) for unit in ("day", "month", "year")
)
_RELATIVE_PARSERS = (_parse_relative_day, _parse_offset, _parse_window, _parse_relative_unit)

_PATTERNS: list[tuple[str, _PhraseParser]] = [
    (rf"(?P<year>{_YEAR})([./-])[01]?\d\2[0-3]?\d", _parse_day),
    (rf"(?<!\d\.)[0-3]?\d([./-])[0-3]?\d\1(?P<year>{_YEAR}|\d\d)(?!\.\d)", _parse_day),
    (rf"{_WEEKDAY_PREFIX}{_DAY}(?: of |\.? ?|-){_MONTH}(?:{_YEAR_SUFFIX})?", _parse_day),
    (rf"{_WEEKDAY_PREFIX}{_MONTH}\.? ?(?:the )?{_DAY}(?!\d)(?:{_YEAR_SUFFIX})?", _parse_day),
    (rf"{_MONTH}{_YEAR_SUFFIX}", _parse_month),
    (rf"[01]?\d[/.](?P<year>{_YEAR})", _parse_month),
    (r"(?<=\bon )[0-3]?\d/[0-3]?\d", _parse_day),
    (rf"{_AFTER_PREPOSITION}(?P<year>{_YEAR})", _parse_year),
    ("|".join(_DAY_OFFSETS), _parse_relative_day),
    (rf"{_DIRECTION} {_AMOUNT}", _parse_window),
    (rf"{_AMOUNT} (?:ago|from now)", _parse_offset),
    (rf"in {_AMOUNT}", _parse_offset),
    (rf"{_DIRECTION} (?P<unit>weekend|week|month|year)", _parse_relative_unit),
    (rf"(?:{_DIRECTION} )?(?P<weekday>{'|'.join(_WEEKDAYS)})", _parse_weekday),
    (rf"(?:{_DIRECTION} |{_AFTER_PREPOSITION})(?P<month>{_MONTH})(?<!this may)", _parse_month_name),
]

_RULES = [(re.compile(rf"(?ai)\b(?:{pattern})\b"), parser) for pattern, parser in _PATTERNS]
