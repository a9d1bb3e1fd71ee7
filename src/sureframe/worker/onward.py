"""A decoder that stays where a reader's latest read left it, so that the next one goes on from there."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sureframe.backends.pictures import Pictures
from sureframe.backends.spec import Device
from sureframe.media.decode import plan as planning
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import LOST
from sureframe.media.picture.geometry import ResizeSpec
from sureframe.worker.pictures import pictures_for

# Frames are planned a part at a time, since most readers stop long before a long video ends.
_FIRST_PART = 256
_LONGEST_PART = 8192
_FEW_FRAMES = 8
"""Decoding so few frames costs no more than opening another decoder."""


class OnwardDecoder:
    """Decodes each frame from ``first`` on, but only when it is asked to. After an error, it must be closed."""

    def __init__(self, device: Device, video: Video, first: int, cpus: int, resize: ResizeSpec) -> None:
        self._index = video.index
        self._next = first
        self._pictures = _pictures_from(device, video, first, cpus, resize)

    def reaches(self, frame: int) -> bool:
        """Whether going on to that frame is no more work than starting at its keyframe."""
        from_keyframe = self._index.packet_of.item(frame) - self._index.entry_of.item(frame)
        return self._next <= frame <= self._next + from_keyframe + _FEW_FRAMES

    def take(self, frames: Sequence[int]) -> Pictures:
        """Those frames, which are in increasing order."""
        wanted = set(frames)
        for number, picture in self._pictures:
            self._next = number + 1
            if number in wanted:
                yield number, picture
            if number >= frames[-1]:
                return

    def close(self) -> None:
        self._pictures.close()


def _pictures_from(device: Device, video: Video, first: int, cpus: int, resize: ResizeSpec) -> Pictures:
    index = video.index
    count = index.info.num_frames
    length = _FIRST_PART
    while first < count:
        # A part ends with a GOP, so that no packet is decoded twice.
        last = min(first + length, count) - 1
        end = max(last + 1, int(np.searchsorted(index.entry_of, index.entry_of[last], side="right")))
        frames = first + np.flatnonzero(index.state[first:end] != LOST)
        runs = planning.plan(index, frames.tolist())
        if runs:
            (threads,) = planning.threads_for(index, [runs], cpus)
            yield from pictures_for(device, video, runs, threads, resize)
        first = end
        length = min(4 * length, _LONGEST_PART)
