"""Loads six public datasets into one schema. docs/benchmarks.md lists their sources."""

import json
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from recall_agent import Message

PREFEVAL_MESSAGE_CHARACTERS = 600
MEMSIM_FILLER_DIALOGUES = 40
# The ranking weights are fitted on every other history of each dataset.
HALVES = {"fitted": slice(0, None, 2), "held out": slice(1, None, 2)}
_MADIAL_LINE = re.compile(r"<(\w+)>[:：]\s*(.+)")

# Synthetic queries that need no stored memory.
UNRELATED_QUESTIONS = (
    "Convert 12 inches to centimetres.",
    "What is 17 times 23?",
    "What is the capital of Mongolia?",
    "How many moons does Neptune have?",
    "Give the chemical formula of table salt.",
    "Who signed the Treaty of Westphalia?",
    "How do you spell 'necessary'?",
    "Why is the sky blue?",
    "What is the derivative of sin(x)?",
    "Translate 'window' into Finnish.",
    "How many ounces are in a pound?",
    "Explain how a transistor works.",
    "What is the plural of 'criterion'?",
    "How deep is the Mariana Trench?",
    "Is 91 a prime number?",
    "What does a tectonic plate consist of?",
    "When did the Ming dynasty end?",
    "What is the speed of sound in steel?",
    "Define 'ostensible'.",
    "What is 70 Fahrenheit in Celsius?",
)
# Model-written, and mostly not among the examples in small_talk.toml.
SMALL_TALK = (
    "Thanks, that's all.",
    "Cool, appreciate it",
    "Perfect, that's everything I needed",
    "Good night, talk tomorrow",
    "Morning!",
    "Hey, how are things?",
    "Danke, das war alles.",
    "Gracias, nada más.",
    "Kiitos, siinä kaikki.",
    "好的谢谢",
)


@dataclass(frozen=True)
class Question:
    text: str
    evidence: frozenset[str]
    """The ids of the messages that the dataset's authors labelled as evidence for the answer."""
    answer: str = ""


class Observation(NamedTuple):
    """A statement that LoCoMo's authors derived from one message."""

    entity: str
    text: str
    source: Message


@dataclass(frozen=True)
class History:
    """One user's messages and the questions about them."""

    name: str
    messages: list[Message]
    questions: list[Question]
    observations: list[Observation] = field(default_factory=list)


def load_locomo(data_directory: Path) -> list[History]:
    histories = []
    for index, sample in enumerate(_load_json(data_directory / "locomo/locomo10.json")):
        messages = list(_parse_locomo_messages(sample["conversation"]))
        histories.append(History(f"locomo-{index}", messages, _parse_questions(sample, messages)))
    return histories


def load_locomo_with_facts(data_directory: Path) -> list[History]:
    histories = []
    for history, sample in zip(
        load_locomo(data_directory),
        _load_json(data_directory / "locomo/locomo10.json"),
        strict=True,
    ):
        by_id = {message.id: message for message in history.messages}
        observations = [
            Observation(speaker, text, by_id[min(sources)])
            for session in sample["observation"].values()
            for speaker, notes in session.items()
            for text, labels in notes
            if (sources := _parse_message_ids(labels) & by_id.keys())
        ]
        histories.append(replace(history, observations=observations))
    return histories


def _parse_locomo_messages(conversation: dict[str, Any]) -> Iterator[Message]:
    for session, turns in conversation.items():
        if isinstance(turns, list):
            timestamp = _parse_time(conversation[f"{session}_date_time"], "%I:%M %p on %d %B, %Y")
            for turn in turns:
                photo = f" [photo: {turn['blip_caption']}]" if turn.get("blip_caption") else ""
                yield Message(
                    id=turn["dia_id"],
                    thread=session,
                    role="user",
                    name=turn["speaker"],
                    content=turn["text"] + photo,
                    at=timestamp,
                )


def _parse_questions(sample: dict[str, Any], messages: list[Message]) -> list[Question]:
    known_ids = {message.id for message in messages}
    return [
        Question(entry["question"], evidence, str(entry["answer"]))
        for entry in sample["qa"]
        if entry["category"] <= 4
        and (evidence := _parse_message_ids(entry["evidence"]) & known_ids)
    ]


def _parse_message_ids(labels: object) -> frozenset[str]:
    matches = re.findall(r"D(\d+):(\d+)", str(labels))
    return frozenset(f"D{int(session)}:{int(turn)}" for session, turn in matches)


def load_realtalk(data_directory: Path) -> list[History]:
    histories = []
    for path in sorted((data_directory / "realtalk").glob("*.json")):
        chat = _load_json(path)
        messages = [
            Message(
                id=turn["dia_id"],
                thread=session,
                role="user",
                name=turn["speaker"],
                content=turn["clean_text"],
                at=_parse_time(turn["date_time"], "%d.%m.%Y, %H:%M:%S"),
            )
            for session, turns in chat.items()
            if re.fullmatch(r"session_\d+", session)
            for turn in turns
        ]
        histories.append(History(path.stem, messages, _parse_questions(chat, messages)))
    return histories


def load_beam(data_directory: Path) -> list[History]:
    histories = []
    for chat in sorted((data_directory / "beam").glob("*/chat.json")):
        probes = _load_json(chat.parent / "probing_questions/probing_questions.json")
        questions = [
            Question(probe["question"], evidence, probe.get("answer", ""))
            for group in probes.values()
            for probe in group
            if (evidence := frozenset(re.findall(r"\d+", str(probe.get("source_chat_ids")))))
        ]
        messages = [
            message for batch in _load_json(chat) for message in _parse_beam_messages(batch)
        ]
        histories.append(History(f"beam-{chat.parent.name}", messages, questions))
    return histories


def _parse_beam_messages(batch: dict[str, Any]) -> Iterator[Message]:
    raw_messages = [message for turn in batch["turns"] for message in turn]
    timestamp = _parse_time(batch["time_anchor"] or raw_messages[0]["time_anchor"], "%B-%d-%Y")
    for message in raw_messages:
        yield Message(
            id=str(message["id"]),
            thread=f"batch-{batch['batch_number']}",
            role=message["role"],
            content=message["content"].split("->->")[0].strip(),
            at=timestamp,
        )


def load_prefeval(data_directory: Path, users: range = range(20)) -> list[History]:
    """Give user n preference n of each topic, among unrelated chats, one thread per day."""
    directory = data_directory / "prefeval"
    topics = {
        path.stem: _load_json(path) for path in sorted(directory.glob("explicit_preference/*.json"))
    }
    chats = {
        chat["conversation_id"]: [
            (turn["role"], turn["content"][:PREFEVAL_MESSAGE_CHARACTERS])
            for turn in chat["conversation"]
        ]
        for chat in _load_json(directory / "filtered_inter_turns.json")
    }
    histories = []
    for user in users:
        entries = {topic: rows[user] for topic, rows in topics.items() if user < len(rows)}
        preference_threads = {
            topic: [("user", entry["preference"])] for topic, entry in entries.items()
        }
        threads = list((chats | preference_threads).items())
        random.Random(user).shuffle(threads)
        questions = [
            Question(entry["question"], frozenset({f"{topic}-0"}))
            for topic, entry in entries.items()
        ]
        histories.append(
            History(f"prefeval-{user}", list(_build_daily_messages(threads)), questions)
        )
    return histories


def _build_daily_messages(threads: list[tuple[str, list[tuple[str, str]]]]) -> Iterator[Message]:
    for day, (thread, turns) in enumerate(threads):
        timestamp = datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=day)
        for position, (role, content) in enumerate(turns):
            yield Message(
                id=f"{thread}-{position}", thread=thread, role=role, content=content, at=timestamp
            )


def load_madial(data_directory: Path, language: str) -> list[History]:
    """Load each memory as a thread. The query is the user's messages before the test turn."""
    memories = _load_madial_memories(data_directory, language)
    # Only the Chinese file has the user id of each memory.
    owners = {
        id: memory["user-id"] for id, memory in _load_madial_memories(data_directory, "zh").items()
    }
    histories = []
    for user in sorted(set(owners.values())):
        messages = [
            Message(
                id=id,
                thread=id,
                role="user",
                content=m["event"],
                at=_parse_time(m["time"], "%Y-%m-%d"),
            )
            for id, m in memories.items()
            if owners[id] == user
        ]
        questions = []
        for entry in _load_json_lines(
            data_directory / f"madial/MADial-Bench-{language}-dialogue.json"
        ):
            turns = _parse_madial_turns(entry["dialogue"][: entry["test-turn"][0]])
            evidence = frozenset(map(str, entry["relevant-id"])) & {m.id for m in messages}
            if entry["user-id"] == user and evidence:
                query = "\n".join(text for role, text in turns if role == "user")
                questions.append(Question(query, evidence))
        histories.append(History(f"madial-{language}-{user}", messages, questions))
    return histories


def _load_madial_memories(data_directory: Path, language: str) -> dict[str, Any]:
    rows = _load_json_lines(data_directory / f"madial/MADial-Bench-{language}-memory.json")
    return {id: memory for row in rows for id, memory in row.items()}


def _parse_madial_turns(lines: list[str]) -> list[tuple[str, str]]:
    matches = filter(None, map(_MADIAL_LINE.search, lines))
    return [("assistant" if m[1] == "Assistant" else "user", m[2].strip('"')) for m in matches]


def load_memsim(data_directory: Path) -> list[History]:
    """Load each statement as a thread, shuffled among unrelated Chinese dialogues."""
    dialogues = _load_json_lines(data_directory / "madial/MADial-Bench-zh-dialogue.json")[
        :MEMSIM_FILLER_DIALOGUES
    ]
    chats = [
        (f"chat{n}", _parse_madial_turns(entry["dialogue"])) for n, entry in enumerate(dialogues)
    ]
    histories = []
    for path in sorted((data_directory / "memsim").glob("*.json")):
        for entry in _load_json(path):
            statement_threads = [
                (str(m["mid"]), [("user", m["message"])]) for m in entry["message_list"]
            ]
            threads = chats + statement_threads
            random.Random(entry["tid"]).shuffle(threads)
            questions = [
                Question(q["question"], frozenset(f"{id}-0" for id in q["target_step_id"]))
                for q in entry["question_list"]
            ]
            name = f"{path.stem}-{entry['tid']}"
            histories.append(History(name, list(_build_daily_messages(threads)), questions))
    return histories


def _load_json_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line]


def _load_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def _parse_time(text: str, time_format: str) -> datetime:
    return datetime.strptime(text, time_format).replace(tzinfo=UTC)


DATASETS: dict[str, Callable[[Path], list[History]]] = {
    "locomo": load_locomo,
    "locomo-facts": load_locomo_with_facts,
    "realtalk": load_realtalk,
    "beam": load_beam,
    "prefeval": load_prefeval,
    "madial-en": lambda data_directory: load_madial(data_directory, "en"),
    "madial-zh": lambda data_directory: load_madial(data_directory, "zh"),
    "memsim": load_memsim,
}
