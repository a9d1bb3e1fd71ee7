"""Gives up on a read that has gone silent or only drips. A slow read that keeps coming is left to finish."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Coroutine
from concurrent import futures
from typing import TYPE_CHECKING, Any, TypeVar

from sureframe.errors import Reason, StorageError
from sureframe.storage.retry import transient
from sureframe.threads import in_thread, own_cancellation, raise_if_set

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_TICK = 0.1
_SLOWEST = 1024
"""Bytes a second, over the time that a read may stall."""


class StallTimer:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._last_byte = -math.inf
        self.reset()

    def reset(self) -> None:
        """Start the wait anew. Any thread may call this."""
        self._start = time.monotonic()
        self._received = 0

    def received(self, count: int) -> None:
        """Any thread calls this when bytes arrive."""
        self._last_byte = time.monotonic()
        self._received += count
        if self._received >= _SLOWEST * self._seconds:
            self.reset()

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
            if time.monotonic() - self._start > self._seconds:
                raise self._too_slow()
        return future.result()

    def _too_slow(self) -> StorageError:
        if time.monotonic() - self._last_byte > self._seconds / 2:
            return transient(f"storage gave nothing for {self._seconds:g} s")
        # The connection works, so another try would only drip again.
        message = (
            f"storage gave {self._received} bytes in {self._seconds:g} s, under the limit of 1 KiB a second"
        )
        return StorageError(Reason.UNREACHABLE, message)
