"""Tasks that are cancelled together, such as the samples of one batch or one epoch."""

from __future__ import annotations

import itertools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from sureframe.runtime.pool import Claim
from sureframe.runtime.scheduler import Scheduler, Stages, after_claim
from sureframe.runtime.workers import Worker
from sureframe.threads import TaskThread, settle

T = TypeVar("T")


class TaskGroup:
    """Leaving the ``with`` block cancels the tasks that have not finished."""

    def __init__(self, scheduler: Scheduler, cpu: Claim) -> None:
        self.cancelled = threading.Event()
        self.cpu = cpu
        self._scheduler = scheduler
        self._pid = os.getpid()

    def submit(self, stages: Stages[T], prefers: Worker | None = None) -> Future[T]:
        """None of the task's code runs until it has a CPU worker, so it may start with slow work."""
        return self._scheduler.submit(after_claim(self.cpu._replace(prefers=prefers), stages), self.cancelled)

    def unordered(self, tasks: Iterable[Stages[T]], most_pending: int) -> Iterator[T]:
        """Results as they finish. Tasks are taken only as needed, and a slow one holds up no other."""
        finished: queue.SimpleQueue[Future[T]] = queue.SimpleQueue()
        pending = 0
        for stages in tasks:
            self.submit(stages).add_done_callback(finished.put)
            pending += 1
            if pending >= most_pending:
                pending -= 1
                yield finished.get().result()
        for _ in range(pending):
            yield finished.get().result()

    def when_done(
        self, futures: Sequence[Future[Any]], call: Callable[[], T], *, is_quick: bool
    ) -> Future[T]:
        """Make the call once all the futures are done. A slow one gets a thread of its own, so no worker idles."""
        result: Future[T] = Future()
        done = itertools.count(1)
        calls = [call]  # A future keeps its callbacks, which must not keep the batch alive through the call.

        def on_done(_: object) -> None:
            if next(done) < count:
                return
            if is_quick:
                settle(result, calls.pop())
                return
            thread = TaskThread(target=settle, args=(result, calls.pop()), daemon=True, name="sureframe")
            thread.cancelled = self.cancelled
            try:
                thread.start()
            except RuntimeError as error:
                if result.set_running_or_notify_cancel():
                    result.set_exception(error)

        count = len(futures)
        for future in futures:
            future.add_done_callback(on_done)
        if not futures:
            on_done(None)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() != self._pid or sys.is_finalizing():
            self.cancelled.set()
            return
        self._scheduler.cancel(self.cancelled)
        # A thread that is watching a worker ends at once. One that is stuck in storage is left behind.
        deadline = time.monotonic() + 1
        for thread in threading.enumerate():
            while self._is_ours(thread) and time.monotonic() < deadline:
                thread.join(0.01)

    def _is_ours(self, thread: threading.Thread) -> bool:
        is_other = thread is not threading.current_thread() and thread.is_alive()
        return is_other and isinstance(thread, TaskThread) and thread.cancelled is self.cancelled
