"""Reads packets from their places in an MP4 or AVI file, which is several times quicker than demuxing them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import av

from sureframe.media.bitstream.base import IndexUnreliable
from sureframe.media.container.demuxer import Demuxer
from sureframe.media.container.packet_reader import PacketReader
from sureframe.media.container.packets import Packet, Packets
from sureframe.media.index.frame_index import FrameIndex

_STORED_AS_DECODED = frozenset({"h264", "hevc", "av1", "vp9", "mpeg4"})
"""For these codecs, FFmpeg's packet is the container's sample, byte for byte."""
_CHUNK_HEADER = 8
_LONGEST_READ = 256 << 10
_PACKETS_AT_ONCE = 64


def quickest_reader(demuxer: Demuxer, index: FrameIndex, reopen: Callable[[], Demuxer]) -> PacketReader:
    """For a demuxer that has read nothing yet."""
    is_direct = (
        demuxer.format in ("mov", "avi")
        and demuxer.codec in _STORED_AS_DECODED
        and not (index.counted or demuxer.content.remote)
        and (demuxer.format == "avi" or len(demuxer.stream.index_entries) == len(index.packets))
    )
    reader_type = _DirectReader if is_direct else PacketReader
    return reader_type(demuxer, index.packets, reopen, fresh=True)


class _DirectReader(PacketReader):
    """Each packet's place and size are checked: against FFmpeg's table for MP4, and the chunk's header for AVI."""

    def __init__(
        self, demuxer: Demuxer, packets: Packets, reopen: Callable[[], Demuxer], *, fresh: bool
    ) -> None:
        super().__init__(demuxer, packets, reopen, fresh=fresh)
        self._content = demuxer.content
        self._entries: Any = demuxer.stream.index_entries if demuxer.format == "mov" else None
        self._is_direct = True

    def read(self, first: int, last: int) -> Iterator[Packet]:
        if self._is_direct and self._entries is None and not self._starts_chunk(first):
            self._is_direct = False  # This demuxer's positions are not those of the chunks' data.
        if self._is_direct:
            return self._read_directly(first, last)
        return super().read(first, last)

    def _starts_chunk(self, ordinal: int) -> bool:
        at = self._packets.position.item(ordinal)
        size = self._packets.size.item(ordinal)
        return bool(at >= _CHUNK_HEADER and self._content.read_once(at - 4, 4) == size.to_bytes(4, "little"))

    def _read_directly(self, first: int, last: int) -> Iterator[Packet]:
        data = memoryview(b"")
        start = 0
        entries = self._entries
        for batch in range(first, last + 1, _PACKETS_AT_ONCE):
            span = slice(batch, min(last + 1, batch + _PACKETS_AT_ONCE))
            positions = self._packets.position[span].tolist()
            sizes = self._packets.size[span].tolist()
            for ordinal, at, size in zip(range(span.start, span.stop), positions, sizes, strict=True):
                if not start + 4 <= at <= start + len(data) - size:
                    start = at - 4
                    end = max(at + size, min(at + _LONGEST_READ, positions[-1] + sizes[-1]))
                    if start < 0 or end > self._content.size:
                        raise IndexUnreliable("the file's packets differ from its index")
                    data = memoryview(self._content.read_once(start, end - start))
                offset = at - start
                if entries is None:
                    is_right = int.from_bytes(data[offset - 4 : offset], "little") == size
                else:
                    entry = entries[ordinal]
                    is_right = entry.pos == at and entry.size == size
                if not is_right:
                    raise IndexUnreliable("the file's packets differ from its index")
                packet: Any = av.Packet(size)
                packet.update(data[offset : offset + size])
                packet.pts = ordinal
                yield packet
