"""Finds the files that may be duplicates, and so must be hashed in full."""

from __future__ import annotations

import array

import numpy as np

from sureframe.audit.scan.row import ScanRow


class Heads:
    """A scan adds the rows of its own files, and then compares every row that is stored, its own included.

    Of the shards that hold a group's files, the last to finish sees them all. So no group is missed.
    """

    def __init__(self) -> None:
        self._own = array.array("Q")
        self._all = array.array("Q")
        self._unhashed = array.array("Q")
        self._unhashed_keys: list[str] = []

    def add(self, row: ScanRow) -> None:
        if row.head_digest is not None:
            self._own.append(_number(row.head_digest))

    def compare(self, row: ScanRow) -> None:
        if row.head_digest is None:
            return
        self._all.append(_number(row.head_digest))
        if row.stream_digest is None:
            self._unhashed.append(self._all[-1])
            self._unhashed_keys.append(row.source)

    def suspects(self) -> set[str]:
        """The keys of the files that have no stream digest, and share their head with another file."""
        heads, counts = np.unique(self._all, return_counts=True)
        shared = np.intersect1d(heads[counts > 1], self._own)
        return {self._unhashed_keys[at] for at in np.flatnonzero(np.isin(self._unhashed, shared))}


def _number(digest: str) -> int:
    return int(digest[:16], 16)
