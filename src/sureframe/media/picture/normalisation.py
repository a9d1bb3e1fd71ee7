"""Turns pixels into normalised floats without torch, so that a worker can do it. The bytes are torch's."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sureframe.media.picture.output import Layout, OutputSpec
from sureframe.sampling.timeline import Ints

_BLOCK = 1 << 22
"""In bytes. A block stays in the CPU's cache, yet takes few calls, each of which must win the GIL back."""


@dataclass(frozen=True)
class Normalisation:
    dtype: str
    """torch's name for a float type."""
    layout: Layout
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def output(self, decoded: OutputSpec) -> OutputSpec:
        """How the result lies in memory. NumPy has no bfloat16, so its bits are held as uint16."""
        dtype = "uint16" if self.dtype == "bfloat16" else self.dtype
        return replace(decoded, memory=self.layout, dtype=dtype)

    def apply(self, frames: NDArray[Any], indices: Ints, out: NDArray[Any]) -> None:
        """Both arrays have the axes of ``indices``, and then channels, rows and columns."""
        top = int(np.iinfo(frames.dtype).max)
        if self.dtype == "float32" and not self.layout.endswith("C"):
            self._compute(frames, top, out)
            out[indices < 0] = 0
            return
        table = _table(self, top)
        for slot in np.ndindex(indices.shape):
            if indices[slot] < 0:
                out[slot] = 0
                continue
            for values, plane, target in zip(table, frames[slot], out[slot], strict=True):
                # In its default mode, take writes to a buffer first.
                values.take(plane, out=target, mode="wrap")

    def _compute(self, frames: NDArray[Any], top: int, out: NDArray[Any]) -> None:
        """On planes of float32, NumPy's arithmetic is quicker than a table."""
        mean, std = np.array([self.mean, self.std], np.float32)[..., None, None]
        step = max(1, _BLOCK // max(1, out.itemsize * math.prod(out.shape[-3:])))
        with np.errstate(all="ignore"):
            for view in np.ndindex(out.shape[:-4]):
                for first in range(0, out.shape[-4], step):
                    block = out[view][first : first + step]
                    block[...] = frames[view][first : first + step]
                    block /= np.float32(top)
                    block -= mean
                    block /= std


@functools.lru_cache(maxsize=8)
def _table(how: Normalisation, top: int) -> NDArray[Any]:
    """For each channel, the value of each level from 0 to ``top``."""
    working: Any = np.float64 if how.dtype == "float64" else np.float32
    mean = np.array(how.mean, working)[:, None]
    std = np.array(how.std, working)[:, None]
    with np.errstate(all="ignore"):
        values: NDArray[Any] = (np.arange(top + 1, dtype=working) / working(top) - mean) / std
        if how.dtype != "bfloat16":
            return np.asarray(values, how.dtype)
    # A bfloat16 is the upper half of a float32, rounded to the nearest, and on a tie to the even one.
    bits = values.view(np.uint32)
    rounded: NDArray[Any] = bits + 0x7FFF + (bits >> 16 & 1)
    return np.asarray(rounded >> 16, np.uint16)
