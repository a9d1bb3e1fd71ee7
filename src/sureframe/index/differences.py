"""Writes an index's arrays as differences between neighbouring values, which are small and repeat.

The differences wrap, and so does the sum that undoes them. A long video's arrays are taken a chunk at a time, so
that none is ever copied whole.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sureframe.sampling.timeline import Ints

CHUNK = 1 << 16

Packed = list[tuple[int, NDArray[Any]]]
"""For each chunk, its first value, and the differences in the narrowest type that holds them."""


def differences(arrays: Iterable[Ints]) -> Iterator[Ints]:
    """The differences of the arrays laid end to end, starting from 0."""
    last = np.zeros(1, np.int64)
    arrays = list(arrays)
    for values in arrays if sum(map(len, arrays)) > CHUNK else [np.concatenate(arrays)]:
        for start in range(0, len(values), CHUNK):
            chunk = np.concatenate((last, values[start : start + CHUNK]))
            last = chunk[-1:]
            yield np.diff(chunk)


class Pickled:
    """Pickles as a small form of the array, and unpickles as the array."""

    def __init__(self, values: Ints) -> None:
        self._values = values

    def __reduce__(self) -> tuple[Any, ...]:
        chunks = (self._values[start : start + CHUNK] for start in range(0, len(self._values), CHUNK))
        return _unpacked, ([(int(chunk[0]), _narrowed(np.diff(chunk))) for chunk in chunks],)


def _narrowed(steps: Ints) -> NDArray[Any]:
    least, most = steps.min(initial=0), steps.max(initial=0)
    kinds = (np.int8, np.int16, np.int32, np.int64)
    return steps.astype(
        next(kind for kind in kinds if np.iinfo(kind).min <= least and most <= np.iinfo(kind).max)
    )


def _unpacked(chunks: Packed) -> Ints:
    values = np.zeros(sum(len(steps) + 1 for _, steps in chunks), np.int64)
    for number, (first, steps) in enumerate(chunks):
        if first or steps.any():  # Pages of zeros take no memory until they are written.
            chunk = values[number * CHUNK : (number + 1) * CHUNK]
            chunk[0], chunk[1:] = first, steps
            np.cumsum(chunk, out=chunk)
    return values
