"""Stores the latest metrics of each benchmark in benchmarks/results/, for the docs and plot."""

import json
from pathlib import Path

RESULTS_DIRECTORY = Path(__file__).with_name("results")

Metrics = dict[str, float]


def load_results(benchmark: str) -> dict[str, dict[str, Metrics]]:
    path = RESULTS_DIRECTORY / f"{benchmark}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def record_metrics(benchmark: str, group: str, row: str, metrics: Metrics) -> None:
    metrics = {name: round(value, 3) for name, value in metrics.items()}
    print(f"{group:18} {row:26}", "  ".join(f"{name} {value:g}" for name, value in metrics.items()))
    table = load_results(benchmark)
    table.setdefault(group, {})[row] = metrics
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    (RESULTS_DIRECTORY / f"{benchmark}.json").write_text(json.dumps(table, indent=1) + "\n")
