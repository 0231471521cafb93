"""Reads and runs the cases of `recall-agent eval`."""

import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from recall_agent.client.memory import Memory
from recall_agent.client.user_memory import UserMemory
from recall_agent.errors import InputError, ModelError
from recall_agent.memory.records import LongText, Time, convert_validation_errors
from recall_agent.memory.transfer.json_stream import (
    OversizedRecord,
    StreamedList,
    format_length_error,
    iter_json_values,
)
from recall_agent.text.formatting import format_count

STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")

NonBlankText = Annotated[LongText, Field(pattern=r"\S")]
Phrases = Annotated[
    list[NonBlankText],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value or []),
]


class Case(BaseModel):
    # A misspelt `forbidden` must not make a case pass.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    name: LongText | None = None
    messages: list[Any]
    question: NonBlankText
    expected: Phrases = []
    forbidden: Phrases = []
    at: Time | None = None

    @classmethod
    def parse(cls, fields: object) -> Self:
        if isinstance(fields, OversizedRecord):
            raise InputError(format_length_error())
        if not isinstance(fields, dict):
            raise InputError("a case must be a JSON object.")
        with convert_validation_errors():
            case = cls.model_validate(fields)
        if not (case.expected or case.forbidden):
            raise InputError("a case needs text in `expected` or `forbidden`.")
        return case


class CaseResult(BaseModel):
    name: str
    question: str
    passed: bool
    missing: list[str] = Field(description="The `expected` phrases that `text` lacks.")
    forbidden: list[str] = Field(description="The `forbidden` phrases that `text` has.")
    text: str = Field(description="The context or the answer that was checked.")

    def format_failures(self) -> str:
        failures = {"Missing": self.missing, "Forbidden": self.forbidden}
        return "\n".join(f"{label}: {p}" for label, phrases in failures.items() for p in phrases)


def load_cases(path: Path) -> list[tuple[str, Case]]:
    """Return the location and content of each case in JSON Lines, or in a JSON list."""
    cases = []
    with path.open("rb") as file, path.open("rb") as second_file:
        for start, value in iter_json_values(path.name, file, second_file, lambda key: False):
            entries = value.items if isinstance(value, StreamedList) else [(start, value)]
            for location, fields in entries:
                with _add_error_location(location):
                    cases.append((location, Case.parse(fields)))
    if not cases:
        raise InputError(f"{path.name} has no cases.")
    return cases


async def run_cases(
    memory: Memory, cases: list[tuple[str, Case]], *, learn: bool, answer: bool, max_tokens: int
) -> list[CaseResult]:
    """Run each case as a separate user of `memory`."""
    users = [memory.user(index) for index in range(len(cases))]
    # All messages are stored first, so that an invalid one is reported before any model call.
    for user, (location, case) in zip(users, cases, strict=True):
        with _add_error_location(f"{location}: messages"):
            await user.add_messages(case.messages)
    results = []
    for number, (user, (location, case)) in enumerate(zip(users, cases, strict=True), 1):
        if learn and (failed_count := (await user.learn()).failed):
            messages = format_count("message", failed_count)
            raise ModelError(f"{location}: the extraction model failed on {messages}.")
        if answer:
            text = (await user.answer_question(case.question, at=case.at)).text
        else:
            text = await _recall_context(user, case, max_tokens)
        results.append(_check_text(case.name or str(number), case, text))
    return results


async def _recall_context(user: UserMemory, case: Case, max_tokens: int) -> str:
    profile_tokens = user.memory.settings.profile_tokens
    recalled = await user.recall(
        case.question, max_tokens=max_tokens, profile_tokens=profile_tokens, at=case.at
    )
    return f"{recalled.profile}\n\n{recalled.text}".strip()


def _check_text(name: str, case: Case, text: str) -> CaseResult:
    folded = _fold_text(text)
    missing = [phrase for phrase in case.expected if _fold_text(phrase) not in folded]
    forbidden = [phrase for phrase in case.forbidden if _fold_text(phrase) in folded]
    return CaseResult(
        name=name,
        question=case.question,
        passed=not (missing or forbidden),
        missing=missing,
        forbidden=forbidden,
        text=text,
    )


def _fold_text(text: str) -> str:
    """Fold case, spacing, quotes and Unicode forms, and undo the context's escaping of tags."""
    folded = unicodedata.normalize("NFKC", text).casefold().translate(STRAIGHT_QUOTES)
    return " ".join(folded.replace("&lt;", "<").split())


@contextmanager
def _add_error_location(location: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
