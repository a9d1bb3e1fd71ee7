"""Gives up on a read that has gone silent. A slow read that still delivers bytes is left to finish."""

from __future__ import annotations

import time
from collections.abc import Callable, Coroutine
from concurrent import futures
from typing import TYPE_CHECKING, Any, TypeVar

from sureframe.storage.retry import transient
from sureframe.threads import in_thread, own_cancellation, raise_if_set

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_TICK = 0.1


class StallTimer:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._last = seconds, time.monotonic()

    def reset(self) -> None:
        """Any thread calls this when bytes arrive."""
        self._last = time.monotonic()

    def call(self, function: Callable[[], T]) -> T:
        """A call can't be cancelled, so one that stalls is left to finish in a thread that won't delay exit."""
        return self._result(in_thread(function))

    def run(self, coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
        """A coroutine that stalls or is given up is cancelled, which frees its connection."""
        import asyncio

        future = asyncio.run_coroutine_threadsafe(coroutine, loop)
        try:
            return self._result(future)
        finally:
            future.cancel()

    def _result(self, future: futures.Future[T]) -> T:
        self.reset()
        while not futures.wait([future], _TICK).done:
            raise_if_set(own_cancellation())
            if time.monotonic() - self._last > self._seconds:
                raise transient(f"storage gave nothing for {self._seconds:g} s")
        return future.result()
