"""Delivers a stream's packets by ordinal: from their places if they are plain byte ranges, or else by demuxing."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import av
import numpy as np

from sureframe.media.bitstream.base import RANDOM_ACCESS, IndexUnreliable
from sureframe.media.container.demuxer import Demuxer, tagged
from sureframe.media.container.packets import UNSET, Packet, Packets
from sureframe.storage.block_cache import BlockCache

_NEAR_PACKETS = 8
_SEARCHED_PACKETS = 64
_LONGEST_READ = 256 << 10
"""A longer read would push the decoder's pictures out of the CPU's caches."""
_PACKETS_AT_ONCE = 256


class PacketReader(ABC):
    """Each packet has its ordinal as its pts."""

    @abstractmethod
    def pick(self, ordinals: Sequence[int]) -> Iterator[Packet]:
        """The packets with those ordinals, which rise."""

    def read(self, first: int, last: int) -> Iterator[Packet]:
        return self.pick(range(first, last + 1))

    def close(self) -> None:  # noqa: B027 (it may hold nothing open)
        """Close any container that it has open."""


class ThinReader(PacketReader):
    """Reads packets from their places, many with one read. Indexing has proved that those are the demuxer's bytes."""

    def __init__(self, content: BlockCache, packets: Packets, offset: int) -> None:
        self._packets = packets
        self._offset = offset
        self._size = content.size
        # Slow storage is told beforehand what will be read, and its blocks have those bytes.
        self._read = content.read if content.plans_reads else content.read_once

    def pick(self, ordinals: Sequence[int]) -> Iterator[Packet]:
        for batch_start in range(0, len(ordinals), _PACKETS_AT_ONCE):
            batch = ordinals[batch_start : batch_start + _PACKETS_AT_ONCE]
            first = batch[0]
            positions = self._packets.position[first : batch[-1] + 1].tolist()
            sizes = self._packets.size[first : batch[-1] + 1].tolist()
            batch_end = positions[-1] + sizes[-1]
            data = memoryview(b"")
            start = 0
            end = 0
            for ordinal in batch:
                at = positions[ordinal - first]
                size = sizes[ordinal - first]
                if at < start or at + size > end:
                    start = at
                    end = max(at + size, min(at + _LONGEST_READ, batch_end))
                    if start < 0 or end + self._offset > self._size:
                        raise IndexUnreliable("the file's packets differ from its index")
                    data = memoryview(self._read(start + self._offset, end - start))
                # FFmpeg allocates the packet, since decoders read into its padding.
                packet: Any = av.Packet(size)
                packet.update(data[at - start : at - start + size])
                packet.pts = ordinal
                yield packet


class DemuxingReader(PacketReader):
    """Reads packets from ``demuxer``, and closes it. A seek is only a hint: each packet is checked against the index.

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

    def pick(self, ordinals: Sequence[int]) -> Iterator[Packet]:
        """Only the first may cause a seek, which flushes the decoder."""
        kept = self._kept
        if kept:
            return (tagged(kept[ordinal], ordinal) for ordinal in ordinals)
        return (self._packet(ordinal, may_seek=ordinal == ordinals[0]) for ordinal in ordinals)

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
