"""Turns a frame of PQ or HLG into one of BT.709 SDR, through the curve in ``tones``.

For every pixel of a large frame, that curve would cost more than decoding does. So for 8-bit output of subsampled
video, it is worked out once for each chroma sample. The luma of the other pixels goes through the curve for greys, and
is shifted by as much as that sample's colour shifted its own.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from sureframe.media.picture.colour import FULL_RANGE, HLG, LIMITED_RANGE, MATRICES, PQ, WEIGHTS, rgb_matrix
from sureframe.media.picture.geometry import Interpolation, Size
from sureframe.media.picture.scaling import reformat, samples_of
from sureframe.media.picture.tones import Encoding, sdr_signal

_RGB = 0
_BT709 = 1
_STRIP = 43_000
"""So many samples are mapped at a time. The arrays stay in the CPU's cache, and OpenBLAS starts no threads."""
_SUBSAMPLED = re.compile(r"(yuv42[02]p)(?:(?:9|10|12|14|16)le)?")


def is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in (PQ, HLG)


def to_sdr(
    frame: av.VideoFrame, size: Size | None, *, interpolation: Interpolation, deep: bool
) -> av.VideoFrame:
    """A new frame, of 8 bits or, if ``deep``, of 16. With ``size``, the frame is scaled first."""
    subsampled = _SUBSAMPLED.fullmatch(frame.format.name)
    if subsampled and size is None and not deep and frame.planes[0].line_size > 0:
        sdr = _by_chroma_sample(frame, subsampled[1])
    else:
        sdr = _by_pixel(frame, size or (frame.height, frame.width), interpolation, deep)
    sdr.color_primaries = _BT709
    sdr.color_trc = _BT709
    return sdr


def _by_pixel(frame: av.VideoFrame, size: Size, interpolation: Interpolation, deep: bool) -> av.VideoFrame:
    """The result is planar RGB."""
    matrix = None
    if frame.format.is_rgb or frame.format.has_palette:
        matrix = _BT709
    layout = "yuv444p12le"
    if frame.format.components[0].bits <= 10:
        layout = "yuv444p10le"
    source = reformat("hdr", frame, layout, size, interpolation=interpolation, matrix=matrix)
    encoding = _encoding_of(source, frame)
    luma, blue, red = (samples_of(plane, encoding.depth) for plane in source.planes)
    if len(frame.format.components) < 3 and not frame.format.has_palette:
        # The chroma that swscale makes up for a grey picture is slightly green.
        blue = red = np.full_like(luma, 2 ** (encoding.depth - 1))
    depth = 16 if deep else 8
    sdr_layout = "gbrp16le" if deep else "gbrp"
    sdr = av.VideoFrame(source.width, source.height, sdr_layout)
    sdr.colorspace = _RGB
    sdr_green, sdr_blue, sdr_red = (samples_of(plane, depth) for plane in sdr.planes)
    for rows in _strips(*luma.shape):
        levels = sdr_signal(luma[rows], blue[rows], red[rows], encoding)[:3]
        levels *= np.float32(2**depth - 1)
        levels += np.float32(0.5)
        for target, values in zip((sdr_red, sdr_green, sdr_blue), levels, strict=True):
            target[rows] = values.reshape(-1, source.width)
    return sdr


def _by_chroma_sample(frame: av.VideoFrame, layout: str) -> av.VideoFrame:
    """The result is narrow-range YCbCr in that layout."""
    encoding = _encoding_of(frame, frame)
    luma, blue, red = (samples_of(plane, encoding.depth) for plane in frame.planes)
    sdr = av.VideoFrame(frame.width, frame.height, layout)
    sdr.colorspace = _BT709
    sdr.color_range = LIMITED_RANGE
    sdr_luma, sdr_blue, sdr_red = (samples_of(plane, 8) for plane in sdr.planes)
    # A chroma sample covers two columns and this many rows of luma, and lies on the first of each.
    down = 2 if layout == "yuv420p" else 1
    for rows in _strips(*blue.shape):
        luma_rows = slice(rows.start * down, rows.stop * down)
        strip = luma[luma_rows]
        mapped = _ycbcr(strip[::down, ::2], blue[rows], red[rows], encoding)
        sdr_luma[luma_rows] = _luma_around(mapped[0], strip, down, encoding)
        sdr_blue[rows] = mapped[1]
        sdr_red[rows] = mapped[2]
    return sdr


def _luma_around(
    known: NDArray[np.int16], luma: NDArray[Any], down: int, encoding: Encoding
) -> NDArray[np.int16]:
    """The mapped luma of every pixel, from that which is ``known`` at each chroma sample."""
    mapped = _grey_curve(encoding).take(luma, mode="wrap")
    shift = known - mapped[::down, ::2]
    # Two equal halves of a 32-bit word are several times as quick as np.repeat.
    shift = (shift.view(np.uint16) * np.uint32(0x10001)).view(np.int16)
    for first in range(down):
        lines = mapped[first::down]
        lines += shift[: lines.shape[0], : lines.shape[1]]
    return mapped.clip(np.int16(0), np.int16(255), mapped)


def _ycbcr(
    luma: NDArray[Any], blue: NDArray[Any], red: NDArray[Any], encoding: Encoding
) -> NDArray[np.int16]:
    """Three planes of one shape, from HDR to 8-bit SDR."""
    mapped = _to_ycbcr() @ sdr_signal(luma, blue, red, encoding)
    return mapped.astype(np.int16).reshape(3, *luma.shape)


def _encoding_of(samples: av.VideoFrame, original: av.VideoFrame) -> Encoding:
    matrix = MATRICES.get(samples.colorspace)
    if matrix is None or matrix not in WEIGHTS:
        matrix = "bt2020"
    return Encoding(
        transfer=original.color_trc,
        primaries=original.color_primaries,
        matrix=matrix,
        full_range=samples.color_range == FULL_RANGE,
        depth=samples.format.components[0].bits,
    )


def _strips(height: int, width: int) -> Iterator[slice]:
    step = max(1, _STRIP // width)
    return (slice(top, top + step) for top in range(0, height, step))


@functools.cache
def _to_ycbcr() -> NDArray[np.float32]:
    """From RGB between 0 and 1 to narrow-range BT.709."""
    matrix = np.linalg.inv(rgb_matrix("bt709", False, 8))[:3]
    matrix[:, :3] *= 255
    matrix[:, 3] += 0.5  # So that dropping the fraction rounds.
    return matrix.astype(np.float32)


@functools.lru_cache(maxsize=16)
def _grey_curve(encoding: Encoding) -> NDArray[np.int16]:
    """The mapped luma of each grey."""
    luma = np.arange(2**encoding.depth)
    neutral = np.full_like(luma, 2 ** (encoding.depth - 1))
    curve: NDArray[np.int16] = _ycbcr(luma, neutral, neutral, encoding)[0]
    return curve
