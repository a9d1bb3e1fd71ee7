"""Parses just enough of each codec's headers to tell, without decoding, what a packet holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from sureframe.media.bitstream.av1 import Av1
from sureframe.media.bitstream.av1_references import Av1References
from sureframe.media.bitstream.base import HeaderParser, IndexUnreliable, References
from sureframe.media.bitstream.h264 import H264
from sureframe.media.bitstream.hevc import Hevc
from sureframe.media.bitstream.hevc_references import HevcReferences
from sureframe.media.bitstream.jpeg import Mjpeg
from sureframe.media.bitstream.mpeg import Mpeg2, Mpeg4
from sureframe.media.bitstream.vpx import Vp8, Vp9

T = TypeVar("T")

_HEADER_PARSERS: dict[str, Callable[[bytes], HeaderParser]] = {
    "av1": Av1,
    "h264": H264,
    "hevc": Hevc,
    "mjpeg": Mjpeg,
    "mpeg1video": Mpeg2,
    "mpeg2video": Mpeg2,
    "mpeg4": Mpeg4,
    "vp8": Vp8,
    "vp9": Vp9,
    # Intra-only codecs. FFmpeg's intra-only flag is no guide: some codecs that have it repeat frames.
    **dict.fromkeys(("dnxhd", "dvvideo", "ffvhuff", "huffyuv", "prores", "utvideo", "v210"), HeaderParser),
}
# H.264 is left out because frame_num counts its reference frames, and a decoder conceals any gap. VP9 is left
# out because a frame inherits motion vectors and probabilities from the frame before it, even from one that
# refreshes no reference.
_REFERENCE_PARSERS: dict[str, Callable[[bytes], References]] = {"av1": Av1References, "hevc": HevcReferences}


def header_parser_for(codec: str, extradata: bytes) -> HeaderParser | None:
    """A parser for the codec's packets, or None if there is none or the extradata can't be parsed."""
    return _parser_from(_HEADER_PARSERS, codec, extradata)


def references_for(codec: str, extradata: bytes) -> References | None:
    """A parser of reference lists, or None unless this codec's unreferenced frames can safely be skipped."""
    return _parser_from(_REFERENCE_PARSERS, codec, extradata)


def _parser_from(parsers: dict[str, Callable[[bytes], T]], codec: str, extradata: bytes) -> T | None:
    try:
        return parsers[codec](extradata)
    except (IndexUnreliable, LookupError, ValueError):
        return None
