"""What a sample's frames look like, and how they lie in memory."""

from __future__ import annotations

import functools
import math
import mmap
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.geometry import ResizeSpec, Size

Layout = Literal["TCHW", "CTHW", "THWC"]


@functools.cache
def axes(source: Layout, target: Layout, dimensions: int) -> tuple[int, ...]:
    """The permutation from one layout to another. Leading axes (batch, view) stay."""
    lead = dimensions - 4
    return (*range(lead), *(lead + source.index(axis) for axis in target))


@dataclass(frozen=True)
class ArraySpec:
    """The shape and NumPy type of a contiguous array that may not exist yet."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def over(self, memory: mmap.mmap, offset: int = 0) -> Pixels:
        return np.ndarray(self.shape, self.dtype, memory, offset)


@dataclass(frozen=True)
class OutputSpec:
    """What a worker writes. Buffers and the transport take their sizes and types from this alone."""

    resize: ResizeSpec
    memory: Layout
    dtype: str = "uint8"
    channels: int = 3
    """It is 1 for gray."""

    def array(self, slots: tuple[int, ...], size: Size) -> ArraySpec:
        """The array for frames of that size in those slots. Leading axes of ``slots`` stay in front."""
        return _array(self.memory, self.dtype, self.channels, slots, size)

    def zeros(self, slots: tuple[int, ...], size: Size) -> Pixels:
        return np.zeros(self.array(slots, size).shape, self.dtype)

    def view(self, pixels: Pixels, layout: Layout = "TCHW") -> Pixels:
        return pixels.transpose(axes(self.memory, layout, pixels.ndim))


@functools.lru_cache(maxsize=64)
def _array(memory: Layout, dtype: str, channels: int, slots: tuple[int, ...], size: Size) -> ArraySpec:
    """Reads that are alike share one spec, so a message holds it once."""
    lengths = {"T": slots[-1], "C": channels, "H": size[0], "W": size[1]}
    return ArraySpec((*slots[:-1], *(lengths[axis] for axis in memory)), dtype)
