"""Compares the import of one large document with embedding its passages and nothing else.

Both run in one process, on all cores. The ratio of CPU times is valid on a busy machine too.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.limits import generate_text
from recall_agent import SyncMemory

NEW_LINE = "\n\nOne more line."


def measure_seconds(work: Callable[[], object]) -> tuple[float, float]:
    """Return the CPU time and the elapsed time of `work`."""
    cpu_start, start = time.process_time(), time.perf_counter()
    work()
    return time.process_time() - cpu_start, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=500_000, help="in characters")
    length = parser.parse_args().length
    with (
        tempfile.TemporaryDirectory() as directory,
        SyncMemory.open(Path(directory, "data")) as memory,
    ):
        user, path = memory.user("dana"), Path(directory, "book.md")
        user.add_document("warm-up.md", "This loads the embedder, and creates the collection.")
        path.write_text(generate_text(length - len(NEW_LINE)))
        importing = measure_seconds(lambda: user.import_file(path))
        texts = [r.get_embedding_text() for r in user.export() if r.kind == "document"]
        embedding = measure_seconds(lambda: memory.aio.embedder.embed_documents(texts))
        with path.open("a") as file:
            file.write(NEW_LINE)
        appending = measure_seconds(lambda: user.import_file(path))
    print(f"{length:,} characters, {len(texts):,} passages")
    results = {"embed": embedding, "import": importing, "import with a new line": appending}
    for name, (cpu, elapsed) in results.items():
        print(
            f"{name:22} {cpu:6.1f} s of CPU ({cpu / embedding[0]:.2f}x), "
            f"{elapsed:6.1f} s elapsed ({elapsed / embedding[1]:.2f}x)"
        )


if __name__ == "__main__":
    main()
