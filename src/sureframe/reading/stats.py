"""Counts of what a decoder has done."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from sureframe.forks import Locked
from sureframe.routing.breaker import Attempt

FROM_CACHE = "frame_cache"


@dataclass(frozen=True)
class Stats:
    samples: Counter[str] = field(default_factory=Counter)
    """Samples by the backend that decoded them, or under ``"frame_cache"``."""
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Time spent decoding in each backend, failed tries included."""
    fallbacks: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """How often each backend failed or was passed over, by reason."""
    failures: Counter[str] = field(default_factory=Counter)
    """Samples that gave no frames, by reason."""
    degraded: Counter[str] = field(default_factory=Counter)
    """Samples from files with known damage, by reason."""


class StatsRecorder(Locked):
    def __init__(self) -> None:
        super().__init__()
        self._stats = Stats()

    def snapshot(self) -> Stats:
        with self._lock:
            return copy.deepcopy(self._stats)

    def spent(self, backend: str, seconds: float) -> None:
        with self._lock:
            self._stats.seconds[backend] += seconds

    def sampled(self, backend: str, attempts: Iterable[Attempt], damage: str | None) -> None:
        with self._lock:
            self._stats.samples[backend] += 1
            for attempt in attempts:
                self._stats.fallbacks[attempt.backend][str(attempt.reason)] += 1
            if damage:
                self._stats.degraded[str(damage)] += 1

    def failed(self, reason: str) -> None:
        with self._lock:
            self._stats.failures[str(reason)] += 1
