"""Puts a summary's findings into words, for the terminal and the page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from sureframe.audit.report.advice import FINDINGS
from sureframe.audit.scan.blanks import BLANKS

_GROUPED = ("duplicates", "near_duplicates")
_UNITS = {"duplicates": "group", "near_duplicates": "group", "leaks": "video", "out_of_range": "row"}
_NEED_FRAMES = (*BLANKS, "near_duplicates", "leaks")


def finding_lines(summary: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each finding's name, count and advice."""
    counts = dict(summary["flags"])
    for name in (*_GROUPED, "leaks"):
        counts[name] = None if summary[name] is None else len(summary[name])
    lines = []
    for name, advice in FINDINGS.items():
        count = counts[name]
        unchecked = summary["needs_scan"].get(name)
        if name == "leaks" and len(summary["inputs"]) < 2:
            continue
        sentences = []
        if name in _GROUPED and count:
            sentences.append(f"The groups have {sum(map(len, summary[name])):,} rows in all.")
        if count:
            sentences.append(advice)
        if unchecked or count is None:
            sentences.append(_needs_scan(name, unchecked))
        lines.append((name, _counted(count, _UNITS.get(name, "file")), " ".join(sentences)))
    return lines


def _needs_scan(finding: str, unchecked: int | None) -> str:
    sentence = "Needs a new scan"
    if unchecked:
        sentence += f" of {unchecked:,} files"
    if finding in _NEED_FRAMES:
        sentence += ", at --depth sample or full"
    return f"{sentence}."


def _counted(count: int | None, unit: str) -> str:
    if count is None:
        return "unknown"
    if count == 1:
        return f"1 {unit}"
    return f"{count:,} {unit}s"


def leak_lines(summary: dict[str, Any]) -> list[str]:
    """For each set of inputs that share videos, how many."""
    kinds: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for leak in summary["leaks"] or ():
        kinds[tuple(dict.fromkeys(leak["inputs"]))].append(leak["kind"])
    lines = []
    for inputs, found in sorted(kinds.items(), key=lambda item: -len(item[1])):
        line = f"{' and '.join(inputs)} share {_counted(len(found), 'video')}."
        apart = found.count("different_spans")
        if apart:
            line += (
                f" In {apart:,} of them, their spans don't overlap. "
                "Parts of one recording share a scene, so --drop leaks leaves those out too."
            )
        lines.append(line)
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
    lines = []
    if total:
        lines.append(f"{_counted(total, 'row')}: {statuses}.")
    if skipped:
        causes = "; ".join(f"{cause}: {count:,}" for cause, count in skipped.items())
        lines.append(f"{sum(skipped.values()):,} skipped, as not rows ({causes}).")
    return lines
