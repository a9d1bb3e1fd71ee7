"""Judges whether a clip is black or frozen, wholly or mostly: first from a scan's sampled frames, and then from all.

The thresholds are in levels from 0 to 255, on frames that are scaled down. Scaling averages noise away.
"""

from __future__ import annotations

import math
from contextlib import closing
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from sureframe.audit.scan.small_frames import SIZE, each_frame
from sureframe.info import VideoInfo
from sureframe.media.bitstream.base import RANDOM_ACCESS, IndexUnreliable
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import INTACT, FrameIndex
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.geometry import ResizeSpec
from sureframe.sampling.timeline import Ints

Blank = Literal["black", "frozen", "mostly_black", "mostly_frozen"]
BLANKS: tuple[Blank, ...] = get_args(Blank)
"""A clip is at most one of them: the first that holds."""

_FEWEST_SAMPLES = 3
"""A stretch of over half of a clip holds at least this many of its 8 sampled frames."""
_FEWEST_TO_STALL = 8
"""Among fewer frames, one that is shown for long says little."""
_HALF = 0.5 + 1e-6
"""Exactly half is not most, whatever the rounding."""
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


def suspects(frames: Pixels, numbers: Ints, index: FrameIndex) -> list[Blank]:
    """What the clip may be, going by its sampled frames. They are distinct and undamaged, T x 3 x H x W."""
    if not len(frames):
        return []
    frames = _reduced(frames)
    found: list[Blank] = []
    if _is_black(frames):
        found.append("black")
    elif _is_frozen(frames, index, slice(None)):
        found.append("frozen")
    if len(frames) < _FEWEST_SAMPLES:
        return found
    dark = np.flatnonzero(frames.max((1, 2, 3)) <= _BRIGHTEST_BLACK)
    if sum(_is_black(frames[[slot]]) for slot in dark) >= _FEWEST_SAMPLES:
        found.append("mostly_black")
    has_stalled = index.info.num_frames >= _FEWEST_TO_STALL and _shares(index).max() > _HALF
    if has_stalled or _has_frozen_stretch(frames, numbers, index):
        found.append("mostly_frozen")
    return found


def fine_view(info: VideoInfo) -> ResizeSpec:
    height = max(SIZE[0], info.height // _FINE_BLOCK)
    width = max(SIZE[1], info.width // _FINE_BLOCK)
    return ResizeSpec((height, width), fit="stretch")


def confirmed(suspected: list[Blank], resize: ResizeSpec, video: Video) -> Blank | None:
    """The first of those that every undamaged frame bears out. It runs in a worker, and stops once none can hold."""
    index = video.index
    shares = _shares(index)
    ends = np.cumsum(shares)
    possible = list(suspected)
    black = 0.0
    longest_still = 0.0
    still = None
    try:
        with closing(each_frame(video, np.flatnonzero(index.state == INTACT), resize)) as frames:
            for number, pixels in frames:
                is_dark = pixels.max() <= _BRIGHTEST_BLACK
                if is_dark and _is_black(_reduced(pixels[None])):
                    black += shares[number]
                has_moved = still is not None and not still.goes_on_with(pixels, index)
                if still is None or has_moved:
                    still = _Still(pixels, ends[number] - shares[number])
                longest_still = max(longest_still, ends[number] - still.start)
                is_ruled_out = {
                    "black": not is_dark,
                    "frozen": has_moved,
                    "mostly_black": black + 1 - ends[number] <= _HALF,
                    "mostly_frozen": max(longest_still, 1 - still.start) <= _HALF,
                }
                possible = [blank for blank in possible if not is_ruled_out[blank]]
                if not possible:
                    return None
    except IndexUnreliable:
        return None
    # Damaged frames at the end were not seen, and count for neither.
    seen = {"mostly_black": black, "mostly_frozen": longest_still}
    return next((blank for blank in possible if seen.get(blank, 1) > _HALF), None)


class _Still:
    """A stretch of frames that show one picture. It starts at that share of the clip's duration."""

    def __init__(self, first: Pixels, start: float) -> None:
        self.start = start
        self._brightest = _with_luma(first)
        self._darkest = self._brightest.copy()

    def goes_on_with(self, frame: Pixels, index: FrameIndex) -> bool:
        """Encoders keep colour less exactly than luma, so one channel alone must change by more."""
        levels = _with_luma(frame)
        np.maximum(self._brightest, levels, out=self._brightest)
        np.minimum(self._darkest, levels, out=self._darkest)
        most = _most_change(int(self._brightest.max()) - int(self._darkest.min()), index)
        change = self._brightest - self._darkest
        return bool(change[3].max() <= most and change[:3].max() <= 3 * most)


def _with_luma(frame: Pixels) -> Pixels:
    """Red, green, blue and luma."""
    return np.concatenate([frame, _luma(frame[None]).round().astype(np.uint8)])


def _shares(index: FrameIndex) -> NDArray[np.float64]:
    """The share of the clip's duration for which each frame is shown."""
    timeline = index.timeline
    end = max(1.0, float(timeline.duration / timeline.time_base))
    shares: NDArray[np.float64] = np.diff(timeline.ticks, append=end) / end
    return shares


def _has_frozen_stretch(frames: Pixels, numbers: Ints, index: FrameIndex) -> bool:
    # Most clips move, which a few of their pixels show at little cost.
    few = frames[:, 1, ::4, ::4].astype(np.int16)
    is_calm = np.abs(np.diff(few, axis=0)).max((1, 2)) <= _MOST_CHANGE_IF_SMALL * 255
    for first in np.flatnonzero(is_calm[:-1] & is_calm[1:]):
        stretch = slice(first, first + _FEWEST_SAMPLES)
        packets = index.packet_of[numbers[stretch]]
        if _is_frozen(frames[stretch], index, slice(max(0, packets.min()), packets.max() + 1)):
            return True
    return False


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


def _is_frozen(frames: Pixels, index: FrameIndex, packets: slice) -> bool:
    """Footage from a tripod may change as little as a still does. But its noise never repeats, and it costs bytes."""
    brightest = frames.max(0)
    darkest = frames.min(0)
    contrast = int(brightest.max()) - int(darkest.min())
    if len(frames) < 2 or (brightest - darkest).mean() > max(_ROUNDING, _MOST_MEAN_CHANGE * contrast):
        return False
    if np.ptp(_luma(frames), axis=0).max() > _most_change(contrast, index):
        return False
    repeats = (frames[1:] == frames[:-1]).all((1, 2, 3))
    return bool(2 * np.count_nonzero(repeats) > len(repeats)) or _has_empty_packets(index, packets)


def _has_empty_packets(index: FrameIndex, packets: slice) -> bool:
    """Whether most of those packets that are between keyframes are too small to say more than "repeat the picture"."""
    sizes = index.packets.size
    is_key = (index.packets.flags & RANDOM_ACCESS) > 0
    between = sizes[packets][~is_key[packets]]
    if not len(between) or not is_key.any():
        return False
    headers = _EMPTY_PACKET_BYTES + math.prod(index.coded_size) / _PIXELS_PER_EMPTY_BYTE
    share = _EMPTY_SHARE_OF_KEYFRAME
    if index.info.codec in _SKIPS_CHEAPLY:
        share /= 2
    return bool(np.median(between) <= max(headers, share * np.median(sizes[is_key])))
