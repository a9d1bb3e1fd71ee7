"""Divides ``gpu_memory`` among its uses, and describes arrays in GPU memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

_MOST_BY_DEFAULT = 4 << 30
_MOST_FOR_CONVERSION = 256 << 20
_LONGEST_BATCH = 32
# Bytes of temporary tensors for each pixel of a frame as stored, and as scaled.
_PER_STORED_PIXEL = 12
_PER_SCALED_PIXEL = 36


@dataclass(frozen=True)
class MemoryShares:
    """In bytes."""

    results: int
    """The caller's buffer, for ``device="cuda"``."""
    conversion: int
    """Temporary tensors. One session at a time converts frames."""
    decoders: int

    @classmethod
    def of(cls, gpu_memory: int | None, gpu_total: int) -> MemoryShares:
        total = gpu_memory or min(_MOST_BY_DEFAULT, gpu_total // 10)
        results = total // 8
        conversion = min(_MOST_FOR_CONVERSION, total // 4)
        return cls(results, conversion, total - results - conversion)

    @property
    def pending_results(self) -> int:
        """A session copies its converted frames to the host at the end of a sample, or once they pass this."""
        return self.conversion // 8

    def batch_length(self, stored_pixels: int, scaled_pixels: int = 0) -> int:
        """How many frames to convert at once."""
        each = _PER_STORED_PIXEL * stored_pixels + _PER_SCALED_PIXEL * scaled_pixels
        return max(1, min(_LONGEST_BATCH, self.conversion // each))


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """An array at a device pointer. PyAV 19 can't export a CUDA plane by DLPack, but every version gives this."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    typestr: str
    owner: object = None
    """Keeps the memory valid."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        layout = {"shape": self.shape, "strides": self.strides, "typestr": self.typestr}
        return {**layout, "data": (self.pointer, False), "version": 2}
