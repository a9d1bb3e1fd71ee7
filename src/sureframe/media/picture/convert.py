"""Converts a decoded frame to RGB as a player shows it, at the size that the caller wants."""

from __future__ import annotations

import zlib
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from sureframe import memory
from sureframe.errors import Reason, VideoError
from sureframe.media.picture import alpha, deep, swscale, tonemap
from sureframe.media.picture.colour import FULL_RANGE
from sureframe.media.picture.geometry import Placement, Size
from sureframe.media.picture.scaling import (
    packed_rgb,
    padded_planes,
    reformat,
    rows_of,
    samples_of,
    scaled_planes,
)

Pixels = NDArray[np.uint8]

# For these formats, converting and scaling in one call stays close to converting first. Pictures of more than
# 8 bits, and interlaced ones, drift further than the documented tolerance.
_ONE_STEP = frozenset({"yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p"})
_CONVERTIBLE = frozenset({0, 1, 2, 4, 5, 6, 7, 9})
_UNSPECIFIED = 2
_YCGCO = 8
_MATRIX_SUBSTITUTES = {10: 9, 13: 9, 14: 9}
"""For a matrix that swscale refuses, the nearest that it takes. Any other counts as unspecified."""


def to_rgb(frame: av.VideoFrame, placement: Placement, antialias: bool, out: Pixels) -> None:
    """Write the frame to ``out``, which is 3 x H x W with any strides, in uint8 or uint16."""
    try:
        _write_rgb(frame, placement, antialias, out)
    except av.FFmpegError as error:
        memory.require(frame.width * frame.height)
        message = f"frames in {frame.format.name} can't be converted to RGB ({error.strerror})"
        raise VideoError(Reason.UNSUPPORTED_CODEC, message) from None


def _as_shown(frame: av.VideoFrame, placement: Placement, antialias: bool, is_deep: bool) -> av.VideoFrame:
    """The frame, or a new one, with colours that swscale can convert: tone-mapped, and laid over black."""
    opacity = alpha.opacity_of(frame, may_be_padding=placement.may_pad_rgb)
    if frame.colorspace == _YCGCO and len(frame.format.components) >= 3 and not frame.format.is_rgb:
        frame = _from_ycgco(frame)
    elif frame.colorspace not in _CONVERTIBLE:
        frame.colorspace = _MATRIX_SUBSTITUTES.get(frame.colorspace, _UNSPECIFIED)
    if placement.tonemap and tonemap.is_hdr(frame):
        size = None
        if opacity is None:  # Scaling first would mix hidden colours into their neighbours.
            size = _size_to_map(frame, placement, antialias, is_deep)
        frame = tonemap.to_sdr(frame, size, bicubic=placement.bicubic, deep=is_deep)
    if opacity is not None:
        frame = alpha.over_black(frame, opacity)
    return frame


def _write_rgb(frame: av.VideoFrame, placement: Placement, antialias: bool, out: Pixels) -> None:
    is_deep = out.dtype != np.uint8
    frame = _as_shown(frame, placement, antialias, is_deep)
    if placement.padded:
        out[:] = 0
        out = out[:, placement.target[0], placement.target[1]]
    is_as_stored = placement.scaled == (frame.height, frame.width) and not (
        placement.turns or placement.mirrored
    )
    if (
        is_as_stored
        and not is_deep
        and placement.region is None
        and swscale.convert(frame, *placement.source, out)
    ):
        return
    planes: Any
    if _is_finished(frame, placement, is_deep):
        green, blue, red = (samples_of(plane, 8 * out.itemsize) for plane in frame.planes)
        planes = [red, green, blue]
    elif is_deep:
        planes = deep.to_rgb(frame, placement, antialias, out.dtype)
    elif placement.region is None:
        planes = _scaled(frame, placement.scaled, antialias, placement.bicubic)
    else:
        planes = _scaled_region(frame, *placement.region, placement, antialias)
    if isinstance(planes, np.ndarray):
        out[:] = _orient_and_crop(planes, placement)
    else:
        for channel, plane in enumerate(planes):
            out[channel] = _orient_and_crop(plane, placement)


def checksum(frame: av.VideoFrame) -> int:
    """A hash of the visible samples. Row padding holds whatever was in memory."""
    if any(plane.line_size < 0 for plane in frame.planes):
        frame = reformat("whole", frame, "rgb24", (frame.height, frame.width))
    layout = frame.format
    value = frame.width << 16 | frame.height
    if layout.is_planar:
        bits = -(-layout.components[0].bits // 8) * 8
    else:
        bits = layout.padded_bits_per_pixel
    planes = frame.planes
    if layout.has_palette:
        planes = planes[:1]
    for plane in planes:
        value = zlib.crc32(np.ascontiguousarray(rows_of(plane, plane.width * bits // 8)).data, value)
    if layout.has_palette:
        return zlib.crc32(frame.planes[1], value)
    return value


def _is_finished(frame: av.VideoFrame, placement: Placement, is_deep: bool) -> bool:
    """Whether the frame is planar RGB of the wanted depth and size, as tone mapping often leaves it."""
    layout = "gbrp16le" if is_deep else "gbrp"
    return (
        frame.format.name == layout
        and placement.region is None
        and placement.scaled == (frame.height, frame.width)
        and frame.planes[0].line_size > 0
    )


def _size_to_map(frame: av.VideoFrame, placement: Placement, antialias: bool, is_deep: bool) -> Size | None:
    """The scaled size, if scaling comes before tone mapping. It does where that is quicker."""
    if placement.region is not None or not antialias or frame.interlaced_frame:
        return None  # These are scaled as RGB.
    height, width = placement.scaled
    most = frame.height * frame.width
    if not is_deep:
        # For 8 bits, an unscaled frame is mapped by chroma sample, which takes half as long.
        most //= 2
    if height * width > most:
        return None
    return placement.scaled


def _from_ycgco(frame: av.VideoFrame) -> av.VideoFrame:
    """By ITU-T H.273, 8.3. All three channels have the range of luma."""
    frame.colorspace = _UNSPECIFIED
    size = (frame.height, frame.width)
    try:
        planes = reformat("whole", frame, "yuv444p", size).planes
    finally:
        frame.colorspace = _YCGCO
    y, cg, co = (rows_of(plane, frame.width).astype(np.float32) for plane in planes)
    rgb = np.stack((y - cg + co, y + cg - 128, y - cg - co + 256), axis=-1)
    if frame.color_range != FULL_RANGE:
        rgb = (rgb - 16) * np.float32(255 / 219)
    converted = av.VideoFrame.from_ndarray(rgb.round().clip(0, 255).astype(np.uint8), "rgb24")
    converted.color_trc = frame.color_trc
    converted.color_primaries = frame.color_primaries
    return converted


def _orient_and_crop(picture: Pixels, placement: Placement) -> Pixels:
    if placement.turns:
        picture = np.rot90(picture, placement.turns, axes=(-2, -1))
    if placement.mirrored:
        picture = picture[..., ::-1]
    return picture[..., placement.source[0], placement.source[1]]


def _scaled(frame: av.VideoFrame, size: Size, antialias: bool, bicubic: bool) -> Pixels | list[Pixels]:
    """The scaled red, green and blue planes, as one array or as one array each."""
    stored = frame.height, frame.width
    if size == stored or not antialias or frame.format.name not in _ONE_STEP or frame.interlaced_frame:
        packed = packed_rgb(frame)
        if size == stored or not antialias:
            planes: Pixels = scaled_planes(packed.transpose(2, 0, 1), size, antialias=False, bicubic=bicubic)
            return planes
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(packed), "rgb24")
    green, blue, red = reformat("scaled", frame, "gbrp", size, bicubic=bicubic).planes
    return [rows_of(plane, size[1]) for plane in (red, green, blue)]


def _scaled_region(
    frame: av.VideoFrame, rows: slice, columns: slice, placement: Placement, antialias: bool
) -> Any:
    """The region is converted before it is scaled, since it may start between two chroma samples."""
    part = padded_planes(rows.stop - rows.start, columns.stop - columns.start, np.uint8)
    if placement.squared or not swscale.convert(frame, rows, columns, part):
        whole = _scaled(frame, placement.squared or (frame.height, frame.width), antialias, placement.bicubic)
        part[:] = np.asarray(whole)[:, rows, columns]
    return scaled_planes(part, placement.scaled, antialias=antialias, bicubic=placement.bicubic)
