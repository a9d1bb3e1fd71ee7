"""Converts a frame without rounding it to 8 bits on the way, for 16-bit output.

swscale only scales here. Its 16-bit RGB falls short of full scale, so the matrix is applied in NumPy.
"""

from __future__ import annotations

from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from sureframe.media.picture.colour import FULL_RANGE, HLG, MATRICES, PQ, WEIGHTS, rgb_matrix
from sureframe.media.picture.geometry import Interpolation, Placement, Size
from sureframe.media.picture.scaling import padded_planes, reformat, samples_of, scaled_planes

_DEPTHS = (8, 9, 10, 12, 14, 16)
_TOP = 65535


def to_rgb(frame: av.VideoFrame, placement: Placement, antialias: bool, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The scaled red, green and blue planes, before they are turned and cropped."""
    stored = (frame.height, frame.width)
    interpolation = placement.interpolation
    # swscale scales an interlaced frame field by field, which the 8-bit path doesn't.
    if placement.region is None and antialias and not frame.interlaced_frame:
        signal = signal_of(frame, placement.scaled, interpolation)
    else:
        whole = signal_of(frame, placement.squared or stored, interpolation)[:, *(placement.region or ())]
        part = padded_planes(*whole.shape, np.uint16)  # type: ignore[call-arg]
        part[:] = rounded(whole, np.dtype(np.uint16))
        signal = np.asarray(
            scaled_planes(part, placement.scaled, antialias=antialias, interpolation=interpolation),
            np.float32,
        )
        signal /= _TOP
    return rounded(signal, dtype)


def rounded(signal: NDArray[np.float32], dtype: np.dtype[Any]) -> NDArray[Any]:
    values = signal * np.float32(np.iinfo(dtype).max)
    values += np.float32(0.5)
    return values.astype(dtype)


def signal_of(frame: av.VideoFrame, size: Size, interpolation: Interpolation) -> NDArray[np.float32]:
    """3 x H x W of nonlinear RGB, from 0 to 1."""
    layout = frame.format
    depth = next((one for one in _DEPTHS if one >= max(part.bits for part in layout.components)), 16)
    suffix = ""
    if depth != 8:
        suffix = f"{depth}le"
    if layout.is_rgb or layout.has_palette or layout.is_bayer:
        name = f"gbrp{suffix}"
        matrix = np.eye(3, 4)[[2, 0, 1]] / (2**depth - 1)
    elif len(layout.components) < 3:
        name = f"gray{suffix}"
        matrix = np.array([[1, 0]] * 3) / (2**depth - 1)
    else:
        is_jpeg = "yuvj" in layout.name
        tag = MATRICES.get(frame.colorspace)
        if tag not in WEIGHTS:
            tag = None
            if frame.color_trc in (PQ, HLG):
                tag = "bt2020"
        if is_jpeg:
            name = "yuvj444p"
        else:
            name = f"yuv444p{suffix}"
        matrix = rgb_matrix(tag, is_jpeg or frame.color_range == FULL_RANGE, depth)[:3] / 255
        if depth != 8:
            matrix[:, :3] *= 1 << 16 - depth
    planes = reformat("deep", frame, name, size, interpolation=interpolation).planes
    samples = np.array([samples_of(plane, depth) for plane in planes], np.float32).reshape(len(planes), -1)
    signal: NDArray[np.float32] = matrix[:, :-1].astype(np.float32) @ samples
    signal += matrix[:, -1:].astype(np.float32)
    return signal.clip(0, 1, signal).reshape(3, *size)
