"""Delivers a stream's packets by ordinal. A seek is only a hint: each packet is checked against the index."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from sureframe.media.bitstream.base import RANDOM_ACCESS, IndexUnreliable
from sureframe.media.container.demuxer import Demuxer, tagged
from sureframe.media.container.packets import UNSET, Packet, Packets

_NEAR_PACKETS = 8
_SEARCHED_PACKETS = 64


class PacketReader:
    """Reads packets from ``demuxer``, and closes it.

    ``reopen`` gives a new demuxer, to read from the start when a seek fails. ``kept`` is all the packets, if
    they are in memory already. ``fresh`` says that ``demuxer`` has read nothing yet.
    """

    def __init__(
        self,
        demuxer: Demuxer,
        packets: Packets,
        reopen: Callable[[], Demuxer],
        kept: list[Packet] | None = None,
        *,
        fresh: bool,
    ) -> None:
        self._demuxers = [demuxer]
        self._packets = packets
        self._reopen = reopen
        self._kept = kept
        self._reader = demuxer.read()
        self._next: int | None = 0 if fresh else None
        self._recent: deque[Packet] = deque(maxlen=4)
        self._has_seeked = False
        self._has_exact_timestamps = demuxer.format in ("mov", "matroska")

    def read(self, first: int, last: int) -> Iterator[Packet]:
        """The packets, with ordinals as pts. Only the first may cause a seek, which flushes the decoder."""
        ordinals = range(first, last + 1)
        if self._kept:
            return map(tagged, self._kept[first : last + 1], ordinals)
        return (self._packet(ordinal, may_seek=ordinal == first) for ordinal in ordinals)

    def close(self) -> None:
        for demuxer in self._demuxers:
            demuxer.close()

    def _packet(self, ordinal: int, *, may_seek: bool) -> Packet:
        near = self._next is not None and -len(self._recent) <= ordinal - self._next <= _NEAR_PACKETS
        if may_seek and not near and not self._seek(ordinal):
            self._restart()
        assert self._next is not None
        while self._next <= ordinal:
            packet = next(self._reader, None)
            if packet is not None and self._matches(packet, self._next):
                self._accept(packet, self._next)
            elif self._has_seeked:
                self._restart()
            else:
                raise IndexUnreliable("the file's packets differ from its index")
        return self._recent[ordinal - self._next]

    def _matches(self, packet: Packet, ordinal: int) -> bool:
        packets = self._packets
        if packet.size != packets.size.item(ordinal):
            return False
        # Program streams give most packets no position, and guess their timestamps.
        if not self._has_exact_timestamps:
            return True
        pts = UNSET if packet.pts is None else packet.pts
        return (packet.pos, pts) == (packets.position.item(ordinal), packets.pts.item(ordinal))

    def _accept(self, packet: Packet, ordinal: int) -> None:
        self._recent.append(tagged(packet, ordinal))
        self._next = ordinal + 1

    def _seek(self, target: int) -> bool:
        """Land at or before ``target``, trying earlier keyframes when a seek goes too far."""
        demuxer = self._demuxers[-1]
        packets = self._packets
        for ordinal in self._seek_candidates(target):
            by_pts = self._has_exact_timestamps or packets.dts.item(ordinal) == UNSET
            times = packets.pts if by_pts else packets.dts
            timestamp = times.item(ordinal)
            if timestamp == UNSET or not demuxer.seek(timestamp):
                continue
            self._reader = demuxer.read()
            self._has_seeked = True
            self._recent.clear()
            for packet in itertools.islice(self._reader, _SEARCHED_PACKETS):
                found = (packets.position == packet.pos).nonzero()[0].tolist()
                if len(found) == 1 and self._matches(packet, found[0]):
                    if found[0] > target:
                        break
                    self._accept(packet, found[0])
                    return True
        return False

    def _seek_candidates(self, target: int) -> Iterator[int]:
        """The packets to try seeking to: ``target``, then ever earlier random access points."""
        yield target
        earlier = np.flatnonzero(self._packets.flags[:target] & RANDOM_ACCESS)[::-1]
        yield from (int(earlier[step]) for step in (0, 1, 3, 15) if step < len(earlier))

    def _restart(self) -> None:
        # The first demuxer stays open, since its decoder is in use.
        for demuxer in self._demuxers[1:]:
            demuxer.close()
        self._demuxers[1:] = [self._reopen()]
        self._reader = self._demuxers[-1].read()
        self._next = 0
        self._has_seeked = False
        self._recent.clear()
