"""The one scheduler. It runs each task's stages on the workers that they claim.

A task is a generator. It yields a ``Claim`` for the worker that its next stage needs, and is resumed with that
worker. A claim on another resource gives back the worker held so far. So a task that waits in a queue holds
neither a worker nor a thread.
"""

from __future__ import annotations

import contextvars
import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from sureframe.errors import Reason, SureframeError
from sureframe.forks import Locked
from sureframe.runtime.load import Load
from sureframe.runtime.pool import CPU_POOL, Claim, Lease, Resource, WorkerPool
from sureframe.runtime.supervisor import Supervisor
from sureframe.runtime.workers import InProcessWorker, SubprocessWorker, Worker
from sureframe.threads import Cancelled, TaskThread, in_thread, raise_if_set

T = TypeVar("T")
Stages: TypeAlias = Generator[Claim, Worker, T]
"""Work that claims workers as it goes, and returns a ``T``. Stages call each other with ``yield from``."""

_GRACE = 0.02
"""Seconds for which a cancelled task keeps its worker. Tasks are often cancelled together, and without a pause each
would be given a new process just before its own turn came."""


@dataclass(eq=False)
class _Task:
    stages: Stages[Any]
    age: int
    depth: int
    """How many tasks enclose this one, as when a sampler function calls the decoder. Each depth has CPU workers
    of its own, so a task never waits for one that its own caller holds."""
    cancelled: threading.Event | None = None
    daemon: bool = True
    future: Future[Any] = field(default_factory=Future)
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    """The caller's, so that what it has bound for its logs holds on the scheduler's threads too."""
    wake: queue.SimpleQueue[None] | None = None
    """Set if the caller's own thread runs the task. It is signalled on a grant or a cancellation."""
    pool: WorkerPool[_Task] | None = None
    """Where the task waits or runs."""
    lease: Lease[_Task] | None = None


class Scheduler(Locked):
    """Workers start when first needed. After ``close``, or in a forked child, new ones start."""

    def __init__(self) -> None:
        super().__init__()
        self._ages = itertools.count()
        self._reset()

    def submit(
        self, stages: Stages[T], cancelled: threading.Event | None = None, *, daemon: bool = True
    ) -> Future[T]:
        """Queue a task. Its code before the first claim runs now, and the rest on the scheduler's threads.

        Cancelling the future ends the task, whether it is waiting or running, and never blocks.
        """
        own_event = None
        if cancelled is None:
            own_event = threading.Event()
            cancelled = own_event
        task = _Task(stages, next(self._ages), self._next_depth(), cancelled, daemon)
        task.future.add_done_callback(functools.partial(self._drop_if_cancelled, task.age, own_event))
        try:
            self._start(self._move(task, next(stages)))
        except BaseException as error:
            self._recover()
            if isinstance(error, Cancelled):
                raise _public(error) from None
            raise
        return task.future

    def run(self, stages: Stages[T]) -> T:
        """As ``submit(stages).result()``, through the same queues, but with every stage in this thread."""
        wake = queue.SimpleQueue[None]()
        task = _Task(stages, next(self._ages), self._next_depth(), wake=wake)
        try:
            try:
                while True:
                    self._start(self._move(task, self._advance(task)))
                    wake.get()
                    if task.lease is None:
                        raise Cancelled
            except StopIteration as finished:
                result: T = finished.value
                return result
            finally:
                self._start(self._leave(task))
                stages.close()
        except BaseException as error:
            self._recover(ended=task)
            if isinstance(error, Cancelled):
                raise _public(error) from None
            raise

    @contextmanager
    def dedicated_worker(self, claim: Claim) -> Iterator[Worker]:
        """A CPU worker outside the capacity, which may be held for as long as the caller likes."""
        with self._lock:
            pool = self._pool(claim.resource, 0)
            worker = pool.take()
        try:
            yield worker
        finally:
            worker.close_file()
            with self._lock:
                pool.put_back(worker)
                surplus = pool.drop_surplus(claim.capacity)
            for idle in surplus:
                idle.close()

    def load(self, claim: Claim, default_seconds: float) -> Load:
        """The work ahead of a claim that the calling task might make."""
        task = self._current_task()
        depth = 0 if task is None else task.depth
        lease = None if task is None else task.lease
        with self._lock:
            return self._pool(claim.resource, depth).load(claim.capacity, default_seconds, lease)

    def busy(self, resource: Resource) -> int:
        """How many tasks hold a worker of that resource, at any depth."""
        with self._lock:
            return sum(pool.busy for (other, _), pool in self._pools.items() if other == resource)

    def workers(self, claim: Claim) -> list[Worker]:
        """Every worker that such a claim might be given."""
        with self._lock:
            return self._pool(claim.resource, 0).first_workers(claim.capacity)

    def cancel(self, cancelled: threading.Event) -> None:
        """Set the event, and drop its tasks that are waiting. The running ones notice it by themselves."""
        cancelled.set()
        with self._lock:
            pools = list(self._pools.values())
        self._drop_waiting(pools, lambda pool: pool.drop_waiting(lambda task: task.cancelled is cancelled))

    def close(self) -> None:
        """End the worker processes. Tasks that use them or wait for them fail with reason ``cancelled``."""
        with self._lock:
            closing = [self._pools.pop(key) for key in list(self._pools) if key[0].isolate]
            self._supervisors.clear()
            for pool in closing:
                pool.is_closed = True
        self._drop_waiting(closing, lambda pool: pool.drop_waiting(lambda task: True))
        for pool in closing:
            for worker in (*pool.workers, *pool.revoked):
                worker.close()

    def _drop_if_cancelled(self, age: int, own_event: threading.Event | None, future: Future[Any]) -> None:
        """The future keeps this callback, so it names the task by its age. The task itself would form a cycle."""
        if not future.cancelled():
            return
        if own_event is not None:
            own_event.set()  # That ends a wait between tries.
        with self._lock:
            pools = list(self._pools.values())
            leases = [lease for pool in pools for lease in pool.running if lease.task.age == age]
        self._drop_waiting(pools, lambda pool: pool.withdraw(age))
        for lease in leases:
            # On a device a task keeps its session until it notices, since a session can't end without its process.
            if lease.claim.resource.pool == CPU_POOL:
                with suppress(RuntimeError):  # With no thread to spare, the task is left to notice by itself.
                    in_thread(functools.partial(self._revoke, lease))

    def _revoke(self, lease: Lease[_Task]) -> None:
        """Give a cancelled task's place on the CPU to the next, with a new worker, unless it soon leaves by itself.

        It may not notice for long, if it is in the user's function or file object.
        """
        time.sleep(_GRACE)
        with self._lock:
            if lease not in lease.pool.running or not lease.is_taken or lease.pool.is_closed:
                return
            successor = lease.pool.revoke(lease)
            ready = lease.pool.grant()
        self._start(ready)
        successor.start()  # It comes first, since the template ends with its last worker.
        lease.worker.close()
        with self._lock:
            lease.pool.revoked.discard(lease.worker)

    def _recover(self, ended: _Task | None = None) -> None:
        """Finish whatever an exception, such as Ctrl-C, cut short in the caller's thread."""
        with self._lock:
            leases = []
            for pool in self._pools.values():
                pool.drop_waiting(lambda task: task is ended)
                for lease in [lease for lease in pool.running if lease.task is ended]:
                    pool.release(lease)
                pool.grant()
                leases += [lease for lease in pool.running if not lease.is_taken]
        self._start(leases)

    def _take(self, lease: Lease[_Task]) -> bool:
        """False if another thread has taken the lease, which ``_recover`` may have offered twice."""
        with self._lock:
            if lease.is_taken:
                return False
            lease.task.lease = lease
            lease.is_taken = True
            return True

    def _work(self, lease: Lease[_Task] | None) -> None:
        """The body of a thread. When its task ends or waits, it takes over a task that can now run."""
        thread = threading.current_thread()
        assert isinstance(thread, TaskThread)
        while lease is not None and self._take(lease):
            task = lease.task
            thread.cancelled = task.cancelled
            thread.future = task.future
            try:
                ready = self._move(task, task.context.run(self._advance, task))
                thread.future = None
            except BaseException as ending:
                thread.future = None
                ready = self._leave(task)
                _finish(task, ending)
            suitable = (one for one in ready if one.task.wake is None and one.task.daemon == thread.daemon)
            lease = next(suitable, None)
            self._start([one for one in ready if one is not lease])

    def _advance(self, task: _Task) -> Claim:
        """Run the task until it claims another resource. When it ends, StopIteration carries its result."""
        outer = self._current_task()
        self._local.task = task
        lease = task.lease
        try:
            if lease is None:
                return next(task.stages)
            while True:
                raise_if_set(task.cancelled)
                claim = task.stages.send(lease.worker)
                if claim.resource != lease.claim.resource:
                    return claim
        finally:
            self._local.task = outer

    def _move(self, task: _Task, claim: Claim) -> list[Lease[_Task]]:
        """Queue the claim, and give back the worker that the task holds. Returns the leases that this grants.

        The claim is queued first, so that the next sample to be routed sees it.
        """
        with self._lock:
            raise_if_set(task.cancelled)
            if task.pool is not None and task.pool.is_closed:
                raise Cancelled
            held = task.lease
            task.lease = None
            task.pool = self._pool(claim.resource, task.depth)
            task.pool.enqueue(task.age, task, claim)
            ready = task.pool.grant()
        return ready + self._give_back(held)

    def _leave(self, task: _Task) -> list[Lease[_Task]]:
        """Take a task out of its pool, whether it holds a worker or is still waiting for one."""
        with self._lock:
            held = task.lease
            task.lease = None
            if held is None and task.pool is not None:
                task.pool.withdraw(task.age)
                return task.pool.grant()
        return self._give_back(held)

    def _give_back(self, lease: Lease[_Task] | None) -> list[Lease[_Task]]:
        if lease is None:
            return []
        try:
            lease.worker.close_file()
        finally:
            with self._lock:
                lease.pool.release(lease)
        with self._lock:
            return lease.pool.grant()

    def _start(self, leases: list[Lease[_Task]]) -> None:
        for lease in leases:
            task = lease.task
            if task.wake is not None:
                if self._take(lease):
                    task.wake.put(None)
                continue
            thread = TaskThread(target=self._work, args=(lease,), daemon=task.daemon, name="sureframe")
            thread.cancelled = task.cancelled
            try:
                thread.start()
            except RuntimeError as error:  # The machine has no thread to spare, or Python is exiting.
                if self._take(lease):
                    leases += self._leave(task)
                    _finish(task, error)

    def _drop_waiting(
        self, pools: list[WorkerPool[_Task]], drop: Callable[[WorkerPool[_Task]], list[_Task]]
    ) -> None:
        with self._lock:
            dropped = [task for pool in pools for task in drop(pool)]
            ready = [lease for pool in pools for lease in pool.grant()]
        self._start(ready)
        for task in dropped:
            if task.wake is None:
                _finish(task, Cancelled())
            else:
                task.wake.put(None)

    def _pool(self, resource: Resource, depth: int) -> WorkerPool[_Task]:
        task = self._current_task()
        if task is not None and task.pool is not None and task.pool.is_closed:
            raise Cancelled  # A task that ``close`` has ended must not start new workers.
        key = resource, depth if resource.pool == CPU_POOL else 0
        if key not in self._pools:
            self._pools[key] = WorkerPool(self._worker_maker(resource))
        return self._pools[key]

    def _worker_maker(self, resource: Resource) -> Callable[[], Worker]:
        if not resource.isolate:
            return InProcessWorker
        if resource.pool == CPU_POOL:
            return lambda: SubprocessWorker(Supervisor(shared=False))
        supervisor = self._supervisors.setdefault(resource.gpu, Supervisor(shared=True))
        return lambda: SubprocessWorker(supervisor)

    def _current_task(self) -> _Task | None:
        return getattr(self._local, "task", None)

    def _next_depth(self) -> int:
        task = self._current_task()
        return 0 if task is None else task.depth + 1

    def _reset(self) -> None:
        self._local = threading.local()
        self._pools: dict[tuple[Resource, int], WorkerPool[_Task]] = {}
        self._supervisors: dict[int, Supervisor] = {}

    def _after_fork(self) -> None:
        super()._after_fork()
        self._reset()


def after_claim(claim: Claim, stages: Stages[T]) -> Stages[T]:
    """None of the stages' code runs until the claim is granted, so they may start with slow work."""
    yield claim
    return (yield from stages)


def _public(error: Cancelled) -> SureframeError:
    return SureframeError(Reason.CANCELLED, str(error))


def _finish(task: _Task, ending: BaseException) -> None:
    # From here on the future can't be cancelled.
    is_wanted = task.future.set_running_or_notify_cancel()
    if isinstance(ending, StopIteration):
        if is_wanted:
            task.future.set_result(ending.value)
        return
    if isinstance(ending, Cancelled):
        ending = _public(ending)
    try:
        task.stages.close()
    finally:
        if is_wanted:
            task.future.set_exception(ending)
