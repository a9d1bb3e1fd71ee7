"""Keeps hardware decoders for reuse by any session, within a bound on their GPU memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sureframe.errors import DeviceError, Reason

WAIT_TICK = 0.1
"""A session that waits for memory shows this often, in seconds, that it hasn't hung."""


@dataclass(eq=False)
class PooledDecoder:
    kind: Hashable
    """Streams of one kind can use the same decoder."""
    nbytes: int
    decoder: Any = None
    """None until the first session to use the entry has created it."""


class DecoderPool:
    """Busy and idle decoders together never hold more than ``limit`` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._busy_bytes = 0
        self._idle: list[PooledDecoder] = []
        """The least recently used comes first."""
        self._changed = threading.Condition()

    @contextmanager
    def lease(self, kind: Hashable, nbytes: int, on_wait: Callable[[], None]) -> Iterator[PooledDecoder]:
        """An idle decoder of that kind, or room for a new one. Waits while busy decoders hold the memory."""
        with self._changed:
            self._wait_for_room(nbytes, on_wait)
            entry = self._take_idle(kind, nbytes) or PooledDecoder(kind, nbytes)
            self._busy_bytes += nbytes
            self._drop_excess()
        try:
            yield entry
        except BaseException:
            entry.decoder = None  # Its state is unknown.
            raise
        finally:
            with self._changed:
                self._busy_bytes -= nbytes
                if entry.decoder is not None:
                    self._idle.append(entry)
                self._changed.notify_all()

    def set_aside(self, nbytes: int, on_wait: Callable[[], None]) -> None:
        """Give up that much memory for good, to a library that frees nothing."""
        with self._changed:
            self._wait_for_room(nbytes, on_wait)
            self._limit -= nbytes
            self._drop_excess()

    def drop_idle(self) -> None:
        with self._changed:
            while self._idle:
                self._idle.pop().decoder = None

    def _wait_for_room(self, nbytes: int, on_wait: Callable[[], None]) -> None:
        while self._busy_bytes + nbytes > self._limit:
            if nbytes > self._limit:
                message = f"gpu_memory has no room for the {nbytes >> 20} MiB that it needs"
                raise DeviceError(Reason.UNSUPPORTED_SIZE, message)
            self._changed.wait(WAIT_TICK)
            on_wait()

    def _take_idle(self, kind: Hashable, nbytes: int) -> PooledDecoder | None:
        for entry in reversed(self._idle):
            if (entry.kind, entry.nbytes) == (kind, nbytes):
                self._idle.remove(entry)
                return entry
        return None

    def _drop_excess(self) -> None:
        while self._busy_bytes + sum(entry.nbytes for entry in self._idle) > self._limit:
            self._idle.pop(0).decoder = None
