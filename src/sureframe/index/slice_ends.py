"""Finds HEVC pictures whose slices have lost their ends, which FFmpeg's decoder doesn't report.

A whole slice says where it ends, so bytes after it change nothing. A slice that was cut decodes those bytes as its
own. Entropy decoding needs no reference pictures, so one picture can be tested alone.
"""

from __future__ import annotations

import contextlib
import hashlib

import av

from sureframe.bitstream.base import HeaderParser
from sureframe.bitstream.hevc import Hevc
from sureframe.bitstream.zero_runs import PADDING, length_size, nal_spans
from sureframe.container.demuxer import Demuxer, repacked
from sureframe.picture.convert import checksum

_START_CODE = b"\0\0\1"
_JUNK_BYTES = 2048


def is_cut(demuxer: Demuxer, parser: HeaderParser | None, data: bytes) -> bool:
    """Whether the packet that ``parser`` read last is an HEVC picture with a slice that ends early."""
    if not isinstance(parser, Hevc):
        return False
    width = length_size("hevc", demuxer.extradata)
    units = (data[start:end] for start, end in nal_spans(data, width))
    slices = [PADDING.split(unit, 1)[0].rstrip(b"\0") for unit in units if unit[0] >> 1 < 32]

    def decoded(seed: bytes) -> list[int]:
        junk = hashlib.shake_128(seed).digest(_JUNK_BYTES).replace(b"\0", b"\1")
        stream = _START_CODE.join([b"", *parser.parameter_sets, *(unit + junk for unit in slices)])
        decoder = av.CodecContext.create("hevc", "r")
        decoder.thread_count = 1
        decoder.options = {**demuxer.limits.decoder_options, "flags": "+output_corrupt", "flags2": "+showall"}
        frames = []
        for packet in (repacked(stream, av.Packet()), None):  # type: ignore[arg-type]
            with contextlib.suppress(av.FFmpegError):
                frames += decoder.decode(packet)
        return [checksum(frame) for frame in frames]

    return decoded(b"one") != decoded(b"two")
