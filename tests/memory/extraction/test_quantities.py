from datetime import date
from decimal import Decimal

import pytest

from recall_agent.memory.extraction.quantities import (
    is_date_contradicted,
    is_number_contradicted,
    parse_quantity,
)

# Each case is (quote, numbers that agree with it, numbers that it contradicts).
NUMBER_CASES = [
    ("coffee was $4.20", "4.2", "42 420 4 20"),
    ("4,20 € für Kaffee", "4.2", "420 4"),
    ("rent of 1,250.50", "1250.5", "1.25 1250 125050"),
    ("Miete: 1.250,50", "1250.5", "1.25 1250"),
    ("8,381 steps", "8381 8.381", "8318 381"),
    ("1\u202f250,50 €", "1250.5", "1250"),
    ("CHF 1'250.50", "1250.5", "250.5"),
    ("₹1,25,000", "125000", "1250"),
    ("دفعت ٤٫٥ دينار", "4.5", "45"),
    ("１，２００円", "1200", "120"),
    ("only .5 kg", "0.5", "5"),
    ("a budget of 50k", "50000", "5000 500000"),
    ("1,5 Mio. Euro", "1500000", "15000000 1500"),
    ("花了3万5千元", "35000", "3500"),
    ("2 lakh", "200000", "2000"),
    ("12 euros", "12", "120 1200 12000 21"),
    ("5 kebabs", "5", "5000"),
    ("4 euros 50", "4.5", "450"),
    ("ran 1h30", "90 1.5", "130"),
    ("1½ hours", "1.5", "11"),
    ("3 tickets at 4.50 each", "13.5 4.5", "12"),
    ("it was -5 degrees", "-5", "-6"),
    ("twelve euros", "12", ""),
    ("five km at 7:30", "5", ""),
]


@pytest.mark.parametrize(("quote", "agreeing", "contradicted"), NUMBER_CASES)
def test_a_number_must_agree_with_the_digits_of_its_quote(quote, agreeing, contradicted):
    numbers = f"{agreeing} {contradicted}".split()
    assert [n for n in numbers if is_number_contradicted(Decimal(n), quote)] == contradicted.split()


def test_a_date_must_agree_with_a_year_and_day_in_digits():
    quote = "am 3. Mai 1990 geboren"
    assert not is_date_contradicted(date(1990, 5, 3), quote)
    assert is_date_contradicted(date(1991, 5, 3), quote)
    assert is_date_contradicted(date(1990, 5, 13), quote)
    assert not is_date_contradicted(date(1990, 5, 3), "I turn 35 tomorrow")


def test_a_quantity_has_one_form_however_it_is_written():
    assert {str(parse_quantity(q)) for q in (4.2, "4.20", "€4,20", "4.2 EUR")} == {"4.2"}
    assert {str(parse_quantity(q)) for q in (5e4, 50_000, "50,000", "50k")} == {"50000"}
    assert all(parse_quantity(q).is_nan() for q in ("twelve", "3 or 4", True, float("nan")))
