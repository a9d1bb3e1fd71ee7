"""Learns how long each backend takes, from the samples that it decodes while the job runs."""

from __future__ import annotations

import statistics
from collections import defaultdict, deque
from dataclasses import dataclass

from sureframe.forks import Locked

_KEPT_TIMINGS = 5
_LEAST_SUCCESS_RATE = 0.05
_RETIME_AFTER = 50
"""A backend is timed again once others have worked for this many times its cost, which wastes 2% at most."""


@dataclass(frozen=True)
class Workload:
    """What one sample asks of a decoder."""

    codec: str
    pixels: int
    """From ``plan.cost``."""

    @property
    def size_class(self) -> int:
        """Workloads within a factor of about four share their timings."""
        return self.pixels.bit_length() // 2


@dataclass(frozen=True)
class Estimate:
    seconds: float
    is_guess: bool
    is_stale: bool


class CostModel(Locked):
    """A sample costs a backend a fixed overhead, and time in proportion to the workload's pixels."""

    def __init__(self) -> None:
        super().__init__()
        self._overheads: dict[tuple[str, str], float] = {}
        self._timings: defaultdict[tuple[str, str], dict[int, deque[tuple[int, float]]]] = defaultdict(dict)
        self._unused_for: defaultdict[tuple[str, str, int], float] = defaultdict(float)
        self._typical: dict[str, float] = {}
        self._success_rates: dict[tuple[str, str], float] = {}

    def estimate(self, backend: str, workload: Workload) -> Estimate:
        with self._lock:
            overhead = self._overheads.get((backend, workload.codec), 0.0)
            by_size = self._timings[backend, workload.codec]
            seconds = overhead
            if by_size:
                nearest = min(by_size, key=lambda size: abs(size - workload.size_class))
                # The lower median lets one new timing correct an estimate that was too high.
                seconds = statistics.median_low(
                    min(overhead, took) + max(0.0, took - overhead) * workload.pixels / pixels
                    for pixels, took in by_size[nearest]
                )
            # A backend that often passes samples on after decoding them spends that time for nothing.
            seconds /= max(_LEAST_SUCCESS_RATE, self._success_rates.get((backend, workload.codec), 1.0))
            unused_for = self._unused_for[backend, workload.codec, workload.size_class]
        return Estimate(seconds, is_guess=not by_size, is_stale=unused_for > _RETIME_AFTER * seconds)

    def typical(self, backend: str, default: float) -> float:
        """The mean of recent samples, which stands in for those that have not been indexed yet."""
        return self._typical.get(backend, default)

    def least_overhead(self, backend: str) -> float:
        """The least that any sample costs the backend. It is 0 until a self-test has been timed."""
        with self._lock:
            return min(
                (seconds for (name, _), seconds in self._overheads.items() if name == backend), default=0
            )

    def record_overhead(self, backend: str, codec: str, seconds: float) -> None:
        with self._lock:
            self._overheads[backend, codec] = min(seconds, self._overheads.get((backend, codec), seconds))

    def record(self, backend: str, workload: Workload, seconds: float) -> None:
        with self._lock:
            timings = self._timings[backend, workload.codec].setdefault(workload.size_class, deque())
            timings.append((max(1, workload.pixels), seconds))
            if len(timings) > _KEPT_TIMINGS:
                timings.popleft()
            self._typical[backend] = 0.9 * self._typical.get(backend, seconds) + 0.1 * seconds

    def record_outcome(self, backend: str, codec: str, *, succeeded: bool) -> None:
        with self._lock:
            rate = self._success_rates.get((backend, codec), 1.0)
            outcome = 1.0 if succeeded else 0.0
            self._success_rates[backend, codec] = 0.9 * rate + 0.1 * outcome

    def passed_over(self, backend: str, workload: Workload, seconds: float) -> None:
        """Note that another backend took a sample, which added that many seconds to the job."""
        with self._lock:
            self._unused_for[backend, workload.codec, workload.size_class] += seconds

    def chosen(self, backend: str, workload: Workload, *, was_stale: bool) -> None:
        with self._lock:
            self._unused_for[backend, workload.codec, workload.size_class] = 0.0
            timings = self._timings[backend, workload.codec].get(workload.size_class, deque())
            while was_stale and len(timings) > 1:
                timings.popleft()
