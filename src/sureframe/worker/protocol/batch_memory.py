"""Memory for batches, which workers write by descriptor and the caller reads in place.

New shared memory costs more than a copy, so a batch's memory is used again once nothing refers to it. Memory that the
user keeps, or holds at a fork, is mapped anew as private. From then on it acts like any other array.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref

from sureframe.forks import Locked, no_fork
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.output import ArraySpec
from sureframe.worker.protocol import channel
from sureframe.worker.protocol.ring import map_over

_MOST_DESCRIPTORS = 64
_MOST_MAPPINGS = 4096
"""The kernel limits a process's mappings, and each batch that the user keeps has one."""
_MOST_HELD = 16
"""A batch that is still held after this many later ones is taken to be kept. Others may wait in a loader."""
_MOST_SPARE = 32
"""A batch has a block for each of its rows' videos. There are never more spare ones than were once in use."""
_LARGEST_REUSED = 1 << 30

_blocks: weakref.WeakSet[BatchBlock] = weakref.WeakSet()
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class BatchBlock:
    """The memory of one batch at a time."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.is_finished = False
        """No worker will write to it, so the user may have it."""
        self._array: weakref.ref[Pixels] | None = None
        self._space = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.descriptor = channel.anonymous_file()
        self.make_private = weakref.finalize(self, _make_private, self._space, self.descriptor)
        self.make_private.atexit = False
        os.ftruncate(self.descriptor, size)
        map_over(self._space, 0, size, mmap.MAP_SHARED, self.descriptor)
        _blocks.add(self)
        _mappings.add(self._space)

    @property
    def is_held(self) -> bool:
        return self._array is not None and self._array() is not None

    def start_batch(self, spec: ArraySpec) -> Pixels:
        # The array's base is the mapping and not another array, so every view and tensor refers to this array.
        array = spec.over(self._space)
        self._array = weakref.ref(array)
        self.is_finished = False
        return array


class BatchMemory(Locked):
    """One lock guards every block, since a fork must find none half made or half finished."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[BatchBlock] = []
        """Those whose batches are finished, the oldest first."""
        self.latest: tuple[object, ArraySpec] | None = None
        """What the latest batch was asked for, and the array that each of its rows had."""

    def take(self, spec: ArraySpec) -> tuple[BatchBlock, Pixels] | None:
        """None if no shared memory can be had. The batch's rows are then copied."""
        with no_fork():
            spare = self._tidy(spec.nbytes)
            if spare:
                block = spare[-1]
                self._blocks.remove(block)
            elif not spec.nbytes or len(_blocks) >= _MOST_DESCRIPTORS or len(_mappings) >= _MOST_MAPPINGS:
                return None
            else:
                try:
                    block = BatchBlock(spec.nbytes)
                except (OSError, OverflowError):
                    return None
            array = block.start_batch(spec)
            return block, array

    def finish(self, block: BatchBlock) -> None:
        """Call this once every read of the batch has ended. The memory of a batch that is given up is never reused."""
        with no_fork():
            block.is_finished = True
            if block.size > _LARGEST_REUSED:
                block.make_private()
            else:
                self._blocks.append(block)

    def close(self) -> None:
        with no_fork():
            while self._blocks:
                self._blocks.pop().make_private()

    def _tidy(self, size: int) -> list[BatchBlock]:
        """Let go of the blocks that are kept or not needed. Returns the spare ones of that size."""
        shared = [block for block in self._blocks if block.make_private.alive]
        held = [block for block in shared if block.is_held]
        # Blocks of other sizes are kept too, since a loader's buckets take turns.
        spare = [block for block in shared if block not in held][-_MOST_SPARE:]
        self._blocks = held[-_MOST_HELD:] + spare
        for block in shared:
            if block not in self._blocks:
                block.make_private()
        return [block for block in spare if block.size == size]

    def _after_fork(self) -> None:
        super()._after_fork()
        self._blocks = []


def _make_private(space: mmap.mmap, descriptor: int) -> None:
    """The pages stay as they are, but a write now makes a copy that no other process sees."""
    with contextlib.suppress(OSError):
        map_over(space, 0, len(space), mmap.MAP_PRIVATE, descriptor)
    os.close(descriptor)


def _before_fork() -> None:
    no_fork().acquire()
    for block in list(_blocks):
        if block.is_finished and block.is_held:
            block.make_private()


os.register_at_fork(before=_before_fork, after_in_parent=lambda: no_fork().release())
