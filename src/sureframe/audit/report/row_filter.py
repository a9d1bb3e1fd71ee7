"""Decides which of a dataset's rows a clean manifest keeps."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, get_args

from sureframe import arguments
from sureframe.audit.listing import listed
from sureframe.audit.outcomes import FAILED, LOST, USABLE
from sureframe.audit.report.advice import FINDINGS
from sureframe.audit.report.clips import ListedClip, identity, is_out_of_range, seconds_in
from sureframe.audit.report.findings import Findings
from sureframe.audit.report.near_duplicates import best_of, is_gone
from sureframe.audit.report.tally import FILE_FLAGS
from sureframe.audit.scan.inputs import name_of
from sureframe.audit.scan.row import ScanRow
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import Row
from sureframe.storage.sources import key_of

Unchecked = Literal["refuse", "keep", "drop"]
"""What becomes of a row whose file has no verdict that holds, or was not looked at for a finding that is dropped."""
DROPPABLE = (*FINDINGS, "degraded")
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Rules:
    """Which usable rows to leave out."""

    drop: Collection[str] = ()
    unchecked: Unchecked = "refuse"
    min_duration: float | None = None
    min_size: int | None = None

    def __post_init__(self) -> None:
        for name in self.drop:
            arguments.one_of("drop", name, DROPPABLE)
        arguments.one_of("unchecked", self.unchecked, get_args(Unchecked))
        if self.min_duration is not None:
            arguments.number("min_duration", self.min_duration)
        if self.min_size is not None:
            arguments.integer("min_size", self.min_size, 0)


class RowFilter:
    """It must be asked about each row once, in order."""

    def __init__(self, findings: Findings, rules: Rules) -> None:
        self._findings = findings
        self._rules = rules
        self._drop = rules.drop
        self._unchecked = rules.unchecked
        self._kept: dict[str, tuple[str, set[str]]] = {}
        """For each group of duplicates, the file that is kept, and its rows so far."""
        self.kept_unchecked = 0
        self.unchecked_elsewhere = 0
        """How many files of other inputs could not be compared with these, when leaks are dropped."""
        self._leaked: set[str] = set()
        if "leaks" in rules.drop:
            self._leaked = self._leaked_files()
        self._worse: set[ListedClip] = set()
        if "near_duplicates" in rules.drop:
            self._worse = self._worse_copies()

    def why_dropped(self, manifest: Manifest, row: Row) -> str | None:
        if row.failure is not None:
            return "unreachable"
        source = manifest.source(row)
        file = self._findings.row_of(key_of(source))
        doubt = self._doubt_about(file)
        clip = ListedClip(file.source, *listed(row))
        cause = self._own_fault(file, clip)
        # A row that goes as unchecked must not be the one that is kept of its group.
        if cause is None and (doubt is None or self._unchecked != "drop"):
            cause = self._repeated(file, clip, row)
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
        if status in LOST:
            return None
        tally = self._findings.tally
        for name in self._drop:
            needs = ("duplicates", "near_duplicates") if name == "leaks" else (name,)
            if any(tally.is_unchecked(file, finding) for finding in needs):
                return f"has not been checked for {name}"
        if file.video is None and (self._rules.min_duration or self._rules.min_size):
            return "has not been scanned for its length and size"
        return None

    def _own_fault(self, file: ScanRow, clip: ListedClip) -> str | None:
        """Why the row goes, whichever of its copies stay."""
        status = file.status
        if status in LOST or (status == "degraded" and status in self._drop):
            return status
        if file.source in self._leaked:
            return "leaks"
        if status not in USABLE or file.video is None:
            return None
        tally = self._findings.tally
        if "out_of_range" in self._drop and is_out_of_range(clip, file):
            return "out_of_range"
        for name in FILE_FLAGS:
            if name in self._drop and getattr(file, name) and not tally.is_unchecked(file, name):
                return name
        if self._rules.min_duration and seconds_in(clip, file.video) < self._rules.min_duration - _ROUNDING:
            return "too_short"
        if self._rules.min_size and min(file.video.width, file.video.height) < self._rules.min_size:
            return "too_small"
        return None

    def _repeated(self, file: ScanRow, clip: ListedClip, row: Row) -> str | None:
        if file.status not in USABLE or file.video is None:
            return None
        if clip._replace(label=None) in self._worse:
            return "near_duplicates"
        if "duplicates" in self._drop and self._is_repeat(identity(clip, file), clip, row):
            return "duplicates"
        return None

    def _leaked_files(self) -> set[str]:
        leaks = self._findings.leaks
        name = name_of(self._findings.manifest())
        if not leaks.is_known or len(self._findings.scanned_inputs) < 2:
            raise ValueError(
                f"leaks can't be dropped until {name} and another input have both been scanned into "
                f"{self._findings.folder}"
            )
        others = {other: files for other, files in leaks.unchecked.items() if other != name}
        if others and self._unchecked == "refuse":
            other, files = next(iter(others.items()))
            raise ValueError(
                f"no clean manifest was written, since {files} of the files of {other} have not been checked for "
                "leaks. Scan it again, or give --unchecked keep"
            )
        self.unchecked_elsewhere = sum(others.values())
        return {side.clip.source for leak in leaks.found for side in leak.sides if side.input == name}

    def _worse_copies(self) -> set[ListedClip]:
        """The best copy is chosen among those that nothing else drops, so that no video is lost with it."""
        worse: set[ListedClip] = set()
        groups = self._findings.tally.near_groups
        present = self._still_listed({copy.clip for group in groups for copy in group})
        for group in groups:
            staying = [copy for copy in group if copy.clip._replace(label=None) in present]
            staying = [copy for copy in staying if self._stays(copy.clip)]
            if staying:
                best = best_of(staying).clip.source
                worse.update(copy.clip._replace(label=None) for copy in group if copy.clip.source != best)
        return worse

    def _still_listed(self, clips: set[ListedClip]) -> set[ListedClip]:
        """Those that the manifest has now, less their labels. It may have been edited since the scan."""
        wanted = {clip._replace(label=None) for clip in clips}
        if not wanted:
            return wanted
        manifest = self._findings.manifest()
        rows = (ListedClip(key_of(manifest.source(row)), *listed(row)) for row in manifest)
        return wanted.intersection(clip._replace(label=None) for clip in rows)

    def _stays(self, clip: ListedClip) -> bool:
        file = self._findings.row_of(clip.source)
        if self._unchecked == "drop" and self._doubt_about(file) is not None:
            return False
        return self._own_fault(file, clip) is None

    def _is_repeat(self, key: str, clip: ListedClip, row: Row) -> bool:
        group = self._findings.tally.groups.get(key)
        if group is None:
            return False
        # A copy that has been deleted since the scan must not be the only one that is kept.
        if key not in self._kept and is_gone(clip) and not all(map(is_gone, group)):
            return True
        source, rows = self._kept.setdefault(key, (clip.source, set()))
        # Another row of the same file may hold another caption or label.
        values = repr((row.label, row.values))
        if clip.source != source or values in rows:
            return True
        rows.add(values)
        return False
