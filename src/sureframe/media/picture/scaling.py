"""Scales pictures: with antialiasing through swscale, and without it or by the nearest pixel as torch does."""

from __future__ import annotations

import functools
import threading
from typing import Any

import av
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import Interpolation as Filter
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from sureframe.media.picture.geometry import Interpolation, Size

Pixels = NDArray[np.uint8]

_CUBIC = -0.75
# PyAV would look a name or an enum up in Python, for each frame.
_FILTERS = {"bilinear": Filter.BILINEAR.value, "bicubic": Filter.BICUBIC.value, "nearest": Filter.POINT.value}
_MOST_SCALERS = 32
_local = threading.local()


def reformat(
    use: str,
    frame: av.VideoFrame,
    layout: str,
    size: Size,
    *,
    interpolation: Interpolation = "bilinear",
    matrix: int | None = None,
) -> av.VideoFrame:
    """Each thread keeps a scaler for each use and size, since building its filters costs more than running them.

    ``matrix`` is FFmpeg's number for the result's colour matrix, if that is not the frame's.
    """
    if not hasattr(_local, "scalers"):
        _local.scalers = functools.lru_cache(_MOST_SCALERS)(lambda _: VideoReformatter())
    scaler: VideoReformatter = _local.scalers((use, frame.height, frame.width))
    if frame.format.name == layout and frame.planes[0].line_size < 0:
        # A bottom-up picture that needs no conversion would come back as it is.
        frame = frame.reformat(format="bgra", threads=1)
    return scaler.reformat(
        frame,
        size[1],
        size[0],
        layout,
        dst_colorspace=matrix,
        interpolation=_FILTERS[interpolation],
        threads=1,
    )


def rows_of(plane: VideoPlane, length: int) -> Pixels:
    return np.ndarray((plane.height, length), np.uint8, memoryview(plane), 0, (plane.line_size, 1))


def packed_rgb(frame: av.VideoFrame) -> Pixels:
    """H x W x 3. Unscaled, swscale's planar output is wrong in the last columns of some widths. Packed is right."""
    size = frame.height, frame.width
    return rows_of(reformat("whole", frame, "rgb24", size).planes[0], 3 * frame.width).reshape(*size, 3)


def samples_of(plane: VideoPlane, depth: int) -> NDArray[Any]:
    """A plane of one component, whose samples take two bytes if they have more than 8 bits."""
    if depth <= 8:
        return rows_of(plane, plane.width)
    return rows_of(plane, 2 * plane.width).view("<u2")


def scaled_planes(planes: NDArray[Any], size: Size, *, antialias: bool, interpolation: Interpolation) -> Any:
    """Scale each plane of a uint8 or uint16 array. The result is an array, or a list of the planes."""
    if planes.shape[1:] == size:
        return planes
    if interpolation == "nearest":
        return planes.take(_nearest(planes.shape[1], size[0]), 1).take(_nearest(planes.shape[2], size[1]), 2)
    if not antialias:
        resize = cubic if interpolation == "bicubic" else bilinear
        return resize(planes.transpose(1, 2, 0), size).transpose(2, 0, 1)
    if planes.dtype == np.uint8:
        layout = "gray"
        depth = 8
    else:
        layout = "gray16le"
        depth = 16
    frames = (av.VideoFrame.from_numpy_buffer(plane, layout) for plane in planes)
    return [
        samples_of(reformat("plane", one, layout, size, interpolation=interpolation).planes[0], depth)
        for one in frames
    ]


def padded_planes(count: int, height: int, width: int, dtype: Any) -> NDArray[Any]:
    """Planes with room after each row, since swscale's vector code reads past a row's end."""
    return np.empty((count + 1, height, -(-width // 64) * 64), dtype)[:count, :, :width]


def _nearest(before: int, after: int) -> NDArray[np.intp]:
    """The pixel under each new pixel's centre, as in torch's ``"nearest-exact"``."""
    return (2 * np.arange(after) + 1) * before // (2 * after)


def cubic(picture: NDArray[Any], size: Size) -> NDArray[Any]:
    """Equal to torch's ``interpolate(mode="bicubic")`` with no antialiasing, rounded and clipped."""
    values = picture
    for after in size:
        centres = (np.arange(after) + 0.5) * len(values) / after - 0.5
        taps = np.floor(centres).astype(np.intp) + np.arange(-1, 3)[:, None]
        gap = np.abs(taps - centres).astype(np.float32)
        near = ((_CUBIC + 2) * gap - _CUBIC - 3) * gap**2 + 1
        far = _CUBIC * (((gap - 5) * gap + 8) * gap - 4)
        weights = np.where(gap <= 1, near, far)[..., None, None]
        values = (values[taps.clip(0, len(values) - 1)] * weights).sum(0).transpose(1, 0, 2)
    return values.round().clip(0, np.iinfo(picture.dtype).max).astype(picture.dtype)


def bilinear(picture: Pixels, size: Size) -> Pixels:
    """Equal to torch's ``interpolate(mode="bilinear")`` with no antialiasing, rounded to whole levels."""
    above, below, down = _taps(picture.shape[0], size[0])
    left, right, across = _taps(picture.shape[1], size[1])
    channels = picture.shape[2]
    across = np.repeat(across, channels)
    left, right = ((channels * side[:, None] + np.arange(channels)).ravel() for side in (left, right))

    def interpolate_rows(rows: NDArray[np.intp]) -> NDArray[np.float32]:
        part = picture[rows].reshape(size[0], -1)
        first: NDArray[np.float32] = part.take(left, axis=1).astype(np.float32)
        first += (part.take(right, axis=1) - first) * across
        return first

    result = interpolate_rows(above)
    result += (interpolate_rows(below) - result) * down[:, None] + np.float32(0.5)
    return result.astype(picture.dtype).reshape(*size, channels)


@functools.lru_cache(maxsize=16)
def _taps(before: int, after: int) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]:
    centres = np.maximum(0, (np.arange(after) + 0.5) * before / after - 0.5)
    first = centres.astype(np.intp)
    return first, np.minimum(first + 1, before - 1), (centres - first).astype(np.float32)
