"""Holds an MP4's sample table to the headers of each run that is decoded, since indexing read only the first few."""

from __future__ import annotations

from collections.abc import Iterator

from sureframe.media.bitstream import header_parser_for
from sureframe.media.bitstream.base import (
    CLOSED_GOP,
    EDIT_LIST_DISCARD,
    HIDDEN,
    RANDOM_ACCESS,
    HeaderParser,
    IndexUnreliable,
)
from sureframe.media.container.packet_reader import PacketReader
from sureframe.media.container.packets import Packet, Packets
from sureframe.media.decode.plan import Run

_LOOK_AHEAD = 2
"""B-frames that follow a run would show that its last picture is not where the table says."""
_OUT_OF_ORDER = "timestamps are not in display order"


class TableChecker:
    """One parser serves all runs, since the stream's set-up may not change. After an error it must not be used."""

    def __init__(self, codec: str, extradata: bytes, reader: PacketReader) -> None:
        self._parser = header_parser_for(codec, extradata) or HeaderParser(b"")
        self._reader = reader
        self._passed: dict[int, bytes] = {}
        """The flags of the longest run from each packet that has passed. A kept decoder gets a run many times."""

    def packets(self, table: Packets, first: int, run: Run) -> Iterator[tuple[int, Packet, int]]:
        """The run's (ordinal, packet, flags) from ``first`` on. The flags are those that the headers give."""
        passed = self._passed.get(first, b"")
        ordinals = range(first, run.last + 1)
        if passed and len(passed) >= len(ordinals):
            return zip(ordinals, self._reader.pick(ordinals), passed, strict=False)
        return self._checked(table, first, run)

    def _checked(self, table: Packets, first: int, run: Run) -> Iterator[tuple[int, Packet, int]]:
        parser = self._parser
        end = run.last + _LOOK_AHEAD + 1
        times = table.pts[first:end].tolist()
        table_flags = table.flags[first:end].tolist()
        pictures: list[tuple[int, int]] = []
        run_flags = bytearray()
        for place, packet in enumerate(self._reader.read(first, first + len(times) - 1)):
            ordinal = first + place
            flags, order = parser.read(bytes(packet))
            if flags & HIDDEN or (ordinal == run.first and not flags & RANDOM_ACCESS):
                raise IndexUnreliable("the sample table disagrees with the headers")
            if parser.changes_setup:
                raise IndexUnreliable("the stream's set-up changes midway")
            # A long run's first frames are used before its end is read, so neighbours are compared at once.
            time = times[place]
            for other_time, other_order in pictures[-_LOOK_AHEAD:]:
                if (time > other_time) != (order > other_order):
                    raise IndexUnreliable(_OUT_OF_ORDER)
            pictures.append((time, order))
            if ordinal <= run.last:
                flags |= table_flags[place] & EDIT_LIST_DISCARD
                run_flags.append(flags)
                yield ordinal, packet, flags
            elif flags & CLOSED_GOP:
                break  # No later picture is shown before one of the run's.
        # Most runs are short, and NumPy would take longer than this.
        orders = [order for _, order in sorted(pictures)]
        if len(set(times)) < len(times) or orders != sorted(set(orders)):
            raise IndexUnreliable(_OUT_OF_ORDER)
        if first == run.first:
            self._passed[first] = bytes(run_flags)
