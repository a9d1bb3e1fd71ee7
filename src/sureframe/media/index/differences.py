"""Writes an index's arrays as differences between neighbouring values, which are small and repeat.

The differences wrap, and so does the sum that undoes them. A long video's arrays are taken a chunk at a time, so
that none is ever copied whole.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from sureframe.sampling.timeline import Ints

CHUNK = 1 << 16
_KINDS = ("int8", "int16", "int32", "int64")

Packed = list[tuple[int, str, bytes]]
"""For each chunk, its first value, the narrowest type that holds its differences, and those, compressed."""


def differences(arrays: Iterable[Ints]) -> Iterator[Ints]:
    """The differences of the arrays laid end to end, starting from 0."""
    last = np.zeros(1, np.int64)
    arrays = list(arrays)
    if sum(map(len, arrays)) <= CHUNK:
        arrays = [np.concatenate(arrays)]
    for values in arrays:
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
        return _unpacked, (len(self._values), [_packed(chunk) for chunk in chunks])


def _packed(chunk: Ints) -> tuple[int, str, bytes]:
    steps = np.diff(chunk)
    least = steps.min(initial=0)
    most = steps.max(initial=0)
    kind = next(kind for kind in _KINDS if np.iinfo(kind).min <= least and most <= np.iinfo(kind).max)
    # Sizes and positions need the wider types, and would take long to compress for little gain.
    level = 0
    if kind == _KINDS[0]:
        level = 1
    return int(chunk[0]), kind, zlib.compress(steps.astype(kind).data, level)


def _unpacked(count: int, chunks: Packed) -> Ints:
    values = np.zeros(count, np.int64)
    for number, (first, kind, data) in enumerate(chunks):
        steps = np.frombuffer(zlib.decompress(data), kind)
        if first or steps.any():  # Pages of zeros take no memory until they are written.
            chunk = values[number * CHUNK : (number + 1) * CHUNK]
            chunk[0] = first
            chunk[1:] = steps
            np.cumsum(chunk, out=chunk)
    return values
