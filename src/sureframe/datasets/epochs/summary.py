"""Counts what became of an epoch's rows, for the ``epoch_end`` event."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sureframe.datasets.feeds.collating import RowResult
from sureframe.errors import Reason, StorageError, VideoError
from sureframe.reading.sample import Sample


@dataclass
class Summary:
    """One rank's counts."""

    samples: Counter[str] = field(default_factory=Counter)
    fallbacks: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    totals: Counter[str] = field(default_factory=Counter)
    waited: float = 0.0

    def add(self, results: Sequence[RowResult]) -> None:
        for result in results:
            if isinstance(result.outcome, Sample):
                self.samples[result.outcome.backend] += 1
            if not result.is_counted:
                continue
            if isinstance(result.outcome, Sample):
                self.fallbacks.update(
                    f"{attempt.backend}:{attempt.reason}" for attempt in result.outcome.attempts
                )
                if result.outcome.info.damage is not None:
                    self.totals["degraded"] += 1
            if result.error is not None:
                self.failures[str(result.error.reason)] += 1
                is_short = result.error.reason is Reason.TOO_SHORT
                if isinstance(result.error, VideoError) and not is_short:
                    self.totals["quarantined"] += 1
                if isinstance(result.error, StorageError):
                    self.totals["unreachable"] += 1
                if result.row != result.asked:
                    self.totals["replaced"] += 1


def merged(ranks: Sequence[Summary]) -> dict[str, Any]:
    def total(name: str) -> Counter[str]:
        return sum((getattr(summary, name) for summary in ranks), Counter[str]())

    return {
        **{name: dict(total(name)) for name in ("samples", "fallbacks", "failures")},
        **{name: total("totals")[name] for name in ("degraded", "quarantined", "unreachable", "replaced")},
        "wait_seconds": round(max(summary.waited for summary in ranks), 3),
    }
