import pytest
from hypothesis import given
from hypothesis import strategies as st

from recall_agent.text.analyzer import (
    build_document_vector,
    build_query_vector,
    derive_term_id,
    extract_terms,
)


def test_terms_are_stemmed_and_stop_words_dropped() -> None:
    assert extract_terms("She's been Running to the beaches") == ["run", "beach"]


@pytest.mark.parametrize(
    ("document", "query"),
    [
        ("Meet me at the Café", "cafe"),
        ("I live in Łódź", "lodz"),
        ("Hauptstraße", "HAUPTSTRASSE"),
        ("私はパクチーが嫌いです", "パクチーは好き？"),
        ("我对花生过敏", "花生"),
        ("我的猫很可爱", "猫"),
        ("저는 고양이를 키워요", "고양이가"),
        ("ฉันแพ้กุ้ง", "กุ้ง"),
        ("मुझे किताबें पसंद हैं", "किताबें"),
        ("Я живу в Москве", "москве"),
        ("أحب القَهْوَة", "القهوة"),
        ("新しいiPhoneを買った", "iphone"),
    ],
)
def test_terms_match_in_any_script(document: str, query: str) -> None:
    assert build_document_vector(document).keys() & build_query_vector(query).keys()


def test_term_weight_decreases_with_document_length() -> None:
    term_id = derive_term_id("bee")
    assert (
        build_document_vector("bees")[term_id]
        > build_document_vector("bees honey wax hive smoke")[term_id]
    )


@given(st.text(st.characters()))
def test_any_text_gives_a_vector_that_qdrant_accepts(text: str) -> None:
    assert all(
        0 <= term < 2**32 and weight > 0 for term, weight in build_document_vector(text).items()
    )
