"""Measures totals, counts and open commitments on Memora. See docs/benchmarks.md.

`answers` scripts extraction from the labels, so its result is an upper bound. `extraction` calls
the configured extraction model, which never sees the labels.
"""

import argparse
import asyncio
import json
import random
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from benchmarks import results
from benchmarks.systems import BASELINES, EMBEDDER, SYSTEMS
from recall_agent import Memory, Message, UserMemory
from recall_agent.client.jobs import extract_latest
from recall_agent.errors import ModelOutputError, RecallError
from recall_agent.memory.facts.events import format_aggregate
from recall_agent.memory.records import Fact
from recall_agent.models.factory import resolve_model_name
from recall_agent.testing import ScriptedModel, claim, notes
from recall_agent.text.token_count import CHARACTERS_PER_TOKEN

MAX_CONTEXT_TOKENS = 300
MAX_CONTEXT_CHARACTERS = MAX_CONTEXT_TOKENS * CHARACTERS_PER_TOKEN
QUANTITY, COMMITMENT, CLOSURE = "quantities", "commitments", "closures"


@dataclass(frozen=True)
class Session:
    """One conversation, and the label of what it adds to or removes from the user's records."""

    thread: str
    messages: list[Message]
    labelled: list[Message]
    """The user's messages that state the labelled operation."""
    operation: str | None
    category: str | None
    item: dict[str, Any]

    @property
    def quantity(self) -> Decimal | None:
        quantity = self.item.get("amount", self.item.get("step_count"))
        return None if quantity is None else Decimal(str(quantity))

    @property
    def task(self) -> str | None:
        return self.item.get("description") or self.item.get("event_name")

    @property
    def label(self) -> str | None:
        if self.operation == "add" and self.quantity is not None:
            return QUANTITY
        return (
            {"add": COMMITMENT, "delete": CLOSURE}.get(str(self.operation)) if self.task else None
        )

    def should_keep(self, message: Message, generator: random.Random, sample: float) -> bool:
        """Return whether `message` is the user's, and either labelled or drawn for the sample."""
        # Every message that dictates a document has a label, so those are sampled too.
        has_label = message in self.labelled and self.category is not None
        return message.role == "user" and (has_label or generator.random() < sample)


def load_sessions(directory: Path) -> list[Session]:
    sessions, counts_by_day = [], Counter[str]()
    for line in (directory / "sessions.jsonl").read_text("utf-8").splitlines():
        data = json.loads(line)
        thread, details = str(data["session_id"]), data["operation_details"] or {}
        start = datetime.fromisoformat(data["date"]).replace(hour=8, tzinfo=UTC)
        start += timedelta(minutes=10 * counts_by_day[data["date"]])
        counts_by_day[data["date"]] += 1
        messages, labelled = [], []
        for index, turn in enumerate(data["conversation"]):
            role = "user" if turn["speaker"] == "user_agent" else "assistant"
            fields = {"id": f"{thread}-{index}", "at": start + timedelta(seconds=index)}
            messages.append(Message(thread=thread, role=role, content=turn["message"], **fields))
            labelled += messages[-1:] if turn["share_memory"] and role == "user" else []
        category = details.get("category")
        item = details.get("item") if category and data["operation"] else None
        sessions.append(
            Session(thread, messages, labelled, data["operation"], category, item or {})
        )
    return sessions


# Exact answers, with extraction scripted from the labels.


@dataclass(frozen=True)
class Question:
    text: str
    kind: str
    key: str
    """The series that it is about, or "" for the to-do list."""
    expected: list[Any]
    """The tasks; or the count and total; or the week with the highest total, and that total."""
    threads: set[str]
    """The conversations that the answer is computed from."""


def load_questions(directory: Path) -> Iterator[Question]:
    """Yield the questions about totals and open tasks, with the answers that the set gives."""
    groups = json.loads((directory / "questions.json").read_text("utf-8"))["questions"]
    for question in (*groups["reasoning"], *groups["remembering"]):
        text, evidence = question["question"], question["memory_evidence"]
        threads = set(re.findall(r'"session_id": (\d+)', json.dumps(evidence)))
        key = "expense_food_coffee" if "coffee" in text else "expense_food"
        key = "steps" if "steps" in text else key
        if "remaining_tasks" in evidence:
            tasks = sorted(task["value"] for task in evidence["remaining_tasks"])
            yield Question(text, "open tasks", "", tasks, threads)
        elif total := evidence.get("total_amount", evidence.get("category_total")):
            yield Question(text, "totals", key, [len(threads), _round_amount(total)], threads)
        elif "max_value" in evidence:
            expected = [evidence["max_period"], _round_amount(evidence["max_value"])]
            yield Question(text, "weekly maximum", key, expected, threads)


def _round_amount(amount: float) -> Decimal:
    return Decimal(str(round(amount, 2)))


def build_scripted_notes(session: Session, prompt: list[BaseMessage]) -> AIMessage:
    """Answer as the labels say. A task can be closed only if the prompt shows it."""
    figure = f"{session.quantity:f}".rstrip("0").rstrip(".") if session.quantity else ""
    texts = (m.content for m in session.labelled if figure in m.content.replace(",", ""))
    quote = next(texts, "")
    if not quote or quote.splitlines()[0][:80] not in prompt[-1].text:
        return notes()
    if session.label == QUANTITY:
        kind = session.item.get("expense_type")
        key, unit = (f"expense_food_{kind}", "USD") if kind else ("steps", "steps")
        fields = {"quantity": str(session.quantity), "occurred_at": session.item["created_at"]}
        return notes(claim(quote, key, kind or "steps", type="event", unit=unit, **fields))
    if session.category != "todo_list":
        return notes()
    if session.label == COMMITMENT:
        return notes(claim(quote, "task", str(session.task), type="commitment"))
    line = rf"(?m)^Known fact (\d+): user \| task \| {re.escape(str(session.task))} \(open\)"
    match = re.search(line, prompt[-1].text)
    return notes(claim(quote, "task", "", status="done", replaces=match[1])) if match else notes()


async def call_tools(user: UserMemory, question: Question, start: date) -> tuple[list[Any], str]:
    """Return the answer that the API computes, and the text that a model would be shown."""
    if not question.key:
        tasks = await user.list_commitments()
        return sorted(task.value for task in tasks), "\n".join(task.text for task in tasks)
    if question.kind == "totals":
        [group] = await user.aggregate_events(question.key)
        return [group.count, group.total], format_aggregate(group, question.key)
    # The set counts weeks from the first of the month, and `group_by="week"` from Monday.
    weeks = {
        week: group
        for week in range(1, 5)
        for group in await user.aggregate_events(
            question.key,
            since=start + timedelta(weeks=week - 1),
            until=start + timedelta(weeks=week, days=-1),
        )
    }
    text = "\n".join(format_aggregate(group, question.key) for group in weeks.values())
    return list(max(((w, g.total) for w, g in weeks.items()), key=lambda pair: pair[1] or 0)), text


def score_context(context: str, question: Question, sessions: Sequence[Session]) -> Counter[str]:
    """Count `context` as exact if it has the answer, or all that the answer is computed from."""
    evidence = [session for session in sessions if session.thread in question.threads]
    found_count = sum(any(m.content[:80] in context for m in s.labelled) for s in evidence)
    if question.key:
        numbers = re.findall(r"\d+(?:\.\d+)?", re.sub(r"(?<=\d),(?=\d{3})", "", context))
        figures = question.expected if question.kind == "totals" else question.expected[1:]
        is_exact = set(figures) <= set(map(Decimal, numbers)) or found_count == len(evidence)
    else:
        section = re.search(r"(?m)^# Open commitments\n((?:- .*\n)*)", context)
        listed = sorted(re.findall(r"- (.*)", section[1])) if section else []
        is_exact = listed == question.expected or found_count == len(evidence)
    return Counter(
        questions=1,
        exact=int(is_exact),
        evidence=len(evidence),
        quoted=found_count,
        characters=len(context),
    )


async def score_recall_agent(
    sessions: Sequence[Session], questions: Sequence[Question]
) -> dict[tuple[str, str], Counter[str]]:
    scores, model = defaultdict[tuple[str, str], Counter[str]](Counter), ScriptedModel()
    with tempfile.TemporaryDirectory() as directory:
        async with Memory.open(directory, model=model) as memory:
            memory.embedder, user = EMBEDDER, memory.user("user")
            for session in sessions:
                await user.add_messages(session.messages)
                model.always("notes", partial(build_scripted_notes, session))
                for rejection in (await user.learn()).rejected:
                    print(f"  rejected in {session.thread}: {rejection.claim}. {rejection.reason}")
            start, end = sessions[0].messages[0].at, sessions[-1].messages[-1].at
            for question in questions:
                answer, text = await call_tools(user, question, start.date())
                is_exact = answer == question.expected and len(text) <= MAX_CONTEXT_CHARACTERS
                if not is_exact:
                    print(f"  {question.text} {answer}, expected {question.expected}")
                scores["recall-agent, tools", question.kind].update(
                    questions=1, exact=int(is_exact), characters=len(text)
                )
                recall = await user.recall(question.text, max_tokens=MAX_CONTEXT_TOKENS, at=end)
                score = score_context(recall.text, question, sessions)
                if not score["exact"] and question.kind != "weekly maximum":
                    print(f"  {question.text} Expected {question.expected} in:\n{recall.text}")
                scores["recall-agent, context", question.kind].update(score)
    return scores


async def score_baseline(
    name: str, sessions: Sequence[Session], questions: Sequence[Question]
) -> dict[tuple[str, str], Counter[str]]:
    scores = defaultdict[tuple[str, str], Counter[str]](Counter)
    async with SYSTEMS[name]() as system:
        await system.add([message for session in sessions for message in session.messages])
        for question in questions:
            context = ""
            for line in (await system.search(question.text)).context.splitlines():
                context += f"{line}\n" if len(context + line) < MAX_CONTEXT_CHARACTERS else ""
            scores[name, question.kind].update(score_context(context, question, sessions))
    return scores


def sample_messages(sessions: Sequence[Session], sample: float) -> Iterator[Session]:
    """Keep the user's labelled messages, and a `sample` share of their others."""
    generator = random.Random(0)
    for session in sessions:
        messages = [m for m in session.messages if session.should_keep(m, generator, sample)]
        if messages:
            yield replace(session, messages=messages)


async def measure_answers(
    directories: Sequence[Path], baselines: Sequence[str], sample: float
) -> None:
    totals = defaultdict[tuple[str, str], Counter[str]](Counter)
    for directory in directories:
        print(directory.name, flush=True)
        sessions = [*sample_messages(load_sessions(directory), sample)]
        questions = [*load_questions(directory)]
        with EMBEDDER.cache_embeddings():
            scores = await score_recall_agent(sessions, questions)
            for name in baselines:
                scores |= await score_baseline(name, sessions, questions)
        for key, score in scores.items():
            totals[key].update(score)
            print(f"  {', '.join(key)}: {score['exact']} of {score['questions']}", flush=True)
    for (system, kind), total in sorted(totals.items()):
        metrics: dict[str, float] = {"exact": total["exact"], "questions": total["questions"]}
        metrics["tokens"] = total["characters"] // CHARACTERS_PER_TOKEN // total["questions"]
        if system in baselines:
            metrics["evidence recall"] = total["quoted"] / max(total["evidence"], 1)
        results.record_metrics("memora", kind, system, metrics)


# Precision and recall of a real extraction model.


async def feed_turns(user: UserMemory, sessions: Sequence[Session], sample: float) -> Counter[str]:
    """Extract after each user message that has a label, and after a `sample` share of the rest."""
    model, empty_model = await user.memory.chat_model(for_memory=True), ScriptedModel()
    empty_model.always("notes", notes())
    generator, counts = random.Random(user.id), Counter[str]()
    for session in sessions:
        for message in session.messages:
            await user.add_messages([message])
            if message.role != "user":
                continue
            is_sent = session.should_keep(message, generator, sample)
            counts.update(turns=1, calls=int(is_sent))
            try:
                result = await extract_latest(user, model if is_sent else empty_model, force=True)
            except ModelOutputError:
                counts.update(failed=1)
                await extract_latest(user, empty_model, force=True)
                continue
            for rejection in result.rejected:
                print(f"{user.id} {message.id} rejected: {rejection.claim}. {rejection.reason}")
    return counts


def score_extraction(name: str, sessions: Sequence[Session], facts: Sequence[Fact]) -> Counter[str]:
    """Match `facts` to the labels of their conversations. A label credits one fact."""
    by_thread = {session.thread: session for session in sessions}
    session_by_id = {fact.id: by_thread[fact.source.thread] for fact in facts if fact.source}
    counts = Counter(f"{session.label} expected" for session in sessions if session.label)
    credited: set[str] = set()
    for fact in (fact for fact in facts if fact.item_id and fact.status != "repeat"):
        session = session_by_id[fact.id]
        if fact.is_event and fact.quantity is not None and not (fact.valid_until or fact.negative):
            label, is_match = QUANTITY, fact.quantity == session.quantity
        elif fact.is_open_commitment and fact.id == fact.item_id:
            label_ids = [message.id for message in session.labelled]
            label, is_match = COMMITMENT, bool(fact.source and fact.source.message_id in label_ids)
        elif fact.commitment_status in ("done", "cancelled") and fact.id != fact.item_id:
            label, is_match = CLOSURE, session_by_id[str(fact.item_id)].task == session.task
        else:
            continue
        is_correct = is_match and session.label == label and session.thread not in credited
        counts.update({f"{label} stored": 1, f"{label} correct": int(is_correct)})
        if is_correct:
            credited.add(session.thread)
        else:
            print(f"{name} {session.thread} has no label for: {fact.text} <- {fact.quote!r}")
    for session in (s for s in sessions if s.label and s.thread not in credited):
        texts = [message.content for message in session.labelled]
        print(f"{name} {session.thread} missed in {session.label}: {session.item} <- {texts}")
    return counts


async def measure_extraction(directories: Sequence[Path], count: int, sample: float) -> None:
    async def run_user(memory: Memory, directory: Path) -> Counter[str]:
        user = memory.user(directory.name)
        sessions = load_sessions(directory)[: count // len(directories)]
        counts = await feed_turns(user, sessions, sample)
        facts = [record async for record in user.export() if isinstance(record, Fact)]
        return counts + score_extraction(directory.name, sessions, facts)

    with tempfile.TemporaryDirectory() as data_directory:
        async with Memory.open(data_directory) as memory:
            model = resolve_model_name(memory.settings, for_memory=True)
            counts = await asyncio.gather(*(run_user(memory, path) for path in directories))
    total = sum(counts, Counter())
    print(f"{model}: {total['calls']} of {total['turns']} turns sent, {total['failed']} failed")
    for label in (QUANTITY, COMMITMENT, CLOSURE):
        correct, stored, expected = (
            total[f"{label} {n}"] for n in ("correct", "stored", "expected")
        )
        print(f"{label:12} precision {correct} of {stored}, recall {correct} of {expected}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["answers", "extraction"])
    parser.add_argument("--data", type=Path, required=True, help="the directory that has memora/")
    parser.add_argument("--user", action="append", help="default: all; they run concurrently")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES)
    parser.add_argument("--conversations", type=int, default=150, help="over all users")
    parser.add_argument(
        "--sample", type=float, default=1, help="the share of unlabelled user messages to use"
    )
    options = parser.parse_args()
    root = options.data / "memora"
    users = options.user or sorted(path.parent.name for path in root.glob("*/sessions.jsonl"))
    if not users:
        raise SystemExit(f"{root} has no */sessions.jsonl.")
    directories = [root / user for user in users]
    try:
        if options.mode == "answers":
            asyncio.run(measure_answers(directories, options.baselines, options.sample))
        else:
            asyncio.run(measure_extraction(directories, options.conversations, options.sample))
    except RecallError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
