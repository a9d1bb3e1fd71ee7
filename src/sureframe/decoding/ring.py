"""Memory for sliding windows. A worker paints into it directly, and what the caller has let go of is reused."""

from __future__ import annotations

import math
import mmap
import os
import weakref
from dataclasses import dataclass

import numpy as np

from sureframe.decoding import wire
from sureframe.decoding.canvas import Form
from sureframe.media.geometry import Size
from sureframe.media.picture import Pixels

_MOST_SHARED = 8
"""Each shared mapping holds a descriptor, and a caller may keep windows of any number of videos."""
_shared: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_forks = 0


@dataclass(frozen=True)
class Berth:
    """Where in a shared file some frames go."""

    descriptor: int
    offset: int
    strides: tuple[int, ...]


class Ring:
    """Room for ``length`` frames, handed out as blocks that each start with the end of the one before.

    A block is never written to again while anything refers to it. If one is in the way, the ring moves house.
    """

    def __init__(self, form: Form, size: Size, length: int, *, shared: bool) -> None:
        self._form, self._size, self._length, self._may_share = form, size, length, shared
        shape = form.shape((length,), size)
        self._strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(4))
        self._pitch = self._strides[form.memory.index("T")]
        self._descriptor: int | None = None
        self._lent: list[tuple[int, int, weakref.ref[Pixels]]] = []
        self._end = 0
        self._move()

    def place(self, kept: int, new: int) -> tuple[Pixels, Berth | None]:
        """Where the next block's ``new`` frames go. They follow the last ``kept`` frames of the latest block."""
        self._lent = [(start, end, block) for start, end, block in self._lent if block() is not None]
        if not self._is_free(self._end, self._end + new):
            overlap = self._frames(self._end - kept, kept)
            if not self._is_free(0, kept + new):
                self._move()
            self._frames(0, kept)[:] = overlap
            self._end = kept
        berth = (
            None
            if self._descriptor is None
            else Berth(self._descriptor, self._end * self._pitch, self._strides)
        )
        return self._frames(self._end, new), berth

    def lend(self, kept: int, new: int) -> Pixels:
        """The block, once its new frames are painted."""
        start, self._end = self._end - kept, self._end + new
        block = self._frames(start, kept + new)
        self._lent.append((start, self._end, weakref.ref(block)))
        return block

    def close(self) -> None:
        """Blocks stay valid."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _is_free(self, start: int, end: int) -> bool:
        # A forked child sees the same pages, and may still hold a block that this process has dropped.
        if end > self._length or self._forks != _forks:
            return False
        return all(end <= first or last <= start for first, last, _ in self._lent)

    def _frames(self, start: int, count: int) -> Pixels:
        # Its base is not an array, so every view of it keeps it alive.
        shape = self._form.shape((count,), self._size)
        return np.ndarray(shape, np.uint8, self._memory, start * self._pitch if count else 0, self._strides)

    def _move(self) -> None:
        self.close()
        self._lent, self._end, self._forks = [], 0, _forks
        size = 3 * self._length * math.prod(self._size)
        if self._may_share and len(_shared) < _MOST_SHARED:
            self._descriptor = wire.scratch()
            os.ftruncate(self._descriptor, size)
            self._memory = mmap.mmap(self._descriptor, size)
            _shared.add(self._memory)
        else:
            self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)
