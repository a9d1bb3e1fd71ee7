"""Which rows each rank takes at each step of an epoch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from sureframe.sampling.timeline import Ints

PADDING = -1


@dataclass(frozen=True, eq=False)
class Order:
    """For each rank: the positions of its rows in the dataset, and the sizes of its batches.

    Every rank has the same number of batches. A rank that is short of rows has PADDING. An epoch's plan also orders
    its draws in this way, with their numbers for positions.
    """

    positions: list[Ints]
    sizes: list[Ints]
    dropped: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """What ``drop_last`` left out. With other batches, there may be room for it."""

    @classmethod
    def of_rows(cls, positions: Ints, batch_size: int, ranks: int, *, drop_last: bool) -> Order:
        """Deal the rows to the ranks in turn, and cut each rank's share into batches."""
        share = share_of(len(positions), batch_size, ranks, drop_last=drop_last)
        padded = np.concatenate((positions, np.full(ranks, PADDING)))
        sizes = np.minimum(batch_size, np.arange(share, 0, -batch_size))
        shares = [padded[rank::ranks][:share] for rank in range(ranks)]
        return cls(shares, [sizes] * ranks, positions[share * ranks :])

    @classmethod
    def of_batches(cls, positions: Ints, sizes: Ints, ranks: int) -> Order:
        """Deal whole batches to the ranks in turn."""
        rank_of_row = np.repeat(np.arange(len(sizes)) % ranks, sizes)
        shares = [cls([positions[rank_of_row == rank]], [sizes[rank::ranks]]) for rank in range(ranks)]
        return cls.of_shares(shares)

    @classmethod
    def of_shares(cls, shares: Sequence[Order]) -> Order:
        """From each rank's own order. A step that a rank lacks is padding, as much as the longest share has there."""
        longest = max((share.sizes[0] for share in shares), key=len)
        order = cls([], [], np.concatenate([share.dropped for share in shares]))
        for share in shares:
            lacking = longest[share.steps :]
            order.positions.append(np.append(share.positions[0], np.full(lacking.sum(), PADDING)))
            order.sizes.append(np.append(share.sizes[0], lacking))
        return order

    @classmethod
    def joined(cls, parts: Sequence[Order]) -> Order:
        """The steps of each part, one part after another."""
        ranks = range(len(parts[0].sizes))
        return cls(
            [np.concatenate([part.positions[rank] for part in parts]) for rank in ranks],
            [np.concatenate([part.sizes[rank] for part in parts]) for rank in ranks],
            np.concatenate([part.dropped for part in parts]),
        )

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

        They are the ranks' last rows, and those among ``dropped`` are removed. If other rows repeat too, the sampler
        means its repeats.
        """
        ranks = len(self.positions)
        if len({len(positions) for positions in self.positions}) > 1 or len(self.dropped) % ranks:
            return self
        table = np.concatenate((np.stack(self.positions, axis=1), self.dropped.reshape(ranks, -1).T))
        is_repeat = earlier_copies(table.ravel()).reshape(table.shape) > 0
        if is_repeat[:-1].any():
            return self
        table[is_repeat] = PADDING
        kept, dropped = np.split(table.T, [len(self.positions[0])], axis=1)
        return Order(list(kept), self.sizes, dropped[dropped != PADDING])

    def mapped(self, change: Callable[[Ints], Ints]) -> Order:
        return Order([change(positions) for positions in self.positions], self.sizes, change(self.dropped))

    def at(self, steps: Ints) -> Order:
        """Those steps, in that order."""
        order = Order([], [], self.dropped)
        for positions, sizes in zip(self.positions, self.sizes, strict=True):
            firsts = np.repeat(starts_of(sizes)[steps], sizes[steps])
            order.positions.append(positions[firsts + places_in_batches(sizes[steps])])
            order.sizes.append(sizes[steps])
        return order

    def in_turn(self, first_step: int = 0) -> Ints:
        """The positions from that step on, one from each rank in turn, without padding. It undoes ``of_rows``."""
        shares = [
            positions[sizes[:first_step].sum() :]
            for positions, sizes in zip(self.positions, self.sizes, strict=True)
        ]
        table = np.full((max(map(len, shares)), len(shares)), PADDING)
        for rank, share in enumerate(shares):
            table[: len(share), rank] = share
        found: Ints = table[table != PADDING]
        return found

    def batches(self, rank: int) -> list[Ints]:
        return np.split(self.positions[rank], np.cumsum(self.sizes[rank]))[:-1]


def share_of(rows: int, batch_size: int, ranks: int, *, drop_last: bool) -> int:
    """How many rows each rank takes, with its padding."""
    if drop_last:
        return rows // (ranks * batch_size) * batch_size
    return -(-rows // ranks)


def steps_for(rows: int, batch_size: int, ranks: int, *, drop_last: bool) -> int:
    return -(-share_of(rows, batch_size, ranks, drop_last=drop_last) // batch_size)


def starts_of(sizes: Ints) -> Ints:
    """Where each batch starts."""
    starts: Ints = np.cumsum(sizes) - sizes
    return starts


def places_in_batches(sizes: Ints) -> Ints:
    """For each row, its place in its batch."""
    places: Ints = np.arange(sizes.sum()) - np.repeat(starts_of(sizes), sizes)
    return places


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
