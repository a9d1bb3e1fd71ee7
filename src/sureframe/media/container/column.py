"""A list of 64-bit integers that grows to millions of values and takes 8 bytes for each."""

from __future__ import annotations

import mmap
from collections.abc import Iterable

import numpy as np

from sureframe.sampling.timeline import Ints

_MOST_LISTED = 8192
_NONE = np.zeros(0, np.int64)


class Column:
    """A long column has a mapping of its own, since arrays that grow in turn on the heap leave holes in it."""

    def __init__(self) -> None:
        self._stored = _NONE
        self._count = 0
        self._latest: list[int] = []

    def __len__(self) -> int:
        return self._count + len(self._latest)

    def __getitem__(self, number: int) -> int:
        if number >= self._count:
            return self._latest[number - self._count]
        return self._stored.item(number)

    def append(self, value: int) -> None:
        self._latest.append(value)
        if len(self._latest) >= _MOST_LISTED:
            self._store()

    def extend(self, values: Iterable[int]) -> None:
        self._latest += values
        if len(self._latest) >= _MOST_LISTED:
            self._store()

    def values(self) -> Ints:
        """The array may share the column's memory."""
        if not self._count:
            return np.fromiter(self._latest, np.int64, len(self._latest))
        self._store()
        return self._stored[: self._count]

    def _store(self) -> None:
        count = len(self)
        if count > len(self._stored):
            try:
                # The pages that are never written take no memory.
                longer = np.frombuffer(mmap.mmap(-1, 12 * count, mmap.MAP_PRIVATE), np.int64, count * 3 // 2)
            except OSError as error:
                raise MemoryError from error
            longer[: self._count] = self._stored[: self._count]
            self._stored = longer
        self._stored[self._count : count] = self._latest
        self._count = count
        self._latest = []
