"""Finds the bytes of a NUT file that FFmpeg skipped. After damage, it goes on from the next sync point."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import av

from sureframe.media.container.demuxer import open_for_audio
from sureframe.storage.block_cache import BlockCache

_MOST_FRAMING = 128
"""A sync point and a frame's header together take fewer bytes."""
# The start codes of the packets that hold no frame and may be long: the main header, tags and the index.
_START_CODES = b"NMzV\x1f\x5f\x04\xad", b"NI\xabh\xb5\x96\xbax", b"NX\xddg\x2f\x23\xe6N"


def breaks(content: BlockCache) -> Iterator[tuple[int, int]]:
    """The spans of bytes between frames that nothing accounts for, each from the start of the frame before."""
    previous = None
    with open_for_audio(content) as container, suppress(av.FFmpegError):
        for packet in container.demux():
            content.heartbeat.beat()
            if not packet.size or packet.pos is None:
                continue
            if previous is not None and not _is_framing(content, previous.stop, packet.pos):
                yield previous.start, packet.pos
            previous = range(packet.pos, packet.pos + packet.size)


def _is_framing(content: BlockCache, start: int, end: int) -> bool:
    if end - start <= _MOST_FRAMING:
        return True
    # A frame's first bytes may be left out of the file, so its end is known only roughly.
    around = content.read(max(0, start - _MOST_FRAMING), 2 * _MOST_FRAMING)
    return any(code in around for code in _START_CODES)
