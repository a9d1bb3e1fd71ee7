"""Keeps the ranks of one pass in step, so that all go on, stop or raise together."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from sureframe.api.results import Batch
from sureframe.datasets.epochs.budget import Budget, FailureCount
from sureframe.datasets.epochs.summary import Summary, merged
from sureframe.datasets.feeds.collating import RowResult
from sureframe.datasets.ranks import Ranks
from sureframe.errors import Reason, SureframeError
from sureframe.events import emit

_SHARED_COUNTS = ["seen", "fatal", "dry", "excused", *map(str, Reason)]


class Step(NamedTuple):
    batch: Batch | None
    """None if this rank's stream has run dry."""
    results: list[RowResult]
    """The batch's rows, and any that were skipped to fill it."""


class Lockstep:
    """Its calls are made in the user's thread, and before a batch is yielded. So they come at the same point among the
    trainer's own collectives on every rank.
    """

    def __init__(self, ranks: Ranks, tally: FailureCount, budget: Budget, *, raises: bool) -> None:
        self._ranks = ranks
        self._tally = tally
        self._budget = budget
        self._raises = raises
        self._began = time.time()
        self._summary = Summary()
        self._example: SureframeError | None = None

    def next(self, steps: Iterator[Step]) -> Batch | None:
        """This rank's batch, or None if any rank has none."""
        started = time.perf_counter()
        step = Step(None, [])
        fatal: Exception | None = None
        try:
            step = next(steps)
        except Exception as error:
            fatal = error
        self._summary.waited += time.perf_counter() - started
        self._summary.add(step.results)
        errors = [result.error for result in step.results if result.error is not None]
        if errors:
            self._example = errors[0]
        if errors and self._raises:
            fatal = errors[0]

        own = self.counts(step.results)
        if fatal is not None:
            own["fatal"] = 1
        if step.batch is None:
            own["dry"] = 1
        counts = self._ranks.total(own, _SHARED_COUNTS)
        if counts.pop("fatal", 0):
            _raise_together(self._ranks, fatal)
        is_dry = counts.pop("dry", 0) > 0
        self._tally.add_counts(counts)
        self.require_within(self._budget)
        if is_dry:
            return None
        return step.batch

    def require_within(self, budget: Budget) -> None:
        if budget.is_exceeded(self._tally):
            example = next(filter(None, self._ranks.gather(self._example)), None)
            raise budget.error(self._tally, example)

    def finish(self, epoch: int) -> dict[str, Any]:
        """Log the ``epoch_end`` event, and return its fields."""
        summary = {"epoch": epoch, **merged(self._ranks.gather(self._summary))}
        emit("info", "epoch_end", rank=self._ranks.rank, **summary)
        return summary

    def counts(self, results: Sequence[RowResult]) -> Counter[str]:
        """How many were ``seen``, ``excused``, and failed for each reason."""
        counts: Counter[str] = Counter()
        for result in results:
            if not result.is_counted:
                continue
            counts["seen"] += 1
            if result.error is None:
                continue
            if self._is_excused(result):
                counts["excused"] += 1
            else:
                counts[str(result.error.reason)] += 1
        return counts

    def _is_excused(self, result: RowResult) -> bool:
        """Whether a failure is no news, and so doesn't count against ``max_failures``."""
        error = result.error
        assert error is not None
        if error.reason is Reason.TOO_SHORT or result.is_known_bad:
            return True
        # A sampler may draw one bad row many times. The replacement shows that storage still works.
        if result.is_repeat and result.row != result.asked:
            return True
        known_since = getattr(error, "quarantined_at", None)
        return known_since is not None and known_since < self._began


def _raise_together(ranks: Ranks, own: Exception | None) -> NoReturn:
    # Only our own errors are sure to pickle.
    told = own
    if own is not None and not isinstance(own, SureframeError):
        told = RuntimeError(f"rank {ranks.rank} raised {own!r}")
    first = next(error for error in ranks.gather(told) if error is not None)
    raise own or first
