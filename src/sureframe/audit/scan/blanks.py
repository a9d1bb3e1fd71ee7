"""Judges whether a clip is black or frozen: first from the frames that a scan has sampled, and then from all.

The thresholds are in levels from 0 to 255, on frames that are scaled down. Scaling averages noise away.
"""

from __future__ import annotations

import math
from contextlib import closing
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from sureframe.backends.pictures import stored_size, to_rgb
from sureframe.backends.pyav import PyAVSpec
from sureframe.info import VideoInfo
from sureframe.media.bitstream.base import RANDOM_ACCESS, IndexUnreliable
from sureframe.media.decode.plan import plan
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import INTACT, FrameIndex
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.geometry import ResizeSpec, place
from sureframe.worker.pictures import pictures_for

Blank = Literal["black", "frozen"]

SIZE = (64, 64)
"""Of the sampled frames."""
_FINE_BLOCK = 4
"""When every frame is looked at, blocks of this side are averaged. So a thing of a few pixels still shows."""

_BRIGHTEST_BLACK = 24
"""Limited-range black that is tagged as full range decodes to 16."""
_MOST_BLACK_CONTRAST = 4
_ROUNDING = 2
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_MOST_CHANGE = 0.08
_MOST_CHANGE_IF_SMALL = 0.16
_MOST_MEAN_CHANGE = 0.03
"""Shares of the picture's contrast. An encoder draws a still picture a little differently at each keyframe, and
scaling averages less of that away in a small video."""
_EMPTY_PACKET_BYTES = 48
_PIXELS_PER_EMPTY_BYTE = 10_000
_EMPTY_SHARE_OF_KEYFRAME = 0.008
_SKIPS_CHEAPLY = ("h264", "hevc", "vp9", "av1")
"""Older codecs spend a bit or more on every block that they repeat."""


def suspect(frames: Pixels, index: FrameIndex) -> Blank | None:
    """What the sampled frames look like. They are distinct and undamaged, T x 3 x H x W."""
    if not len(frames):
        return None
    frames = _reduced(frames)
    if _is_black(frames):
        return "black"
    if _is_frozen(frames, index):
        return "frozen"
    return None


def fine_view(info: VideoInfo) -> ResizeSpec:
    height = max(SIZE[0], info.height // _FINE_BLOCK)
    width = max(SIZE[1], info.width // _FINE_BLOCK)
    return ResizeSpec((height, width), fit="stretch")


def confirm(blank: Blank, resize: ResizeSpec, video: Video) -> bool:
    """Whether every undamaged frame is that blank. It runs in a worker, and stops at the first that is not."""
    index = video.index
    runs = plan(index, np.flatnonzero(index.state == INTACT).tolist())
    # Red, green, blue and luma.
    levels = np.empty((4, *resize.output(index.info)), np.uint8)
    brightest = np.zeros_like(levels)
    darkest = np.full_like(levels, 255)
    video.expect(runs)
    try:
        with closing(pictures_for(PyAVSpec().open(0, None), video, runs, 1, resize)) as pictures:
            for _, picture in pictures:
                to_rgb(picture, place(stored_size(picture), index.info, resize), True, levels[:3])
                levels[3] = _luma(levels[None, :3])[0].round()
                np.maximum(brightest, levels, out=brightest)
                np.minimum(darkest, levels, out=darkest)
                if blank == "black" and brightest.max() > _BRIGHTEST_BLACK:
                    return False
                if blank == "frozen" and _has_moved(brightest, darkest, index):
                    return False
                video.content.heartbeat.beat()
    except IndexUnreliable:
        return False
    return True


def _has_moved(brightest: Pixels, darkest: Pixels, index: FrameIndex) -> bool:
    """Encoders keep colour less exactly than luma, so one channel alone must change by more."""
    most = _most_change(int(brightest.max()) - int(darkest.min()), index)
    change = brightest - darkest
    return bool(change[3].max() > most or change[:3].max() > 3 * most)


def _most_change(contrast: int, index: FrameIndex) -> float:
    is_small = min(index.coded_size) < 2 * min(SIZE)
    share = _MOST_CHANGE_IF_SMALL if is_small else _MOST_CHANGE
    return max(_ROUNDING, share * contrast)


def _reduced(frames: Pixels) -> Pixels:
    """Average blocks of pixels, if the caller chose a larger size for the scan."""
    rows = max(1, frames.shape[2] // SIZE[0])
    columns = max(1, frames.shape[3] // SIZE[1])
    if rows == columns == 1:
        return frames
    height = frames.shape[2] // rows
    width = frames.shape[3] // columns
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
    brightest = frames.max(0)
    darkest = frames.min(0)
    contrast = int(brightest.max()) - int(darkest.min())
    if len(frames) < 2 or (brightest - darkest).mean() > max(_ROUNDING, _MOST_MEAN_CHANGE * contrast):
        return False
    if np.ptp(_luma(frames), axis=0).max() > _most_change(contrast, index):
        return False
    repeats = (frames[1:] == frames[:-1]).all((1, 2, 3))
    return bool(2 * np.count_nonzero(repeats) > len(repeats)) or _has_empty_packets(index)


def _has_empty_packets(index: FrameIndex) -> bool:
    """Whether most packets between keyframes are too small to say more than "repeat the picture"."""
    sizes = index.packets.size
    is_key = (index.packets.flags & RANDOM_ACCESS) > 0
    if is_key.all() or not is_key.any():
        return False
    headers = _EMPTY_PACKET_BYTES + math.prod(index.coded_size) / _PIXELS_PER_EMPTY_BYTE
    share = _EMPTY_SHARE_OF_KEYFRAME
    if index.info.codec in _SKIPS_CHEAPLY:
        share /= 2
    return bool(np.median(sizes[~is_key]) <= max(headers, share * np.median(sizes[is_key])))
