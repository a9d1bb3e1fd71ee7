"""Just enough of each codec's headers to tell, without decoding, what a packet holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from sureframe.bitstream.av1 import Av1
from sureframe.bitstream.av1_references import Av1References
from sureframe.bitstream.base import HeaderParser, IndexUnreliable, References
from sureframe.bitstream.h264 import H264
from sureframe.bitstream.hevc import Hevc
from sureframe.bitstream.hevc_references import HevcReferences
from sureframe.bitstream.jpeg import Mjpeg
from sureframe.bitstream.mpeg import Mpeg2, Mpeg4
from sureframe.bitstream.vpx import Vp8, Vp9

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
    # Every frame stands alone. FFmpeg's intra-only mark is no guide: some codecs with it repeat frames.
    **dict.fromkeys(("dnxhd", "dvvideo", "ffvhuff", "huffyuv", "prores", "utvideo", "v210"), HeaderParser),
}
# H.264 counts its reference frames, and a decoder conceals any gap. A VP9 frame inherits motion vectors and
# probabilities from the frame before it, even one that refreshes no reference.
_REFERENCES: dict[str, Callable[[bytes], References]] = {"av1": Av1References, "hevc": HevcReferences}


def header_parser_for(codec: str, extradata: bytes) -> HeaderParser | None:
    """None when the codec is not one of those above, or its set-up can't be read."""
    return _reader(_HEADER_PARSERS, codec, extradata)


def references_for(codec: str, extradata: bytes) -> References | None:
    """None unless frames of this codec can be left out on the strength of what later frames refer to."""
    return _reader(_REFERENCES, codec, extradata)


def _reader(readers: dict[str, Callable[[bytes], T]], codec: str, extradata: bytes) -> T | None:
    try:
        return readers[codec](extradata)
    except (IndexUnreliable, LookupError, ValueError):
        return None
