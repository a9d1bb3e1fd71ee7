"""The tags that decide how a frame converts to RGB.

Where a header is silent, a decoder keeps the tags of what it decoded before. So after a seek they may differ from
those of a sequential decode, and a counted video's index stores them.
"""

from __future__ import annotations

from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from sureframe.media.picture.colour import HLG, PQ


class _Tags(NamedTuple):
    colorspace: int
    color_trc: int
    color_primaries: int
    color_range: int
    is_interlaced: bool
    is_jpeg_format: bool


_SHIFTS = (0, 8, 16, 24, 26, 27)
_MASKS = (255, 255, 255, 3, 1, 1)


def packed_tags(frame: av.VideoFrame) -> int:
    """The frame's tags, in 28 bits."""
    colours = frame.colorspace & 255 | (frame.color_trc & 255) << 8 | (frame.color_primaries & 255) << 16
    packed = colours | frame.color_range << 24
    if frame.interlaced_frame:
        packed |= 1 << 26
    if "yuvj" in frame.format.name:
        packed |= 1 << 27
    return packed


def any_is_hdr(packed: NDArray[np.int64]) -> bool:
    """``packed`` has each frame's tags."""
    transfers = packed >> 8 & 255
    return bool(np.isin(transfers, (PQ, HLG)).any())


def with_tags(frame: av.VideoFrame, packed: int) -> av.VideoFrame | None:
    """The frame, or a copy, with those tags. None if it would have to be flagged as interlaced, which PyAV can't do."""
    own = packed_tags(frame)
    if own == packed:
        return frame
    tags = _Tags(*(packed >> shift & mask for shift, mask in zip(_SHIFTS, _MASKS, strict=True)))  # type: ignore[arg-type]
    if (own ^ packed) >> 26:
        if tags.is_interlaced:
            return None
        layout = frame.format.name.replace("yuvj", "yuv")
        if tags.is_jpeg_format:
            layout = layout.replace("yuv", "yuvj")
        frame = _copy(frame, layout)
    frame.colorspace, frame.color_trc, frame.color_primaries, frame.color_range = tags[:4]
    return frame


def _copy(frame: av.VideoFrame, layout: str) -> av.VideoFrame:
    copy = av.VideoFrame(frame.width, frame.height, layout)
    for planes in zip(frame.planes, copy.planes, strict=True):
        source, target = (
            np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1) for plane in planes
        )
        width = min(source.shape[1], target.shape[1])
        target[:, :width] = source[:, :width]
    return copy
