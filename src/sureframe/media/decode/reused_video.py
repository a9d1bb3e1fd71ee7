"""A video whose demuxer and decoder serve one request after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sureframe.media.container.demuxer import StreamLimits
from sureframe.media.container.packets import Packet
from sureframe.media.decode.direct_reader import quickest_reader
from sureframe.media.decode.packet_decoder import Frames, PacketDecoder
from sureframe.media.decode.plan import Run
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import FrameIndex
from sureframe.storage.block_cache import BlockCache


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
        if self._decoder is None:
            self._decoder = self._new_decoder()
        decoder = self._decoder
        for run in _joined(runs):
            yield from decoder.decode(self.index, run)

    def close(self) -> None:
        decoder = self._decoder
        self._decoder = None
        if decoder is not None:
            decoder.close()

    def _new_decoder(self) -> PacketDecoder:
        demuxer = self._open()
        index = self.index
        demuxer.enable_strict_mode()
        reader = quickest_reader(demuxer, index, self._open)
        return _RememberingDecoder(demuxer, reader, index.reorder_depth)


def _joined(runs: Sequence[Run]) -> list[Run]:
    """A run that starts where another ends is decoded with it, which saves draining the decoder."""
    joined = [runs[0]]
    for run in runs[1:]:
        before = joined[-1]
        if run.first == before.last + 1:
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
