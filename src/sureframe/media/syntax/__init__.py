"""Just enough of each codec's headers to tell, without decoding, what a packet holds."""

from __future__ import annotations

from sureframe.media.syntax.av1 import Av1
from sureframe.media.syntax.base import Doubt, Inspector
from sureframe.media.syntax.h264 import H264
from sureframe.media.syntax.hevc import Hevc
from sureframe.media.syntax.mpeg import Mjpeg, Mpeg2, Mpeg4
from sureframe.media.syntax.vpx import Vp8, Vp9

_INSPECTORS: dict[str, type[Inspector]] = {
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
    **dict.fromkeys(("dnxhd", "dvvideo", "ffvhuff", "huffyuv", "prores", "utvideo", "v210"), Inspector),
}


def inspector_for(codec: str, extradata: bytes) -> Inspector | None:
    """None when the codec is not one of those above, or its set-up can't be read."""
    try:
        return _INSPECTORS[codec](extradata)
    except (Doubt, LookupError, ValueError):
        return None
