"""Writes the findings as CSV."""

from __future__ import annotations

import csv
from typing import TextIO

from sureframe.jobs.examining import INFO_FIELDS
from sureframe.reports.findings import Findings
from sureframe.reports.text import spreadsheet_safe

COLUMNS = (
    "source",
    "label",
    "status",
    "reason",
    "message",
    "depth",
    "size",
    *INFO_FIELDS,
    "nvdec",
    "nvdec_reason",
)


def write_csv(findings: Findings, file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([spreadsheet_safe(row.get(column)) for column in COLUMNS] for row in findings)
