"""How much work a pool has ahead of it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Load:
    """A snapshot of one pool's work, in expected seconds. It leaves out the sample that is being routed."""

    capacity: int
    running: tuple[float, ...] = ()
    """What remains of each sample that has a worker."""
    waiting: int = 0
    seconds_each: float = 0.0
    """The mean for the samples that wait."""
    backends: frozenset[str] = frozenset()
    """The accelerated backends that have a sample in the pool."""

    @property
    def wait(self) -> float:
        """How long a sample that joined the queue now would wait for a worker."""
        free_at = sorted((*self.running, *[0.0] * (self.capacity - len(self.running))))[-self.capacity :]
        rounds, place = divmod(self.waiting, self.capacity)
        return free_at[place] + rounds * self.seconds_each

    def time_to_drain(self, seconds: float) -> float:
        """How long the pool would stay busy if it also took a sample of that many seconds."""
        return (sum(self.running) + self.waiting * self.seconds_each + seconds) / self.capacity
