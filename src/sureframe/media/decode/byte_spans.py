"""Says which bytes of a remote file each step will read, so that they are fetched together."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from sureframe.media.container import sniff
from sureframe.media.container.demuxer import Demuxer
from sureframe.media.container.formats.mp4 import boxes
from sureframe.media.decode.plan import Run
from sureframe.media.index.frame_index import FrameIndex
from sureframe.storage.block_cache import BLOCK, BlockCache

Span = tuple[int, int]

_SEEKING_BY_INDEX = ("mov", "matroska", "avi")
"""In other containers, FFmpeg searches the file for a packet, so what it will read isn't known."""
_SMALL_FILE = 1 << 20
_LONGEST_HEAD = 512 << 10
_LONGEST_TAIL = 16 << 20
_FIRST_PACKETS = 26
"""A sample table is checked against about this many."""
_PACKETS_AFTER = {"table": 2, "count": 4}
"""So many packets after a run are read too: to check their headers, or to bring out delayed frames."""


def fetch_header(content: BlockCache, *, is_indexed: bool) -> None:
    """Fetch the start of the file and, if it is an MP4, its moov box."""
    size = content.size
    head = 0
    if not is_indexed:
        if size < _SMALL_FILE:
            head = size
        else:
            head = min(size // 128, _LONGEST_HEAD)
    content.prefetch((0, max(head, 2 * BLOCK)))
    if not sniff.is_mp4(content.read(0, 8)):
        return
    for box in boxes(content, 0, size):
        if box.kind == b"moov":
            # The first packet may follow, and FFmpeg reads that when it opens the file.
            content.prefetch((box.start, box.end + head))
            return
        if size - _LONGEST_TAIL <= box.end < size and box.kind == b"mdat":
            content.prefetch((box.end, size))
        elif box.kind == b"moof":
            return


def of_first_packets(demuxer: Demuxer) -> list[Span]:
    entries = itertools.islice(demuxer.stream.index_entries, _FIRST_PACKETS)
    return [(entry.pos, entry.pos + entry.size) for entry in entries]


def of_runs(index: FrameIndex, runs: Sequence[Run]) -> list[Span]:
    """The runs' bytes, and those of the stream's first packet, which a decoder is shown first."""
    if index.setup is None and index.info.container not in _SEEKING_BY_INDEX:
        return []
    position = index.packets.position
    size = index.packets.size
    after = _PACKETS_AFTER.get(index.info.numbering, 0)
    if index.setup is not None:
        margin = index.setup.offset
    elif index.info.container == "mov":
        margin = 0
    else:
        margin = BLOCK  # The demuxer reads the headers before and between a packet's bytes.
    spans = []
    for first, last in [(0, 0), *((run.first, run.last + after) for run in runs)]:
        starts = position[first : last + 1]
        known = starts >= 0
        if known.any():
            ends = starts + size[first : last + 1]
            spans.append((int(starts[known].min()) - margin, int(ends[known].max()) + margin))
    return spans
