"""A video whose demuxer and decoder serve one request after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from sureframe.bitstream.base import RANDOM_ACCESS, IndexUnreliable
from sureframe.container.demuxer import Demuxer, StreamLimits
from sureframe.container.packet_reader import PacketReader
from sureframe.container.packets import Packet, Packets
from sureframe.decode.packet_decoder import Frames, PacketDecoder
from sureframe.decode.plan import Run
from sureframe.decode.video import Video
from sureframe.index.frame_index import FrameIndex
from sureframe.storage.block_cache import BlockCache

_STORED_AS_DECODED = frozenset({"h264", "hevc", "av1", "vp9"})
"""For these codecs, FFmpeg's packet is an MP4's sample, byte for byte."""


class ReusedVideo(Video):
    """For one thread, and a video that is not counted. After any error, it must be closed."""

    def __init__(self, content: BlockCache, limits: StreamLimits, index: FrameIndex) -> None:
        super().__init__(content, replace(limits, stream=index.info.stream), index)
        self._decoder: PacketDecoder | None = None

    def frames(self, runs: Sequence[Run]) -> Frames:
        if not runs:
            return
        # Every random access point but the first packet has the parameter sets that it needs, if they ever change.
        # Under a sample table, the decoder is never given a packet that changes them.
        if not runs[0].first and self.index.info.numbering != "table":
            self.close()
        decoder = self._decoder = self._decoder or self._new_decoder()
        for run in _joined(runs):
            yield from decoder.decode(self.index, run)

    def close(self) -> None:
        decoder, self._decoder = self._decoder, None
        if decoder is not None:
            decoder.close()

    def _new_decoder(self) -> PacketDecoder:
        demuxer, index = self._open(), self.index
        demuxer.enable_strict_mode()
        is_direct = (
            demuxer.format == "mov"
            and demuxer.codec in _STORED_AS_DECODED
            and len(demuxer.stream.index_entries) == len(index.packets)
        )
        reader = (_SampleReader if is_direct else PacketReader)(
            demuxer, index.packets, self._open, fresh=True
        )
        return _RememberingDecoder(demuxer, reader, index.reorder_depth)


def _joined(runs: Sequence[Run]) -> list[Run]:
    """A run that starts where another ends is decoded with it, which saves draining the decoder."""
    joined = [runs[0]]
    for run in runs[1:]:
        if run.first == (before := joined[-1]).last + 1:
            joined[-1] = Run(before.first, run.last, before.frames + run.frames)
        else:
            joined.append(run)
    return joined


class _RememberingDecoder(PacketDecoder):
    """Checks each run's headers against the sample table once, since the file is known not to change."""

    _checked_to: NDArray[np.int32] | None = None
    """For each packet that has started a run, the ordinal after that run's last."""

    def packets(self, index: FrameIndex, run: Run, skip: int = 0) -> Iterator[tuple[int, Packet, int]]:
        if self._checked_to is None:
            self._checked_to = np.zeros(len(index.packets), np.int32)
            self._flags = np.zeros(len(index.packets), np.uint8)
        span = slice(run.first, run.last + 1)
        if run.last < self._checked_to.item(run.first):
            found = self.reader.read(run.first, run.last)
            yield from zip(range(span.start, span.stop), found, self._flags[span].tolist(), strict=True)
            return
        for step in super().packets(index, run):
            self._flags[step[0]] = step[2]
            yield step
        self._checked_to[run.first] = span.stop


class _SampleReader(PacketReader):
    """Reads an MP4's samples from their places in the file, with no seek. Each place is checked against FFmpeg's."""

    def __init__(self, demuxer: Demuxer, packets: Packets, reopen: Any, *, fresh: bool) -> None:
        super().__init__(demuxer, packets, reopen, fresh=fresh)
        self._content, self._entries = demuxer.content, demuxer.stream.index_entries

    def read(self, first: int, last: int) -> Iterator[Packet]:
        packets = self._packets
        for ordinal in range(first, last + 1):
            entry, at, size = (
                self._entries[ordinal],
                packets.position.item(ordinal),
                packets.size.item(ordinal),
            )
            if entry.pos != at or entry.size != size:
                raise IndexUnreliable("the file's packets differ from its index")
            packet: Any = av.Packet(size)
            packet.update(self._content.read_once(at, size))
            packet.pts, packet.is_keyframe = ordinal, bool(packets.flags.item(ordinal) & RANDOM_ACCESS)
            yield packet
