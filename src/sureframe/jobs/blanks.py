"""Judges whether a clip is black or frozen, from the frames that a scan has sampled.

The thresholds are in levels from 0 to 255, on frames that are scaled to ``SIZE``. Scaling averages noise away.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from sureframe.bitstream.base import RANDOM_ACCESS
from sureframe.index.frame_index import FrameIndex
from sureframe.picture.convert import Pixels

SIZE = (64, 64)

_BRIGHTEST_BLACK = 24
"""Limited-range black that is tagged as full range decodes to 16."""
_MOST_BLACK_CONTRAST = 4
_ROUNDING = 2
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_MOST_CHANGE, _MOST_CHANGE_IF_SMALL, _MOST_MEAN_CHANGE = 0.08, 0.16, 0.03
"""Shares of the picture's contrast. An encoder draws a still picture a little differently at each keyframe, and
scaling averages less of that away in a small video."""
_EMPTY_PACKET_BYTES, _PIXELS_PER_EMPTY_BYTE, _EMPTY_SHARE_OF_KEYFRAME = 48, 10_000, 0.008
_SKIPS_CHEAPLY = ("h264", "hevc", "vp9", "av1")
"""Older codecs spend a bit or more on every block that they repeat."""


def judge(frames: Pixels, index: FrameIndex) -> dict[str, bool]:
    """``frames`` are distinct undamaged frames, T x 3 x H x W. A black clip is not also called frozen."""
    if not len(frames):
        return {"black": False, "frozen": False}
    frames = _reduced(frames)
    is_black = _is_black(frames)
    return {"black": is_black, "frozen": not is_black and _is_frozen(frames, index)}


def _reduced(frames: Pixels) -> Pixels:
    """Average blocks of pixels, if the caller chose a larger size for the scan."""
    rows, columns = (max(1, side // wanted) for side, wanted in zip(frames.shape[2:], SIZE, strict=True))
    if rows == columns == 1:
        return frames
    height, width = frames.shape[2] // rows, frames.shape[3] // columns
    blocks = frames[..., : height * rows, : width * columns].reshape(-1, 3, height, rows, width, columns)
    return np.array(blocks.mean((3, 5)).round(), np.uint8)


def _luma(frames: Pixels) -> NDArray[np.float32]:
    luma: NDArray[np.float32] = np.einsum("tchw,c->thw", frames.astype(np.float32), _LUMA)
    return luma


def _is_black(frames: Pixels) -> bool:
    """Dark footage is told from black by its contrast."""
    return bool(frames.max() <= _BRIGHTEST_BLACK and np.ptp(_luma(frames)) <= _MOST_BLACK_CONTRAST)


def _is_frozen(frames: Pixels, index: FrameIndex) -> bool:
    """Footage from a tripod may change as little as a still does. But its noise never repeats, and it costs bytes."""
    brightest, darkest = frames.max(0), frames.min(0)
    contrast = int(brightest.max()) - int(darkest.min())
    if len(frames) < 2 or (brightest - darkest).mean() > max(_ROUNDING, _MOST_MEAN_CHANGE * contrast):
        return False
    share = _MOST_CHANGE if min(index.coded_size) >= 2 * min(SIZE) else _MOST_CHANGE_IF_SMALL
    if np.ptp(_luma(frames), axis=0).max() > max(_ROUNDING, share * contrast):
        return False
    repeats = (frames[1:] == frames[:-1]).all((1, 2, 3))
    return bool(2 * repeats.sum() > len(repeats)) or _has_empty_packets(index)


def _has_empty_packets(index: FrameIndex) -> bool:
    """Whether most packets between keyframes are too small to say more than "repeat the picture"."""
    sizes, is_key = index.packets.size, index.packets.flags & RANDOM_ACCESS > 0
    if is_key.all() or not is_key.any():
        return False
    headers = _EMPTY_PACKET_BYTES + math.prod(index.coded_size) / _PIXELS_PER_EMPTY_BYTE
    share = _EMPTY_SHARE_OF_KEYFRAME / (2 if index.info.codec in _SKIPS_CHEAPLY else 1)
    return bool(np.median(sizes[~is_key]) <= max(headers, share * np.median(sizes[is_key])))
