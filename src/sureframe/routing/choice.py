"""Chooses a backend for one sample under ``schedule="fastest"``. Everything here is a pure function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sureframe.runtime.load import Load

CLEARLY_SOONER = 1.1
"""A backend keeps a sample unless it would take more than this many times as long as a later one."""


@dataclass(frozen=True)
class Candidate:
    """A backend that can decode the sample, and is ready."""

    seconds: float
    """The time that it is expected to take, once it has a worker."""
    load: Load
    on_cpu: bool
    """The sample got a CPU worker in order to be indexed, so it doesn't queue for a backend on the CPU."""
    is_guess: bool = False
    """No sample has been timed on it, so ``seconds`` is only a lower bound."""
    is_stale: bool = False
    """It has been passed over for so long that timing it again costs little."""
    is_in_use: bool = False
    """It has a sample already."""

    @property
    def wait(self) -> float:
        if self.on_cpu:
            return 0.0
        # A device of unknown speed gets one sample at a time.
        return math.inf if self.is_guess and self.is_in_use else self.load.wait

    @property
    def finish(self) -> float:
        return self.wait + self.seconds


def route(candidates: Sequence[Candidate]) -> int:
    """The position of the first candidate that no later one clearly beats, or of one that is due to be timed."""
    for position, candidate in enumerate(candidates):
        if candidate.is_stale and not candidate.wait:
            return position
    return next(
        position
        for position, candidate in enumerate(candidates)
        if not any(_clearly_beats(later, candidate) for later in candidates[position + 1 :])
    )


def _clearly_beats(later: Candidate, earlier: Candidate) -> bool:
    limit = CLEARLY_SOONER * later.finish
    if earlier.finish <= limit:
        return False
    # A slower device still shortens a batch, if it is done before the CPU's backlog is. Its own queue is
    # kept just long enough to last until a CPU worker comes free and routes more samples.
    shortens_backlog = (
        later.on_cpu
        and not earlier.on_cpu
        and earlier.wait <= limit
        and earlier.finish <= later.load.time_to_drain(later.seconds)
    )
    return not shortens_backlog
