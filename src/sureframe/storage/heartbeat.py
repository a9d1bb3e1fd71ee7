"""The counter by which a worker shows the caller that it is making progress."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class Heartbeat:
    """Each session has its own, in memory that the caller can read."""

    BYTES = 24
    """Three 64-bit cells: a count of beats, whether storage is awaited, and whether a library is starting."""

    def __init__(self, cells: memoryview | None = None) -> None:
        self._cells = memoryview(bytearray(Heartbeat.BYTES)).cast("q") if cells is None else cells

    def beat(self) -> None:
        self._cells[0] += 1

    def set_waiting(self, on_storage: bool) -> None:
        self._cells[1] = on_storage

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Allow a longer deadline in the block, since importing torch or starting CUDA is slow."""
        self._cells[2] = True
        try:
            yield
        finally:
            self.beat()
            self._cells[2] = False
