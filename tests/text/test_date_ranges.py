from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recall_agent.text.date_ranges import find_date_ranges

WEDNESDAY = datetime(2024, 3, 6, 0, 30, tzinfo=ZoneInfo("Pacific/Auckland"))


def find_formatted_ranges(text: str, *, prefer_future: bool = False) -> list[str]:
    date_ranges = find_date_ranges(text, WEDNESDAY, prefer_future=prefer_future)
    return [
        f"{date_range.start:%F}+{(date_range.end - date_range.start).days}"
        for date_range in date_ranges
    ]


@pytest.mark.parametrize(
    "date_text",
    [
        "29.12.2023",
        "29/12/2023",
        "12/29/23",
        "29-12-23",
        "2023-12-29",
        "2023/12/29",
        "29 December, 2023",
        "the 29th of dec 2023",
        "29-Dec-2023",
        "29dec2023",
        "December 29,2023",
        "Dec. 29th '23",
        "Friday, December 29, 2023",
        "29 Dec",
        "dec 29",
        "29/12",
    ],
)
def test_a_date_is_parsed_in_many_formats(date_text: str) -> None:
    assert find_formatted_ranges(f"What happened on {date_text}?") == ["2023-12-29+1"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("My exam is tomorrow", "2024-03-07+1"),
        ("the day before yesterday", "2024-03-04+1"),
        ("this week", "2024-03-04+7"),
        ("last weekend", "2024-03-02+2"),
        ("next Friday", "2024-03-08+1"),
        ("next Wednesday", "2024-03-13+1"),
        ("last Wednesday", "2024-02-28+1"),
        ("in three days", "2024-03-09+1"),
        ("2 months ago", "2024-01-01+31"),
        ("over the past two weeks", "2024-02-21+15"),
        ("last March", "2023-03-01+31"),
        ("May 2023", "2023-05-01+31"),
        ("May '23", "2023-05-01+31"),
        ("Nov '99", "1999-11-01+30"),
        ("on 12/29", "2023-12-29+1"),
        ("05/31/12", "2012-05-31+1"),
        ("15.06.70", "1970-06-15+1"),
        ("05/2023", "2023-05-01+31"),
        ("in 2022", "2022-01-01+365"),
        ("03.04.2023", "2023-04-03+1"),
        ("2023-04-03", "2023-04-03+1"),
        ("on 29 Feb", "2024-02-29+1"),
    ],
)
def test_a_phrase_resolves_to_its_date_range(text: str, expected: str) -> None:
    assert find_formatted_ranges(text) == [expected]


def test_a_bare_weekday_or_month_follows_the_future_flag() -> None:
    assert find_formatted_ranges("on Monday, or in June") == ["2024-03-04+1", "2023-06-01+30"]
    assert find_formatted_ranges("on Monday, or in June", prefer_future=True) == [
        "2024-03-11+1",
        "2024-06-01+30",
    ]


def test_an_ambiguous_date_yields_both_interpretations() -> None:
    assert find_formatted_ranges("03/04/2023") == ["2023-03-04+1", "2023-04-03+1"]


@pytest.mark.parametrize(
    "text",
    ["May I sit?", "this may help", "1/2 a cup", "order 2023", "10.0.12.14", "31.02.2023", ""],
)
def test_date_like_text_is_not_parsed(text: str) -> None:
    assert find_formatted_ranges(text) == []


def test_only_phrases_relative_to_today_are_flagged_as_relative() -> None:
    date_ranges = find_date_ranges("Tomorrow, 3 May and 3 May 2023", WEDNESDAY)
    assert [(date_range.phrase, date_range.is_relative) for date_range in date_ranges] == [
        ("Tomorrow", True),
        ("3 May", False),
        ("3 May 2023", False),
    ]


TEXT_FRAGMENTS = [
    "last ",
    "in ",
    "on ",
    "may",
    "Feb",
    "30",
    "0",
    "999",
    "2023",
    "/",
    ".",
    " ",
    " years",
]


@given(st.lists(st.sampled_from([*TEXT_FRAGMENTS, "paſt week", "thİs week", "٣"])).map("".join))
def test_any_text_gives_well_formed_date_ranges(text: str) -> None:
    assert all(
        date_range.start < date_range.end for date_range in find_date_ranges(text, WEDNESDAY)
    )
