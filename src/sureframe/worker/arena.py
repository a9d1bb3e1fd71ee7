"""How frames get from a worker process to the caller.

A read is decoded into the session's arena. From there it is written to its row of a batch by descriptor. The batch
is never mapped here, so a decoder that goes wrong on one file can't reach the frames of another.
"""

from __future__ import annotations

import mmap
import os

from sureframe.errors import MachineError, Reason
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.output import ArraySpec
from sureframe.worker.protocol import channel, ring
from sureframe.worker.protocol.frame_buffer import SharedPlace
from sureframe.worker.protocol.messages import Place

_ALIGNMENT = 64


class Arena:
    """Memory that the caller can map too. It is reused, since touching new pages is slow."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._map: mmap.mmap | None = None
        self._ring: tuple[int, mmap.mmap] | None = None

    def array(self, spec: ArraySpec) -> Pixels:
        size = max(1, spec.nbytes)
        if self._map is None or len(self._map) < size:
            os.ftruncate(self._descriptor, channel.HEARTBEAT_BYTES + size)
            self._map = mmap.mmap(self._descriptor, size, offset=channel.HEARTBEAT_BYTES)
        return spec.over(self._map)

    def array_in_ring(self, spec: ArraySpec, descriptor: int, offset: int) -> Pixels:
        """An array in the caller's ring, which needs no copy. A ring serves one video."""
        inode = os.fstat(descriptor).st_ino
        if self._ring is None or self._ring[0] != inode:
            self._ring = inode, ring.map_twice(descriptor)
        return spec.over(self._ring[1], offset)

    def trim(self) -> None:
        """Unmap the ring, so that the next video can't write to this one's frames, and free a large arena."""
        self._ring = None
        if self._map is not None and len(self._map) > channel.KEPT_BYTES:
            self._map = None
            os.ftruncate(self._descriptor, channel.HEARTBEAT_BYTES)


class Delivery:
    """The ``Outlet`` of one request. Closing it closes the request's descriptors."""

    def __init__(self, arena: Arena, places: list[SharedPlace | None], descriptors: list[int]) -> None:
        self._arena = arena
        self._places = places
        self._descriptors = descriptors
        self._outbox_used = 0

    def array(self, step: int, spec: ArraySpec) -> Pixels:
        place = self._places[step]
        try:
            if place is not None and place.row is None:
                return self._arena.array_in_ring(spec, self._descriptor(place.descriptor), place.offset)
            return self._arena.array(spec)
        except OSError as error:
            raise _no_memory(error) from error

    def deliver(self, step: int, spec: ArraySpec, pixels: Pixels) -> tuple[Place, int]:
        place = self._places[step]
        if place is not None and place.row is None:
            return "caller", 0
        if place is not None and place.row == spec:
            self._write(place.descriptor, place.offset, pixels)
            return "caller", 0
        if step == len(self._places) - 1:
            return "arena", 0
        # The next step needs the arena. The outbox isn't mapped either.
        offset = self._outbox_used
        self._write(0, offset, pixels)
        self._outbox_used += -(-pixels.nbytes // _ALIGNMENT) * _ALIGNMENT
        return "outbox", offset

    def close(self) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _descriptor(self, position: int) -> int:
        if position >= len(self._descriptors):  # The kernel drops those that this process has no room for.
            raise MachineError(Reason.OUT_OF_MEMORY, "the worker has too many open files")
        return self._descriptors[position]

    def _write(self, position: int, offset: int, pixels: Pixels) -> None:
        if not pixels.size:
            return
        data = pixels.data.cast("B")
        done = 0
        try:
            while done < len(data):
                done += os.pwrite(self._descriptor(position), data[done:], offset + done)
        except OSError as error:
            raise _no_memory(error) from error


def _no_memory(error: OSError) -> MachineError:
    return MachineError(Reason.OUT_OF_MEMORY, f"no shared memory for frames: {error}")
