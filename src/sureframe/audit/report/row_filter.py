"""Decides which of a dataset's rows a clean manifest keeps."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Literal

from sureframe.audit.listing import listed
from sureframe.audit.outcomes import FAILED
from sureframe.audit.report.clips import ListedClip, identity, is_out_of_range
from sureframe.audit.report.findings import Findings
from sureframe.audit.report.tally import FILE_FLAGS, LOST, USABLE
from sureframe.audit.scan.row import ScanRow
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import Row

Unchecked = Literal["refuse", "keep", "drop"]
"""What becomes of a row whose file has no verdict that holds, or was not looked at for a finding that is dropped."""


class RowFilter:
    """It must be asked about each row once, in order."""

    def __init__(self, findings: Findings, drop: Collection[str], unchecked: Unchecked) -> None:
        self._findings = findings
        self._drop = drop
        self._unchecked = unchecked
        self._kept: dict[str, tuple[str, set[str]]] = {}
        """For each group of duplicates, the file that is kept, and its rows so far."""
        self.kept_unchecked = 0

    def why_dropped(self, manifest: Manifest, row: Row) -> str | None:
        if row.failure is not None:
            return "unreachable"
        source = manifest.source(row)
        file = self._findings.row_for(source)
        doubt = self._doubt_about(file)
        cause = self._cause(file, ListedClip(file.source, *listed(row)), row)
        if cause is not None:
            if not self._findings.has_changed(source, file):
                return cause
            doubt = "has changed since it was scanned"
        if doubt is None:
            return None
        if self._unchecked == "refuse":
            raise ValueError(
                f"no clean manifest was written, since not every row has been checked: {file.source} {doubt}. "
                "Scan the dataset again, or give --unchecked keep or --unchecked drop"
            )
        if self._unchecked == "drop":
            return "unchecked"
        self.kept_unchecked += 1
        return None

    def _doubt_about(self, file: ScanRow) -> str | None:
        status = file.status
        if status == FAILED:
            return f"could not be examined ({file.message})"
        if status not in (*USABLE, *LOST):
            return "has no verdict that still holds"
        for name in self._drop:
            if status in USABLE and self._findings.tally.is_unchecked(file, name):
                return f"has not been checked for {name}"
        return None

    def _cause(self, file: ScanRow, clip: ListedClip, row: Row) -> str | None:
        status = file.status
        if status in LOST:
            return status
        if status not in USABLE or file.video is None:
            return None
        tally = self._findings.tally
        if "out_of_range" in self._drop and is_out_of_range(clip, file):
            return "out_of_range"
        for name in FILE_FLAGS:
            if name in self._drop and getattr(file, name) and not tally.is_unchecked(file, name):
                return name
        if "duplicates" in self._drop and self._is_repeat(identity(clip, file), clip, row):
            return "duplicates"
        return None

    def _is_repeat(self, key: str, clip: ListedClip, row: Row) -> bool:
        group = self._findings.tally.groups.get(key)
        if group is None:
            return False
        # A copy that has been deleted since the scan must not be the only one that is kept.
        if key not in self._kept and _is_gone(clip) and not all(map(_is_gone, group)):
            return True
        source, rows = self._kept.setdefault(key, (clip.source, set()))
        # Another row of the same file may hold another caption or label.
        values = repr((row.label, row.values))
        if clip.source != source or values in rows:
            return True
        rows.add(values)
        return False


def _is_gone(clip: ListedClip) -> bool:
    return os.path.isabs(clip.source) and not os.path.exists(clip.source)
