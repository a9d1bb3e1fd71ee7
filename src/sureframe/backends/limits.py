"""Refuses, from the index alone, the videos that a hardware decoder would not decode exactly."""

from __future__ import annotations

import functools
from collections.abc import Collection

import av

from sureframe.errors import BackendError, Reason
from sureframe.info import VideoInfo
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.picture.colour import WEIGHTS

EIGHT_BIT = frozenset({"yuv420p", "yuvj420p"})
DEEP = frozenset({"yuv420p10le", "yuv420p12le"})
# Least width, least height and longest side, on most cards. The driver has the last word.
_NVDEC_SIZES = {
    "h264": (48, 16, 4096),
    "hevc": (144, 144, 8192),
    "vp9": (128, 128, 8192),
    "av1": (128, 128, 8192),
}
_DECODER_OVERHEAD = 8 << 20


def bit_depth(info: VideoInfo) -> int:
    return _bits(info.pixel_format)


@functools.cache
def _bits(pixel_format: str) -> int:
    return av.VideoFormat(pixel_format).components[0].bits


def decoder_bytes(size: tuple[int, int], depth: int, frames: int) -> int:
    """About how much GPU memory a decoder takes with that many 4:2:0 frames. The driver pads their sides."""
    sample_bytes = 1 if depth == 8 else 2
    row = -(-size[1] * sample_bytes // 512) * 512
    return _DECODER_OVERHEAD + frames * row * (size[0] + 32) * 3 // 2


def require_matrix(info: VideoInfo) -> None:
    if info.color_matrix not in WEIGHTS:
        raise BackendError(Reason.UNSUPPORTED_COLOR, "only the CPU can convert its colour matrix")


def require_codec(info: VideoInfo, codecs: Collection[str]) -> None:
    if info.codec not in codecs:
        message = f"it decodes {', '.join(sorted(codecs))}, and the video is {info.codec}"
        raise BackendError(Reason.UNSUPPORTED_CODEC, message)


def require_intact(index: FrameIndex) -> None:
    reason = index.info.damage
    if reason:
        raise BackendError(reason, "decoders conceal damage differently, so known damage goes to the CPU")
    if index.info.variable_size:
        raise BackendError(Reason.SIZE_CHANGE, "the frame size changes within the stream")
    if index.counted:
        raise BackendError(Reason.UNTRUSTED_TIMESTAMPS, f"the frames had to be counted: {index.count_reason}")


def require_nvdec_picture(index: FrameIndex, formats: Collection[str]) -> None:
    info = index.info
    height, width = index.coded_size
    if info.pixel_format not in formats or (info.pixel_format in DEEP and info.codec == "h264"):
        raise BackendError(
            Reason.UNSUPPORTED_FORMAT, f"it can't give {info.pixel_format} {info.codec} exactly"
        )
    if info.profile and any(word in info.profile for word in ("4:4:4", "4:2:2", "Extended", "SCC")):
        raise BackendError(Reason.UNSUPPORTED_FORMAT, f"NVDEC doesn't decode the {info.profile} profile")
    least_width, least_height, most = _NVDEC_SIZES[info.codec]
    if not (least_width <= width <= most and least_height <= height <= most) or width % 2 or height % 2:
        raise BackendError(
            Reason.UNSUPPORTED_SIZE,
            f"NVDEC takes {info.codec} in even sizes from {least_width}x{least_height} to {most}x{most}, "
            f"and the video is {width}x{height}",
        )
