"""Writes the findings as CSV, and a copy of the dataset's manifest without its bad rows."""

from __future__ import annotations

import csv
import os
from typing import TextIO

from sureframe.jobs.examining import INFO_FIELDS
from sureframe.manifests.rows import Row
from sureframe.reports.findings import Findings
from sureframe.reports.text import spreadsheet_safe
from sureframe.storage.atomic import atomic_text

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


def write_clean_manifest(findings: Findings, path: str) -> tuple[int, int]:
    """Write the manifest without its lost files, and return how many rows were kept and dropped.

    The rest of a manifest file is copied byte for byte. A folder is written as a CSV.
    """
    manifest = findings.manifest()
    if os.path.exists(path) and os.path.samefile(path, manifest.path):
        raise ValueError(f"{path} is the input: write the clean manifest to another file")
    counts = [0, 0]

    def is_lost(row: Row) -> bool:
        lost = findings.is_lost(manifest.locate(row))
        counts[lost] += 1
        return lost

    if not manifest.is_manifest:
        with atomic_text(path, "utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["path", "label"])
            writer.writerows([manifest.locate(row), row.label] for row in manifest if not is_lost(row))
    else:
        has_mark, codec = manifest.encoding()
        dropped = (row.lines for row in manifest if is_lost(row))
        span = next(dropped, None)
        with manifest.open() as lines, atomic_text(path, codec) as file:
            file.write("\ufeff" if has_mark else "")
            for number, line in enumerate(lines, 1):
                if span is None or number < span[0]:
                    file.write(line)
                elif number == span[1]:
                    span = next(dropped, None)
    return counts[0], counts[1]
