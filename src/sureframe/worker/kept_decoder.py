"""A CPU decoder that serves one request after another, for small reads of one file."""

from __future__ import annotations

from collections.abc import Sequence

from sureframe.backends.pictures import Pictures
from sureframe.backends.spec import Device
from sureframe.media.decode.packet_decoder import PacketDecoder
from sureframe.media.decode.plan import Run
from sureframe.media.decode.video import Video


class KeptDecoder(Device):
    """For one thread, and one video that is not counted. After any error, it must be closed."""

    def __init__(self) -> None:
        self._decoder: PacketDecoder | None = None

    def decode(self, video: Video, runs: Sequence[Run], threads: int = 1) -> Pictures:
        if not runs:
            return
        # Every random access point but the first packet has the parameter sets that it needs, if they ever change.
        # Under a sample table, the decoder is never given a packet that changes them.
        if not runs[0].first and video.index.info.numbering != "table":
            self.close()
        if self._decoder is None:
            self._decoder = video.new_decoder()
        decoder = self._decoder
        for run in _joined(runs):
            yield from decoder.decode(video.index, run)

    def close(self) -> None:
        decoder = self._decoder
        self._decoder = None
        if decoder is not None:
            decoder.close()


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
