"""Deinterlaces flagged frames with FFmpeg's bwdif, one frame out for each frame in.

The filter reads the frames before and after, so those are decoded too. A frame then comes out the same whichever others
were asked for, and the same as from filtering the whole video.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing

import av
import av.filter

from sureframe.media.index.frame_index import INTACT, FrameIndex

Frames = Generator[tuple[int, av.VideoFrame], None, None]

NEVER_INTERLACED = frozenset({"vp8", "vp9", "av1"})


def deinterlaced(decode: Callable[[list[int]], Frames], index: FrameIndex, numbers: Sequence[int]) -> Frames:
    """``decode`` gives the frames with some sorted numbers."""
    done = 0
    if not index.info.interlaced:  # No neighbours are needed unless a flagged frame comes after all.
        with closing(decode(list(numbers))) as frames:
            for number, frame in frames:
                if frame.interlaced_frame:
                    break
                done += 1
                yield number, frame
    wanted = set(numbers[done:])
    if not wanted:
        return
    near = {number + step for number in wanted for step in (-1, 1)} - {-1, len(index.state)}
    # A damaged neighbour would spoil an intact frame.
    needed = sorted(wanted | {number for number in near if index.state[number] == INTACT})
    with closing(decode(needed)) as frames:
        yield from (found for found in _filtered(frames, index) if found[0] in wanted)


def _filtered(frames: Iterable[tuple[int, av.VideoFrame]], index: FrameIndex) -> Frames:
    """Each stretch of consecutive frames of one kind passes through a filter of its own."""
    stretch = None
    expected = None
    for number, frame in frames:
        kind = frame.width, frame.height, frame.format.name, index.state[number]
        if stretch is None or (number, kind) != expected:
            if stretch is not None:
                yield from stretch.push(-1, None)
            stretch = _Stretch(frame)
        expected = number + 1, kind
        yield from stretch.push(number, frame)
    if stretch is not None:
        yield from stretch.push(-1, None)


class _Stretch:
    def __init__(self, first: av.VideoFrame) -> None:
        self._graph = graph = av.filter.Graph()
        graph.threads = 1
        form = f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}:time_base=1/1000"
        source = graph.add("buffer", f"{form}:colorspace={first.colorspace}:range={first.color_range}")
        bwdif = graph.add("bwdif", "mode=send_frame:parity=auto:deint=interlaced")
        graph.link_nodes(source, bwdif, graph.add("buffersink")).configure()
        self._waiting: deque[tuple[int, av.VideoFrame]] = deque()

    def push(self, number: int, frame: av.VideoFrame | None) -> Frames:
        """None ends the stretch."""
        if frame is not None:
            frame.pts = number  # The filter drops a frame that has no timestamp.
            self._waiting.append((number, frame))
        self._graph.push(frame)
        while len(self._waiting) > (frame is not None):
            done, original = self._waiting.popleft()
            result = self._graph.pull()
            assert isinstance(result, av.VideoFrame)
            if original.interlaced_frame:
                yield done, result
            else:
                yield done, original
