"""Finds the files that may be duplicates, and so must be hashed in full."""

from __future__ import annotations

import array

import numpy as np

from sureframe.jobs.store import Record


class Heads:
    """A scan adds the rows of its own files, and then compares every row that is stored, its own included.

    Of the shards that hold a group's files, the last to finish sees them all. So no group is missed.
    """

    def __init__(self) -> None:
        self._own, self._all = array.array("Q"), array.array("Q")
        self._unhashed, self._unhashed_keys = array.array("Q"), list[str]()

    def add(self, row: Record) -> None:
        if "head_digest" in row:
            self._own.append(_number(row))

    def compare(self, row: Record) -> None:
        if "head_digest" in row:
            self._all.append(_number(row))
            if "stream_digest" not in row:
                self._unhashed.append(self._all[-1])
                self._unhashed_keys.append(row["source"])

    def suspects(self) -> set[str]:
        """The keys of the files that have no stream digest, and share their head with another file."""
        heads, counts = np.unique(self._all, return_counts=True)
        shared = np.intersect1d(heads[counts > 1], self._own)
        return {self._unhashed_keys[at] for at in np.flatnonzero(np.isin(self._unhashed, shared))}


def _number(row: Record) -> int:
    return int(row["head_digest"][:16], 16)
