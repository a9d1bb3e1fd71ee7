"""One rank's plan for one epoch: its batches, and the seeds of each draw."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sureframe.datasets.members import Members
from sureframe.datasets.order import Order, earlier_copies


class Draw(NamedTuple):
    step: int
    position: int
    """In the dataset that the loader was given, or PADDING."""
    row_id: int
    repeat: int
    """How many times the epoch draws the row before this."""


class Epoch:
    def __init__(self, members: Members, order: Order, seed: int, number: int, rank: int) -> None:
        self.members = members
        self.order = order
        self.seed = seed
        self.number = number
        self.rank = rank
        self.sizes = order.sizes[rank]
        self._starts = np.concatenate(([0], np.cumsum(self.sizes)))
        self._positions = order.positions[rank]
        self._ids = members.ids(self._positions)
        # The draws of the ranks before this one count too.
        so_far = members.ids(np.concatenate(order.positions[: rank + 1]))
        self._repeats = earlier_copies(so_far)[len(so_far) - len(self._ids) :]

    def batch(self, step: int) -> list[Draw]:
        places = slice(self._starts[step], self._starts[step + 1])
        columns = (values[places].tolist() for values in (self._positions, self._ids, self._repeats))
        return [Draw(step, *draw) for draw in zip(*columns, strict=True)]

    def batches(self, first: int) -> Iterator[list[Draw]]:
        return map(self.batch, range(first, self.order.steps))

    def salt(self, row_id: int, draw: Draw) -> tuple[int, ...]:
        """The seeds for a row, which is the one drawn or a replacement for it."""
        salt = (self.seed, self.number, row_id)
        if row_id != draw.row_id:
            return (*salt, draw.repeat, draw.row_id + 1)
        if draw.repeat:
            return (*salt, draw.repeat)
        return salt
