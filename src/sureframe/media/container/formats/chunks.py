"""Follows the chunks of AVI and the tags of FLV, each of which says where the next one starts.

Each function says whether they lead from one packet's position to another's. None stands for an end of the file.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from sureframe.storage.block_cache import BlockCache

_CHUNK_ID = re.compile(rb"[0-9A-Za-z ]{4}")
_FLV_TAG_TYPES = (8, 9, 18)


def avi_chains(content: BlockCache, packet: int | None, target: int | None) -> bool:
    def step(at: int) -> int | None:
        header = content.read(at, 12)
        if not _CHUNK_ID.match(header):
            return None
        size = int.from_bytes(header[4:8], "little")
        is_entered = header[:4] == b"RIFF" or (header[:4] == b"LIST" and header[8:] in (b"movi", b"rec "))
        if is_entered:
            return at + 12
        return at + 8 + size + size % 2

    first = 0
    if packet is not None:
        first = packet - 8
    end = content.size
    if target is not None:
        end = target - 8
    return _follow(step, first, end)


def flv_chains(content: BlockCache, packet: int | None, target: int | None) -> bool:
    def step(at: int) -> int | None:
        header = content.read(at, 4).ljust(4, b"\0")
        length = 11 + int.from_bytes(header[1:])
        repeated = int.from_bytes(content.read(at + length, 4))  # Some writers are one short.
        if header[0] & 31 in _FLV_TAG_TYPES and length - repeated in (0, 1):
            return at + length + 4
        return None

    if packet is None:
        first = int.from_bytes(content.read(5, 4)) + 4
    else:
        first = packet
    end = content.size if target is None else target
    return _follow(step, first, end)


def _follow(step: Callable[[int], int | None], start: int, target: int) -> bool:
    at: int | None = start
    while at is not None and at < target:
        at = step(at)
    return at == target
