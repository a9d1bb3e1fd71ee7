"""One rank's plan for one epoch: its batches, the seeds of each draw, and the replacements for a bad row."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sureframe.datasets.members import Members
from sureframe.datasets.sampled_order import Order
from sureframe.datasets.schedule import PADDING, Schedule, replacements
from sureframe.sampling.timeline import Ints


class Draw(NamedTuple):
    position: int
    """In the dataset that the loader was given, or PADDING."""
    row_id: int
    repeat: int
    """How many times the epoch draws the row before this."""


class Epoch:
    def __init__(self, members: Members, plan: Schedule | Order, seed: int, number: int, rank: int) -> None:
        self.members, self.seed, self.number, self._plan = members, seed, number, plan
        if isinstance(plan, Order):
            everyone, self.sizes = plan.positions, plan.sizes[rank]
        else:
            # Only a Subset can list a row twice, and then the other ranks' draws count too.
            ranks = range(plan.ranks) if members.has_repeats else [rank]
            everyone, self.sizes, rank = (
                [plan.order(seed, number, one) for one in ranks],
                plan.sizes,
                ranks.index(rank),
            )
        self._positions = everyone[rank]
        self._ids, self._repeats = members.ids(self._positions), np.zeros(len(self._positions), np.int64)
        if isinstance(plan, Order) or members.has_repeats:
            start = sum(map(len, everyone[:rank]))
            self._repeats = _earlier_copies(members.ids(np.concatenate(everyone)))[
                start : start + len(self._ids)
            ]

    @property
    def samples(self) -> int:
        """Over all ranks, without padding."""
        if isinstance(self._plan, Schedule):
            return self._plan.samples
        return sum(int((positions != PADDING).sum()) for positions in self._plan.positions)

    def batches(self, first: int) -> Iterator[list[Draw]]:
        start = int(self.sizes[:first].sum())
        for size in self.sizes[first:]:
            columns = (
                values[start : start + size].tolist()
                for values in (self._positions, self._ids, self._repeats)
            )
            yield list(map(Draw, *columns))
            start += size

    def salt(self, row_id: int, draw: Draw) -> tuple[int, ...]:
        """The seeds for a row, which is the one drawn or a replacement for it."""
        salt = self.seed, self.number, row_id
        if row_id != draw.row_id and isinstance(self._plan, Order):
            return *salt, draw.repeat, draw.row_id + 1
        return (*salt, draw.repeat) if draw.repeat else salt

    def replacements(self, draw: Draw) -> Iterator[int]:
        """The ids to try in place of a bad row. With a sampler, they are rows that it drew, in its proportions."""
        if isinstance(self._plan, Schedule):
            positions = list(replacements(self.members.rows, self.seed, self.number, draw.position))
        else:
            random = np.random.default_rng([self.seed, self.number, draw.position, 1, draw.repeat])
            drawn = random.choice(self._drawn, min(64, len(self._drawn)), replace=False).tolist()
            positions = [position for position in dict.fromkeys(drawn) if position != draw.position]
        yield from self.members.ids(np.array(positions, np.int64)).tolist()

    @cached_property
    def _drawn(self) -> Ints:
        assert isinstance(self._plan, Order)
        positions = np.concatenate(self._plan.positions)
        drawn: Ints = positions[positions != PADDING]
        return drawn


def _earlier_copies(values: Ints) -> Ints:
    """For each value, how many times it occurs before."""
    order = np.argsort(values, kind="stable")
    counts = np.empty_like(values)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts
