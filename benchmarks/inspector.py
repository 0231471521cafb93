"""Times the inspector's views in Chromium, on 10,000 synthetic records. See docs/benchmarks.md."""

import asyncio
import random
import shutil
import signal
import statistics
import subprocess
import tempfile
from datetime import timedelta

from playwright.sync_api import sync_playwright

from recall_agent import Memory, Message
from recall_agent.memory.facts.normalization import build_fact
from recall_agent.memory.facts.versions import add_facts
from recall_agent.memory.records import get_current_time
from tests.server.dev_server import CLI_COMMAND, build_environment

RECORDS_PER_KIND, PERSON_COUNT, ROUND_COUNT = 5_000, 200, 7
WORDS = ("garden", "train", "piano", "letter", "market", "river", "bread", "winter", "museum")
VIEWS = ("fact", "message", "audit", "search&query=river+bread", "graph", "profile")
VIEW_TIMING_SCRIPT = """view => new Promise(done => {
    const start = performance.now()
    new MutationObserver(() => requestAnimationFrame(() => done(performance.now() - start)))
        .observe(document.querySelector("main"), {childList: true})
    location.hash = "#view=" + view
})"""


async def populate_memory(directory: str) -> None:
    """Store records with every fact within two hops of the user, the graph view's worst case."""
    rng, start = random.Random(0), get_current_time() - timedelta(days=30)
    async with Memory.open(directory) as memory:
        user, messages, facts = memory.user("local"), [], []
        for index in range(RECORDS_PER_KIND):
            timestamp, text = start + timedelta(minutes=index), " ".join(rng.choices(WORDS, k=10))
            messages.append(
                Message(thread=f"t{index // 40}", role="user", content=text, at=timestamp)
            )
            person = f"Person {index % PERSON_COUNT}"
            triple = (
                ("user", "friend", person)
                if index < PERSON_COUNT
                else (person, f"note {index}", text)
            )
            value_type = "person" if index < PERSON_COUNT else ""
            facts.append(
                build_fact(user.repository, *triple, at=timestamp, many=True, value_type=value_type)
            )
        await user.add_messages(messages)
        add_facts(user.repository, facts, "made up")


def measure_views(url: str) -> None:
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or shutil.which("google-chrome")
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(url)
        page.wait_for_selector("main h2")
        rounds = [
            [page.evaluate(VIEW_TIMING_SCRIPT, view) for view in VIEWS] for _ in range(ROUND_COUNT)
        ]
    for view, latencies in zip(VIEWS, zip(*rounds, strict=True), strict=True):
        print(f"{view.partition('&')[0]:8} {statistics.median(latencies):5.0f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(populate_memory(directory))
        command, environment = (
            [*CLI_COMMAND, "inspect", "--port", "0"],
            build_environment(RECALL_DATA_DIR="."),
        )
        with subprocess.Popen(
            command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                measure_views(
                    next(word for word in server.stdout.readline().split() if "://" in word)
                )
            finally:
                server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
