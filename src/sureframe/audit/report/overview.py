"""Puts a summary's findings into words, for the terminal and the page."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sureframe.audit.report.advice import FINDINGS


def finding_lines(summary: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each finding's name, count and advice."""
    groups = summary["duplicates"]
    counts = summary["flags"] | {"duplicates": None}
    if groups is not None:
        counts["duplicates"] = len(groups)
    lines = []
    for name, advice in FINDINGS.items():
        count = counts[name]
        unchecked = summary["needs_scan"].get(name)
        sentences = []
        if name == "duplicates" and count:
            sentences.append(f"The groups have {sum(map(len, groups)):,} rows in all.")
        if count:
            sentences.append(advice)
        if unchecked or count is None:
            sentences.append(_needs_scan(name, unchecked))
        unit = {"duplicates": "group", "out_of_range": "row"}.get(name, "file")
        lines.append((name, _counted(count, unit), " ".join(sentences)))
    return lines


def _needs_scan(finding: str, unchecked: int | None) -> str:
    sentence = "Needs a new scan"
    if unchecked:
        sentence += f" of {unchecked:,} files"
    if finding in ("black", "frozen"):
        sentence += ", at --depth sample or full"
    return f"{sentence}."


def _counted(count: int | None, unit: str) -> str:
    if count is None:
        return "unknown"
    if count == 1:
        return f"1 {unit}"
    return f"{count:,} {unit}s"


def notes(summary: dict[str, Any]) -> list[str]:
    found = []
    if summary["rows_cut_short"]:
        found.append(
            f"Rows that end after their video does: {summary['rows_cut_short']:,}. They give the part that exists."
        )
    if summary["lapsed"]:
        found.append(
            f"Files with no verdict that holds: {summary['lapsed']:,}. They were never scanned, or they, the decoder "
            "or its rules have changed since. Scan again."
        )
    return found


def row_totals(rows: Mapping[str, int], skipped: Mapping[str, int]) -> list[str]:
    """Sentences that account for everything that the input holds."""
    statuses = ", ".join(f"{count:,} {status}" for status, count in rows.items() if count)
    total = sum(rows.values())
    lines = []
    if total:
        lines.append(f"{_counted(total, 'row')}: {statuses}.")
    if skipped:
        causes = "; ".join(f"{cause}: {count:,}" for cause, count in skipped.items())
        lines.append(f"{sum(skipped.values()):,} skipped, as not rows ({causes}).")
    return lines
