"""Injects faults and counts invariant violations. See docs/benchmarks.md."""
