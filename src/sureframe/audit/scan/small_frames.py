"""Decodes many frames of a video at a small size, in a worker, for a scan's second look at it."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing

import numpy as np

from sureframe.audit.copies import thumbnails
from sureframe.backends.pictures import stored_size, to_rgb
from sureframe.backends.pyav import PyAVSpec
from sureframe.media.bitstream.base import IndexUnreliable
from sureframe.media.decode.plan import plan
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import INTACT
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.geometry import ResizeSpec, place
from sureframe.sampling.timeline import Bools, Ints
from sureframe.worker.pictures import pictures_for

SIZE = (64, 64)
"""Of the frames that a scan samples."""
_USUAL_VIEW = ResizeSpec(SIZE, fit="stretch")


def each_frame(video: Video, numbers: Ints, resize: ResizeSpec) -> Generator[tuple[int, Pixels], None, None]:
    """Yield each frame's number and its pixels, 3 x H x W. Raises IndexUnreliable at damage that was not known."""
    index = video.index
    runs = plan(index, numbers.tolist())
    video.expect(runs)
    with closing(pictures_for(PyAVSpec().open(0, None), video, runs, 1, resize)) as pictures:
        for number, picture in pictures:
            pixels = np.empty((3, *resize.output(index.info)), np.uint8)
            to_rgb(picture, place(stored_size(picture), index.info, resize), True, pixels)
            yield number, pixels
            video.content.heartbeat.beat()


def signature(numbers: Ints, video: Video) -> str:
    """For a scan that samples its frames at another size or crop. Signatures must not depend on that."""
    frames, _ = _frames(video, numbers)
    return thumbnails.signature_of(frames)


def track(video: Video) -> str:
    timeline = video.index.timeline
    count = thumbnails.frames_for_track(float(timeline.duration))
    times = (timeline.duration * (2 * step + 1) / (2 * count) for step in range(count))
    return thumbnails.track_of(*_frames(video, timeline.on_screen(times)))


def _frames(video: Video, numbers: Ints) -> tuple[Pixels, Bools]:
    """Those frames, and which of them were decoded intact. The others are zeros."""
    frames = np.zeros((len(numbers), 3, *SIZE), np.uint8)
    is_intact = np.zeros(len(numbers), np.bool_)
    wanted = numbers[video.index.state[numbers] == INTACT]
    while len(wanted):
        try:
            for number, pixels in each_frame(video, wanted, _USUAL_VIEW):
                frames[numbers == number] = pixels
                is_intact[numbers == number] = True
            break
        except IndexUnreliable:
            # Go on from the keyframe after the damage.
            left = wanted[wanted > numbers[is_intact].max(initial=-1)]
            entries = video.index.entry_of[left]
            wanted = left[entries > entries[:1].max(initial=0)]
    return frames, is_intact
