"""Maps a frame of PQ or HLG (ITU-R BT.2100) to BT.709 SDR.

The curve is Reinhard's. It gives half of SDR's light to BT.2408's reference white of 203 nits, and all of it only to
the brightest that the format can hold, so highlights keep their order. It is read at a pixel's brightest channel, and
all three channels are scaled alike, so hues hold. The result is encoded for a display of gamma 2.4.

For every pixel, that would cost more than decoding does. So it is worked out once for each chroma sample. The luma of
the other pixels goes through the curve for greys, and is shifted by as much as that sample's colour shifted its own.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from sureframe.picture.colour import FULL_RANGE, HLG, LIMITED_RANGE, MATRICES, PQ, WEIGHTS, rgb_matrix
from sureframe.picture.geometry import Size
from sureframe.picture.scaling import reformat, samples_of

Floats = NDArray[np.float32]

_WHITE = 203
_PQ_PEAK = 10_000
_HLG_PEAK = 1000
_HLG_TOP = 1400
"""The nits that reach full scale. HLG's brightest colours are above its peak once their primaries are BT.709's."""
_GAMMA = 2.4
_HLG_GAMMA = 1.2
_DARKEST = np.float32(1e-12)
"""Stands for no light, which has no logarithm."""
_SIGNAL_STEPS = 8191
_MARGIN = 2 * _SIGNAL_STEPS
"""Room at each end of the table of light, since YCbCr can state values of RGB below 0 and above 1."""
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
# From linear RGB with FFmpeg's primaries of that number to BT.709's. Any others are taken as BT.2020 (BT.2407).
_FROM_BT2020 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_FROM_PRIMARIES = {
    1: np.eye(3, dtype=np.float32),
    12: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]], np.float32),
}
_BT709 = 1
_DEEP = "14le"
"""The most bits with which a shifted sample still fits in int16."""
_STRIP = 32768
"""So many chroma samples are mapped at a time, which keeps the arrays in the CPU's cache."""
_PLANAR = re.compile(r"yuv(?P<chroma>420|422|444)p(?:(?:9|10|12|14)le)?")


@dataclass(frozen=True)
class _Encoding:
    """How a frame's samples stand for light."""

    transfer: int
    primaries: int
    matrix: str
    full_range: bool
    depth: int


def is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in (PQ, HLG)


def to_sdr(
    frame: av.VideoFrame, size: Size | None = None, *, bicubic: bool = False, deep: bool = False
) -> av.VideoFrame:
    """A new frame of narrow-range BT.709 YCbCr, of 8 bits or, if ``deep``, of 14.

    With ``size``, the frame is scaled first, to 4:4:4. Otherwise planar YCbCr keeps its subsampling.
    """
    source = frame
    layout = _PLANAR.fullmatch(frame.format.name)
    if size is not None or layout is None or frame.planes[0].line_size < 0:
        source = _as_444(frame, size or (frame.height, frame.width), bicubic)
        layout = _PLANAR.fullmatch(source.format.name)
    assert layout is not None
    matrix = MATRICES.get(source.colorspace)
    if matrix is None or matrix not in WEIGHTS:
        matrix = "bt2020"
    encoding = _Encoding(
        transfer=frame.color_trc,
        primaries=frame.color_primaries,
        matrix=matrix,
        full_range=source.color_range == FULL_RANGE,
        depth=source.format.components[0].bits,
    )
    suffix = _DEEP if deep else ""
    sdr = av.VideoFrame(source.width, source.height, f"yuv{layout['chroma']}p{suffix}")
    sdr.colorspace = _BT709
    sdr.color_primaries = _BT709
    sdr.color_trc = _BT709
    sdr.color_range = LIMITED_RANGE
    _map_planes(source, sdr, encoding)
    return sdr


def _as_444(frame: av.VideoFrame, size: Size, bicubic: bool) -> av.VideoFrame:
    matrix = None
    if frame.format.is_rgb or frame.format.has_palette:
        matrix = _BT709
    return reformat("hdr", frame, "yuv444p12le", size, bicubic=bicubic, matrix=matrix)


def _map_planes(source: av.VideoFrame, sdr: av.VideoFrame, encoding: _Encoding) -> None:
    depth = sdr.format.components[0].bits
    luma, blue, red = (samples_of(plane, encoding.depth) for plane in source.planes)
    sdr_luma, sdr_blue, sdr_red = (samples_of(plane, depth) for plane in sdr.planes)
    # Each chroma sample covers this many rows and columns of luma, and lies on the first of them.
    down = -(-luma.shape[0] // blue.shape[0])
    across = -(-luma.shape[1] // blue.shape[1])
    step = max(1, _STRIP // blue.shape[1])
    for top in range(0, len(blue), step):
        rows = slice(top, top + step)
        luma_rows = slice(top * down, (top + step) * down)
        strip = luma[luma_rows]
        mapped = _map_samples(strip[::down, ::across], blue[rows], red[rows], encoding, depth)
        sdr_blue[rows] = mapped[1]
        sdr_red[rows] = mapped[2]
        if down == across == 1:
            sdr_luma[rows] = mapped[0]
        else:
            sdr_luma[luma_rows] = _luma_around(mapped[0], strip, down, across, encoding, depth)


def _luma_around(
    known: NDArray[np.int16], luma: NDArray[Any], down: int, across: int, encoding: _Encoding, depth: int
) -> NDArray[np.int16]:
    """The mapped luma of every pixel, from that which is ``known`` at each chroma sample."""
    mapped = _grey_curve(encoding, depth).take(luma, mode="wrap")
    shift = known - mapped[::down, ::across]
    if across == 2:
        # Two equal halves of a 32-bit word are several times as quick as np.repeat.
        shift = (shift.view(np.uint16) * np.uint32(0x10001)).view(np.int16)
    for first in range(down):
        lines = mapped[first::down]
        lines += shift[: lines.shape[0], : lines.shape[1]]
    return mapped.clip(np.int16(0), np.int16(2**depth - 1), mapped)


def _map_samples(
    luma: NDArray[Any], blue: NDArray[Any], red: NDArray[Any], encoding: _Encoding, depth: int
) -> NDArray[np.int16]:
    """Three planes of one shape, from HDR to SDR of that depth."""
    samples = np.empty((4, *luma.shape), np.float32)
    samples[0] = luma
    samples[1] = blue
    samples[2] = red
    samples[3] = 1  # So that a matrix adds its offsets too.
    samples = samples.reshape(4, -1)
    places = (_to_places(encoding) @ samples).astype(np.int32)
    light = _light_table(encoding.transfer).take(
        places, mode="wrap"
    )  # No place wraps, but this mode is quickest.
    rgb = np.matmul(_FROM_PRIMARIES.get(encoding.primaries, _FROM_BT2020), light, samples[:3])
    rgb *= _factors(rgb.max(0), light, encoding.transfer)
    rgb.clip(_DARKEST, np.float32(1), rgb)  # A colour outside BT.709 has a channel below zero.
    _raise(rgb, 1 / _GAMMA)
    mapped: NDArray[np.int16] = (_to_ycbcr(depth) @ samples).astype(np.int16)
    return mapped.reshape(3, *luma.shape)


def _factors(brightest: Floats, light: Floats, transfer: int) -> Floats:
    """What takes each pixel's light to SDR's, given its brightest channel."""
    nits: Any = np.float32(_PQ_PEAK)
    top = _PQ_PEAK
    if transfer == HLG:
        # This is light in the scene, which a display multiplies by a power of its luminance.
        nits = _LUMINANCE @ light
        _raise(nits, _HLG_GAMMA - 1)
        nits *= np.float32(_HLG_PEAK)
        top = _HLG_TOP
    # The curve is x / (slope * x + offset), which these take through half at white, and one at the top.
    offset = _WHITE * top / (top - _WHITE)
    slope = 1 - offset / top
    brightest *= np.float32(slope)
    brightest += np.float32(offset) / nits
    return np.divide(np.float32(1), brightest, brightest)


def _raise(values: Floats, power: float) -> None:
    """In place. NumPy has vector code for log and exp on more CPUs than for power."""
    np.log(values, values)
    values *= np.float32(power)
    np.exp(values, values)


@functools.lru_cache(maxsize=16)
def _to_places(encoding: _Encoding) -> Floats:
    """From YCbCr to each channel's place in the table of light."""
    matrix = rgb_matrix(encoding.matrix, encoding.full_range, encoding.depth)[:3] * _SIGNAL_STEPS / 255
    if encoding.depth > 8:
        matrix[:, :3] *= (
            1 << 16 - encoding.depth
        )  # rgb_matrix takes such samples to fill the high bits of 16.
    matrix[:, 3] += _MARGIN + 0.5  # With the half, dropping the fraction rounds.
    return matrix.astype(np.float32)


@functools.cache
def _to_ycbcr(depth: int) -> Floats:
    """From RGB between 0 and 1 to narrow-range BT.709."""
    matrix = np.linalg.inv(rgb_matrix("bt709", False, 8))[:3] * 2 ** (depth - 8)
    matrix[:, :3] *= 255
    matrix[:, 3] += 0.5
    return matrix.astype(np.float32)


@functools.lru_cache(maxsize=16)
def _grey_curve(encoding: _Encoding, depth: int) -> NDArray[np.int16]:
    """The mapped luma of each grey."""
    luma = np.arange(2**encoding.depth)
    neutral = np.full_like(luma, 2 ** (encoding.depth - 1))
    curve: NDArray[np.int16] = _map_samples(luma, neutral, neutral, encoding, depth)[0]
    return curve


@functools.cache
def _light_table(transfer: int) -> Floats:
    """PQ's EOTF, or the inverse of HLG's OETF, as a share of the peak."""
    signal = np.linspace(0, 1, _SIGNAL_STEPS + 1)
    if transfer == PQ:
        power = signal ** (32 / 2523)
        light = (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
    else:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    table: Floats = np.pad(np.maximum(light, _DARKEST).astype(np.float32), _MARGIN, "edge")
    return table
