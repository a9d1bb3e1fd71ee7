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
class Budget:
    """Counts one epoch's samples and failures, over all ranks."""

    share: float
    samples: int
    shuffled: bool
    seen: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    excused: int = 0
    """Rows that failed but don't count: files known to be bad before the epoch, and clips skipped as too short."""
    outage: int = 0
    """Samples since storage last served one."""

    def add(self, seen: int, failures: Mapping[str, int], excused: int = 0) -> None:
        self.seen += seen
        self.excused += excused
        self.failures.update(failures)
        self.outage = self.outage + seen if sum(failures.get(reason, 0) for reason in _STORAGE) == seen else 0

    @property
    def exceeded(self) -> bool:
        failed, seen, share = self.failures.total(), self.seen, self.share
        if share < 1 and failed + self.excused == self.samples:
            return True
        if share >= 1 or not failed:
            return False
        if not share or (seen >= _ENOUGH and failed > share * self.samples):
            return True
        if self.outage >= (2 * _ENOUGH if self.shuffled and share <= 0.5 else _ENOUGH_IN_ORDER):
            return True
        rate = failed / seen
        if rate <= share or seen < (_ENOUGH if self.shuffled or self.outage == seen else _ENOUGH_IN_ORDER):
            return False
        # By Chernoff's bound, a dataset within its budget would look this bad less than once in a million.
        divergence = rate * math.log(rate / share) + (1 - rate) * math.log(
            max(1 - rate, 1e-300) / (1 - share)
        )
        return seen * divergence > _EVIDENCE

    def error(self, example: object) -> FailureBudgetExceeded:
        reasons = ", ".join(f"{reason} ({count})" for reason, count in self.failures.most_common(3))
        outage = f", the last {self.outage} all in storage" if 1 < self.outage < self.seen else ""
        if self.excused and self.excused + self.failures.total() == self.samples:
            message = f"none of the epoch's {self.samples} samples was usable. For example: {example}"
            return FailureBudgetExceeded(Reason.FAILURE_BUDGET, message)
        return FailureBudgetExceeded(
            Reason.FAILURE_BUDGET,
            f"{self.failures.total()} of {self.seen} samples failed{outage}, with max_failures={self.share:g}. "
            f"Commonest reasons: {reasons}." + (f" For example: {example}" if example else ""),
        )
