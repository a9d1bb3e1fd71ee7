"""The tone curve: from samples of PQ or HLG (ITU-R BT.2100) to the nonlinear RGB of BT.709 SDR.

The curve is Reinhard's. It gives BT.2408's reference white three quarters of full scale, and reaches full scale only
at the brightest that the format can hold, so highlights keep their order. It is read at a pixel's brightest channel,
and all three channels are scaled alike, so hues hold.

PQ states light on a display, and is encoded again for a display of gamma 2.4. HLG states light in the scene, and is
encoded again as a camera would, by a square root.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sureframe.media.picture.colour import HLG, PQ, rgb_matrix

Floats = NDArray[np.float32]


class _Transfer(NamedTuple):
    white: float
    """Reference white, as a share of the format's peak."""
    top: float
    """The light that reaches full scale, in the same unit."""
    gamma: float


_TRANSFERS = {
    PQ: _Transfer(white=203 / 10_000, top=1.0, gamma=2.4),
    # HLG's brightest colours are above its peak once their primaries are BT.709's.
    HLG: _Transfer(white=0.265, top=1.25, gamma=2.0),
}
_WHITE_LEVEL = 0.75
_DARKEST = np.float32(1e-15)
"""Stands for no light, which has no logarithm."""
_SIGNAL_STEPS = 8191
_MARGIN = 2 * _SIGNAL_STEPS
"""Room at each end of the table of light, since YCbCr can state values of RGB below 0 and above 1."""
# From linear RGB with FFmpeg's primaries of that number to BT.709's. Any others are taken as BT.2020 (BT.2407).
_FROM_BT2020 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_FROM_PRIMARIES = {
    1: np.eye(3, dtype=np.float32),
    12: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]], np.float32),
}


@dataclass(frozen=True)
class Encoding:
    """How a frame's samples stand for light."""

    transfer: int
    primaries: int
    matrix: str
    full_range: bool
    depth: int


def sdr_signal(luma: NDArray[Any], blue: NDArray[Any], red: NDArray[Any], encoding: Encoding) -> Floats:
    """From three planes of N samples each to 4 x N: red, green and blue from 0 to 1, and then ones.

    With the row of ones, a single matrix product also adds offsets.
    """
    samples = np.empty((4, *luma.shape), np.float32)
    samples[0] = luma
    samples[1] = blue
    samples[2] = red
    samples[3] = 1
    samples = samples.reshape(4, -1)
    places = (_to_places(encoding) @ samples).astype(np.int32)
    # No place wraps, but this mode is the quickest.
    light = _light_table(encoding.transfer).take(places, mode="wrap")
    rgb = np.matmul(_FROM_PRIMARIES.get(encoding.primaries, _FROM_BT2020), light, samples[:3])
    transfer = _TRANSFERS[encoding.transfer]
    rgb *= _factors(rgb.max(0), transfer)
    rgb.clip(_DARKEST, np.float32(1), rgb)  # A colour outside BT.709 has a channel below zero.
    _take_root(rgb, transfer.gamma)
    return samples


def _factors(brightest: Floats, transfer: _Transfer) -> Floats:
    """What takes each pixel's light to SDR's, given its brightest channel."""
    # The curve is x / (slope * x + offset), through the points for white and for the top.
    at_white = transfer.white / _WHITE_LEVEL**transfer.gamma
    slope = (transfer.top - at_white) / (transfer.top - transfer.white)
    offset = transfer.top * (1 - slope)
    brightest += np.float32(offset / slope)
    return np.divide(np.float32(1 / slope), brightest, brightest)


def _take_root(values: Floats, degree: float) -> None:
    """In place. NumPy has vector code for these on more CPUs than for power."""
    if degree == 2:
        np.sqrt(values, values)
        return
    np.log(values, values)
    values *= np.float32(1 / degree)
    np.exp(values, values)


@functools.lru_cache(maxsize=16)
def _to_places(encoding: Encoding) -> Floats:
    """From YCbCr to each channel's place in the table of light."""
    matrix = rgb_matrix(encoding.matrix, encoding.full_range, encoding.depth)[:3] * _SIGNAL_STEPS / 255
    if encoding.depth > 8:
        # rgb_matrix takes such samples to fill the high bits of 16.
        matrix[:, :3] *= 1 << 16 - encoding.depth
    matrix[:, 3] += _MARGIN + 0.5  # With the half, dropping the fraction rounds.
    return matrix.astype(np.float32)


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
    table: Floats = np.pad(light.astype(np.float32), _MARGIN, "edge")
    return table
