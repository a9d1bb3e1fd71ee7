"""A stream's packets, as a table in decode order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Final, TypeAlias

import av

from sureframe.media.bitstream.base import EDIT_LIST_DISCARD
from sureframe.media.container.column import Column
from sureframe.sampling.timeline import Ints

Packet: TypeAlias = "av.Packet[av.VideoStream]"

UNSET: Final = -(2**63)
"""Stands for a missing timestamp."""

DEEPEST_REORDER: Final = 16
"""No codec's DPB holds back more frames than this to put them in display order."""

_columns_of = attrgetter("pos", "size", "pts", "dts", "duration")

_DEFAULTS = -1, 0, UNSET, UNSET, 0
_MOST_CELLS = 1 << 14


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
        self.flags = Column()
        self._columns = [Column() for _ in _DEFAULTS]
        self._cells: list[Any] = []

    def extend(self, packets: Sequence[Packet], flags: Sequence[int]) -> None:
        self._cells += itertools.chain.from_iterable(map(_columns_of, packets))
        all_flags = []
        for packet, packet_flags in zip(packets, flags, strict=True):
            if packet.is_discard:
                packet_flags |= EDIT_LIST_DISCARD
            all_flags.append(packet_flags)
        self.flags.extend(all_flags)
        if len(self._cells) >= _MOST_CELLS:
            self._move_cells()

    def packets(self) -> tuple[Packets, Ints]:
        """The packets collected, and their durations. Call it once, since they take over the log's memory."""
        self._move_cells()
        position, size, pts, dts, durations = (column.values() for column in self._columns)
        self._columns = []
        return Packets(position, size, pts, dts, self.flags.values()), durations

    def _move_cells(self) -> None:
        for number, (column, default) in enumerate(zip(self._columns, _DEFAULTS, strict=True)):
            column.extend(
                [default if cell is None else cell for cell in self._cells[number :: len(_DEFAULTS)]]
            )
        self._cells.clear()


def rises(values: Ints) -> bool:
    """Whether the values are strictly increasing."""
    return bool((values[1:] > values[:-1]).all())
