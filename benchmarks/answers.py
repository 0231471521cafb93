"""Has the chat model answer from each system's context and grade the answer. Incurs API costs."""

import argparse
import asyncio
import random
from pathlib import Path

from langchain_core.language_models import BaseChatModel

from benchmarks import results
from benchmarks.datasets import DATASETS, History, Question
from benchmarks.systems import EMBEDDER, SYSTEMS
from recall_agent.models.factory import load_model, resolve_model_name
from recall_agent.settings import Settings

ANSWER_PROMPT = "{context}\n\nAnswer briefly, from these memories alone: {question}"
GRADING_PROMPT = (
    "Question: {question}\nRight answer: {expected}\nGiven answer: {actual}\n\n"
    "Does the given answer say the same as the right one? Reply yes or no."
)


async def is_answered_correctly(model: BaseChatModel, question: Question, context: str) -> bool:
    answer = await model.ainvoke(ANSWER_PROMPT.format(context=context, question=question.text))
    grading_prompt = GRADING_PROMPT.format(
        question=question.text, expected=question.answer, actual=answer.text
    )
    return (await model.ainvoke(grading_prompt)).text.strip(" *\n").lower().startswith("yes")


async def measure_accuracy(
    model: BaseChatModel, system_name: str, histories: list[History], questions_per_history: int
) -> dict[str, float]:
    grades = []
    for history in histories:
        answerable = [question for question in history.questions if question.answer]
        async with SYSTEMS[system_name]() as system:
            await system.add(history.messages)
            for question in random.Random(0).sample(
                answerable, min(questions_per_history, len(answerable))
            ):
                result = await system.search(question.text)
                grades.append(await is_answered_correctly(model, question, result.context))
    return {"questions": len(grades), "accuracy": sum(grades) / len(grades)}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains locomo/ and beam/")
    parser.add_argument("--set", choices=["locomo", "realtalk", "beam"], default="locomo")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--each", type=int, default=20, help="questions per conversation")
    options = parser.parse_args()
    settings = Settings.load()
    model_name = resolve_model_name(settings)
    model, histories = load_model(settings, model_name), DATASETS[options.set](options.data)
    for system_name in options.systems:
        metrics = await measure_accuracy(model, system_name, histories, options.each)
        results.record_metrics("answers", f"{options.set} by {model_name}", system_name, metrics)


if __name__ == "__main__":
    with EMBEDDER.cache_embeddings():
        asyncio.run(main())
