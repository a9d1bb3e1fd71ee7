"""The counter by which a worker shows the caller that it is making progress."""

from __future__ import annotations

from contextlib import AbstractContextManager
from enum import IntEnum


class Wait(IntEnum):
    """What a worker is busy with that is ours, and not the video's."""

    NONE = 0
    INDEX_CACHE = 1
    OUTPUT = 2
    MOVING_FRAMES = 3
    """Frames are on their way to or from the frame cache, or to the caller."""


class Stage(IntEnum):
    """What a worker is doing for a read. That says what a crash or a hang costs."""

    INDEX = 0
    AUDIO = 1
    FRAMES = 2


class Stopped(BaseException):
    """The caller has given the request up. It is no Exception, so that nothing takes it for a fault of the file."""


class Heartbeat:
    """Each session has its own, in memory that the caller can read."""

    BYTES = 48
    """64-bit cells: a count of beats, whether the source is awaited or a library is starting, a Wait, a Stage, and
    the caller's flag that stops the request."""
    STOP_OFFSET = 40

    def __init__(self, cells: memoryview | None = None) -> None:
        self._cells = memoryview(bytearray(Heartbeat.BYTES)).cast("q") if cells is None else cells

    def beat(self) -> None:
        """Raises Stopped if the caller has set its flag."""
        self._cells[0] += 1
        if self._cells[5]:
            raise Stopped

    def beat_without_stopping(self) -> None:
        """For code that FFmpeg calls, which would take an exception for the end of the file."""
        self._cells[0] += 1

    def stop(self) -> None:
        self._cells[5] = True

    @property
    def stage(self) -> Stage:
        return Stage(self._cells[4])

    def enter(self, stage: Stage) -> None:
        self._cells[4] = stage
        self.beat_without_stopping()

    def set_waiting(self, on_storage: bool) -> None:
        self._cells[1] = on_storage

    def reading_source(self) -> AbstractContextManager[None]:
        return _Flag(self._cells, 1, True, is_progress=False)

    def waiting_for(self, what: Wait) -> AbstractContextManager[None]:
        """A hang in the block is not the video's fault."""
        return _Flag(self._cells, 3, what, is_progress=True)

    def starting(self) -> AbstractContextManager[None]:
        """Allow a longer deadline in the block, since importing torch or starting CUDA is slow."""
        return _Flag(self._cells, 2, True, is_progress=True)


class _Flag:
    """Sets a cell for the length of a block. With ``is_progress``, the end of the block is a beat."""

    def __init__(self, cells: memoryview, cell: int, value: int, *, is_progress: bool) -> None:
        self._cells = cells
        self._cell = cell
        self._value = value
        self._is_progress = is_progress

    def __enter__(self) -> None:
        self._cells[self._cell] = self._value

    def __exit__(self, *_: object) -> None:
        if self._is_progress:
            self._cells[0] += 1
        self._cells[self._cell] = 0
