"""Puts a summary's findings into words, for the terminal and the page."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sureframe.reports.advice import FINDINGS


def finding_lines(summary: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each finding's name, count and advice."""
    groups, lines = summary["duplicates"], []
    counts = summary["flags"] | {"duplicates": None if groups is None else len(groups)}
    for name, advice in FINDINGS.items():
        count, unchecked = counts[name], summary["needs_scan"].get(name)
        parts = [advice] if count else []
        if name == "duplicates" and count:
            parts.insert(0, f"The groups have {sum(map(len, groups)):,} rows in all.")
        if unchecked or count is None:
            files = f" of {unchecked:,} files" if unchecked else ""
            depth = ", at --depth sample or full" if name in ("black", "frozen") else ""
            parts.append(f"Needs a new scan{files}{depth}.")
        unit = {"duplicates": "group", "out_of_range": "row"}.get(name, "file") + "s" * (count != 1)
        lines.append((name, "unknown" if count is None else f"{count:,} {unit}", " ".join(parts)))
    return lines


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
    lines = [f"{total:,} {'row' if total == 1 else 'rows'}: {statuses}."] if total else []
    if skipped:
        causes = "; ".join(f"{cause}: {count:,}" for cause, count in skipped.items())
        lines.append(f"{sum(skipped.values()):,} skipped, as not rows ({causes}).")
    return lines
