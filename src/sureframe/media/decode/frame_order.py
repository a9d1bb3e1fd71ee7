"""Checks that the frames of a run come out undamaged, in display order, and with none missing."""

from __future__ import annotations

from collections import deque

import av

from sureframe.media.bitstream.base import IndexUnreliable
from sureframe.media.container.demuxer import tag_of
from sureframe.media.index.frame_index import FrameIndex


class FrameOrderChecker:
    """Covers ordinals from ``first`` up to ``end``. ``wanted`` maps ordinals to sorted frame numbers."""

    def __init__(self, index: FrameIndex, first: int, end: int, wanted: dict[int, int]) -> None:
        self._pts: list[int] = index.packets.pts[first:end].tolist()
        self._first = first
        self._end = end
        self._wanted = wanted
        self._latest_pts = self._pts[0]
        self._in_decoder: dict[int, int] = {}
        self._held: deque[tuple[int, av.VideoFrame]] = deque()
        self._remaining = deque(wanted)

    def expect(self, ordinal: int) -> bool:
        """Note a picture sent to the decoder. False for a leading picture, which may lack its references."""
        pts = self._pts[ordinal - self._first]
        if pts < self._pts[0]:
            return False
        self._in_decoder[ordinal] = pts
        return True

    def accept(self, frames: list[av.VideoFrame]) -> list[tuple[int, av.VideoFrame]]:
        """Take the decoder's output. Returns the wanted frames now known to be undamaged, with their numbers."""
        in_decoder = self._in_decoder
        held = self._held
        ready = []
        for frame in frames:
            tag = tag_of(frame, self._end - 1)
            pts = in_decoder.pop(tag, None)
            if pts is None and tag > self._first and self._pts[tag - self._first] < self._pts[0]:
                continue
            if pts is None or pts < self._latest_pts or frame.is_corrupt:
                raise IndexUnreliable("a frame came out damaged or out of turn")
            self._latest_pts = pts
            if tag in self._wanted:
                held.append((tag, frame))
        # A B-frame comes out before a frame that it refers to, so it is held until that one has been checked.
        while held and held[0][0] < next(iter(in_decoder), self._end):
            tag, frame = held.popleft()
            if tag != self._remaining.popleft():
                raise IndexUnreliable("a packet gave no frame")
            ready.append((self._wanted[tag], frame))
        return ready

    def finish(self) -> None:
        if self._in_decoder or self._remaining:
            raise IndexUnreliable("a packet gave no frame")
