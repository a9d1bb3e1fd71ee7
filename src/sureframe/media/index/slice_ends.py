"""Finds HEVC pictures whose slices have lost their ends, which FFmpeg's decoder doesn't report.

A whole slice says where it ends, so bytes after it change nothing. A slice that was cut decodes those bytes as its
own. Entropy decoding needs no reference pictures, so one picture is first tested alone.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Sequence

import av

from sureframe.media.bitstream.base import HeaderParser
from sureframe.media.bitstream.hevc import Hevc
from sureframe.media.bitstream.zero_runs import PADDING, length_size, nal_spans
from sureframe.media.container.demuxer import Demuxer, repacked, tagged
from sureframe.media.picture.convert import checksum

_START_CODE = b"\0\0\1"
_JUNK_BYTES = 2048


def is_cut(demuxer: Demuxer, parser: HeaderParser | None, data: bytes, earlier: Sequence[bytes] = ()) -> bool:
    """Whether the packet that ``parser`` read last is an HEVC picture that ends early.

    ``earlier`` may have the packets from the last keyframe up to this one, if start codes separate their units.
    """
    if not isinstance(parser, Hevc):
        return False
    width = length_size("hevc", demuxer.extradata)
    units = (data[start:end] for start, end in nal_spans(data, width))
    slices = [PADDING.split(unit, 1)[0].rstrip(b"\0") for unit in units if unit[0] >> 1 < 32]
    setup = _START_CODE.join([b"", *parser.parameter_sets])
    variants = [
        _START_CODE.join([b"", *(unit + _junk(seed) for unit in slices)]) for seed in (b"one", b"two")
    ]
    alone = [_decode_last(demuxer, [setup + variant]) for variant in variants]
    if _differ(*alone) or _is_unfinished(alone[0]):
        return True
    # Wrong motion doesn't show against the grey that stands in for missing references.
    return bool(earlier) and _differ(
        *(_decode_last(demuxer, [setup + earlier[0], *earlier[1:], variant]) for variant in variants)
    )


def _junk(seed: bytes) -> bytes:
    return hashlib.shake_128(seed).digest(_JUNK_BYTES).replace(b"\0", b"\1")


def _decode_last(demuxer: Demuxer, packets: list[bytes]) -> av.VideoFrame | None:
    """The last packet's picture, from a new decoder."""
    decoder = av.CodecContext.create("hevc", "r")
    decoder.thread_count = 1
    decoder.options = {**demuxer.limits.decoder_options, "flags": "+output_corrupt", "flags2": "+showall"}
    found = None
    for number, data in enumerate([*packets, None]):
        demuxer.content.heartbeat.beat()
        packet = None
        if data is not None:
            packet = tagged(repacked(data, av.Packet()), number)  # type: ignore[arg-type]
        with contextlib.suppress(av.FFmpegError):
            for frame in decoder.decode(packet):
                if frame.pts == len(packets) - 1:
                    found = frame
    return found


def _differ(one: av.VideoFrame | None, other: av.VideoFrame | None) -> bool:
    if one is None or other is None:
        return one is not other
    return checksum(one) != checksum(other)


def _is_unfinished(frame: av.VideoFrame | None) -> bool:
    """Whether the picture's last slices are missing. A new decoder leaves zeros there, which are no real colour."""
    if frame is None or not frame.format.name.startswith("yuv"):
        return False
    sample_bytes = -(-frame.format.components[0].bits // 8)
    starts_in_zeros = True
    ends_in_zeros = True
    for plane in frame.planes:
        samples = memoryview(plane)
        end = (plane.height - 1) * plane.line_size + plane.width * sample_bytes
        if any(samples[:sample_bytes]):
            starts_in_zeros = False
        if any(samples[end - sample_bytes : end]):
            ends_in_zeros = False
    return ends_in_zeros and not starts_in_zeros
