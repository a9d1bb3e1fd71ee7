"""Copies runs of packets into a small container whose frame numbers no header can get wrong."""

from __future__ import annotations

import io
from collections.abc import Sequence
from fractions import Fraction

import av
import numpy as np

from sureframe.bitstream.base import HIDDEN, RANDOM_ACCESS
from sureframe.container.packets import DEEPEST_REORDER
from sureframe.decode.packet_decoder import PacketDecoder
from sureframe.decode.plan import Run
from sureframe.index.frame_index import FrameIndex

_TICK = Fraction(1, 25)


def remux(packet_decoder: PacketDecoder, index: FrameIndex, runs: Sequence[Run]) -> tuple[bytes, list[int]]:
    """Returns a Matroska file of the runs, and the number that each wanted frame has in that file.

    Pictures that an edit list hides are ordinary frames there. They are numbered and not asked for.
    """
    buffer, written, shown = io.BytesIO(), 0, 0
    numbers: list[int] = []
    with av.open(buffer, "w", format="matroska") as output:
        stream = output.add_stream_from_template(packet_decoder.demuxer.stream, opaque=True)
        stream.codec_context.height, stream.codec_context.width = index.coded_size
        stream.codec_context.pix_fmt = index.info.pixel_format
        stream.time_base = _TICK
        lead = DEEPEST_REORDER if index.reorder_depth else 0
        for run in runs:
            span = slice(run.first, run.last + 1)
            pts, visible = index.packets.pts[span], index.packets.flags[span] & HIDDEN == 0
            # A stream with hidden packets is never reordered.
            places = np.argsort(np.argsort(pts)) if visible.all() else np.arange(len(pts))
            for ordinal, packet, flags in packet_decoder.packets(index, run):
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base, copy.duration = stream, _TICK, 1
                copy.pts = lead + written + int(places[ordinal - run.first])
                copy.dts = written + ordinal - run.first
                copy.is_keyframe = bool(flags & RANDOM_ACCESS)
                output.mux(copy)
            wanted = pts[index.packet_of[list(run.frames)] - run.first]
            numbers += (shown + np.searchsorted(np.sort(pts[visible]), wanted)).tolist()
            written, shown = written + len(pts), shown + int(visible.sum())
    return buffer.getvalue(), numbers
