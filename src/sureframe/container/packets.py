"""A stream's packets, as a table in decode order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Final, TypeAlias

import av
import numpy as np

from sureframe.bitstream.base import EDIT_LIST_DISCARD
from sureframe.sampling.timeline import Ints

Packet: TypeAlias = "av.Packet[av.VideoStream]"

UNSET: Final = -(2**63)
"""Stands for a missing timestamp."""

DEEPEST_REORDER: Final = 16
"""No codec's DPB holds back more frames than this to put them in display order."""

_columns_of = attrgetter("pos", "size", "pts", "dts", "duration")

_DEFAULTS = -1, 0, UNSET, UNSET, 0


@dataclass(frozen=True, eq=False)
class Packets:
    """One row for each packet, in decode order. A packet's row number is its *ordinal*."""

    position: Ints
    size: Ints
    pts: Ints
    dts: Ints
    flags: Ints

    def __len__(self) -> int:
        return len(self.size)


class PacketLog:
    """Collects ``Packets`` while a stream is read."""

    def __init__(self) -> None:
        self.flags: list[int] = []
        self._cells: list[int | None] = []

    def extend(self, packets: Sequence[Packet], flags: Sequence[int]) -> None:
        self._cells += itertools.chain.from_iterable(map(_columns_of, packets))
        self.flags += [
            found | EDIT_LIST_DISCARD * packet.is_discard
            for packet, found in zip(packets, flags, strict=True)
        ]

    def packets(self) -> tuple[Packets, Ints]:
        """The packets collected so far, and their durations."""
        position, size, pts, dts, durations = (
            _to_array(self._cells[column :: len(_DEFAULTS)], default)
            for column, default in enumerate(_DEFAULTS)
        )
        return Packets(position, size, pts, dts, _to_array(self.flags, 0)), durations


def _to_array(column: Sequence[int | None], default: int) -> Ints:
    try:
        return np.fromiter(column, np.int64, len(column))
    except TypeError:
        return np.array([default if value is None else value for value in column], np.int64)


def rises(values: Ints) -> bool:
    """Whether the values are strictly increasing."""
    return bool((values[1:] > values[:-1]).all())
