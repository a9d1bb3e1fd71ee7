"""Host memory for frames that the caller copies. Touching new pages costs several times as much as the copy."""

from __future__ import annotations

import mmap
import weakref
from collections import deque

import numpy as np

from sureframe.forks import Locked
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.output import ArraySpec

_SMALLEST = 1 << 18
"""In bytes. malloc reuses smaller blocks by itself."""
_MOST_SPARE = 1 << 29
"""In bytes. The block that passes this is the last to be kept."""
_MOST_SPARE_WHILE_USED = 1 << 31
"""The limit while spare blocks are of use. Waiting draws come and go in waves, which may be larger than the other."""


class ReusedMemory(Locked):
    """A FrameBuffer whose memory is used again once no array or tensor refers to it."""

    def __init__(self) -> None:
        super().__init__()
        self._spare: deque[mmap.mmap] = deque()
        """The oldest first. A finaliser may run in any thread at any time, so it only appends, and takes no lock."""

    def __reduce__(self) -> tuple[type[ReusedMemory], tuple[()]]:
        return ReusedMemory, ()

    def allocate(self, spec: ArraySpec) -> Pixels:
        if spec.nbytes < _SMALLEST:
            return np.empty(spec.shape, spec.dtype)
        space = self._take(spec.nbytes)
        if space is None:
            space = mmap.mmap(-1, spec.nbytes, mmap.MAP_PRIVATE)
        # The array's base is the mapping and not another array, so every view and tensor refers to this array.
        array = spec.over(space)
        weakref.finalize(array, _give_back, weakref.ref(self), space).atexit = False
        return array

    def shared(self) -> None:
        return None

    def clear(self) -> None:
        with self._lock:
            self._spare.clear()

    def _take(self, size: int) -> mmap.mmap | None:
        with self._lock:
            spare = [self._spare.popleft() for _ in range(len(self._spare))]
            found = next((space for space in reversed(spare) if len(space) == size), None)
            room = _MOST_SPARE if found is None else _MOST_SPARE_WHILE_USED
            for space in reversed(spare):
                if space is not found and room > 0:
                    self._spare.appendleft(space)
                    room -= len(space)
        return found


def _give_back(owner: weakref.ref[ReusedMemory], space: mmap.mmap) -> None:
    memory = owner()
    if memory is not None:
        memory._spare.append(space)
