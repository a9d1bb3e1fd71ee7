"""One rank's share of an epoch's plan: its batches, and the seeds of each draw."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from sureframe.datasets.epochs.members import Members
from sureframe.datasets.epochs.order import PADDING, Order, earlier_copies
from sureframe.datasets.epochs.plan import Plan

_FILLER = 1 << 20
"""A row that is taken again to even out the ranks counts as that many more repeats, so it gets draws of its own."""


class Draw(NamedTuple):
    step: int
    """Where the decode's first draw comes. Steps count from the start of the leg."""
    position: int
    """In the dataset that the loader was given, or PADDING."""
    row_id: int
    repeat: int
    """How many times the epoch decodes the row before this."""
    decode: int
    view: int
    is_last: bool
    """This rank takes no later draw of the decode."""
    is_counted: bool
    """One draw of each decode counts for ``max_failures``, unless the decode only evens out the ranks."""


class Epoch:
    def __init__(self, members: Members, plan: Plan, draws: Order, rank: int) -> None:
        self.members = members
        self.seed, self.number = plan.seeds
        self.steps = draws.steps
        self.sizes = draws.sizes[rank]
        self._plan = plan
        self._draws = draws
        self._starts = np.concatenate(([0], np.cumsum(self.sizes)))
        own = draws.positions[rank]
        decodes = plan.decodes_of(own)
        positions = plan.positions_of(own)
        fillers = np.maximum(own, 0) // max(1, plan.draws)
        repeats = earlier_copies(members.ids(plan.positions))[decodes] + fillers * _FILLER
        # Unlike ``decodes``, this tells a filler from the decode that it copies.
        keys = own // plan.repeats
        views = own % plan.repeats
        steps = np.repeat(np.arange(self.steps), self.sizes)
        is_last = np.ones(len(own), bool)
        if plan.repeats > 1:
            _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
            steps = steps[firsts][inverse]
            is_last[:] = False
            is_last[len(own) - 1 - np.unique(keys[::-1], return_index=True)[1]] = True
        is_counted = (own != PADDING) & (views == 0) & (fillers == 0) & plan.is_owed[decodes]
        ids = members.ids(positions)
        self._columns = (steps, positions, ids, repeats, keys, views, is_last, is_counted)

    @cached_property
    def order(self) -> Order:
        """Every rank's positions."""
        return self._draws.mapped(self._plan.positions_of)

    def batch(self, step: int) -> list[Draw]:
        places = slice(self._starts[step], self._starts[step + 1])
        columns = (values[places].tolist() for values in self._columns)
        return list(map(Draw._make, zip(*columns, strict=True)))

    def bucket(self, step: int) -> int:
        """The first rank has a row of it, where this one may have only padding."""
        plan = self._plan
        if plan.bucket_of is None:
            return 0
        first = self._draws.positions[0][self._starts[step]]
        return int(plan.bucket_of[plan.positions_of(first)])

    def salt(self, row_id: int, draw: Draw) -> tuple[int, ...]:
        """The seeds for a row, which is the one drawn or a replacement for it."""
        salt = (self.seed, self.number, row_id)
        if row_id != draw.row_id:
            return (*salt, draw.repeat, draw.row_id + 1)
        if draw.repeat:
            return (*salt, draw.repeat)
        return salt
