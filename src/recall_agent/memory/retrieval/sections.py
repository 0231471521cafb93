"""Packs the sections of a context that have their own order and budget, instead of a rank."""

from collections.abc import Iterable, Sequence, Set
from datetime import tzinfo
from typing import NamedTuple

from recall_agent.memory.retrieval.candidates import Candidate, Recall
from recall_agent.memory.retrieval.context import MIN_LINE_TOKENS, ContextBuilder
from recall_agent.text.token_count import estimate_tokens


class Section(NamedTuple):
    heading: str
    candidates: Sequence[Candidate]
    """In order of priority, which is also the order of the lines."""
    max_tokens: float
    noun: str
    """What the last line calls the candidates that did not fit."""
    unfetched_count: int = 0
    """The number of further candidates, which could not have fitted."""


def render_sections(
    sections: Iterable[Section], max_tokens: int, time_zone: tzinfo | None
) -> Recall:
    """Render `sections` as a tool's result, in which each line ends in a short id."""
    context = ContextBuilder("memory", max_tokens, time_zone, with_ids=True)
    omitted_count = add_sections(context, sections)
    return Recall(text=context.render(), items=context.build_items(), more=omitted_count)


def add_sections(
    context: ContextBuilder,
    sections: Iterable[Section],
    skipped: Set[tuple[str | None, str]] = frozenset(),
) -> int:
    """Add what fits of each section to `context`, and return the number of omitted candidates.

    A record is skipped if an earlier section has it, or if its `record_key` is in `skipped`.
    """
    return sum(_add_section(context, s, skipped) for s in sections if s.candidates)


def _add_section(
    context: ContextBuilder, section: Section, skipped: Set[tuple[str | None, str]]
) -> int:
    shown = context.record_keys | skipped
    candidates = [c for c in section.candidates if c.fact_ids or c.record_key not in shown]
    budget = min(section.max_tokens, context.remaining_tokens) - _count_line(section.heading)
    lines = _select_lines(context, candidates, budget)
    total, footers = len(candidates) + section.unfetched_count, []
    if len(lines) < total:
        budget -= _count_line(_format_footer(section, total))
        fewer_lines = _select_lines(context, candidates, budget)
        # The footer does not displace the only lines that fit.
        if budget >= 0 and (fewer_lines or not lines):
            lines, footers = fewer_lines, [_format_footer(section, total - len(fewer_lines))]
    if lines or footers:
        context.add_block([section.heading, *(line for line, _ in lines), *footers], dict(lines))
    return total - len(lines)


def _select_lines(
    context: ContextBuilder, candidates: Iterable[Candidate], budget: float
) -> list[tuple[str, Candidate]]:
    lines = []
    for candidate in candidates:
        if budget < MIN_LINE_TOKENS:
            break
        line = context.format_candidate(candidate)
        if (cost := _count_line(line)) <= budget:
            budget -= cost
            lines.append((line, candidate))
    return lines


def _format_footer(section: Section, count: int) -> str:
    return f"({count:,} more {section.noun}{'s' * (count != 1)} did not fit)"


def _count_line(line: str) -> float:
    return estimate_tokens(line + "\n")
