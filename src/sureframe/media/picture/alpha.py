"""Lays a frame with transparent pixels over black, so that their hidden colours never show."""

from __future__ import annotations

import functools
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from sureframe.media.picture import deep
from sureframe.media.picture.scaling import packed_rgb, reformat, rows_of, samples_of

Opacity = NDArray[np.float32]
"""H x W, from 0 for a transparent pixel to 1 for an opaque one."""

_RGB = 0


@functools.cache
def _has_alpha(pixel_format: str) -> bool:
    layout = av.VideoFormat(pixel_format)
    return layout.has_palette or any(part.is_alpha for part in layout.components)


def opacity_of(frame: av.VideoFrame, *, may_be_padding: bool) -> Opacity | None:
    """None if every pixel is opaque.

    With ``may_be_padding``, 32-bit RGB whose fourth bytes are all zero is opaque. That is how AVI stores plain RGB.
    """
    layout = frame.format
    if not _has_alpha(layout.name):
        return None
    alpha, depth = _alpha_plane(frame)
    opaque = 2**depth - 1
    if alpha.min() >= opaque:
        return None
    if may_be_padding and layout.name == "bgra" and not alpha.any():
        return None
    opacity: Opacity = np.minimum(alpha, opaque) / np.float32(opaque)
    return opacity


def over_black(frame: av.VideoFrame, opacity: Opacity) -> av.VideoFrame:
    """A new frame of RGB. It has 16 bits if this one has more than 8."""
    if frame.format.components[0].bits > 8:
        signal = deep.signal_of(frame, (frame.height, frame.width), interpolation="bilinear") * opacity
        samples = deep.rounded(signal, np.dtype(np.uint16)).transpose(1, 2, 0)
        layout = "rgb48le"
    else:
        samples = (packed_rgb(frame) * opacity[..., None]).round().astype(np.uint8)
        layout = "rgb24"
    flat = av.VideoFrame.from_ndarray(np.ascontiguousarray(samples), layout)
    flat.colorspace = _RGB
    flat.color_trc = frame.color_trc
    flat.color_primaries = frame.color_primaries
    return flat


def _alpha_plane(frame: av.VideoFrame) -> tuple[NDArray[Any], int]:
    """The samples, and their depth."""
    layout = frame.format
    is_top_down = frame.planes[0].line_size > 0
    if layout.has_palette and is_top_down:
        of_entry = (np.frombuffer(memoryview(frame.planes[1]), np.uint32) >> 24).astype(np.uint8)
        if of_entry.min() == 255:
            return of_entry, 8
        return of_entry[rows_of(frame.planes[0], frame.width)], 8
    depth = layout.components[-1].bits
    if not (layout.is_planar and is_top_down and depth <= 16) or layout.is_big_endian or "f16" in layout.name:
        depth = 8 if depth <= 8 else 16
        planar = "gbrap" if depth == 8 else "gbrap16le"
        frame = reformat("alpha", frame, planar, (frame.height, frame.width))
    return samples_of(frame.planes[3], depth), depth
