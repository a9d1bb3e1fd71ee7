"""Finds where FFmpeg's Matroska demuxer skipped damaged data, which it does without reporting an error."""

from __future__ import annotations

import numpy as np

from sureframe.container.packets import DEEPEST_REORDER, UNSET, Packets
from sureframe.storage.block_cache import BlockCache

# SimpleBlock and Block.
_BLOCKS = (0xA3, 0xA1)
_PARENTS = (0x1F43B675, 0xA0)
"""Cluster and BlockGroup, whose children are walked. Every other element is skipped whole."""


def after_skips(content: BlockCache, packets: Packets) -> list[int]:
    """The ordinals of the packets that follow skipped data.

    No chain of EBML elements leads to such a packet from the one before it. Only packets near a gap in the
    timestamps are examined.
    """
    timed = np.flatnonzero(packets.pts != UNSET)
    by_time = timed[np.argsort(packets.pts[timed])]
    gaps = np.diff(packets.pts[by_time])
    if len(gaps) < 2:
        return []
    margin = DEEPEST_REORDER if (np.diff(by_time) < 0).any() else 0
    near = np.unique(by_time[1:][gaps > 1.5 * np.median(gaps), None] + np.arange(-margin, margin + 1))
    positions = packets.position
    return [
        ordinal
        for ordinal in near[(near > 0) & (near < len(packets))].tolist()
        if not _leads_to(content, int(positions[ordinal - 1]), int(positions[ordinal]))
    ]


def _leads_to(content: BlockCache, block: int, target: int) -> bool:
    """Whether EBML elements chain from ``block`` to ``target``.

    Both are offsets of a block's body, which starts just after its one-byte id and its size.
    """
    before = content.read(max(0, block - 9), 9).rjust(9)
    widths = [n for n in range(1, 9) if before[-n - 1] in _BLOCKS and before[-n].bit_length() == 9 - n]
    return not widths or any(_walk(content, block - width - 1, target) for width in widths)


def _walk(content: BlockCache, at: int, target: int) -> bool:
    while at < target:
        header = content.read(at, 12).ljust(18, b"\0")
        id_width = 9 - header[0].bit_length()
        size_width = 9 - header[id_width].bit_length()
        if id_width > 4 or size_width > 8:
            return False
        at += id_width + size_width
        if at != target and int.from_bytes(header[:id_width]) not in _PARENTS:
            at += int.from_bytes(header[id_width : id_width + size_width]) & ((1 << 7 * size_width) - 1)
    return at == target
