"""The plan of an epoch: which draws each rank takes at each step, however often the ranks or the batch size change.

A *decode* is one reading of a row, and a *draw* is one of the ``repeats`` clips that it gives. The epoch's first order
numbers the decodes, and draw ``decode * repeats + view`` keeps its number, and so its seeds, whoever takes it later.
A *leg* is a stretch of the epoch with one number of ranks and one batch size. Each leg deals out the draws that the
one before left. Nothing here depends on what was read, so any process can work out every rank's share.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sureframe.datasets.epochs.order import PADDING, Order, places_in_batches, starts_of
from sureframe.sampling.timeline import Ints

SPREAD = 4
"""The mean number of steps between a row's draws. So about that many batches of decodes wait to be used up."""
_LEG_STREAM = 0x6C6567


@dataclass(frozen=True)
class Leg:
    ranks: int
    batch_sizes: tuple[int, ...]
    """One for each bucket, or the only one."""
    drop_last: bool
    first_step: int = field(default=0, compare=False)


def bucketed(bucket_of: Ints, leg: Leg, seeds: tuple[int, int], *, shuffle: bool) -> Order:
    """The first order of an epoch in buckets. A row whose bucket is negative is left out."""
    if not shuffle:
        return _by_bucket(np.arange(len(bucket_of)), bucket_of, leg, None)
    random = np.random.default_rng(seeds)
    positions = random.permutation(len(bucket_of))
    return _by_bucket(positions, bucket_of[positions], leg, random)


def _by_bucket(positions: Ints, buckets: Ints, leg: Leg, random: np.random.Generator | None) -> Order:
    """Deal the rows so that all ranks have one bucket at each step. Without ``random``, buckets come in turn."""
    parts = [
        Order.of_rows(positions[buckets == bucket], size, leg.ranks, drop_last=leg.drop_last)
        for bucket, size in enumerate(leg.batch_sizes)
    ]
    order = Order.joined(parts)
    if random is None:
        return order
    return order.at(random.permutation(order.steps))


class Plan:
    """The draws of one epoch.

    Args:
        rows: The order of the rows in the first leg.
        seeds: The pass's seed and the epoch.
        bucket_of: Each position's bucket, under a BucketSampler.
        shuffle: Whether buckets are mixed.
        keeps_batches: The user's sampler has put together rows that belong together.
        is_sharded: The user's sampler has, and may have repeated rows to even out its shards.
        fills: Training wants a real row in every place, and evaluation wants none twice.
    """

    def __init__(
        self,
        rows: Order,
        seeds: tuple[int, int],
        repeats: int = 1,
        *,
        bucket_of: Ints | None = None,
        shuffle: bool = False,
        keeps_batches: bool = False,
        is_sharded: bool = False,
        fills: bool = False,
    ) -> None:
        own = rows.without_wrapped_rows() if is_sharded else rows
        rows = replace(rows, dropped=own.dropped)
        self.rows = rows if fills else own
        self.seeds = seeds
        self.repeats = repeats
        self.bucket_of = bucket_of
        self.positions = np.concatenate([*self.rows.positions, rows.dropped])
        """Of each decode."""
        self.is_owed = np.concatenate([*own.positions, rows.dropped]) != PADDING
        """False for a decode that only evens out the ranks."""
        self.samples = int(self.is_owed.sum()) - len(rows.dropped)
        self.draws = len(self.positions) * repeats
        """The n-th draw that is taken again to fill a place has n times this added to its number."""
        self._shuffle = shuffle
        self._keeps_batches = keeps_batches
        self._fills = fills

    def order(self, legs: Sequence[Leg]) -> Order:
        """The draws of the last leg."""
        order = self._numbered()
        if self._keeps_batches:
            order = self._first_of_each_batch(order)
        order = self._spread(self._filled(order, 1), self._random(0))
        for number, (before, leg) in enumerate(itertools.pairwise(legs), 1):
            left = self._left(order, leg.first_step - before.first_step)
            order = self._filled(self._dealt(left, leg, self._random(number)), self.repeats)
        if self._keeps_batches:
            order = self._filled(self._whole_batches(order), self.repeats)
        return order

    def decodes_of(self, draws: Ints) -> Ints:
        """It means nothing for padding."""
        decodes: Ints = draws % max(1, self.draws) // self.repeats
        return decodes

    def positions_of(self, draws: Ints) -> Ints:
        return np.where(draws == PADDING, PADDING, self.positions[self.decodes_of(draws)])

    def _random(self, leg: int) -> np.random.Generator:
        return np.random.default_rng([*self.seeds, _LEG_STREAM, leg])

    def _numbered(self) -> Order:
        """The first order, with the number of each decode."""
        numbers = np.where(self.positions == PADDING, PADDING, np.arange(len(self.positions)))
        *shares, dropped = np.split(numbers, np.cumsum([len(share) for share in self.rows.positions]))
        return Order(shares, self.rows.sizes, dropped)

    def _first_of_each_batch(self, order: Order) -> Order:
        """A batch that must stay whole is planned as its first row, in a batch of one."""
        firsts = [share[starts_of(sizes)] for share, sizes in zip(order.positions, order.sizes, strict=True)]
        return Order(firsts, [np.ones(order.steps, np.int64)] * len(firsts))

    def _whole_batches(self, firsts: Order) -> Order:
        """A batch's decodes have consecutive numbers."""
        first_sizes = np.concatenate(self.rows.sizes)
        size_at = np.repeat(first_sizes, first_sizes)
        order = Order([], [])
        for share in firsts.positions:
            sizes = np.ones(len(share), np.int64)
            sizes[share != PADDING] = size_at[self.decodes_of(share[share != PADDING])]
            draws = np.repeat(share, sizes) + places_in_batches(sizes) * self.repeats
            order.positions.append(np.where(self.positions_of(draws) == PADDING, PADDING, draws))
            order.sizes.append(sizes)
        return order

    def _filled(self, order: Order, views: int) -> Order:
        """Fill the padding with the first rows of its bucket, as DistributedSampler does.

        The order is of draws, or with ``views`` of 1, of decodes.
        """
        holes = [np.flatnonzero(share == PADDING) for share in order.positions]
        if not self._fills or not any(map(len, holes)):
            return order
        count = len(self.positions) * views
        real = order.in_turn() % count
        buckets = self._buckets_of(real // views)
        firsts: dict[int, Iterator[int]] = {}
        taken = itertools.count(1)
        filled = [share.copy() for share in order.positions]
        for share, places in zip(filled, holes, strict=True):
            for place in places:
                bucket = 0
                if self.bucket_of is not None:
                    # The first rank is dealt to first, so it has a row of the step's bucket in that place.
                    bucket = int(self._buckets_of(filled[0][place] // views))
                if bucket not in firsts:
                    firsts[bucket] = itertools.cycle(real[buckets == bucket])
                share[place] = next(firsts[bucket]) + count * next(taken)
        return Order(filled, order.sizes, order.dropped)

    def _buckets_of(self, decodes: Ints) -> Ints:
        if self.bucket_of is None:
            return np.zeros_like(decodes)
        buckets: Ints = self.bucket_of[self.positions[decodes]]
        return buckets

    def _spread(self, decodes: Order, random: np.random.Generator) -> Order:
        """Turn each decode into its draws, which come at different steps, and soon after each other."""
        repeats = self.repeats
        if repeats == 1:
            return decodes
        if self.bucket_of is None:
            spread = _spread_rows(decodes, repeats, random)
        else:
            spread = _spread_steps(decodes, repeats, random)
        dropped = decodes.dropped[:, None] * repeats + np.arange(repeats)
        return Order(spread.positions, spread.sizes, dropped.ravel())

    def _left(self, order: Order, steps: int) -> Ints:
        """The draws that the epoch still owes after that many steps."""
        draws = np.concatenate((order.in_turn(steps), order.dropped))
        left: Ints = draws[(draws < self.draws) & self.is_owed[self.decodes_of(draws)]]
        return left

    def _dealt(self, draws: Ints, leg: Leg, random: np.random.Generator) -> Order:
        """Decodes that are untouched are dealt as in a new epoch. The draws of the others come last, one by one."""
        if self._keeps_batches:
            leg = Leg(leg.ranks, (1,), drop_last=False)
        buckets = self._buckets_of(draws // self.repeats)
        untouched = []
        ends = []
        for bucket, size in enumerate(leg.batch_sizes):
            decodes, loose = self._split(draws[buckets == bucket], size * leg.ranks)
            untouched.append(decodes)
            ends.append(self._one_by_one(loose, size, leg))
        decodes = np.concatenate(untouched)
        mixes = self._shuffle and self.bucket_of is not None
        order = _by_bucket(decodes, self._buckets_of(decodes), leg, random if mixes else None)
        return Order.joined([self._spread(order, random), *ends])

    def _split(self, draws: Ints, in_step: int) -> tuple[Ints, Ints]:
        """Whole steps of the decodes that have all their draws left, and the other draws."""
        if self.repeats == 1:
            return draws, draws[:0]
        decodes = draws // self.repeats
        is_first = draws % self.repeats == 0
        whole = decodes[is_first & (np.bincount(decodes)[decodes] == self.repeats)]
        whole = whole[: len(whole) // in_step * in_step]
        return whole, np.sort(draws[~np.isin(decodes, whole)])

    def _one_by_one(self, draws: Ints, batch_size: int, leg: Leg) -> Order:
        """Each place of a step takes a run of the sorted draws. A run is never shorter than a decode's draws, so
        no step has two of those, and at most two ranks decode the row.
        """
        most = np.bincount(draws // self.repeats).max(initial=1)
        size = min(batch_size, max(1, len(draws) // (most * leg.ranks)))
        if size < batch_size and leg.drop_last:
            return Order([draws[:0]] * leg.ranks, [draws[:0]] * leg.ranks, draws)
        in_turn = np.empty_like(draws)
        in_turn[np.argsort(np.arange(len(draws)) % (size * leg.ranks), kind="stable")] = draws
        return Order.of_rows(in_turn, size, leg.ranks, drop_last=leg.drop_last)


def _due(steps: int, repeats: int, columns: int, random: np.random.Generator) -> np.ndarray:
    """About when each draw comes. It has a row for each view of each step."""
    decoded = np.arange(steps)[:, None, None] * repeats
    delay = np.arange(repeats)[:, None] + random.random((steps, repeats, columns))
    return (decoded + SPREAD * delay).reshape(steps * repeats, columns)


def _draws(decodes: Ints, views: Ints, repeats: int) -> Ints:
    return np.where(decodes == PADDING, PADDING, decodes * repeats + views)


def _spread_rows(decodes: Order, repeats: int, random: np.random.Generator) -> Order:
    """Each place of a batch is shuffled by itself. So a row meets new neighbours, and never itself."""
    width = max(int(sizes.max(initial=1)) for sizes in decodes.sizes)
    due = _due(decodes.steps, repeats, width, random)
    order = Order([], [])
    known = None
    for share, sizes in zip(decodes.positions, decodes.sizes, strict=True):
        if sizes is not known:  # Most orders give every rank the same.
            known = sizes
            has_place = np.repeat(sizes, repeats)[:, None] > np.arange(width)
            turns = np.argsort(np.where(has_place, due, np.inf), axis=0, kind="stable")
            has_place = np.take_along_axis(has_place, turns, axis=0)
            places = (starts_of(sizes)[turns // repeats] + np.arange(width))[has_place]
            views = turns[has_place] % repeats
        order.positions.append(_draws(share[places], views, repeats))
        order.sizes.append(has_place.sum(axis=1))
    return order


def _spread_steps(decodes: Order, repeats: int, random: np.random.Generator) -> Order:
    """Rows of other steps are of other buckets, so a step's rows stay together."""
    turns = np.argsort(_due(decodes.steps, repeats, 1, random)[:, 0], kind="stable")
    order = decodes.at(turns // repeats)
    views = np.repeat(turns % repeats, order.sizes[0])
    return Order([_draws(share, views, repeats) for share in order.positions], order.sizes)
