"""Colour matrices and ranges: FFmpeg's numbers for them, and the maps from YCbCr to RGB."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import av
import numpy as np
from numpy.typing import NDArray

MATRICES = {0: "rgb", 1: "bt709", 4: "fcc", 5: "bt601", 6: "bt601", 7: "smpte240m", 9: "bt2020", 10: "bt2020"}

TRANSFERS = {
    1: "bt709",
    4: "bt470m",
    5: "bt470bg",
    6: "smpte170m",
    7: "smpte240m",
    8: "linear",
    9: "log100",
    10: "log316",
    11: "iec61966-2-4",
    12: "bt1361e",
    13: "iec61966-2-1",
    14: "bt2020-10",
    15: "bt2020-12",
    16: "smpte2084",
    17: "smpte428",
    18: "arib-std-b67",
}
PQ = 16
HLG = 18

LIMITED_RANGE = 1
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


@dataclass(frozen=True)
class Bt601Conversion:
    """How a library has made RGB of 8-bit YCbCr. It took the video for BT.601, whatever it really was."""

    full_range: bool
    offsets: tuple[float, float, float] = (0, 0, 0)
    """The levels that it in effect added to Y, Cb and Cr."""


@dataclass(frozen=True)
class Colours:
    """How to read a picture's three channels. Samples of more than 8 bits fill the high bits of 16, as in P010."""

    matrix: str | None
    full_range: bool
    bit_depth: int = 8
    converted: Bt601Conversion | None = None
    """If set, the channels are no longer YCbCr, and this conversion is undone first."""


@functools.cache
def affine(colours: Colours, *, like_unscaled: bool) -> Affine:
    """With ``like_unscaled``, the map has the mean error of the converter that the CPU uses when it doesn't scale."""
    matrix = rgb_matrix(colours.matrix, colours.full_range, colours.bit_depth)
    if like_unscaled:
        matrix[:3, 3] += _mean_cpu_error(colours)
    if colours.converted is not None:
        applied = rgb_matrix("bt601", colours.converted.full_range, 8)
        applied[:3, 3] += applied[:3, :3] @ colours.converted.offsets
        matrix = matrix @ np.linalg.inv(applied)
    return tuple(map(tuple, matrix[:3].tolist()))


def _mean_cpu_error(colours: Colours) -> NDArray[np.float64]:
    """swscale's fast converter is about a level too dark on x86. It is measured, since it varies with the CPU."""
    depth = colours.bit_depth
    side = 256
    if depth == 8:
        layout = "yuv420p"
    else:
        layout = f"yuv420p{depth}le"
    frame = av.VideoFrame(side, side, layout)
    frame.colorspace = next((number for number, name in MATRICES.items() if name == colours.matrix), 2)
    frame.color_range = FULL_RANGE if colours.full_range else LIMITED_RANGE
    # Flat blocks of mid-tones, which neither clip nor depend on a chroma filter at their centres.
    blocks = np.random.default_rng(0).integers(104 << depth - 8, 152 << depth - 8, (3, side // 8, side // 8))
    dtype = np.uint8 if depth == 8 else np.uint16
    for plane, values in zip(frame.planes, blocks, strict=True):
        rows = np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)
        rows[:, : plane.width] = values.repeat(plane.height // len(values), 0).repeat(
            plane.width // len(values), 1
        )
    found = frame.to_ndarray(format="rgb24", threads=1)[4::8, 4::8].mean((0, 1))
    stored = blocks.mean((1, 2))
    if depth != 8:
        stored *= 1 << 16 - depth
    error: NDArray[np.float64] = (
        found - (rgb_matrix(colours.matrix, colours.full_range, depth) @ [*stored, 1])[:3]
    )
    return error


def rgb_matrix(matrix: str | None, full_range: bool, bit_depth: int) -> NDArray[np.float64]:
    kr, kb = WEIGHTS[matrix]
    kg = 1 - kr - kb
    level = 1 if bit_depth == 8 else 256
    top = (2**bit_depth - 1) / 2 ** (bit_depth - 8)
    if full_range:
        black = 0
        luma = 255 / top
        chroma = 255 / top
    else:
        black = 16
        luma = 255 / 219
        chroma = 255 / 224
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
