from benchmarks.answers import measure_accuracy
from benchmarks.datasets import History, Question
from benchmarks.quality import compute_context_recall, compute_recall_at_ten, measure_recall
from benchmarks.systems import RECALL_AGENT, SearchResult
from recall_agent import Message

LONG_TEXT = " ".join(f"word{n}" for n in range(60))
MESSAGES = [
    Message(id="bees", role="user", content="What a week!\nI keep bees now."),
    Message(id="long", role="assistant", content=LONG_TEXT),
]
BEES_QUESTION = Question("What do I keep?", frozenset({"bees"}), "bees")
HISTORY = History("made up", MESSAGES, [BEES_QUESTION])


def test_evidence_counts_only_when_its_text_is_in_the_context():
    question, ids = Question("?", frozenset({"bees", "long"})), ["bees", "long"]
    assert (
        compute_context_recall(
            question,
            SearchResult(f"What a week! I keep bees now. {LONG_TEXT[90:170]}", ids),
            HISTORY,
        )
        == 1
    )
    assert (
        compute_context_recall(
            question, SearchResult(f"I keep bees now. {LONG_TEXT[90:169]}", ids), HISTORY
        )
        == 0
    )
    assert compute_context_recall(question, SearchResult(LONG_TEXT, ["bees"]), HISTORY) == 0


def test_the_top_ten_counts_distinct_messages():
    assert compute_recall_at_ten(BEES_QUESTION, SearchResult("", ["long"] * 12 + ["bees"])) == 1
    assert compute_recall_at_ten(BEES_QUESTION, SearchResult("", [*"abcdefghij", "bees"])) == 0


def test_a_fact_counts_for_its_source_message():
    assert (
        compute_context_recall(
            BEES_QUESTION, SearchResult("- Keeps bees", ["bees"], frozenset({"bees"})), HISTORY
        )
        == 1
    )


async def test_recall_agent_can_be_measured():
    assert (await measure_recall(RECALL_AGENT, [HISTORY]))["block"] == 1


async def test_answers_are_generated_from_the_context_and_graded(model):
    model.will("summary", "Bees.", "Yes.")
    assert await measure_accuracy(model, RECALL_AGENT, [HISTORY], 5) == {
        "questions": 1,
        "accuracy": 1,
    }
    assert "I keep bees now." in model.prompts["summary"][0][0].text
