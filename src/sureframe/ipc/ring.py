"""Memory for sliding windows that a worker paints and the caller reads in place.

It is mapped twice in a row, so a block that runs past the end carries on at the start, and nothing is copied.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from sureframe.ipc import channel
from sureframe.picture.convert import Pixels

_MAP_FIXED = 0x10
_forks = 0
_blocks: weakref.WeakValueDictionary[int, Pixels] = weakref.WeakValueDictionary()
"""Every block of every ring that something still holds."""
_forking = threading.local()


@dataclass(frozen=True)
class RingOffset:
    """Where some frames start in a ring's file."""

    descriptor: int
    offset: int


def mapped(descriptor: int) -> mmap.mmap:
    """The file, twice. The mapping holds no descriptor."""
    size = os.fstat(descriptor).st_size
    space = mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE)
    for start in (0, size):
        _map_over(space, start, size, channel.MAPPED_AT_ONCE, descriptor)
    return space


class Ring:
    """Holds the latest ``length`` frames of a stream. Frames are counted from the stream's start."""

    def __init__(self, frame: tuple[int, ...], length: int) -> None:
        self._frame, self._length, self._forks = frame, length, _forks
        self._size = -(-length * math.prod(frame) // mmap.PAGESIZE) * mmap.PAGESIZE
        self._lent: list[tuple[int, weakref.ref[Pixels]]] = []
        self._descriptor = channel.scratch()
        self.close = weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, self._size)
        self._space = mapped(self._descriptor)

    def may_fill(self, end: int) -> bool:
        """Whether the frames before ``end`` can be painted without changing a block that anything holds."""
        self._lent = [(start, block) for start, block in self._lent if block() is not None]
        return self._forks == _forks and all(end - start <= self._length for start, _ in self._lent)

    def lend(self, start: int, count: int) -> Pixels:
        # Its base is not an array, so every view of it keeps it alive.
        block: Pixels = np.ndarray(
            (count, *self._frame), np.uint8, self._space, self.ring_offset(start).offset
        )
        self._lent.append((start, weakref.ref(block)))
        _blocks[id(block)] = block
        return block

    def ring_offset(self, start: int) -> RingOffset:
        return RingOffset(self._descriptor, start * math.prod(self._frame) % self._size)


def _map_over(space: Any, start: int, size: int, flags: int, descriptor: int) -> None:
    at = ctypes.addressof(ctypes.c_char.from_buffer(space)) + start
    if _mmap()(at, size, mmap.PROT_READ | mmap.PROT_WRITE, flags | _MAP_FIXED, descriptor, 0) != at:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def _mmap() -> Any:
    """Python's own can't choose the address."""
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return function


def _before_fork() -> None:
    """Parent and child must not see each other's writes, so the child gets copies. A fork ends every ring's use."""
    global _forks
    _forks += 1
    held = (reference() for reference in _blocks.valuerefs())
    _forking.copies = [(block, block.copy()) for block in held if block is not None]


def _in_child() -> None:
    copies: list[tuple[Any, Pixels]] = vars(_forking).pop("copies", [])
    for block, _ in copies:
        _map_over(block.base, 0, len(block.base), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    for block, copy in copies:
        block[:] = copy
    _blocks.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: vars(_forking).clear(), after_in_child=_in_child
)
