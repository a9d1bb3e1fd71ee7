"""Checks that the frames of a run come out undamaged, in display order, and with none missing."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

import av

from sureframe.media.bitstream.base import IndexUnreliable
from sureframe.media.index.frame_index import FrameIndex


class FrameOrderChecker:
    """Covers ordinals from ``first`` up to ``end``. ``wanted`` maps ordinals to sorted frame numbers."""

    def __init__(self, index: FrameIndex, first: int, end: int, wanted: dict[int, int]) -> None:
        self.leading: set[int] = set()
        """The pictures that are shown before the run's first. They may lack their references."""
        self._pts: list[int] = index.packets.pts[first:end].tolist()
        self._first = first
        self._end = end
        self._wanted = wanted
        self._latest_pts = self._pts[0]
        self._awaited: dict[int, int] = {}
        """The pts of each picture that has yet to come out, in decode order."""
        self._held: deque[tuple[int, av.VideoFrame]] = deque()
        self._remaining = deque(wanted)

    def expect(self, ordinals: Iterable[int]) -> None:
        """Note the pictures that the decoder will be sent next."""
        for ordinal in ordinals:
            pts = self._pts[ordinal - self._first]
            if pts < self._pts[0]:
                self.leading.add(ordinal)
            else:
                self._awaited[ordinal] = pts

    def accept(self, frames: list[av.VideoFrame]) -> list[tuple[int, av.VideoFrame]]:
        """Take the decoder's output. Returns the wanted frames now known to be undamaged, with their numbers."""
        awaited = self._awaited
        held = self._held
        for frame in frames:
            ordinal: Any = frame.pts
            pts = awaited.pop(ordinal, None)
            if pts is None and ordinal in self.leading:
                continue
            if pts is None or pts < self._latest_pts or frame.is_corrupt:
                raise IndexUnreliable("a frame came out damaged or out of turn")
            self._latest_pts = pts
            if ordinal in self._wanted:
                held.append((ordinal, frame))
        ready = []
        # A B-frame comes out before a frame that it refers to, so it is held until that one has been checked.
        while held and held[0][0] < next(iter(awaited), self._end):
            ordinal, frame = held.popleft()
            if ordinal != self._remaining.popleft():
                raise IndexUnreliable("a packet gave no frame")
            ready.append((self._wanted[ordinal], frame))
        return ready

    def finish(self) -> None:
        if self._awaited or self._remaining:
            raise IndexUnreliable("a packet gave no frame")
