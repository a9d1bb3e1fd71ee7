"""Writes the findings as CSV."""

from __future__ import annotations

import csv
from collections import Counter
from typing import TextIO

from sureframe.audit.report.findings import Findings
from sureframe.audit.report.text import spreadsheet_safe
from sureframe.audit.scan.row import VideoFacts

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
)


def write_csv(findings: Findings, file: TextIO) -> None:
    """Groups are numbered from 1, in the order of the JSON's ``duplicates``. A file in several has its first."""
    groups: dict[str, int] = {}
    for number, group in enumerate(findings.tally.groups.values(), 1):
        groups |= {clip.source: number for clip in group if clip.source not in groups}
    beyond = Counter(clip.source for clip, _ in findings.tally.out_of_range)
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(COLUMNS)
    for row in findings:
        cells = row.to_record()
        cells["rows_out_of_range"] = beyond.get(row.source)
        cells["duplicate_group"] = groups.get(row.source)
        writer.writerow([spreadsheet_safe(cells.get(column)) for column in COLUMNS])
