"""Runs one fault scenario, records its metrics, and fails if an invariant is violated."""

import argparse
import asyncio
import logging
import tempfile
from pathlib import Path

from benchmarks import results
from benchmarks.faults import concurrency, crashes, outages
from benchmarks.faults.environment import FaultEnvironment

SCENARIOS = {
    "kills": crashes.run_random_kills,
    "crowd": concurrency.run_concurrent_users,
    "writers": concurrency.run_two_writers,
    "thousand": concurrency.run_thousand_users,
    "disk": outages.run_full_disk,
    "model": outages.run_model_outage,
    "restart": outages.run_qdrant_restart,
    "cluster": outages.run_node_failure,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("--qdrant", type=Path, help="a Qdrant binary; without it, embedded")
    parser.add_argument("--layout", choices=["per-user", "shared"], default="per-user")
    parser.add_argument("--under", type=Path, help="the parent of the temporary directory")
    options = parser.parse_args()
    if options.scenario in ("restart", "cluster") and not options.qdrant:
        parser.error("this scenario needs --qdrant")
    logging.getLogger("recall_agent").setLevel(logging.CRITICAL)
    node_count = 3 if options.scenario == "cluster" else 1
    with (
        tempfile.TemporaryDirectory(dir=options.under) as directory,
        FaultEnvironment(
            Path(directory), options.qdrant, node_count, options.layout
        ) as environment,
    ):
        metrics, violations = asyncio.run(SCENARIOS[options.scenario](environment))
    storage = options.layout if options.qdrant else "embedded"
    results.record_metrics("faults", options.scenario, storage, {**metrics, **violations})
    if any(violations.values()):
        names = ", ".join(name for name, count in violations.items() if count)
        raise SystemExit(f"Nonzero violation counts: {names}.")


if __name__ == "__main__":
    main()
