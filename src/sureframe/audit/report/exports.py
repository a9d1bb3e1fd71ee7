"""The findings as tables: CSV with a line for each file, or a dict for each row of the inputs."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TextIO, TypeVar

from sureframe.audit.report.clips import ListedClip, identity, is_out_of_range
from sureframe.audit.report.findings import Findings
from sureframe.audit.report.text import spreadsheet_safe
from sureframe.audit.scan.row import VideoFacts

T = TypeVar("T")

COLUMNS = (
    "source",
    "label",
    "status",
    "reason",
    "message",
    "depth",
    "size",
    *VideoFacts._fields,
    "nvdec",
    "nvdec_reason",
    "interlaced",
    "black",
    "frozen",
    "rows_out_of_range",
    "duplicate_group",
    "mostly_black",
    "mostly_frozen",
    "near_duplicate_group",
    "leak",
)
_OF_THE_FILE = tuple(name for name in COLUMNS if name not in ("source", "label", "rows_out_of_range"))


def write_csv(findings: Findings, file: TextIO) -> None:
    tally = findings.tally
    groups = _numbers([clip.source for clip in group] for group in tally.groups.values())
    near_groups = _numbers([copy.clip.source for copy in group] for group in tally.near_groups)
    leaks = _leak_numbers(findings)
    beyond = Counter(clip.source for clip, _ in tally.out_of_range)
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(COLUMNS)
    for row in findings:
        cells = row.to_record()
        cells["rows_out_of_range"] = beyond.get(row.source)
        cells["duplicate_group"] = groups.get(row.source)
        cells["near_duplicate_group"] = near_groups.get(row.source)
        cells["leak"] = leaks.get(row.source)
        writer.writerow([spreadsheet_safe(cells.get(column)) for column in COLUMNS])


def each_row(findings: Findings) -> Iterator[dict[str, Any]]:
    """Every dict has the same keys. Rows come in the order of their files' keys."""
    tally = findings.tally
    groups = _numbers([key] for key in tally.groups)
    near_groups = _numbers([copy.clip._replace(label=None) for copy in group] for group in tally.near_groups)
    leaks = _leak_numbers(findings)
    for file in findings:
        record = file.to_record()
        cells = {name: record.get(name) for name in _OF_THE_FILE}
        cells["leak"] = leaks.get(file.source)
        for input_name, rows in file.listings.items():
            for clip in (ListedClip(file.source, *row) for row in rows):
                cells["out_of_range"] = None if file.video is None else is_out_of_range(clip, file)
                cells["duplicate_group"] = groups.get(identity(clip, file))
                cells["near_duplicate_group"] = near_groups.get(clip._replace(label=None))
                yield {"input": input_name, **clip._asdict(), **cells}


def _leak_numbers(findings: Findings) -> dict[str, int]:
    return _numbers([side.clip.source for side in leak.sides] for leak in findings.leaks.found)


def _numbers(groups: Iterable[list[T]]) -> dict[T, int]:
    """Groups are numbered from 1, in the JSON's order. A member of several has its first."""
    numbers: dict[T, int] = {}
    for number, group in enumerate(groups, 1):
        for member in group:
            numbers.setdefault(member, number)
    return numbers
