"""A sorted table that says where each source's latest ledger line is, in 24 bytes a source."""

from __future__ import annotations

import bisect
import hashlib
import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_ROW = struct.Struct("<QdQ")
ROW_BYTES = _ROW.size
_OFFSET_BITS = 40


def row(source: str, time: float, file: int, offset: int) -> bytes:
    """One line's row, as ``LineTable.merged`` takes it."""
    return _ROW.pack(hash_of(source), time, file << _OFFSET_BITS | offset)


def hash_of(source: str) -> int:
    digest = hashlib.blake2b(source.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


class LineTable:
    """``columns`` has three rows: the sources' hashes in order, the lines' times as doubles, and their places."""

    def __init__(self, columns: NDArray[np.uint64] | None = None) -> None:
        self.columns = np.zeros((3, 0), np.uint64) if columns is None else columns
        self._hashes = self.columns[0].data  # A memoryview gives its items much faster than an array.

    def __len__(self) -> int:
        return len(self._hashes)

    def find(self, source: str) -> tuple[int, int] | None:
        """The number of the file and the offset of the line."""
        if not self._hashes:
            return None
        wanted = hash_of(source)
        at = bisect.bisect_left(self._hashes, wanted)
        if at == len(self._hashes) or self._hashes[at] != wanted:
            return None
        return divmod(int(self.columns[2, at]), 1 << _OFFSET_BITS)

    def places(self) -> Iterator[tuple[int, int]]:
        """Each line's file and offset, in order."""
        return (divmod(place, 1 << _OFFSET_BITS) for place in np.sort(self.columns[2]).data)

    def merged(self, rows: bytes) -> LineTable:
        """A table that also has those rows. Of a source's lines the latest holds, and of equals the last."""
        new = np.frombuffer(rows, "<u8").reshape(-1, 3).T
        new = new[:, np.lexsort((new[1].view("<f8"), new[0]))]
        new = new[:, np.append(new[0, 1:] != new[0, :-1], True)[: new.shape[1]]]
        old = self.columns
        at = old[0].searchsorted(new[0])
        is_known = at < len(self)
        is_known[is_known] = old[0, at[is_known]] == new[0, is_known]
        columns = np.ascontiguousarray(np.insert(old, at[~is_known], new[:, ~is_known], axis=1))
        new = new[:, is_known]
        at = columns[0].searchsorted(new[0])
        is_later = new[1].view("<f8") >= columns[1, at].view("<f8")
        columns[:, at[is_later]] = new[:, is_later]
        return LineTable(columns)
