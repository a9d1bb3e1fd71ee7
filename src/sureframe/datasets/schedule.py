"""Which rows each rank gets at each step, and which stand in for a bad one. Pure functions of the seed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sureframe.sampling.timeline import Ints

PADDING = -1
_MOST_REPLACEMENTS = 64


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
    def samples(self) -> int:
        """In an epoch, over all ranks, not counting padding."""
        return min(self.rows, self.per_rank * self.ranks)

    def order(self, seed: int, epoch: int, rank: int) -> Ints:
        """The rank's rows. It is padded, not filled with repeats, so that no row counts twice."""
        rows = (
            np.random.default_rng([seed, epoch]).permutation(self.rows)
            if self.shuffle
            else np.arange(self.rows)
        )
        return np.concatenate((rows, np.full(self.ranks, PADDING)))[rank :: self.ranks][: self.per_rank]

    def replacements(self, seed: int, epoch: int, row: int) -> list[int]:
        """Other rows, to try in turn. The ledger is not consulted, so what it knows changes nothing."""
        generator = np.random.default_rng([seed, epoch, row, 1])
        others = generator.choice(self.rows - 1, min(self.rows - 1, _MOST_REPLACEMENTS), replace=False)
        return [int(other) + (int(other) >= row) for other in others]
