"""Which rows stand in for one that failed. The choice follows the seed, and doesn't depend on the ledger."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from sureframe.datasets.epochs.epoch import Draw, Epoch
from sureframe.datasets.epochs.order import PADDING
from sureframe.sampling.timeline import Ints

_MOST_ROWS = 64
"""How many rows are tried from each kind, before those of the next best kind."""
_MOST_BATCHES = 16


class Replacements:
    """A replacement is one of ``pool``: the positions that the loader draws from, each as often as it is drawn.

    With ``has_buckets``, the user's sampler has put together rows that belong together. It doesn't say which bucket a
    row is in, so only the rows of one batch are known to share one.

    ``spare`` is sorted positions from outside the pool, for when none of its rows works.
    """

    def __init__(self, epoch: Epoch, pool: Ints, spare: Ints, *, has_buckets: bool) -> None:
        self._epoch = epoch
        self._members = epoch.members
        self._pool = pool
        self._spare = spare
        self._has_buckets = has_buckets

    def candidates(self, draw: Draw) -> Iterator[int]:
        """The ids to try in turn."""
        tried = {draw.row_id}
        if self._has_buckets:
            candidates = self._from_buckets(draw)
        else:
            candidates = self._from_pool(draw)
        for row_id in candidates:
            if row_id not in tried and not self._members.failed_at_listing(row_id):
                tried.add(row_id)
                yield row_id

    def _from_pool(self, draw: Draw) -> Iterator[int]:
        in_batch = self._ids_in_batch(draw)
        member = self._member_of(draw.row_id)
        pool = self._pool_by_member[member]
        yield from (row_id for row_id in self._some_of(pool, draw) if row_id not in in_batch)
        # A sampler may favour the bad rows so much that a random few hold no other.
        yield from (row_id for row_id in self._some_of(np.unique(pool), draw) if row_id not in in_batch)
        yield from (row_id for row_id in in_batch if self._member_of(row_id) == member)
        # This member seems to have no usable row, and another's is better than zeros.
        for other in self._pool_by_member:
            yield from self._some_of(np.unique(other), draw)
        yield from self._some_of(self._spare, draw)

    def _from_buckets(self, draw: Draw) -> Iterator[int]:
        random = self._random(draw)
        member = self._member_of(draw.row_id)
        in_batch = random.permutation(self._ids_in_batch(draw)).tolist()
        yield from sorted(in_batch, key=lambda row_id: self._member_of(row_id) != member)[:_MOST_ROWS]
        # The whole batch is bad. All of its places go through the same other batches, so that they fit together.
        for batch in self._other_batches(draw.step):
            yield from random.permutation(batch)[:_MOST_ROWS].tolist()

    def _other_batches(self, step: int) -> list[Ints]:
        """The likeliest to be of the same bucket come first: those of the same member and size."""
        epoch = self._epoch
        own = epoch.batch(step)
        first_ids, sizes = self._first_ids_and_sizes
        is_alike = self._members.member_numbers(first_ids) == self._member_of(own[0].row_id)
        chance = np.random.default_rng([epoch.seed, epoch.number, step, 3]).random(len(sizes))
        best = np.lexsort((chance, sizes != len(own), ~is_alike))[:_MOST_BATCHES]
        return [self._members.ids(self._batches[number]) for number in best]

    @cached_property
    def _batches(self) -> list[Ints]:
        """Of every rank."""
        order = self._epoch.order
        return [batch for rank in range(len(order.sizes)) for batch in order.batches(rank)]

    @cached_property
    def _first_ids_and_sizes(self) -> tuple[Ints, Ints]:
        first_positions = np.array([batch[0] for batch in self._batches])
        return self._members.ids(first_positions), np.concatenate(self._epoch.order.sizes)

    @cached_property
    def _pool_by_member(self) -> list[Ints]:
        """Sorted positions, without the rows that are known to fail."""
        pool = np.sort(self._pool)
        ids = self._members.ids(pool)
        is_usable = ~np.isin(ids, self._members.failed_ids)
        members = self._members.member_numbers(ids)
        return [pool[is_usable & (members == number)] for number in range(len(self._members.datasets))]

    def _some_of(self, pool: Ints, draw: Draw) -> list[int]:
        """The ids at random places of a sorted pool, other than the draw's own place."""
        own_place = int(np.searchsorted(pool, draw.position))
        has_own = own_place < len(pool) and pool[own_place] == draw.position
        if has_own:
            others = len(pool) - 1
        else:
            others = len(pool)
        places = self._random(draw).choice(others, min(others, _MOST_ROWS), replace=False)
        if has_own:
            places[places >= own_place] += 1
        ids: list[int] = self._members.ids(pool[places]).tolist()
        return ids

    def _random(self, draw: Draw) -> np.random.Generator:
        seeds = [self._epoch.seed, self._epoch.number, draw.position, 1]
        if draw.repeat:
            seeds.append(draw.repeat)
        return np.random.default_rng(seeds)

    def _ids_in_batch(self, draw: Draw) -> list[int]:
        return [one.row_id for one in self._epoch.batch(draw.step) if one.position != PADDING]

    def _member_of(self, row_id: int) -> int:
        return self._members.locate(row_id)[0]
