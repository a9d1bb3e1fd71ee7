"""Copies runs of packets into a small container whose frame numbers no header can get wrong."""

from __future__ import annotations

import io
from collections.abc import Sequence
from fractions import Fraction

import av
import numpy as np

from sureframe.backends.headers import HeaderRewriter
from sureframe.bitstream.base import HIDDEN, NON_REFERENCE, RANDOM_ACCESS
from sureframe.container.packets import DEEPEST_REORDER
from sureframe.decode.packet_decoder import PacketDecoder
from sureframe.decode.plan import Run
from sureframe.errors import DeviceError, Reason
from sureframe.index.frame_index import FrameIndex
from sureframe.picture.colour import FULL_RANGE, LIMITED_RANGE

_TICK = Fraction(1, 25)


def remux(
    packet_decoder: PacketDecoder,
    index: FrameIndex,
    runs: Sequence[Run],
    headers: HeaderRewriter,
    *,
    allow_hidden: bool,
) -> tuple[bytes, list[int]]:
    """Returns a Matroska file of the runs, and the number that each wanted frame has in that file.

    Pictures that nothing refers to are left out unless they are wanted. Those that an edit list hides are ordinary
    frames there, which are numbered and not asked for.
    """
    buffer, written, shown = io.BytesIO(), 0, 0
    numbers: list[int] = []
    with av.open(buffer, "w", format="matroska") as output:
        stream = output.add_stream_from_template(packet_decoder.demuxer.stream, opaque=True)
        stream.codec_context.height, stream.codec_context.width = headers.size
        stream.codec_context.pix_fmt = index.info.pixel_format
        stream.codec_context.extradata = headers.extradata or None
        stream.codec_context.color_range = FULL_RANGE if headers.full_range else LIMITED_RANGE
        stream.time_base = _TICK
        lead = DEEPEST_REORDER if index.reorder_depth else 0
        for run in runs:
            wanted = index.packet_of[list(run.frames)].tolist()
            kept = [
                (ordinal, packet, flags)
                for ordinal, packet, flags in packet_decoder.packets(index, run)
                if ordinal in wanted or not flags & NON_REFERENCE
            ]
            pts = index.packets.pts[[ordinal for ordinal, _, _ in kept]]
            visible = np.array([not flags & HIDDEN for _, _, flags in kept])
            # A stream with hidden packets is never reordered.
            places = np.argsort(np.argsort(pts)) if visible.all() else np.arange(len(pts))
            for position, (_, packet, flags) in enumerate(kept):
                packet_decoder.check_for_zeros(packet)
                if not allow_hidden and (
                    flags & HIDDEN or not headers.parser.is_one_shown_picture(bytes(packet))
                ):
                    message = "the stream has hidden pictures, which DALI would count as frames"
                    raise DeviceError(Reason.UNTRUSTED_TIMESTAMPS, message)
                copy = av.Packet(bytes(headers.rewrite(packet, flags)))
                copy.stream, copy.time_base, copy.duration = stream, _TICK, 1
                copy.pts, copy.dts = lead + written + int(places[position]), written + position
                copy.is_keyframe = bool(flags & RANDOM_ACCESS)
                output.mux(copy)
            numbers += (shown + np.searchsorted(np.sort(pts[visible]), index.packets.pts[wanted])).tolist()
            written, shown = written + len(pts), shown + int(visible.sum())
    return buffer.getvalue(), numbers
