"""The memory that a session in a worker process writes frames to."""

from __future__ import annotations

import mmap
import os

from sureframe.errors import MachineError, Reason
from sureframe.ipc import channel, ring
from sureframe.picture.convert import Pixels
from sureframe.picture.output import ArraySpec


class Arena:
    """The caller copies frames out of this memory. It is reused, since touching new pages is slow."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._map: mmap.mmap | None = None
        self._ring: tuple[int, mmap.mmap] | None = None

    def memory(self, size: int) -> mmap.mmap:
        if self._map is None or len(self._map) < size:
            try:
                os.ftruncate(self._descriptor, channel.HEARTBEAT_BYTES + size)
                self._map = mmap.mmap(self._descriptor, size, offset=channel.HEARTBEAT_BYTES)
            except OSError as error:
                raise _no_memory(error) from error
        return self._map

    def array_in_ring(self, spec: ArraySpec, descriptor: int, offset: int) -> Pixels:
        """An array in the caller's ring, which needs no copy. The descriptor is closed."""
        try:
            inode = os.fstat(descriptor).st_ino
            if self._ring is None or self._ring[0] != inode:
                self._ring = inode, ring.map_twice(descriptor)
        except OSError as error:
            raise _no_memory(error) from error
        finally:
            os.close(descriptor)
        return spec.over(self._ring[1], offset)

    def trim(self) -> None:
        """Unmap the ring, so that the next video can't write to this one's frames, and free a large arena."""
        self._ring = None
        if self._map is not None and len(self._map) > channel.KEPT_BYTES:
            self._map = None
            os.ftruncate(self._descriptor, channel.HEARTBEAT_BYTES)


def _no_memory(error: OSError) -> MachineError:
    return MachineError(Reason.OUT_OF_MEMORY, f"no shared memory for frames: {error}")
