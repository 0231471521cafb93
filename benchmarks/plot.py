"""Plots the metrics in benchmarks/results/ to docs/benchmarks.png."""

from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import results

COLOURS = {"recall-agent": "#0072b2", "mem0": "#e69f00", "langgraph-store": "#999999"}
DATASET_LABELS = {
    "locomo": "LoCoMo",
    "realtalk": "REALTALK",
    "prefeval": "PrefEval",
    "beam": "BEAM",
}


def main() -> None:
    quality = results.load_results("quality")
    figure, axes = plt.subplots(figsize=(9, 4))
    for index, (system, colour) in enumerate(COLOURS.items()):
        positions = [position + (index - 1) * 0.28 for position in range(len(DATASET_LABELS))]
        recalls = [quality[name][system]["block"] for name in DATASET_LABELS]
        axes.bar_label(axes.bar(positions, recalls, 0.26, color=colour, label=system), fmt="%.2f")
    axes.set_xticks(range(len(DATASET_LABELS)), DATASET_LABELS.values())
    axes.set(title="Evidence recall in 4,000 characters", ylim=(0, 1.1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="lower center", ncols=3, frameon=False)
    figure.tight_layout(rect=(0, 0.07, 1, 1))
    figure.savefig(Path(__file__).parents[1] / "docs/benchmarks.png", dpi=110)


if __name__ == "__main__":
    main()
