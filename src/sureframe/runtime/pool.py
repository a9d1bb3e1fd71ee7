"""The workers of one resource, and the queue for them. The scheduler's lock guards a pool."""

from __future__ import annotations

import bisect
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

from sureframe.runtime.load import Load
from sureframe.runtime.workers import Worker

T = TypeVar("T")

CPU_POOL = "cpu"
DEVICE_POOL = "device"

_LOOK_AHEAD = 32
_AGE = itemgetter(0)


class Resource(NamedTuple):
    """The CPU, or one GPU. All accelerated backends share a GPU's sessions."""

    isolate: bool
    pool: str = CPU_POOL
    gpu: int = 0


class Claim(NamedTuple):
    """What a stage asks the scheduler for: one worker of a resource."""

    resource: Resource
    capacity: int
    """The claim waits while this many workers are in use."""
    seconds: float | None = None
    """How long the worker is expected to be needed, if that is known."""
    worker: Worker | None = None
    """The claim waits for this very worker."""
    prefers: Worker | None = None
    """A worker that has the claim's files open. The claim takes another rather than leave that one idle."""
    backend: str | None = None
    """The accelerated backend that will use the worker."""


@dataclass(eq=False)
class Lease(Generic[T]):
    """A claim that has been granted."""

    pool: WorkerPool[T]
    task: T
    claim: Claim
    worker: Worker
    started: float
    is_taken: bool = False
    """A thread has taken on the running of the task."""


class WorkerPool(Generic[T]):
    """Serves the oldest task first, so a sample that falls back doesn't queue behind newer ones."""

    def __init__(self, new_worker: Callable[[], Worker]) -> None:
        self._new_worker = new_worker
        self.workers: list[Worker] = []
        self._in_use: set[Worker] = set()
        self.revoked: set[Worker] = set()
        """Workers that have been replaced, and are yet to be closed."""
        self.running: set[Lease[T]] = set()
        self._waiting: list[tuple[int, T, Claim]] = []
        """In order of age, the oldest first."""
        self.is_closed = False

    @property
    def busy(self) -> int:
        return len(self.running)

    def first_workers(self, count: int) -> list[Worker]:
        """The workers that claims of that capacity are given. Making one starts no process."""
        self.workers += [self._new_worker() for _ in range(count - len(self.workers))]
        return self.workers[:count]

    def enqueue(self, age: int, task: T, claim: Claim) -> None:
        bisect.insort(self._waiting, (age, task, claim), key=_AGE)

    def withdraw(self, age: int) -> list[T]:
        """Drop the task of that age, if it is waiting. Unlike ``drop_waiting``, this is quick in a long queue."""
        place = bisect.bisect_left(self._waiting, age, key=_AGE)
        if place == len(self._waiting) or self._waiting[place][0] != age:
            return []
        _, task, _ = self._waiting.pop(place)
        return [task]

    def grant(self) -> list[Lease[T]]:
        """Give workers to the tasks at the head of the queue, as far as capacity allows."""
        granted = []
        while self._waiting and not self.is_closed:
            _, _, claim = self._waiting[0]
            if self.busy >= claim.capacity or claim.worker in self._in_use:
                break
            place = 0
            if claim.prefers in self._in_use:
                place = self._next_for_idle_worker()
            _, task, claim = self._waiting.pop(place)
            worker = claim.prefers if self._is_idle(claim.prefers) else claim.worker
            granted.append(Lease(self, task, claim, self.take(worker), time.perf_counter()))
            self.running.add(granted[-1])
        return granted

    def _is_idle(self, worker: Worker | None) -> bool:
        return worker is not None and worker not in self._in_use and worker in self.workers

    def _next_for_idle_worker(self) -> int:
        """The place of a claim whose preferred worker is idle, or else 0.

        It is little younger than the oldest, which so can't starve.
        """
        oldest, _, _ = self._waiting[0]
        for place, (age, _, claim) in enumerate(self._waiting):
            if age > oldest + _LOOK_AHEAD:
                break
            if self._is_idle(claim.prefers) and self.busy < claim.capacity:
                return place
        return 0

    def take(self, worker: Worker | None = None) -> Worker:
        """Mark a worker as in use: by default the first idle one, which is the likeliest to be warm."""
        if worker is None:
            worker = next(one for one in self.first_workers(len(self._in_use) + 1) if one not in self._in_use)
        self._in_use.add(worker)
        return worker

    def put_back(self, worker: Worker) -> None:
        self._in_use.discard(worker)

    def release(self, lease: Lease[T]) -> None:
        if lease in self.running:
            self.running.remove(lease)
            self.put_back(lease.worker)

    def revoke(self, lease: Lease[T]) -> Worker:
        """End the lease although its task still has the worker. Returns the new worker that takes that one's place."""
        self.release(lease)
        self.revoked.add(lease.worker)
        successor = self._new_worker()
        self.workers[self.workers.index(lease.worker)] = successor
        return successor

    def drop_waiting(self, is_dropped: Callable[[T], bool]) -> list[T]:
        dropped = [task for _, task, _ in self._waiting if is_dropped(task)]
        if dropped:
            gone = set(dropped)
            self._waiting = [entry for entry in self._waiting if entry[1] not in gone]
        return dropped

    def drop_surplus(self, capacity: int) -> list[Worker]:
        """Remove the idle workers beyond that capacity, and return them to be closed."""
        surplus = [worker for worker in self.workers if worker not in self._in_use][capacity:]
        self.workers = [worker for worker in self.workers if worker not in surplus]
        return surplus

    def load(self, capacity: int, default_seconds: float, leave_out: Lease[T] | None) -> Load:
        def expected(claim: Claim) -> float:
            return default_seconds if claim.seconds is None else claim.seconds

        now = time.perf_counter()
        # A sample that is overdue is taken to need as long again as it is late, so a hang repels work.
        running = tuple(
            abs(expected(lease.claim) - (now - lease.started))
            for lease in self.running
            if lease is not leave_out
        )
        first_waiting = [claim for _, _, claim in self._waiting[:_LOOK_AHEAD]]
        seconds_each = sum(map(expected, first_waiting)) / max(1, len(first_waiting))
        claims = [*first_waiting, *(lease.claim for lease in self.running if lease is not leave_out)]
        backends = frozenset(claim.backend for claim in claims if claim.backend)
        return Load(capacity, running, len(self._waiting), seconds_each, backends)
