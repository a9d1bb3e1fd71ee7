"""Colour matrices and ranges: FFmpeg's numbers for them, and the maps from YCbCr to RGB."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

MATRICES = {0: "rgb", 1: "bt709", 4: "fcc", 5: "bt601", 6: "bt601", 7: "smpte240m", 9: "bt2020", 10: "bt2020"}

FULL_RANGE = 2

# Kr and Kb, the weights of red and blue in luma (ITU-T H.273, table 4). An untagged video is taken as BT.601.
WEIGHTS = {
    None: (0.299, 0.114),
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "fcc": (0.30, 0.11),
    "smpte240m": (0.212, 0.087),
}

Affine = tuple[tuple[float, ...], ...]
"""For each of red, green and blue from 0 to 255: a factor for each of three channels, then an offset."""


@functools.cache
def from_ycbcr(matrix: str | None, full_range: bool, bit_depth: int) -> Affine:
    """Samples of more than 8 bits fill the high bits of 16, as in P010."""
    return _rows(_to_rgb(matrix, full_range, bit_depth))


@functools.cache
def from_jpeg_rgb(matrix: str | None, full_range: bool) -> Affine:
    """Corrects 8-bit YCbCr that was converted to RGB as full-range BT.601, whatever it really was."""
    return _rows(_to_rgb(matrix, full_range, 8) @ np.linalg.inv(_to_rgb("bt601", True, 8)))


def _to_rgb(matrix: str | None, full_range: bool, bit_depth: int) -> NDArray[np.float64]:
    kr, kb = WEIGHTS[matrix]
    kg = 1 - kr - kb
    level = 1 if bit_depth == 8 else 256
    top = (2**bit_depth - 1) / 2 ** (bit_depth - 8)
    black, luma, chroma = (0, 255 / top, 255 / top) if full_range else (16, 255 / 219, 255 / 224)
    centred = [
        [luma / level, 0, 0, -black * luma],
        [0, chroma / level, 0, -128 * chroma],
        [0, 0, chroma / level, -128 * chroma],
        [0, 0, 0, 1],
    ]
    mixed = [
        [1, 0, 2 * (1 - kr), 0],
        [1, -2 * kb * (1 - kb) / kg, -2 * kr * (1 - kr) / kg, 0],
        [1, 2 * (1 - kb), 0, 0],
        [0, 0, 0, 1],
    ]
    return np.array(mixed, np.float64) @ np.array(centred, np.float64)


def _rows(matrix: NDArray[np.float64]) -> Affine:
    return tuple(map(tuple, matrix[:3].tolist()))
