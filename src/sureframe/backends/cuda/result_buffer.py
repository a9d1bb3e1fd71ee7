"""GPU memory that the caller owns and a worker writes frames to, so that killing the worker frees nothing in use."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from sureframe.backends.cuda import driver
from sureframe.backends.cuda.memory import MemoryShares
from sureframe.errors import BackendError
from sureframe.events import emit
from sureframe.forks import Locked

_ALIGNMENT = 512
_PAGE = 2 << 20
"""CUDA IPC shares whole pages of this size, so the buffer must have no neighbour in its last one."""


@dataclass(frozen=True)
class DeviceAddress:
    handle: bytes
    """The buffer, for another process."""
    pointer: int
    """The buffer, for the caller's process."""
    offset: int


@dataclass(eq=False)
class _Span:
    start: int
    end: int
    is_held: bool = True
    is_idle: Callable[[], bool] | None = None

    def is_in_use(self) -> bool:
        return self.is_held or (self.is_idle is not None and not self.is_idle())


class _Allocation:
    """The memory is freed when the buffer and every reservation have let go of this object."""

    def __init__(self, gpu: int, size: int, *, is_shared: bool) -> None:
        with driver.on_gpu(gpu):
            self.size = size
            self.pointer = driver.allocate(size)
            weakref.finalize(self, _free, gpu, self.pointer, os.getpid()).atexit = False
            self.handle = b""
            if is_shared:
                self.handle = driver.export_memory(self.pointer)


class Reservation:
    """Room for one sample. It is used again once this object is gone and nothing reads or writes there."""

    def __init__(self, allocation: _Allocation, span: _Span) -> None:
        self._allocation = allocation
        self._span = span
        self.address = DeviceAddress(allocation.handle, allocation.pointer, span.start)
        weakref.finalize(self, setattr, span, "is_held", False).atexit = False

    def busy_until(self, is_idle: Callable[[], bool] | None) -> None:
        """A worker or a stream uses the memory until ``is_idle`` returns True. None means that nothing does."""
        self._span.is_idle = is_idle


class ResultBuffer(Locked):
    """The memory is allocated when it is first needed."""

    def __init__(self, gpu: int, gpu_memory: int | None, *, is_shared: bool) -> None:
        super().__init__()
        self._gpu = gpu
        self._gpu_memory = gpu_memory
        self._is_shared = is_shared
        self._allocation: _Allocation | None = None
        self._is_off = False
        self._spans: list[_Span] = []

    def reserve(self, nbytes: int) -> Reservation | None:
        """None if there is no room or no CUDA IPC. The sample then passes through host memory."""
        with self._lock:
            if self._allocation is None and not self._is_off:
                self._allocate()
            if self._allocation is None:
                return None
            spans = [span for span in self._spans if span.is_in_use()]
            self._spans = spans
            length = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
            # The gaps between the spans, which are in order.
            starts = [0, *(span.end for span in spans)]
            ends = [*(span.start for span in spans), self._allocation.size]
            for place, (start, end) in enumerate(zip(starts, ends, strict=True)):
                if end - start >= length:
                    spans.insert(place, _Span(start, start + length))
                    return Reservation(self._allocation, spans[place])
        return None

    def turn_off(self, why: str) -> None:
        with self._lock:
            if not self._is_off:
                emit("warning", "frames_pass_through_host", message=why)
            self._is_off = True
            self._allocation = None

    def _allocate(self) -> None:
        try:
            share = MemoryShares.of(self._gpu_memory, driver.properties(self._gpu).memory).results
            self._allocation = _Allocation(
                self._gpu, max(_PAGE, share // _PAGE * _PAGE), is_shared=self._is_shared
            )
        except BackendError as error:
            self.turn_off(error.message)


def _free(gpu: int, pointer: int, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(BackendError), driver.on_gpu(gpu):
            driver.free(pointer)
