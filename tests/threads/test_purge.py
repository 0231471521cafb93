"""`purge_thread_state` masks a deleted value where a turn could repeat it, and keeps the rest."""

import json
from datetime import UTC, datetime

import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from recall_agent.memory.masking.hashes import HashedPhraseMatcher, hash_phrases
from recall_agent.memory.masking.phrases import Phrase
from recall_agent.threads.deletions import Exposure, ThreadDeletions
from recall_agent.threads.metadata import update_message_metadata
from recall_agent.threads.purge import is_state_purged, purge_thread_state

KEY = "a key"


def build_time(day):
    return datetime(2026, 1, day, tzinfo=UTC)


def build_turn(day, *output):
    request = HumanMessage("Is it Leeds?", id=f"request {day}")
    return [update_message_metadata(request, at=build_time(day).isoformat(), owner="dana"), *output]


def purge_state(state, **options):
    """Delete "Leeds", which the thread saw from day 2 to day 4, and return the new state."""
    exposure = Exposure(build_time(2), build_time(4), hash_phrases(KEY, [Phrase("Leeds")]))
    deletions = ThreadDeletions(watermark="1", exposures=[exposure], hash_key=KEY)
    update = purge_thread_state(state, deletions, **options)
    changed = {message.id: message for message in update.get("messages", [])}
    purged = state | update | {"messages": [changed.get(m.id, m) for m in state["messages"]]}
    assert purge_thread_state(purged, deletions, **options) == {}
    return purged, is_state_purged(purged, deletions)


@pytest.mark.parametrize(
    ("phrase", "text", "expected"),
    [
        (Phrase("Mark"), "Mark's mark, marked by MARK", "*'s mark, marked by *"),
        (Phrase("Don"), "Don't tell Don.", "Don't tell *."),
        (Phrase("C"), "C++ or C", "C++ or *"),
        (Phrase("555 0142"), "555-0142, not 555 01423", "*, not 555 01423"),
        (Phrase("大阪"), "大阪に住む", "*に住む"),
        (Phrase("林"), "森林公園", "森林公園"),
        (Phrase("Zoë"), json.dumps(["Hi,\nZoë", "Noël"]), '["Hi,\\n*", "Noël"]'),
        (Phrase("34", frozenset({"age"})), "Your age is 34", "Your age is *"),
        (Phrase("34", frozenset({"age"})), "Take bus 34", "Take bus 34"),
    ],
)
def test_a_hashed_phrase_matches_whole_words_as_written(phrase, text, expected):
    matcher = HashedPhraseMatcher(KEY, hash_phrases(KEY, [phrase]))

    assert matcher.mask_text(text) == expected.replace("*", "[forgotten]")


def test_only_the_output_of_exposed_turns_is_masked():
    turns = [build_turn(day, AIMessage("In Leeds.", id=f"reply {day}")) for day in (1, 3, 5)]

    state, is_purged = purge_state({"messages": [message for turn in turns for message in turn]})

    assert [m.text for m in state["messages"][1::2]] == [
        "In Leeds.",
        "In [forgotten].",
        "In Leeds.",
    ]
    assert {m.text for m in state["messages"][::2]} == {"Is it Leeds?"} and is_purged


def test_tool_calls_and_results_lose_the_value_and_keep_the_rest():
    image = {"type": "image", "base64": "AA/Leeds/AA", "mime_type": "image/png"}
    request = AIMessage(
        [
            {"type": "reasoning", "reasoning": "They live in Leeds."},
            {"type": "text", "text": "Wait."},
        ],
        id="call",
        tool_calls=[
            {"name": "trains", "args": {"stops": ["Leeds", "York"], "seats": 2}, "id": "1"}
        ],
    )
    result = ToolMessage(
        [{"type": "text", "text": "Leeds 9:05, York 9:30"}, image],
        id="result",
        tool_call_id="1",
        artifact={"pages": [Document("Leeds"), Document("York")]},
    )

    _, request, result = purge_state({"messages": build_turn(3, request, result)})[0]["messages"]

    assert request.content == "Wait."
    assert request.tool_calls[0]["args"] == {"stops": ["[forgotten]", "York"], "seats": 2}
    assert result.content == [{"type": "text", "text": "[forgotten] 9:05, York 9:30"}, image]
    assert result.artifact == {"pages": ["[forgotten]", Document("York")]}


@pytest.mark.parametrize("is_running", [False, True])
def test_a_running_turn_that_saw_the_value_gets_no_watermark(is_running):
    fields = {"memory_status": "recalled", "recalled": "Leeds", "summary": "Leeds", "own": "kept"}

    state, is_purged = purge_state({"messages": build_turn(3), **fields}, is_running=is_running)

    assert (state["summary"], state["own"]) == ("", "kept")
    assert (state["recalled"], is_purged) == (("Leeds", False) if is_running else ("", True))
