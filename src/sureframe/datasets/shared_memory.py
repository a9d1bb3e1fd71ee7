"""Memory that a DataLoader's workers share with their parent, without using /dev/shm."""

from __future__ import annotations

import mmap
import multiprocessing.context
import multiprocessing.reduction
import os
import tempfile
import weakref
from typing import Any

from sureframe.worker.protocol import channel

_MIN_MAPPED_BYTES = 1 << 20


class SharedBytes:
    """A buffer that worker processes share.

    It holds no reference counts, so a fork never copies its pages. Spawn passes a large one as a mapped file.
    """

    def __init__(self, data: bytes | bytearray | mmap.mmap) -> None:
        self.data = data
        self._descriptor: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if len(self.data) < _MIN_MAPPED_BYTES or multiprocessing.context.get_spawning_popen() is None:
            return SharedBytes, (bytes(self.data),)
        if self._descriptor is None:
            with tempfile.TemporaryFile() as file:
                file.write(self.data)
                self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
        return _map_file, (multiprocessing.reduction.DupFd(self._descriptor),)


def _map_file(handle: Any) -> SharedBytes:
    with open(handle.detach(), "rb") as file:
        return SharedBytes(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class SharedInteger:
    """A forked or spawned child sees later changes to it. A copy that is pickled in any other way doesn't."""

    def __init__(self, value: int = 0, inherited: Any = None) -> None:
        if inherited is None:
            self._descriptor = channel.anonymous_file()
        else:
            self._descriptor = inherited.detach()
        weakref.finalize(self, os.close, self._descriptor)
        if inherited is None:
            self.set(value)

    def get(self) -> int:
        return int.from_bytes(os.pread(self._descriptor, 8, 0))

    def set(self, value: int) -> None:
        os.pwrite(self._descriptor, value.to_bytes(8), 0)

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is None:
            return SharedInteger, (self.get(),)
        return SharedInteger, (0, multiprocessing.reduction.DupFd(self._descriptor))
