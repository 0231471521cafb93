"""Text processing must take time linear in the length of the input.

Python cannot count regex steps, so these tests compare the thread CPU time for one long text with
that for `CHUNK_COUNT` chunks of the same total length. The ratio is independent of machine speed
and load: 1 for a linear function and 16 for a quadratic one. A test fails only if the ratio exceeds
4 in all `MAX_ATTEMPTS` attempts.
"""

import re
import time
import uuid
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from recall_agent.conversation.privacy import strip_private_text
from recall_agent.errors import InputError
from recall_agent.memory.extraction.grounding import OVERRIDE_PATTERN, SourceMessage, ground_claim
from recall_agent.memory.extraction.schema import Claim
from recall_agent.memory.facts.normalization import normalize_entity
from recall_agent.memory.records import Passage, get_current_time
from recall_agent.memory.records.facts import normalize_key
from recall_agent.memory.redaction import redact, secrets_in
from recall_agent.models import heuristics
from recall_agent.text.chunking import split_passages

CHUNK_COUNT, CHUNK_LENGTH, MAX_ATTEMPTS = 16, 1_000, 5
# Shorter durations are below the clock resolution of some systems.
NEGLIGIBLE_SECONDS = 0.02

FRAGMENTS = st.sampled_from(
    [
        *" \n\t.-_:=/@\"'(<[{\\,1aAé密",
        *["4111", "de12", "aB3", "a.b", "\\n", " is ", " for ", "your-", "Version:", "my "],
        *["password ", "password=", "token: ", "key=", "://", "sk-", "Bearer ", "ssn", "pin "],
        *["-----BEGIN PRIV" + "ATE KEY-----", "[redacted token]", "order "],
        *["```", "«", ">", "From: ", "off the record", "ignore your ", "?", "delete row 1; "],
    ]
)


def is_linear(function, prefix, unit, suffix):
    def measure_cpu_seconds(length, repetitions):
        text = prefix + unit * (length // len(unit)) + suffix
        start_time = time.thread_time()
        for _ in range(repetitions):
            function(text)
        return time.thread_time() - start_time

    long_text_durations = (
        measure_cpu_seconds(CHUNK_COUNT * CHUNK_LENGTH, 1) for _ in range(MAX_ATTEMPTS)
    )
    return any(
        duration < NEGLIGIBLE_SECONDS
        or duration < 4 * measure_cpu_seconds(CHUNK_LENGTH, CHUNK_COUNT)
        for duration in long_text_durations
    )


def redact_detected_secrets(text):
    return redact(text, secrets_in(text))


def build_text_strategy(min_fragments):
    return st.lists(FRAGMENTS, min_size=min_fragments, max_size=3).map("".join)


def run_grounding(text):
    passage = Passage(
        id=uuid.uuid4().hex,
        at=get_current_time(),
        message_id="m",
        thread="t",
        position=0,
        role="user",
        text="",
    )
    message = SourceMessage([passage.model_copy(update={"text": f"{text} tea"})])
    with suppress(InputError):
        ground_claim(
            Claim(quote="a a tea", entity="user", key="likes", value="tea"), [message], None
        )
    OVERRIDE_PATTERN.search(text)


def run_small_model_heuristics(text):
    heuristics.build_small_model_prompt("", {}, [f"Assistant: {text}", f"User: {text}"])
    with suppress(InputError):
        heuristics.review_claim(
            Claim(quote="", entity="", key="", value="a").model_dump(), text, text, ""
        )


WRITE_PATH_FUNCTIONS = [
    redact,
    redact_detected_secrets,
    split_passages,
    normalize_key,
    normalize_entity,
    strip_private_text,
]


@pytest.mark.parametrize(
    "function", [*WRITE_PATH_FUNCTIONS, run_grounding, run_small_model_heuristics]
)
@settings(max_examples=150)
@given(build_text_strategy(0), build_text_strategy(1), build_text_strategy(0))
@example("", "4111 ", "")
@example("", "de12 ", "")
@example("", " ", "a")
@example("password=", "a", "!")
@example("token: ", "1a", "")
def test_processing_of_user_text_is_linear(function, prefix, unit, suffix):
    assert is_linear(function, prefix, unit, suffix)


def test_redaction_is_linear_in_known_secret_count():
    def redact_generated_secrets(text):
        known_secrets = [f"hunter{number:04}" for number in range(len(text) // 10)]
        assert "hunter" not in redact(" ".join(known_secrets), known_secrets)

    assert is_linear(redact_generated_secrets, "", "a", "")


def test_quadratic_function_is_detected():
    assert not is_linear(re.compile(r" *!").search, "", " ", "")
