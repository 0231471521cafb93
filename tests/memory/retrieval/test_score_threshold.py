"""Queries that need no memory retrieve nothing, and similar ones that need it are answered."""

from recall_agent.memory.records import get_current_time
from tests.memory.retrieval.test_pipeline import build_messages

SMALL_TALK = [
    "Thanks, that's all.",
    "ok thanks bye",
    "Hello, how have you been?",
    "👍",
    "Danke, das war alles.",
    "Merci, à demain !",
    "Спасибо, пока",
    "好的谢谢",
    "ありがとうございます、以上です",
]


async def test_small_talk_does_not_retrieve_earlier_small_talk(user):
    await user.add_messages(build_messages(*SMALL_TALK))
    await user.set_fact("user", "name", "Dana", importance=1)
    for text in SMALL_TALK:
        result = await user.recall(text, profile_tokens=100, recent=["Thanks for the plan"])
        assert (text, result.text, "Dana" in result.profile) == (text, "", True)
    assert "bye" in (await user.search("thanks")).text


async def test_short_query_with_the_words_of_small_talk_is_answered(user):
    expected_by_query = {
        "weekend": "I sail every weekend.",
        "How is my job going?": "My job is stressful.",
        "Thanks, where is Ana?": "Ana is in Porto.",
        "Was ist morgen?": "Morgen ist die Prüfung.",
        "明天": "明天我去看牙医。",
    }
    await user.add_messages(build_messages(*expected_by_query.values()))
    for query, expected in expected_by_query.items():
        assert expected in (await user.recall(query)).text


async def test_unrelated_question_in_an_unsupported_language_retrieves_nothing(user):
    texts = (
        "Meine Schwester wohnt in der Nähe von Bremen.",
        "Der Drucker ist schon wieder kaputt.",
        "Ich weiß nicht, was die Kinder essen wollen.",
        "Wie lange bleibt das Auto in der Werkstatt?",
        "我的上司是一个喜欢阅读的人。",
        "我的女儿是学生。",
    )
    for n, text in enumerate(texts):
        await user.add_messages(build_messages(text, thread=f"{n}-"))
    for query in (
        "Was ist die Hauptstadt der Mongolei?",
        "Warum ist der Himmel blau?",
        "法国的首都是哪里？",
    ):
        assert (query, (await user.recall(query)).text) == (query, "")
    for query, expected in (
        ("Wo wohnt meine Schwester?", "Bremen"),
        ("Wann bekomme ich das Auto zurück?", "Auto"),
        ("我的女儿做什么？", "学生"),
    ):
        assert expected in (await user.recall(query)).text


async def test_statement_about_today_does_not_retrieve_the_whole_day(user):
    now = get_current_time()
    await user.add_messages(build_messages("The gearbox rattles.", at=now))
    for statement in ("I visited the dentist today.", "Heute war ich beim Zahnarzt."):
        assert (await user.recall(statement, at=now)).text == ""
    assert "gearbox" in (await user.recall("Remind me what I said today.", at=now)).text
