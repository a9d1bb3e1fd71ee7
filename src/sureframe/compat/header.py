"""What torchcodec reports of a stream's header, and ``VideoInfo`` doesn't. This runs in a worker, without torch."""

from __future__ import annotations

from contextlib import closing
from fractions import Fraction
from typing import Any

from sureframe.media.container.demuxer import Demuxer, StreamLimits, ratio
from sureframe.media.decode.video import Video

# FFmpeg's names for the numbers of ITU-T H.273.
_PRIMARIES = {
    1: "bt709",
    4: "bt470m",
    5: "bt470bg",
    6: "smpte170m",
    7: "smpte240m",
    8: "film",
    9: "bt2020",
    10: "smpte428",
    11: "smpte431",
    12: "smpte432",
    22: "ebu3213",
}
_MATRICES = {
    0: "gbr",
    1: "bt709",
    4: "fcc",
    5: "bt470bg",
    6: "smpte170m",
    7: "smpte240m",
    8: "ycgco",
    9: "bt2020nc",
    10: "bt2020c",
    14: "ictcp",
}


def read_header(video: Video) -> dict[str, Any]:
    """Each value under the name of its field in ``VideoStreamMetadata``."""
    limits = StreamLimits(stream=video.index.info.stream)
    with closing(Demuxer(video.content, limits, quick=False)) as demuxer:
        stream = demuxer.stream
        decoder = demuxer.decoder
        rate = ratio(stream.base_rate)

        def seconds(ticks: int | None) -> float | None:
            return None if ticks is None else float(ticks * demuxer.time_base)

        return {
            "duration_seconds_from_header": seconds(stream.duration or None),
            "begin_stream_seconds_from_header": seconds(stream.start_time),
            "bit_rate": float(decoder.bit_rate or 0),
            "time_base": demuxer.time_base,
            "average_fps_from_header": float(rate) if rate else None,
            "pixel_aspect_ratio": ratio(decoder.sample_aspect_ratio) or Fraction(0),
            "color_primaries": _PRIMARIES.get(decoder.color_primaries),
            "color_space": _MATRICES.get(decoder.colorspace),
        }
