"""Memory for sliding windows that a worker paints and the caller reads in place.

It is mapped twice in a row, so a block that runs past the end carries on at the start, and nothing is copied.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from sureframe.decoding import wire
from sureframe.decoding.canvas import Form
from sureframe.media.geometry import Size
from sureframe.media.picture import Pixels

_MAP_FIXED = 0x10
_forks = 0


@dataclass(frozen=True)
class Berth:
    """Where some frames lie in a ring's file, which has ``lanes`` parts of ``period`` bytes."""

    descriptor: int
    lanes: int
    period: int
    offset: int
    strides: tuple[int, ...]

    def mapped(self, descriptor: int) -> mmap.mmap:
        """The whole file, with each lane twice. It holds no descriptor."""
        space = mmap.mmap(-1, 2 * self.lanes * self.period, mmap.MAP_PRIVATE)
        start, access = ctypes.addressof(ctypes.c_char.from_buffer(space)), mmap.PROT_READ | mmap.PROT_WRITE
        for part in range(2 * self.lanes):
            at, flags = start + part * self.period, wire.MAPPED_AT_ONCE | _MAP_FIXED
            if _mmap()(at, self.period, access, flags, descriptor, part // 2 * self.period) != at:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return space

    def array(self, space: mmap.mmap, shape: tuple[int, ...]) -> Pixels:
        # Its base is not an array, so every view of it keeps it alive.
        return np.ndarray(shape, np.uint8, space, self.offset, self.strides)


class Ring:
    """Holds the latest ``length`` frames of a stream. Frames are counted from the stream's start."""

    def __init__(self, form: Form, size: Size, length: int) -> None:
        self._form, self._size, self._length, self._forks = form, size, length, _forks
        self._lanes = 3 if form.memory == "CTHW" else 1
        self._pitch = 3 * math.prod(size) // self._lanes
        self._period = -(-length * self._pitch // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        self._lent: list[tuple[int, weakref.ref[Pixels]]] = []
        self._descriptor = wire.scratch()
        self.close = weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, self._lanes * self._period)
        self._space = self.berth(0).mapped(self._descriptor)

    def may_fill(self, end: int) -> bool:
        """Whether the frames before ``end`` can be painted without changing a block that anything holds."""
        self._lent = [(start, block) for start, block in self._lent if block() is not None]
        # A forked child sees the same pages, and may hold a block that this process has dropped.
        return self._forks == _forks and all(end - start <= self._length for start, _ in self._lent)

    def lend(self, start: int, count: int) -> Pixels:
        block = self.berth(start).array(self._space, self._form.shape((count,), self._size))
        self._lent.append((start, weakref.ref(block)))
        return block

    def berth(self, start: int) -> Berth:
        shape = self._form.shape((1,), self._size)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(4)]
        if self._lanes > 1:
            strides[0] = 2 * self._period
        return Berth(
            self._descriptor, self._lanes, self._period, start * self._pitch % self._period, tuple(strides)
        )


@functools.cache
def _mmap() -> Any:
    """Python's own can't choose the address."""
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return function


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)
