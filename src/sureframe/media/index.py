"""The frame index: which packet holds each frame, and where decoding may start to reach it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Final, TypeAlias

import av
import numpy as np

from sureframe.info import VideoInfo
from sureframe.media.syntax.base import CUT, ENTRY
from sureframe.sampling.timeline import Ints, Timeline

Packet: TypeAlias = "av.Packet[av.VideoStream]"

UNSET: Final = -(2**63)
"""Stands for a missing timestamp."""

DEEPEST_REORDER: Final = 16
"""No codec holds back more frames than this to put them in display order."""

# What decoding has shown of a frame.
SOUND: Final = 0
CONCEALED: Final = 1
"""It decodes, but it or a frame that it may depend on is damaged."""
LOST: Final = 2
"""It is in the file but gives no picture."""

_facts_of = attrgetter("pos", "size", "pts", "dts", "duration")
_BLANKS = -1, 0, UNSET, UNSET, 0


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
        self._facts: list[int | None] = []

    def extend(self, packets: Sequence[Packet], flags: Sequence[int]) -> None:
        self._facts += itertools.chain.from_iterable(map(_facts_of, packets))
        self.flags += [found | CUT * packet.is_discard for packet, found in zip(packets, flags, strict=True)]

    def packets(self) -> tuple[Packets, Ints]:
        """With their durations."""
        position, size, pts, dts, durations = (
            _filled(self._facts[column :: len(_BLANKS)], blank) for column, blank in enumerate(_BLANKS)
        )
        return Packets(position, size, pts, dts, _filled(self.flags, 0)), durations


def _filled(column: Sequence[int | None], blank: int) -> Ints:
    try:
        return np.fromiter(column, np.int64, len(column))
    except TypeError:
        return np.array([blank if value is None else value for value in column], np.int64)


@dataclass(frozen=True, eq=False)
class FrameIndex:
    """Plain data: it pickles, and holds nothing open."""

    info: VideoInfo
    timeline: Timeline
    coded_size: tuple[int, int]
    """Height and width of the first frame as stored."""
    packets: Packets
    packet_of: Ints
    """For each frame, the ordinal of its packet; -1 if the decoder didn't say."""
    entry_of: Ints
    """For each frame, the ordinal at which to start decoding."""
    state: Ints
    """For each frame: SOUND, CONCEALED or LOST."""
    checksums: Ints
    """For each frame of a counted video, a hash of its pixels in a sequential decode. Otherwise empty."""
    reorder_depth: int = 0
    """The most frames that are decoded before another but shown after it."""
    audited: bool = False
    """Every frame has been decoded, so all damage that can be noticed is known."""
    doubt: str = ""
    """Why the frames had to be counted."""

    @property
    def counted(self) -> bool:
        return self.info.numbering == "count"

    @property
    def damage(self) -> str:
        """What is known to be wrong with the file; empty if nothing is."""
        info, parts = self.info, []
        if info.truncated:
            claimed = info.header_num_frames or 0
            of = f" of {claimed}" if claimed > info.num_frames else ""
            parts.append(f"the file is cut off: {info.num_frames}{of} frames remain")
        if info.damaged_frames:
            first = int(np.flatnonzero(self.state)[0])
            parts.append(f"{info.damaged_frames} of {info.num_frames} frames are damaged, from frame {first}")
        return "; ".join(parts)


def entries_for(packet_of: Ints, flags: Ints, shown_at: Ints) -> Ints:
    """For each packet in ``packet_of``, the last entry that neither follows it nor is shown after it.

    ``shown_at`` holds a display position for every packet. The stream's start is always an entry.
    """
    is_entry = flags & ENTRY
    is_entry[:1] = ENTRY
    entries = np.flatnonzero(is_entry)
    place = np.maximum(0, np.searchsorted(entries, packet_of, side="right") - 1)
    while (leading := (place > 0) & (shown_at[entries[place]] > shown_at[packet_of])).any():
        place -= leading
    return entries[place].astype(np.int64)
