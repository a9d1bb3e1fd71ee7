"""Checks that the frames of a run come out whole, in display order, and with none missing."""

from __future__ import annotations

from collections import deque

import av

from sureframe.bitstream.base import IndexUnreliable
from sureframe.container.demuxer import tag_of
from sureframe.index.frame_index import FrameIndex


class FrameOrderChecker:
    """For the packets from ordinal ``first`` up to ``end``. ``wanted`` maps ordinals to rising frame numbers."""

    def __init__(self, index: FrameIndex, first: int, end: int, wanted: dict[int, int]) -> None:
        self._pts: list[int] = index.packets.pts[first:end].tolist()
        self._first, self._end, self._wanted = first, end, wanted
        self._latest = self._pts[0]
        self._due: dict[int, int] = {}
        self._held: deque[tuple[int, av.VideoFrame]] = deque()
        self._owed = deque(wanted)

    def expect(self, ordinal: int) -> bool:
        """Call it for each picture fed. False for one shown before the entry: it lacks its references."""
        pts = self._pts[ordinal - self._first]
        if pts < self._pts[0]:
            return False
        self._due[ordinal] = pts
        return True

    def accept(self, frames: list[av.VideoFrame]) -> list[tuple[int, av.VideoFrame]]:
        """The wanted frames that are now known to be sound, with their numbers."""
        due, held, ready = self._due, self._held, []
        for frame in frames:
            tag = tag_of(frame, self._end - 1)
            pts = due.pop(tag, None)
            if pts is None and tag > self._first and self._pts[tag - self._first] < self._pts[0]:
                continue
            if pts is None or pts < self._latest or frame.is_corrupt:
                raise IndexUnreliable("a frame came out damaged or out of turn")
            self._latest = pts
            if tag in self._wanted:
                held.append((tag, frame))
        # A B-frame comes out before a frame that it refers to, and so before that one is known to be sound.
        while held and held[0][0] < next(iter(due), self._end):
            tag, frame = held.popleft()
            if tag != self._owed.popleft():
                raise IndexUnreliable("a packet gave no frame")
            ready.append((self._wanted[tag], frame))
        return ready

    def finish(self) -> None:
        if self._due or self._owed:
            raise IndexUnreliable("a packet gave no frame")
