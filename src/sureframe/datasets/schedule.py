"""Chooses each rank's rows for each step, and replacements for a bad row, as pure functions of the seed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sureframe.sampling.timeline import Ints

PADDING = -1
_MAX_REPLACEMENTS = 64


@dataclass(frozen=True)
class Schedule:
    rows: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    ranks: int

    @property
    def per_rank(self) -> int:
        if self.drop_last:
            return self.rows // (self.ranks * self.batch_size) * self.batch_size
        return -(-self.rows // self.ranks)

    @property
    def steps(self) -> int:
        return -(-self.per_rank // self.batch_size)

    @property
    def sizes(self) -> Ints:
        """Of each of a rank's batches."""
        return np.minimum(self.batch_size, self.per_rank - self.batch_size * np.arange(self.steps))

    @property
    def samples(self) -> int:
        """The number of samples in an epoch, over all ranks, without padding."""
        return min(self.rows, self.per_rank * self.ranks)

    def order(self, seed: int, epoch: int, rank: int) -> Ints:
        """Return the rank's rows. A short rank gets PADDING, not repeats, so that no row counts twice."""
        rows = (
            np.random.default_rng([seed, epoch]).permutation(self.rows)
            if self.shuffle
            else np.arange(self.rows)
        )
        return np.concatenate((rows, np.full(self.ranks, PADDING)))[rank :: self.ranks][: self.per_rank]


def replacements(rows: int, seed: int, epoch: int, row: int) -> Iterator[int]:
    """The rows to try, in order, in place of a bad one. They don't depend on the ledger."""
    generator = np.random.default_rng([seed, epoch, row, 1])
    for other in generator.choice(rows - 1, min(rows - 1, _MAX_REPLACEMENTS), replace=False).tolist():
        yield other + (other >= row)
