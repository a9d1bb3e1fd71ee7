"""Copies runs of packets into a small container whose frame numbers no header can get wrong."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np

from sureframe.backends.headers import HeaderRewriter
from sureframe.errors import DeviceError, Reason
from sureframe.media.bitstream.base import CLOSED_GOP, HIDDEN, NON_REFERENCE, RANDOM_ACCESS
from sureframe.media.container.packets import DEEPEST_REORDER
from sureframe.media.decode.packet_decoder import PacketDecoder
from sureframe.media.decode.plan import Run
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.picture.colour import FULL_RANGE, LIMITED_RANGE

_TIME_BASE = Fraction(1, 1000)
"""Matroska's own, so that DALI sees the very timestamps that are written."""
_FRAME_TICKS = 40


@dataclass(frozen=True)
class Remuxed:
    """A Matroska file, and the numbers of some of its frames."""

    data: bytes
    wanted: list[int]
    keyframe: int
    """The first frame of the last run."""
    repeat: int
    """That keyframe again, as the file's last frame."""


class _Picture(NamedTuple):
    ordinal: int
    data: bytes
    flags: int


def remux(
    packet_decoder: PacketDecoder,
    index: FrameIndex,
    runs: Sequence[Run],
    headers: HeaderRewriter,
    *,
    allow_hidden: bool,
    start: int = 0,
) -> Remuxed:
    """The runs end to end, and then the last one's keyframe again. Timestamps count from ``start``.

    Pictures that nothing refers to are left out unless they are wanted. Those that an edit list hides are ordinary
    frames there, which are numbered and not asked for.
    """
    pictures: list[_Picture] = []
    places: list[int] = []
    wanted: list[int] = []
    shown = 0
    for run in runs:
        kept = _pictures_of(packet_decoder, index, run, headers, allow_hidden)
        pts = index.packets.pts[[picture.ordinal for picture in kept]]
        is_shown = np.array([not picture.flags & HIDDEN for picture in kept])
        if index.info.codec == "h264" and not kept[0].flags & CLOSED_GOP:
            # DALI sends the parameter sets only with an IDR picture, and its parser drops all before that.
            raise DeviceError(Reason.UNTRUSTED_TIMESTAMPS, "DALI can't start at a keyframe of an open GOP")
        if not is_shown[0]:
            raise DeviceError(Reason.UNTRUSTED_TIMESTAMPS, "a keyframe is hidden, so it can't be asked for")
        # A stream with hidden packets is never reordered.
        if is_shown.all():
            order = np.argsort(np.argsort(pts))
        else:
            order = np.arange(len(pts))
        places += (len(pictures) + order).tolist()
        pictures += kept
        shown_pts = np.sort(pts[is_shown])
        wanted_pts = index.packets.pts[index.packet_of[list(run.frames)]]
        wanted += (shown + np.searchsorted(shown_pts, wanted_pts)).tolist()
        keyframe = shown + int(np.searchsorted(shown_pts, pts[0]))
        shown += len(shown_pts)
    places.append(len(pictures))
    pictures.append(kept[0])
    data = _matroska(packet_decoder, index, headers, pictures, places, start)
    return Remuxed(data, wanted, keyframe, repeat=shown)


def _pictures_of(
    packet_decoder: PacketDecoder, index: FrameIndex, run: Run, headers: HeaderRewriter, allow_hidden: bool
) -> list[_Picture]:
    needed = {run.first, *index.packet_of[list(run.frames)].tolist()}
    pictures = []
    for ordinal, packet, flags in packet_decoder.packets(index, run):
        if flags & NON_REFERENCE and ordinal not in needed:
            continue
        packet_decoder.check_for_zeros(packet)
        if not allow_hidden and (flags & HIDDEN or not headers.parser.is_one_shown_picture(bytes(packet))):
            message = "the stream has hidden pictures, which DALI would count as frames"
            raise DeviceError(Reason.UNTRUSTED_TIMESTAMPS, message)
        pictures.append(_Picture(ordinal, bytes(headers.rewrite(packet, flags)), flags))
    return pictures


def _matroska(
    packet_decoder: PacketDecoder,
    index: FrameIndex,
    headers: HeaderRewriter,
    pictures: Sequence[_Picture],
    places: Sequence[int],
    start: int,
) -> bytes:
    """``places`` has each picture's place in display order."""
    buffer = io.BytesIO()
    # No picture may be shown before it is decoded.
    lead = DEEPEST_REORDER if index.reorder_depth else 0
    with av.open(buffer, "w", format="matroska") as output:
        stream = output.add_stream_from_template(packet_decoder.demuxer.stream, opaque=True)
        stream.codec_context.height, stream.codec_context.width = headers.size
        stream.codec_context.pix_fmt = index.info.pixel_format
        stream.codec_context.extradata = headers.extradata or None
        stream.codec_context.color_range = FULL_RANGE if headers.full_range else LIMITED_RANGE
        stream.time_base = _TIME_BASE
        for position, (picture, place) in enumerate(zip(pictures, places, strict=True)):
            packet = av.Packet(picture.data)
            packet.stream = stream
            packet.time_base = _TIME_BASE
            packet.duration = _FRAME_TICKS
            packet.dts = start + _FRAME_TICKS * position
            packet.pts = start + _FRAME_TICKS * (lead + place)
            packet.is_keyframe = bool(picture.flags & RANDOM_ACCESS)
            output.mux(packet)
    return buffer.getvalue()
