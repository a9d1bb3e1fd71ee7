"""Turns a frame into one channel: a gray source's own values, or the luma of a colour one."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from sureframe.media.picture import deep
from sureframe.media.picture.colour import FULL_RANGE, WEIGHTS
from sureframe.media.picture.geometry import Placement
from sureframe.media.picture.scaling import packed_rgb, padded_planes, reformat, rows_of, scaled_planes

_BT709 = 1


class _Levels(NamedTuple):
    samples: NDArray[Any]
    """H x W, in uint8 or uint16."""
    black: int
    white: int


def is_gray(frame: av.VideoFrame) -> bool:
    """Whether it stores one value for each pixel, with or without alpha."""
    layout = frame.format
    return len(layout.components) < 3 and not layout.has_palette


def to_gray(frame: av.VideoFrame, placement: Placement, antialias: bool, dtype: np.dtype[Any]) -> Any:
    """The scaled plane in a list, before it is turned and cropped."""
    samples, black, white = _levels_of(frame, placement.tonemap)
    if placement.squared:
        samples = _scaled(samples, placement.squared, placement, antialias)
    if placement.region:
        samples = samples[placement.region]
    samples = _scaled(samples, placement.scaled, placement, antialias)
    top = int(np.iinfo(dtype).max)
    if placement.keeps_values and is_gray(frame):
        return [np.minimum(samples, white)]  # A bicubic filter overshoots.
    if (black, white) == (0, top):
        return [samples]
    return [_stretched(black, white, dtype).take(samples, mode="clip")]


def _scaled(
    samples: NDArray[Any], size: tuple[int, int], placement: Placement, antialias: bool
) -> NDArray[Any]:
    if samples.shape == size:
        return samples
    planes = padded_planes(1, *samples.shape, samples.dtype)  # type: ignore[call-arg]
    planes[0] = samples
    return np.asarray(
        scaled_planes(planes, size, antialias=antialias, interpolation=placement.interpolation)[0]
    )


def _levels_of(frame: av.VideoFrame, is_tone_mapped: bool) -> _Levels:
    layout = frame.format
    if layout.is_rgb or layout.has_palette or layout.is_bayer:
        # Tone mapping leaves either RGB or BT.709's YCbCr, and both must give the same luma.
        return _luma_of_rgb(frame, "bt709" if is_tone_mapped and frame.color_primaries == _BT709 else None)
    is_full_range = is_gray(frame) or frame.color_range == FULL_RANGE or "yuvj" in layout.name
    if not _has_plain_luma(layout.name) or frame.planes[0].line_size < 0:
        frame = _with_plain_luma(frame)
    depth = frame.format.components[0].bits
    samples: NDArray[Any] = rows_of(frame.planes[0], frame.width * -(-depth // 8))
    if depth > 8:
        samples = samples.view(">u2" if frame.format.is_big_endian else "<u2").astype(np.uint16, copy=False)
    if is_full_range:
        return _Levels(samples, 0, 2**depth - 1)
    return _Levels(samples, 16 << depth - 8, 235 << depth - 8)


@functools.cache
def _has_plain_luma(name: str) -> bool:
    """Whether the first plane holds nothing but luma, as whole numbers in the low bits of a byte or two."""
    if name.startswith("gray"):
        return av.VideoFormat(name).components[0].bits <= 16 and "f" not in name
    return name.startswith(("yuv", "nv1")) and "msb" not in name


def _with_plain_luma(frame: av.VideoFrame) -> av.VideoFrame:
    """swscale keeps the range, since the new format is of the same kind."""
    is_deep = frame.format.components[0].bits > 8
    if is_gray(frame):
        layout = "gray16le" if is_deep else "gray"
    else:
        layout = "yuv444p16le" if is_deep else "yuv444p"
    return reformat("luma", frame, layout, (frame.height, frame.width))


def _luma_of_rgb(frame: av.VideoFrame, matrix: str | None) -> _Levels:
    red, blue = WEIGHTS[matrix]
    weights = np.array([red, 1 - red - blue, blue], np.float32)
    if frame.format.components[0].bits <= 8:
        return _Levels((packed_rgb(frame) @ weights + np.float32(0.5)).astype(np.uint8), 0, 255)
    signal = deep.signal_of(frame, (frame.height, frame.width), "bilinear")
    return _Levels(deep.rounded(np.tensordot(weights, signal, 1).clip(0, 1), np.dtype(np.uint16)), 0, 65535)


@functools.lru_cache(maxsize=8)
def _stretched(black: int, white: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The output's value for each level up to white."""
    shares = np.maximum(0, np.arange(white + 1) - black) / (white - black)
    return np.round(shares * np.iinfo(dtype).max).astype(dtype)
