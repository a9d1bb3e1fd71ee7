"""Searches a file for the next place at which its structure can be followed again."""

from __future__ import annotations

from sureframe.storage.block_cache import BLOCK, BlockCache


def find_next(content: BlockCache, marker: bytes, at: int) -> int:
    """The marker's first offset from ``at`` on, or else the file's size."""
    # The reach grows, so that a file full of near markers is not read a block for each.
    reach = 256
    while at < content.size:
        found = content.read(at, reach + len(marker) - 1).find(marker)
        if found >= 0:
            return at + found
        at += reach
        reach = min(BLOCK, 2 * reach)
    return content.size
