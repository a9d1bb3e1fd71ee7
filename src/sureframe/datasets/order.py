"""Which rows each rank takes at each step of an epoch."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from sureframe.sampling.timeline import Ints

PADDING = -1


@dataclass(frozen=True, eq=False)
class Order:
    """For each rank: the positions of its rows in the dataset, and the sizes of its batches.

    Every rank has the same number of batches. A rank that is short of rows has PADDING.
    """

    positions: list[Ints]
    sizes: list[Ints]

    @classmethod
    def of_rows(cls, positions: Ints, batch_size: int, ranks: int, *, drop_last: bool) -> Order:
        """Deal the rows to the ranks in turn, and cut each rank's share into batches."""
        share = share_of(len(positions), batch_size, ranks, drop_last=drop_last)
        padded = np.concatenate((positions, np.full(ranks, PADDING)))
        sizes = np.minimum(batch_size, np.arange(share, 0, -batch_size))
        return cls([padded[rank::ranks][:share] for rank in range(ranks)], [sizes] * ranks)

    @classmethod
    def of_batches(cls, positions: Ints, sizes: Ints, ranks: int) -> Order:
        """Deal whole batches to the ranks in turn."""
        rank_of_row = np.repeat(np.arange(len(sizes)) % ranks, sizes)
        shares = [(positions[rank_of_row == rank], sizes[rank::ranks]) for rank in range(ranks)]
        return cls.of_shares(shares)

    @classmethod
    def of_shares(cls, shares: list[tuple[Ints, Ints]]) -> Order:
        """From each rank's own positions and sizes. A step that a rank lacks is one row of padding."""
        steps = max(len(sizes) for _, sizes in shares)
        order = cls([], [])
        for positions, sizes in shares:
            lacking = steps - len(sizes)
            order.positions.append(np.append(positions, np.full(lacking, PADDING)))
            order.sizes.append(np.append(sizes, np.ones(lacking, np.int64)))
        return order

    @property
    def steps(self) -> int:
        return len(self.sizes[0])

    @property
    def drawn(self) -> Ints:
        """Every rank's positions, without padding."""
        positions = np.concatenate(self.positions)
        drawn: Ints = positions[positions != PADDING]
        return drawn

    @property
    def is_sequential(self) -> bool:
        return all(is_ascending(positions[positions != PADDING]) for positions in self.positions)

    def without_wrapped_rows(self) -> Order:
        """Turn into padding the repeats with which a sampler, such as DistributedSampler, has evened out its shards.

        They are the ranks' last rows. If other rows repeat too, the sampler means its repeats.
        """
        if len({len(positions) for positions in self.positions}) > 1 or not self.steps:
            return self
        table = np.stack(self.positions, axis=1)
        is_repeat = earlier_copies(table.ravel()).reshape(table.shape) > 0
        if is_repeat[:-1].any():
            return self
        table[is_repeat] = PADDING
        return Order(list(table.T), self.sizes)

    def with_real_rows(self) -> Order:
        """Fill the padding with the epoch's first rows, as DistributedSampler does."""
        if not any((positions == PADDING).any() for positions in self.positions):
            return self
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*self.positions, fillvalue=PADDING))
        first_rows = itertools.cycle(position for position in in_turn if position != PADDING)
        filled = [positions.copy() for positions in self.positions]
        for positions in filled:
            for place in np.flatnonzero(positions == PADDING):
                positions[place] = next(first_rows)
        return Order(filled, self.sizes)

    def with_real_batches(self) -> Order:
        """Fill each step that a rank lacks with one of the epoch's first batches, whose rows fit together."""
        if not any((positions == PADDING).any() for positions in self.positions):
            return self
        by_rank = [self.batches(rank) for rank in range(len(self.sizes))]
        in_turn = itertools.chain.from_iterable(zip(*by_rank, strict=True))
        first_batches = itertools.cycle(batch for batch in in_turn if batch[0] != PADDING)
        order = Order([], [])
        for batches in by_rank:
            filled = []
            for batch in batches:
                if batch[0] == PADDING:
                    filled.append(next(first_batches))
                else:
                    filled.append(batch)
            order.positions.append(np.concatenate(filled))
            order.sizes.append(np.array([len(batch) for batch in filled], np.int64))
        return order

    def batches(self, rank: int) -> list[Ints]:
        return np.split(self.positions[rank], np.cumsum(self.sizes[rank]))[:-1]


def share_of(rows: int, batch_size: int, ranks: int, *, drop_last: bool) -> int:
    """How many rows each rank takes, with its padding."""
    if drop_last:
        return rows // (ranks * batch_size) * batch_size
    return -(-rows // ranks)


def steps_for(rows: int, batch_size: int, ranks: int, *, drop_last: bool) -> int:
    return -(-share_of(rows, batch_size, ranks, drop_last=drop_last) // batch_size)


def is_ascending(positions: Ints) -> bool:
    return bool((np.diff(positions) >= 0).all())


def earlier_copies(values: Ints) -> Ints:
    """For each value, how many times it occurs before. No value is below PADDING."""
    counts = np.zeros(len(values), np.int64)
    # Most orders have few repeats, or none. Sorting only those keeps an epoch of millions of rows quick to start.
    places = np.flatnonzero(np.bincount(values - PADDING)[values - PADDING] > 1)
    places = places[np.argsort(values[places], kind="stable")]
    counts[places] = np.arange(len(places)) - np.searchsorted(values[places], values[places])
    return counts
