"""One task that runs on other threads, while a thread or an event loop waits for it with a deadline."""

from __future__ import annotations

import threading
from concurrent import futures
from typing import Generic, TypeVar

from sureframe.runtime.pool import Claim
from sureframe.runtime.scheduler import Scheduler, Stages, after_claim
from sureframe.threads import Cancelled

T = TypeVar("T")


class BackgroundTask(Generic[T]):
    """Starting it never blocks. It is cancelled as soon as a wait for it ends early, for whatever reason."""

    def __init__(self, scheduler: Scheduler, cpu: Claim, stages: Stages[T]) -> None:
        # In the future, an error would form a cycle with its traceback, and keep the caller's upload alive.
        self._errors: list[Exception] = []
        self._future = scheduler.submit(after_claim(cpu, _setting_aside(self._errors, stages)))

    def wait(self, seconds: float) -> bool:
        """Whether the task ended within that time."""
        try:
            futures.wait([self._future], min(seconds, threading.TIMEOUT_MAX))
        finally:
            is_given_up = self._future.cancel()
        return not is_given_up

    async def await_end(self, seconds: float | None) -> bool:
        import asyncio  # It takes long to import, and is loaded already wherever this runs.

        ending = asyncio.wrap_future(self._future)
        try:
            await asyncio.wait([ending], timeout=seconds)
        finally:
            is_given_up = self._future.cancel()
            ending.cancel()  # Or asyncio would log an error that nobody had asked it for.
        return not is_given_up

    def result(self) -> T:
        """Call this once, after the task has ended."""
        values = self._future.result()
        if self._errors:
            raise self._errors.pop()
        return values.pop()


def _setting_aside(errors: list[Exception], stages: Stages[T]) -> Stages[list[T]]:
    try:
        return [(yield from stages)]
    except Cancelled:
        raise
    except Exception as error:
        errors.append(error)
        return []
