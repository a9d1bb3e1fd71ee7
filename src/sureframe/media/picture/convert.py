"""Converts a decoded frame to RGB or gray as a player shows it, at the size that the caller wants."""

from __future__ import annotations

import functools
import zlib
from dataclasses import replace
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from sureframe import memory
from sureframe.errors import Reason, VideoError
from sureframe.media.picture import alpha, deep, gray, imitation, swscale, tonemap
from sureframe.media.picture.colour import FULL_RANGE
from sureframe.media.picture.cropping import Cropping, cropped
from sureframe.media.picture.geometry import Interpolation, Placement, Size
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
    """Write the frame to ``out``, which is 3 x H x W, or 1 x H x W for gray, with any strides, in uint8 or uint16."""
    try:
        _write(frame, placement, antialias, out)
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
        frame = tonemap.to_sdr(frame, size, interpolation=placement.interpolation, deep=is_deep)
    if opacity is not None and not placement.imitates:
        frame = alpha.over_black(frame, opacity)
    return frame


def _write(frame: av.VideoFrame, placement: Placement, antialias: bool, out: Pixels) -> None:
    is_deep = out.dtype != np.uint8
    is_gray = len(out) == 1
    if placement.interpolation == "nearest":
        antialias = False
    if is_gray and gray.is_gray(frame):
        placement = replace(placement, tonemap=False)  # Its values may be distances, whatever its tags say.
    if placement.region is not None and antialias:
        frame, placement = _region_as_frame(frame, placement, *placement.region)
    frame = _as_shown(frame, placement, antialias, is_deep)
    if placement.padded:
        out[:] = 0
        out = out[:, placement.target[0], placement.target[1]]
    if not is_deep and not is_gray and _converts_in_place(frame, placement, out):
        return
    planes: Any
    if is_gray:
        planes = gray.to_gray(frame, placement, antialias, out.dtype)
    elif _is_finished(frame, placement, is_deep):
        green, blue, red = (samples_of(plane, 8 * out.itemsize) for plane in frame.planes)
        planes = [red, green, blue]
    elif is_deep:
        planes = deep.to_rgb(frame, placement, antialias, out.dtype)
    elif placement.imitates and imitation.is_planar_yuv(frame):
        planes = imitation.to_rgb(frame, placement)
    elif placement.region is None:
        planes = _scaled(frame, placement.scaled, antialias, placement.interpolation)
    else:
        planes = _scaled_region(frame, *placement.region, placement, antialias)
    if isinstance(planes, np.ndarray):
        _copy(_orient_and_crop(planes, placement), out)
    else:
        for channel, plane in enumerate(planes):
            _copy(_orient_and_crop(plane, placement), out[channel])


def _region_as_frame(
    frame: av.VideoFrame, placement: Placement, rows: slice, columns: slice
) -> tuple[av.VideoFrame, Placement]:
    """Where it can, make a frame of the region. That is then scaled as any frame is: in one step, and as bright."""
    layout = frame.format
    size = _size_of(rows, columns)
    is_plain = layout.name.startswith("yuv") and not frame.interlaced_frame and not placement.squared
    if not is_plain or size == placement.scaled:
        return frame, placement
    stored = frame.height, frame.width
    sample_height, sample_width = _chroma_sample(layout.name)
    if rows.start % sample_height or columns.start % sample_width:
        # The region starts inside a chroma sample, as it may in a turned frame of odd size.
        if layout.name not in _ONE_STEP:
            return frame, placement
        frame = reformat("full chroma", frame, layout.name[:-4] + "444p", stored)
    return cropped(frame, Cropping(stored, rows.start, columns.start, *size)), placement.of_region


@functools.cache
def _chroma_sample(pixel_format: str) -> Size:
    """How many rows and columns one chroma sample covers."""
    layout = av.VideoFormat(pixel_format)
    return 4 // layout.chroma_height(4), 4 // layout.chroma_width(4)


def _converts_in_place(frame: av.VideoFrame, placement: Placement, out: Pixels) -> bool:
    """Convert just the wanted part straight to ``out``, if it needs no scaling and no turning."""
    if placement.turns or placement.mirrored or placement.squared:
        return False
    if placement.region is None:
        is_as_stored = placement.scaled == (frame.height, frame.width)
        return is_as_stored and swscale.convert(frame, *placement.source, out)
    return placement.scaled == _size_of(*placement.region) and swscale.convert(frame, *placement.region, out)


def _copy(picture: Pixels, out: Pixels) -> None:
    is_reversed = picture.strides[-1] == -1 and out.strides[-1] == 1
    if is_reversed and out.shape[-1] % 8 == 0:
        # Swapping the bytes of whole words is several times as quick as copying bytes backwards.
        out.view("<u8")[:] = picture[..., ::-1].view(">u8")[..., ::-1]
    else:
        out[:] = picture


def _size_of(rows: slice, columns: slice) -> Size:
    return rows.stop - rows.start, columns.stop - columns.start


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


def _scaled(
    frame: av.VideoFrame, size: Size, antialias: bool, interpolation: Interpolation
) -> Pixels | list[Pixels]:
    """The scaled red, green and blue planes, as one array or as one array each."""
    stored = frame.height, frame.width
    if size == stored or not antialias or frame.format.name not in _ONE_STEP or frame.interlaced_frame:
        packed = packed_rgb(frame)
        if size == stored or not antialias:
            planes: Pixels = scaled_planes(
                packed.transpose(2, 0, 1), size, antialias=False, interpolation=interpolation
            )
            return planes
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(packed), "rgb24")
    green, blue, red = reformat("scaled", frame, "gbrp", size, interpolation=interpolation).planes
    return [rows_of(plane, size[1]) for plane in (red, green, blue)]


def _scaled_region(
    frame: av.VideoFrame, rows: slice, columns: slice, placement: Placement, antialias: bool
) -> Any:
    """Convert the region, and then scale it."""
    size = _size_of(rows, columns)
    interpolation = placement.interpolation
    part = padded_planes(3, *size, np.uint8)
    if placement.squared or not swscale.convert(frame, rows, columns, part):
        whole = _scaled(frame, placement.squared or (frame.height, frame.width), antialias, interpolation)
        part[:] = np.asarray(whole)[:, rows, columns]
    return scaled_planes(part, placement.scaled, antialias=antialias, interpolation=interpolation)
