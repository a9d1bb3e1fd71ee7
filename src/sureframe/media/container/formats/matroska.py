"""The EBML elements of a Matroska or WebM file: a track's settings, and the chain of blocks."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from sureframe.media.picture.cropping import Cropping
from sureframe.storage.block_cache import BlockCache

_SEGMENT = 0x18538067
_TRACKS = 0x1654AE6B
_TRACK_ENTRY = 0xAE
_VIDEO = 0xE0
_CLUSTER = 0x1F43B675
_BLOCK_GROUP = 0xA0
_BLOCKS = (0xA3, 0xA1)
_WIDTH = 0xB0
_HEIGHT = 0xBA
_CROP_BOTTOM = 0x54AA
_CROP_TOP = 0x54BB
_CROP_LEFT = 0x54CC
_CROP_RIGHT = 0x54DD
_COLOUR = 0x55B0
_SITING_ACROSS = 0x55B7
_SITING_DOWN = 0x55B8
_SITINGS = {(1, 1): "topleft", (1, 2): "left", (2, 1): "top", (2, 2): "center"}
_ADDITION_MAPPING = 0x41E4
_ADDITION_TYPE = 0x41E7
_ADDITION_DATA = 0x41ED
_CROP_ELEMENT = re.compile(rb"\x54[\xaa\xbb\xcc\xdd][\x81-\x88]")
_MOST_CHILDREN = 65_536
_BLOCK_HEADER = 4
_HEADER_BYTES = 16 * 1024


class _Element(NamedTuple):
    kind: int
    start: int
    """Where the body starts."""
    end: int


def pixel_crop(content: BlockCache, video_track: int) -> Cropping | None:
    """The PixelCrop elements of the file's nth video track."""
    if not _CROP_ELEMENT.search(content.read(0, _HEADER_BYTES)):
        return None
    values = {
        child.kind: int.from_bytes(_body(content, child))
        for video in _descendants(content, _video_track(content, video_track), _VIDEO)
        for child in _children(content, video)
    }
    height, width, top, bottom, left, right = (
        values.get(kind, 0) for kind in (_HEIGHT, _WIDTH, _CROP_TOP, _CROP_BOTTOM, _CROP_LEFT, _CROP_RIGHT)
    )
    return Cropping((height, width), top, left, height - top - bottom, width - left - right)


def chroma_location(content: BlockCache, video_track: int) -> str:
    """Where the nth video track says that its chroma samples lie, by FFmpeg's name for that."""
    values = {
        child.kind: int.from_bytes(_body(content, child))
        for colour in _descendants(content, _video_track(content, video_track), _VIDEO, _COLOUR)
        for child in _children(content, colour)
    }
    return _SITINGS.get((values.get(_SITING_ACROSS, 0), values.get(_SITING_DOWN, 0)), "unspecified")


def block_addition_setup(content: BlockCache, video_track: int, kinds: tuple[bytes, ...]) -> bytes:
    """The first 8 bytes of the nth video track's BlockAdditionMapping of one of those kinds, if it has one."""
    head = content.read(0, _HEADER_BYTES)
    if not any(kind in head for kind in kinds):
        return b""
    for mapping in _descendants(content, _video_track(content, video_track), _ADDITION_MAPPING):
        values = {child.kind: _body(content, child) for child in _children(content, mapping)}
        if values.get(_ADDITION_TYPE) in kinds:
            return values.get(_ADDITION_DATA, b"")
    return b""


def chains(content: BlockCache, block: int | None, target: int | None) -> bool:
    """Whether elements lead from one block of a track to another, and pass no other block of that track.

    Both are offsets of a block's body. None stands for the start of the file, or the end of the segment.
    """
    if block is None:
        return _walk(content, 0, target, content.read(target or 0, 1))
    # The block's id and size come just before its body, and the size field may have any width.
    before = content.read(max(0, block - 9), 9).rjust(9)
    track = content.read(block, 1)
    widths = [n for n in range(1, 9) if before[-n - 1] in _BLOCKS and before[-n].bit_length() == 9 - n]
    ends = [block + (int.from_bytes(before[-n:]) & (1 << 7 * n) - 1) for n in widths]
    return not ends or block == target or any(_walk(content, end, target, track) for end in ends)


def _walk(content: BlockCache, at: int, target: int | None, track: bytes) -> bool:
    if target is None:
        end = _segment_end(content)
    else:
        end = target
    while at < end:
        element = _element(content, at)
        if element is None:
            return False
        if element.start == target:
            return True
        has_frame = element.kind in _BLOCKS and element.end > element.start + _BLOCK_HEADER
        if has_frame and content.read(element.start, 1) in (track, b"\0"):
            return False
        if element.kind in (_SEGMENT, _CLUSTER, _BLOCK_GROUP):
            at = element.start
        else:
            at = element.end
    return target is None and at == end


def _segment_end(content: BlockCache) -> int:
    top = _children(content, _Element(0, 0, content.size))
    return min(content.size, next((one.end for one in top if one.kind == _SEGMENT), content.size))


def _video_track(content: BlockCache, number: int) -> _Element:
    """The TrackEntry of the nth video track, or an empty element."""
    entries = _descendants(content, _Element(0, 0, content.size), _SEGMENT, _TRACKS, _TRACK_ENTRY)
    videos = (entry for entry in entries if any(_descendants(content, entry, _VIDEO)))
    return next(itertools.islice(videos, number, None), _Element(0, 0, 0))


def _descendants(content: BlockCache, parent: _Element, *path: int) -> Iterator[_Element]:
    for child in _children(content, parent):
        if child.kind != path[0]:
            continue
        if len(path) > 1:
            yield from _descendants(content, child, *path[1:])
        else:
            yield child


def _body(content: BlockCache, element: _Element) -> bytes:
    """Up to the 8 bytes that a number may have."""
    return content.read(element.start, min(8, element.end - element.start))


def _children(content: BlockCache, parent: _Element) -> Iterator[_Element]:
    """Up to the first cluster, since all settings come before that."""
    at = parent.start
    for _ in range(_MOST_CHILDREN):
        element = None
        if at < parent.end:
            element = _element(content, at)
        if element is None or element.kind == _CLUSTER:
            return
        # A child that claimed more than its parent has would have the same bytes walked again for each parent.
        yield element._replace(end=min(element.end, parent.end))
        at = element.end


def _element(content: BlockCache, at: int) -> _Element | None:
    header = content.read(at, 12).ljust(18, b"\0")
    id_width = 9 - header[0].bit_length()
    size_width = 9 - header[id_width].bit_length()
    if id_width > 4 or size_width > 8:
        return None
    start = at + id_width + size_width
    unknown = (1 << 7 * size_width) - 1
    size = int.from_bytes(header[id_width : id_width + size_width]) & unknown
    end = start + size
    if size == unknown:
        end = content.size
    return _Element(int.from_bytes(header[:id_width]), start, end)
