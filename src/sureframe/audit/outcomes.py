"""What became of each file of a job or command, and the counts of that."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from sureframe.errors import SureframeError
from sureframe.faults import Owner, fails_one_sample, fault_of
from sureframe.info import VideoInfo

FAILED = "failed"
"""The status of a file that the machine, a backend or the request failed on."""
STATUSES = ("ok", "degraded", "quarantined", "unreachable", FAILED)
USABLE = ("ok", "degraded")
LOST = ("quarantined", "unreachable")
Progress = Callable[[int, int], None]
"""Is given how many files are done, and how many there are in all."""


class Verdict(TypedDict):
    """The fields that every row of a job's results has."""

    status: str
    reason: str | None
    message: str


def failure(error: SureframeError) -> Verdict:
    """The verdict for an error that concerns one file. Any other error is raised again."""
    if not fails_one_sample(error):
        raise error
    status = {Owner.STORAGE: "unreachable", Owner.FILE: "quarantined"}.get(fault_of(error).owner, FAILED)
    return {"status": status, "reason": str(error.reason), "message": error.message}


def success(info: VideoInfo, message: str) -> Verdict:
    status = "degraded" if info.damage else "ok"
    return {"status": status, "reason": info.damage, "message": message}


@dataclass(frozen=True)
class JobResult:
    counts: dict[str, int]
    """Files by status: ok, degraded, quarantined, unreachable and failed. Earlier runs' count too."""
    reasons: dict[str, int]
    examined: int
    """Files that this run worked on. The others were unchanged since an earlier one."""
    seconds: float
    rows: dict[str, int]
    """The input's rows by the status of their files. Several rows may list one file."""
    skipped: dict[str, int]
    """What the input holds that is not a row, such as a picture among videos, by cause."""


class OutcomeCounts:
    """Counts files by status and by reason, and reports progress towards ``total``."""

    def __init__(self, total: int = 0, progress: Progress | None = None) -> None:
        self.statuses = dict.fromkeys(STATUSES, 0)
        self._rows = dict.fromkeys(STATUSES, 0)
        self._reasons: Counter[str] = Counter()
        self._examined = 0
        self._total = total
        self._progress = progress
        self._started = time.perf_counter()
        if progress is not None:
            progress(0, total)

    @property
    def reasons(self) -> dict[str, int]:
        return dict(self._reasons.most_common())

    def add(self, outcome: Mapping[str, Any], *, examined: bool = True, rows: int = 1) -> None:
        """Count one file, which that many rows list."""
        self.statuses[outcome["status"]] += 1
        self._rows[outcome["status"]] += rows
        if outcome.get("reason"):
            self._reasons[outcome["reason"]] += 1
        if examined:
            self._examined += 1
        if self._progress is not None:
            self._progress(sum(self.statuses.values()), self._total)

    def result(self, skipped: Mapping[str, int]) -> JobResult:
        seconds = time.perf_counter() - self._started
        return JobResult(self.statuses, self.reasons, self._examined, seconds, self._rows, dict(skipped))
