"""Decides when a loader has met too many failures to go on."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from sureframe.errors import FailureBudgetExceeded, Reason
from sureframe.faults import FAULTS, Owner

_STORAGE = [reason for reason, fault in FAULTS.items() if fault.owner is Owner.STORAGE]
_ENOUGH = 20
_ENOUGH_IN_ORDER = 256
"""Bad files come in runs, such as one class folder, so an unshuffled epoch is judged later."""
_EVIDENCE = math.log(1e6)


@dataclass
class FailureCount:
    """One epoch's samples and failures so far, over all ranks."""

    seen: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    excused: int = 0
    """Rows that failed but don't count: those known to be bad before the epoch, and clips skipped as too short."""
    outage: int = 0
    """Samples since storage last served one."""

    def add(self, seen: int, failures: Mapping[str, int], excused: int = 0) -> None:
        self.seen += seen
        self.excused += excused
        self.failures.update(failures)
        in_storage = sum(failures.get(reason, 0) for reason in _STORAGE)
        if in_storage + excused == seen:
            self.outage += in_storage
        else:
            self.outage = 0

    def add_counts(self, counts: Mapping[str, int]) -> None:
        """``counts`` has ``seen``, ``excused``, and the failures by reason."""
        failures = dict(counts)
        seen = failures.pop("seen", 0)
        excused = failures.pop("excused", 0)
        if seen:
            self.add(seen, failures, excused)


@dataclass(frozen=True)
class Budget:
    share: float
    samples: float
    """Infinite for a stream that hasn't ended."""
    shuffled: bool

    def is_exceeded(self, tally: FailureCount) -> bool:
        failed = tally.failures.total()
        seen = tally.seen
        share = self.share
        if share < 1 and seen and failed + tally.excused == self.samples:
            return True
        if share >= 1 or not failed:
            return False
        if not share or (seen >= _ENOUGH and failed > share * self.samples):
            return True
        longest_outage = _ENOUGH_IN_ORDER
        if self.shuffled and share <= 0.5:
            longest_outage = 2 * _ENOUGH
        if tally.outage >= longest_outage:
            return True
        rate = failed / seen
        if self.shuffled or tally.outage == seen:
            enough = _ENOUGH
        else:
            enough = _ENOUGH_IN_ORDER
        if rate <= share or seen < enough:
            return False
        # By Chernoff's bound, a dataset within its budget would look this bad less than once in a million.
        divergence = rate * math.log(rate / share)
        divergence += (1 - rate) * math.log(max(1 - rate, 1e-300) / (1 - share))
        return seen * divergence > _EVIDENCE

    def error(self, tally: FailureCount, example: object) -> FailureBudgetExceeded:
        failed = tally.failures.total()
        if tally.excused and tally.excused + failed == self.samples:
            message = f"none of the epoch's {self.samples} samples was usable. For example: {example}"
            return FailureBudgetExceeded(Reason.FAILURE_BUDGET, message)
        reasons = ", ".join(f"{reason} ({count})" for reason, count in tally.failures.most_common(3))
        message = f"{failed} of {tally.seen} samples failed"
        if 1 < tally.outage < tally.seen:
            message += f", the last {tally.outage} all in storage"
        message += f", with max_failures={self.share:g}. Commonest reasons: {reasons}."
        if example:
            message += f" For example: {example}"
        return FailureBudgetExceeded(Reason.FAILURE_BUDGET, message)
