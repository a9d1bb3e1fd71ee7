"""Finds sound that a demuxer or a parser dropped without an error. That leaves a gap in the timestamps."""

from __future__ import annotations

from typing import Any

from sureframe.decode.video import Video

_SHORTEST_LOSS = 0.02
_LONGEST_SEARCH = 8 << 20
_MAY_HAVE_GAPS = ("mov", "matroska", "flv", "ogg", "nut", "asf")
"""These containers give each packet as it was stored, so a gap in them was there when they were written."""


class LossFinder:
    """Is given a track's packets in turn. Only a loss after ``start`` seconds counts."""

    def __init__(self, video: Video, stream: Any, start: float) -> None:
        self._video, self._stream, self._start = video, stream, start
        self._follows_at: float | None = None
        self._position, self._is_suspect = 0, False

    def before(self, packet: Any, time: float | None, end: float) -> float | None:
        """The time from which sound was lost before this packet, if some of that loss comes before ``end``."""
        if time is None or self._video.index.info.container in _MAY_HAVE_GAPS:
            return None
        begins = None if self._follows_at is None else max(self._follows_at, self._start)
        # A parser puts the zeros that it skipped in front of the next frame.
        is_suspect = packet.is_corrupt or not any(memoryview(packet)[:4])
        is_gap = begins is not None and min(time, end) - begins > _SHORTEST_LOSS
        is_lost = is_gap and (is_suspect or self._is_suspect or self._has_skipped_data(packet))
        self._follows_at = time + float(packet.duration * packet.time_base) if packet.duration else None
        if packet.pos is not None:
            self._position, self._is_suspect = packet.pos, is_suspect
        self._is_suspect |= is_suspect
        return begins if is_lost else None

    def _has_skipped_data(self, packet: Any) -> bool:
        """A transport stream may have a true gap. Then no other PES packet of the track starts within it."""
        if self._video.index.info.container != "mpegts" or packet.pos is None:
            return True
        between = self._video.content.read(self._position, min(_LONGEST_SEARCH, packet.pos - self._position))
        return between.count(b"\x47" + (0x4000 | self._stream.id).to_bytes(2)) > 1
