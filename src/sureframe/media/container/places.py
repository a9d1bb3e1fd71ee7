"""Proves that a stream's packets are plain byte ranges of its file, so that they can be read without the demuxer."""

from __future__ import annotations

from typing import Any

import numpy as np

from sureframe.media.container.packets import Packets
from sureframe.storage.block_cache import BLOCK, BlockCache

_LONGEST_HEADER = 32
"""Some demuxers give the position of a packet's header, such as a Matroska block's, and not that of its bytes."""
_COMPARED_ENTRIES = 64


class PlaceCheck:
    """Compares each packet that a demuxer gives with the file's bytes at its position."""

    def __init__(self, content: BlockCache) -> None:
        self.offset: int | None = None
        """How far after its position each packet's bytes start. None if that has failed for any packet."""
        self._content = content
        self._has_started = False
        self._window = b""
        self._window_start = 0

    def compare(self, packet: Any) -> None:
        position = packet.pos
        if not self._has_started:
            self._has_started = True
            self.offset = self._find(packet)
        if self.offset is None:
            return
        # Side data, such as a palette or WebM's alpha, is no part of the packet's bytes.
        if position is None or next(packet.iter_sidedata(), None) is not None:
            self.offset = None
            return
        at = position + self.offset
        if at >= self._window_start and self._window.startswith(packet, at - self._window_start):
            return
        self._window_start = at
        self._window = self._content.read(at, packet.size + -(at + packet.size) % BLOCK)
        if not self._window.startswith(packet):
            self.offset = None

    def compare_table(self, entries: Any, table: Packets) -> None:
        """Hold an MP4's sample table to FFmpeg's reading of it, all along the stream. An error in either adds up."""
        lead = entries[0].timestamp - table.dts.item(0)
        for ordinal in np.linspace(0, len(table) - 1, _COMPARED_ENTRIES, dtype=int).tolist():
            entry = entries[ordinal]
            row = (table.position.item(ordinal), table.size.item(ordinal), table.dts.item(ordinal) + lead)
            if (entry.pos, entry.size, entry.timestamp) != row:
                self.offset = None

    def _find(self, packet: Any) -> int | None:
        if packet.pos is None:
            return None
        offset = self._content.read(packet.pos, _LONGEST_HEADER + packet.size).find(packet)
        if offset < 0:
            return None
        return offset
