"""Retrieval in languages other than English."""

from datetime import UTC, datetime, timedelta

import pytest

from recall_agent.memory.retrieval.query import needs_multilingual_embedder
from recall_agent.text.analyzer import extract_terms
from recall_agent.text.localized_dates import find_non_english_date_ranges
from tests.memory.retrieval.test_pipeline import build_messages

WEDNESDAY = datetime(2024, 3, 6, 9, tzinfo=UTC)


def list_date_ranges(text):
    date_ranges = find_non_english_date_ranges(text, extract_terms(text), WEDNESDAY)
    return [f"{start:%F}+{(end - start).days}" for start, end in date_ranges]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Was haben wir gestern gemacht?", "2024-03-05+1"),
        ("Worüber sprachen wir vor drei Tagen?", "2024-03-03+1"),
        ("Was war am 3. März 2023 los?", "2023-03-03+1"),
        ("Was habe ich am Montag gekocht?", "2024-03-04+1"),
        ("Wohin bin ich im Oktober gereist?", "2023-10-01+31"),
        ("Qu'avons-nous fait hier ?", "2024-03-05+1"),
        ("¿Qué hicimos la semana pasada?", "2024-02-26+7"),
        ("¿Qué pasó el 3 de mayo de 2023?", "2023-05-03+1"),
        ("Что мы делали вчера?", "2024-03-05+1"),
        ("Dün ne yaptık?", "2024-03-05+1"),
        ("ماذا فعلنا أمس؟", "2024-03-05+1"),
        ("我们昨天做了什么？", "2024-03-05+1"),
        ("我2023年5月3日去了哪里？", "2023-05-03+1"),
        ("5月3日我做了什么", "2023-05-03+1"),
        ("เมื่อวานเราทำอะไร", "2024-03-05+1"),
        ("先週の会議はどうでしたか", "2024-02-26+7"),
        ("어제 뭐 했지?", "2024-03-05+1"),
    ],
)
def test_date_range_is_parsed(text, expected):
    assert list_date_ranges(text) == [expected]


@pytest.mark.parametrize(
    "text",
    ["Was haben wir hier?", "Die Suppe war so gut.", "Me gusta el mar.", "我喜欢月亮", "bees", ""],
)
def test_ordinary_words_are_not_parsed_as_dates(text):
    assert list_date_ranges(text) == []


@pytest.mark.parametrize(("word", "days"), [("gestern", 1), ("heute", 0)])
async def test_date_match_alone_retrieves_a_passage(user, word, days):
    await user.add_messages(
        build_messages("Das Getriebe klappert.", at=WEDNESDAY - timedelta(days))
    )
    await user.add_messages(
        build_messages("Wir haben Kuchen gemacht.", thread="b", at=WEDNESDAY - timedelta(9))
    )
    result = await user.recall(f"Was haben wir {word} gemacht?", at=WEDNESDAY)
    assert "date" in next(item for item in result.items if "Getriebe" in item.text).signals


async def test_script_unsupported_by_the_embedder_is_ranked_by_sparse_score(user):
    await user.add_messages(build_messages("我的上司喜欢阅读。", thread="a"))
    await user.add_messages(build_messages("今天天气不错。", thread="b"))
    [item] = (await user.recall("上司有什么爱好？")).items
    assert item.message_ids == ["a0"]


JAPANESE_TEXTS = [
    "妹は大阪に住んでいます。",
    "猫の名前はミケです。",
    "りんごとみかんをよく食べます。",
    "私は毎朝走っています。",
    "最近眠れないんですが、どうしたらいいですか？",
]


@pytest.mark.parametrize(
    ("query", "expected_indexes"),
    [
        ("私の妹はどこに住んでいますか？", [0]),
        ("猫の名前は何ですか？", [1]),
        ("りんごは好きですか？", [2]),
        ("フランスの首都はどこですか？", []),
    ],
)
async def test_japanese_function_words_alone_do_not_match(user, query, expected_indexes):
    for n, text in enumerate(JAPANESE_TEXTS):
        await user.add_messages(build_messages(text, thread=f"{n}-"))
    items = (await user.recall(query)).items
    assert [item.message_ids for item in items] == [[f"{n}-0"] for n in expected_indexes]


async def test_non_english_memory_needs_a_multilingual_embedder(user):
    await user.add_messages(build_messages("I keep three beehives behind the garden shed."))
    assert not needs_multilingual_embedder([user.repository])
    german_texts = (
        "Im Sommer fliegen wir nach Kreta.",
        "Der Drucker klemmt schon wieder seit Tagen.",
    )
    await user.add_messages(build_messages(*german_texts, thread="b"))
    assert needs_multilingual_embedder([user.repository])
