"""Converts a frame to the very pixels that decord or torchcodec gives, for the modules that stand in for them."""

from __future__ import annotations

import av
import numpy as np

from sureframe.media.picture.geometry import Interpolation, Placement
from sureframe.media.picture.scaling import Pixels, reformat, rows_of, samples_of


def is_planar_yuv(frame: av.VideoFrame) -> bool:
    """Only these frames' conversion differs from ours."""
    return frame.format.name.startswith("yuv") and frame.format.is_planar and frame.planes[0].line_size > 0


def to_rgb(frame: av.VideoFrame, placement: Placement) -> Pixels:
    """3 x H x W, scaled but not yet turned. Both libraries make packed RGB in one call of swscale."""
    layout = frame.format
    turns = 0
    if placement.imitates == "decord" and layout.chroma_width(4) == layout.chroma_height(4):
        turns = placement.turns  # decord turns the planes before it scales them.
    interpolation: Interpolation = "bilinear"
    if placement.imitates == "torchcodec" and placement.scaled == (frame.height, frame.width):
        interpolation = "bicubic"  # It scales only chroma.
    height, width = placement.scaled
    if turns % 2:
        height, width = width, height
    rgb = reformat(
        "imitation", _untagged(frame, turns), "rgb24", (height, width), interpolation=interpolation
    )
    packed = rows_of(rgb.planes[0], 3 * width).reshape(height, width, 3)
    return np.rot90(packed, -turns).transpose(2, 0, 1)


def _untagged(frame: av.VideoFrame, turns: int) -> av.VideoFrame:
    """A new frame says neither where its chroma lies nor that it is interlaced, and those libraries ignore both."""
    depth = frame.format.components[0].bits
    planes = [np.rot90(samples_of(plane, depth), turns) for plane in frame.planes]
    height, width = planes[0].shape
    copy = av.VideoFrame(width, height, frame.format.name)
    copy.colorspace = frame.colorspace
    copy.color_range = frame.color_range
    for samples, target in zip(planes, copy.planes, strict=True):
        samples_of(target, depth)[:] = samples
    return copy
