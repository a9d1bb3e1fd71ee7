"""Shared memory for sliding windows, which a worker writes and the caller reads in place.

The ring is mapped twice in a row, so a block that runs past its end carries on at its start with no copy.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import threading
import weakref
from typing import Any

from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.output import ArraySpec
from sureframe.worker.protocol import channel
from sureframe.worker.protocol.frame_buffer import SharedPlace

_MAP_FIXED = 0x10
_forks = 0
_blocks: weakref.WeakValueDictionary[int, Pixels] = weakref.WeakValueDictionary()
"""Every block of every ring that something still holds."""
_forking = threading.local()


def map_twice(descriptor: int) -> mmap.mmap:
    """Map the file at two adjacent addresses. The mapping holds no descriptor."""
    size = os.fstat(descriptor).st_size
    space = mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE)
    for start in (0, size):
        map_over(space, start, size, channel.MAPPED_AT_ONCE, descriptor)
    return space


class Ring:
    """Holds the latest ``length`` frames of a stream. Frames are counted from the stream's start."""

    def __init__(self, one_frame: ArraySpec, length: int) -> None:
        self._frame = one_frame
        self._length = length
        self._forks = _forks
        self._size = -(-length * one_frame.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        self._lent: list[tuple[int, weakref.ref[Pixels]]] = []
        self._descriptor = channel.anonymous_file()
        self.close = weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, self._size)
        self._space = map_twice(self._descriptor)

    def may_fill(self, end: int) -> bool:
        """Whether the frames before ``end`` can be written without changing a block that anything holds."""
        self._lent = [(start, block) for start, block in self._lent if block() is not None]
        return self._forks == _forks and all(end - start <= self._length for start, _ in self._lent)

    def lend(self, start: int, count: int) -> Pixels:
        """An array over those frames. They are not overwritten while it, or any view of it, is alive."""
        # The array's base is the mapping and not another array, so every view refers to this array.
        spec = ArraySpec((count, *self._frame.shape[1:]), self._frame.dtype)
        block = spec.over(self._space, self.offset_of(start).offset)
        self._lent.append((start, weakref.ref(block)))
        _blocks[id(block)] = block
        return block

    def offset_of(self, start: int) -> SharedPlace:
        return SharedPlace(self._descriptor, start * self._frame.nbytes % self._size, None)


def map_over(space: Any, start: int, size: int, flags: int, descriptor: int) -> None:
    """Put the file in the place of that part of a mapping. Unlike Python's mmap, this keeps no descriptor."""
    at = ctypes.addressof(ctypes.c_char.from_buffer(space)) + start
    if _mmap()(at, size, mmap.PROT_READ | mmap.PROT_WRITE, flags | _MAP_FIXED, descriptor, 0) != at:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def _mmap() -> Any:
    """libc's mmap, since Python's can't choose the address."""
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
        map_over(block.base, 0, len(block.base), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    for block, copy in copies:
        block[:] = copy
    _blocks.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: vars(_forking).clear(), after_in_child=_in_child
)
