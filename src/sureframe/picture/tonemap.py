"""Maps PQ and HLG (ITU-R BT.2100) to BT.709 SDR.

Light is measured against BT.2408's reference white of 203 nits, and encoded for a display of gamma 2.4. Up to a knee
just below white nothing else changes. Above it, all highlights are compressed into the levels that remain.
"""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

from sureframe.picture.colour import PQ

Floats = NDArray[np.float32]

_WHITE, _PQ_PEAK, _HLG_PEAK = 203, 10_000, 1000
_GAMMA, _HLG_GAMMA, _KNEE = 2.4, 1.2, 0.92
_SIGNAL_STEPS, _LIGHT_STEPS = 4095, 32767
_BRIGHTEST = 2 * _PQ_PEAK / _WHITE
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
# From linear RGB with FFmpeg's primaries of that number to BT.709's. Any others are taken as BT.2020 (BT.2407).
_FROM_BT2020 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_FROM_PRIMARIES = {
    1: np.eye(3, dtype=np.float32),
    12: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]], np.float32),
}


def to_sdr(signal: Floats, transfer: int, primaries: int) -> Floats:
    """Both are 3 x H x W, from 0 to 1."""
    light = _light_table(transfer).take(_nearest(signal.reshape(3, -1), _SIGNAL_STEPS))
    if (
        transfer != PQ
    ):  # HLG's signal is light in the scene, which a display raises to a power of its luminance.
        light *= np.float32(_HLG_PEAK / _WHITE) * (_LUMINANCE @ light) ** np.float32(_HLG_GAMMA - 1)
    light = (_FROM_PRIMARIES.get(primaries, _FROM_BT2020) / np.float32(_BRIGHTEST)) @ light
    # The table is indexed by the square root of light, which spaces its entries much as the eye does.
    sdr: Floats = _sdr_table().take(_nearest(np.sqrt(light.clip(0, 1, light), light), _LIGHT_STEPS))
    return sdr.reshape(signal.shape)


def _nearest(values: Floats, steps: int) -> NDArray[np.intp]:
    places = values * np.float32(steps)
    places += np.float32(0.5)
    return places.astype(np.intp)


@functools.cache
def _light_table(transfer: int) -> Floats:
    """PQ's EOTF in units of reference white, or the inverse of HLG's OETF."""
    signal = np.linspace(0, 1, _SIGNAL_STEPS + 1)
    if transfer == PQ:
        power = signal ** (32 / 2523)
        light = (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
        return np.asarray(light * _PQ_PEAK / _WHITE, np.float32)
    upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, upper).astype(np.float32)


@functools.cache
def _sdr_table() -> Floats:
    level = (np.linspace(0, 1, _LIGHT_STEPS + 1) ** 2 * _BRIGHTEST) ** (1 / _GAMMA)
    over = np.maximum(0, level - _KNEE) / (1 - _KNEE)
    return np.asarray(np.minimum(level, _KNEE) + (1 - _KNEE) * over / (1 + over), np.float32)
