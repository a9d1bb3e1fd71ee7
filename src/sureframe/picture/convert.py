"""Converts a decoded frame to RGB as a player shows it, at the size that the caller wants."""

from __future__ import annotations

import functools
import threading
import zlib

import av
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from sureframe import memory
from sureframe.errors import Reason, VideoError
from sureframe.picture import swscale
from sureframe.picture.colour import FULL_RANGE
from sureframe.picture.geometry import Placement, Size

Pixels = NDArray[np.uint8]

# For these formats, converting and scaling in one call stays close to converting first. Pictures of more than
# 8 bits, and interlaced ones, drift further than the documented tolerance.
_ONE_STEP = frozenset({"yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p"})
_CONVERTIBLE = frozenset({0, 1, 2, 4, 5, 6, 7, 9})
_UNSPECIFIED, _YCGCO = 2, 8
_MATRIX_SUBSTITUTES = {10: 9, 13: 9, 14: 9}
"""For a matrix that swscale refuses, the nearest that it takes. Any other counts as unspecified."""
_scalers = threading.local()


def to_rgb(frame: av.VideoFrame, placement: Placement, antialias: bool, out: Pixels) -> None:
    """Write the frame to ``out``, which is 3 x H x W with any strides."""
    if frame.colorspace == _YCGCO and len(frame.format.components) >= 3 and not frame.format.is_rgb:
        frame = _from_ycgco(frame)
    elif frame.colorspace not in _CONVERTIBLE:
        frame.colorspace = _MATRIX_SUBSTITUTES.get(frame.colorspace, _UNSPECIFIED)
    if placement.padded:
        out[:] = 0
        out = out[:, placement.target[0], placement.target[1]]
    is_as_stored = placement.scaled == (frame.height, frame.width) and not (
        placement.turns or placement.mirrored
    )
    if is_as_stored and placement.region is None and swscale.convert(frame, *placement.source, out):
        return
    try:
        if placement.region is None:
            planes = _scaled(frame, placement.scaled, antialias)
        else:
            planes = _scaled_region(frame, *placement.region, placement, antialias)
    except av.FFmpegError as error:
        memory.require(frame.width * frame.height)
        message = f"frames in {frame.format.name} can't be converted to RGB ({error.strerror})"
        raise VideoError(Reason.UNSUPPORTED_CODEC, message) from None
    if isinstance(planes, np.ndarray):
        out[:] = _orient_and_crop(planes, placement)
    else:
        for channel, plane in enumerate(planes):
            out[channel] = _orient_and_crop(plane, placement)


def checksum(frame: av.VideoFrame) -> int:
    """A hash of the visible samples. Row padding holds whatever was in memory."""
    if any(plane.line_size < 0 for plane in frame.planes):
        frame = _convert("whole", frame, "rgb24", (frame.height, frame.width))
    layout, value = frame.format, frame.width << 16 | frame.height
    bits = -(-layout.components[0].bits // 8) * 8 if layout.is_planar else layout.padded_bits_per_pixel
    for plane in frame.planes[: 1 if layout.has_palette else None]:
        value = zlib.crc32(np.ascontiguousarray(_rows(plane, plane.width * bits // 8)).data, value)
    return zlib.crc32(frame.planes[1], value) if layout.has_palette else value


def _from_ycgco(frame: av.VideoFrame) -> av.VideoFrame:
    """By ITU-T H.273, 8.3. All three channels have the range of luma."""
    frame.colorspace, size = _UNSPECIFIED, (frame.height, frame.width)
    try:
        planes = _convert("whole", frame, "yuv444p", size).planes
    finally:
        frame.colorspace = _YCGCO
    y, cg, co = (_rows(plane, frame.width).astype(np.float32) for plane in planes)
    rgb = np.stack((y - cg + co, y + cg - 128, y - cg - co + 256), axis=-1)
    if frame.color_range != FULL_RANGE:
        rgb = (rgb - 16) * np.float32(255 / 219)
    return av.VideoFrame.from_ndarray(rgb.round().clip(0, 255).astype(np.uint8), "rgb24")


def _orient_and_crop(picture: Pixels, placement: Placement) -> Pixels:
    if placement.turns:
        picture = np.rot90(picture, placement.turns, axes=(-2, -1))
    if placement.mirrored:
        picture = picture[..., ::-1]
    return picture[..., placement.source[0], placement.source[1]]


def _scaled(frame: av.VideoFrame, size: Size, antialias: bool) -> Pixels | list[Pixels]:
    """The scaled red, green and blue planes, as one array or as one array each."""
    stored = frame.height, frame.width
    if size == stored or not antialias or frame.format.name not in _ONE_STEP or frame.interlaced_frame:
        # Unscaled, swscale's planar output is wrong in the last columns of some widths. Packed is right.
        rows = _rows(_convert("whole", frame, "rgb24", stored).planes[0], 3 * frame.width)
        packed = rows.reshape(*stored, 3)
        if size == stored:
            return packed.transpose(2, 0, 1)
        if not antialias:
            return _bilinear(packed, size).transpose(2, 0, 1)
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(packed), "rgb24")
    green, blue, red = _convert("scaled", frame, "gbrp", size).planes
    return [_rows(plane, size[1]) for plane in (red, green, blue)]


def _scaled_region(
    frame: av.VideoFrame, rows: slice, columns: slice, placement: Placement, antialias: bool
) -> Pixels | list[Pixels]:
    """The region is converted before it is scaled, since it may start between two chroma samples."""
    size, height, width = placement.scaled, rows.stop - rows.start, columns.stop - columns.start
    # swscale's vector code reads past the end of a row.
    part = np.empty((4, height, -(-width // 64) * 64), np.uint8)[:3, :, :width]
    if placement.squared or not swscale.convert(frame, rows, columns, part):
        part[:] = np.asarray(_scaled(frame, placement.squared or (frame.height, frame.width), antialias))[
            :, rows, columns
        ]
    if (height, width) == size:
        return part
    if not antialias:
        return _bilinear(part.transpose(1, 2, 0), size).transpose(2, 0, 1)
    planes = (av.VideoFrame.from_numpy_buffer(plane, "gray") for plane in part)
    return [_rows(_convert("region", plane, "gray", size).planes[0], size[1]) for plane in planes]


def _convert(use: str, frame: av.VideoFrame, layout: str, size: Size) -> av.VideoFrame:
    """Each thread keeps a scaler for each use, since building its filters costs more than running them."""
    scaler: VideoReformatter = vars(_scalers).get(use) or vars(_scalers).setdefault(use, VideoReformatter())
    if frame.format.name == layout and frame.planes[0].line_size < 0:
        # A bottom-up picture that needs no conversion would come back as it is.
        frame = frame.reformat(format="bgra", threads=1)
    return scaler.reformat(frame, size[1], size[0], layout, threads=1)


def _rows(plane: VideoPlane, length: int) -> Pixels:
    return np.ndarray((plane.height, length), np.uint8, memoryview(plane), 0, (plane.line_size, 1))


def _bilinear(picture: Pixels, size: Size) -> Pixels:
    """Equal to torch's ``interpolate(mode="bilinear")`` with no antialiasing, rounded to whole levels."""
    above, below, down = _taps(picture.shape[0], size[0])
    left, right, across = _taps(picture.shape[1], size[1])
    across = np.repeat(across, 3)
    left, right = ((3 * side[:, None] + np.arange(3)).ravel() for side in (left, right))

    def interpolate_rows(rows: NDArray[np.intp]) -> NDArray[np.float32]:
        part = picture[rows].reshape(size[0], -1)
        first = part.take(left, axis=1).astype(np.float32)
        first += (part.take(right, axis=1) - first) * across
        return first

    result = interpolate_rows(above)
    result += (interpolate_rows(below) - result) * down[:, None] + np.float32(0.5)
    return result.astype(np.uint8).reshape(*size, 3)


@functools.lru_cache(maxsize=16)
def _taps(before: int, after: int) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]:
    centres = np.maximum(0, (np.arange(after) + 0.5) * before / after - 0.5)
    first = centres.astype(np.intp)
    return first, np.minimum(first + 1, before - 1), (centres - first).astype(np.float32)
