"""Reduces a video's frames to thumbnails of a few bytes, which a copy of it shares.

A *thumbnail* is a grid of luma over the picture inside any bars, and two coarser grids of chroma, in one row of
numbers. A *signature* has a thumbnail of each frame that a scan samples. A *track* has more and finer ones, each the
average of a stretch of time, so that it can be shifted by any amount. Both are stored as versioned text.
"""

from __future__ import annotations

import base64
import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sureframe.media.picture.convert import Pixels
from sureframe.sampling.timeline import Bools, Ints

Floats = NDArray[np.float32]

VERSION = "1:"
"""Change it with anything that changes the numbers. A scan then makes them again."""
NOTHING = VERSION
"""The signature or track of a video that has too few good frames."""


class Grid(NamedTuple):
    """The shape of a signature or a track."""

    times: int
    side: int

    @property
    def luma_cells(self) -> int:
        return self.side**2

    @property
    def cells(self) -> int:
        return self.luma_cells + 2 * (self.side // _CHROMA_STEP) ** 2


SIGNATURE = Grid(8, 8)
TRACK = Grid(48, 12)

_CHROMA_STEP = 4
_NO_CHROMA = 128
_TO_YUV = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
_FLAT = 3
"""The standard deviation, in levels, that a bar may have."""
_LEAST_EDGE = 0.4
"""The share of a bar's edge along which the picture must differ from it."""
_FEWEST_LINES = 8
_MARGIN = 0.04
"""The share of the picture that is left out at each edge, where a bar bleeds into it."""


def is_current(text: str | None) -> bool:
    return text is not None and text.startswith(VERSION)


def signature_of(frames: Pixels) -> str:
    """``frames`` are the sampled ones, T x 3 x H x W. A last byte says how much of them is inside the bars."""
    if len(frames) != SIGNATURE.times:
        return NOTHING
    thumbnails, share = _thumbnails(frames, SIGNATURE.side)
    return _as_text(np.append(thumbnails, 255 * share))


def frames_for_track(duration: float) -> int:
    """Four a second, within bounds. A thumbnail that averages too few can't stand for its stretch of time."""
    return min(max(round(4 * duration), 3 * TRACK.times), 24 * TRACK.times)


def track_of(frames: Pixels, is_intact: Bools) -> str:
    """``frames`` are evenly spread in time. A thumbnail that a damaged frame has a part in is stored as zeros."""
    if np.count_nonzero(is_intact) < SIGNATURE.times:
        return NOTHING
    thumbnails = np.zeros((len(frames), TRACK.cells), np.float32)
    thumbnails[is_intact], _ = _thumbnails(frames[is_intact], TRACK.side)
    weights = _weights(len(frames), TRACK.times, 0, len(frames))
    track = weights @ thumbnails
    track[weights @ ~is_intact > 0] = 0
    return _as_text(track)


def stored_bytes(text: str | None) -> bytes:
    """Empty for what is absent or of another version."""
    if text is None or not is_current(text):
        return b""
    return base64.b64decode(text.removeprefix(VERSION))


def share_inside_bars(signature: str | None) -> float:
    stored = stored_bytes(signature)
    if not stored:
        return 1.0
    return stored[-1] / 255


def centred(stored: Pixels, grid: Grid) -> Floats:
    """Stored thumbnails, each less its own mean luma, and with no chroma as 0."""
    values = stored.astype(np.float32)
    luma = values[..., : grid.luma_cells]
    luma -= luma.mean(-1, keepdims=True)
    values[..., grid.luma_cells :] -= _NO_CHROMA
    return values


@functools.cache
def mirror_order(grid: Grid) -> Ints:
    """The order of cells that turns a thumbnail from left to right."""
    cells = np.arange(grid.cells)
    luma = cells[: grid.luma_cells].reshape(-1, grid.side)
    chroma = cells[grid.luma_cells :].reshape(-1, grid.side // _CHROMA_STEP)
    return np.append(luma[:, ::-1], chroma[:, ::-1])


def interpolated(rows: Floats, places: NDArray[np.float64]) -> Floats:
    """The rows at places that need not be whole numbers."""
    places = places.clip(0, len(rows) - 1)
    before = np.minimum(places.astype(np.int64), len(rows) - 2)
    weight = (places - before).astype(np.float32)[..., None]
    mixed: Floats = rows[before] * (1 - weight) + rows[before + 1] * weight
    return mixed


def _as_text(values: Floats) -> str:
    return VERSION + base64.b64encode(values.round().clip(0, 255).astype(np.uint8).tobytes()).decode()


def _thumbnails(frames: Pixels, side: int) -> tuple[Floats, float]:
    """Each frame's thumbnail, and the share of the frames that is inside the bars."""
    count, _, height, width = frames.shape
    top, left = _bars(frames[:, 1])
    down = _cell_weights(height, side, top)
    across = _cell_weights(width, side, left)
    rgb = down @ frames.astype(np.float32) @ across.T
    yuv = _TO_YUV @ rgb.reshape(count, 3, -1)
    coarse = side // _CHROMA_STEP
    chroma = yuv[:, 1:].reshape(count, 2, coarse, _CHROMA_STEP, coarse, _CHROMA_STEP).mean((3, 5))
    thumbnails = np.concatenate([yuv[:, 0], chroma.reshape(count, -1) + _NO_CHROMA], 1)
    return thumbnails, (1 - 2 * top / height) * (1 - 2 * left / width)


@functools.lru_cache(16)
def _cell_weights(lines: int, side: int, bar: float) -> Floats:
    margin = bar + _MARGIN * (lines - 2 * bar)
    return _weights(lines, side, margin, lines - margin)


def _weights(lines: int, cells: int, start: float, end: float) -> Floats:
    """How much each line counts in each cell. Cells overlap, so that a small shift makes a small change."""
    step = (end - start) / (cells + 1)
    centres = start + step * np.arange(1, cells + 1)
    weights = np.maximum(0, 1 - np.abs(np.arange(lines) + 0.5 - centres[:, None]) / max(step, 1))
    shares: Floats = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    return shares


def _bars(frames: Pixels) -> tuple[float, float]:
    """The depth in lines of the bars above and below, and of those at the sides. ``frames`` are T x H x W."""
    top = _bar_depth(frames)
    left = _bar_depth(_inside(frames, top).swapaxes(1, 2))
    if left:  # Bars at the sides may hide the edges of those above and below.
        top = _bar_depth(_inside(frames.swapaxes(1, 2), left).swapaxes(1, 2))
    return top, left


def _inside(frames: Pixels, depth: float) -> Pixels:
    if not depth:
        return frames
    return frames[:, int(depth) + 2 : -int(depth) - 2]


def _bar_depth(frames: Pixels) -> float:
    """Bars come in pairs, have one level in every frame, and end in a straight edge."""
    most = (frames.shape[1] - _FEWEST_LINES) // 2
    if most < 1:
        return 0.0
    outermost = frames[:, [0, -1]]
    if int(outermost[0].max()) - int(outermost[0].min()) > 8 * _FLAT or outermost.std() > _FLAT:
        return 0.0
    # Each line is laid end to end with its opposite.
    lines = np.concatenate([frames[:, : most + 2], frames[:, ::-1][:, : most + 2]], 2)
    distances = np.abs(lines.astype(np.float32) - np.float32(outermost.mean()))
    is_flat = np.square(distances[:, :most]).mean((0, 2)) <= _FLAT**2
    first = int(is_flat.argmin())
    # The plain background of a drawing ends in its outline, which moves.
    if first == 0 or (distances[:, first + 2].max(0) > 2 * _FLAT).mean() < _LEAST_EDGE:
        return 0.0
    # Scaling has mixed the bar into two lines. How far they are from it, beside the third, says where its edge was.
    means = distances[:, first : first + 3].mean((0, 2))
    return first + 2 - float(np.minimum(1, means[:2] / means[2]).sum())
