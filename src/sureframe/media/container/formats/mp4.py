"""The boxes of an MP4 or QuickTime file: a track's sample entry, and the chain of fragments."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from sureframe.media.picture.cropping import Cropping
from sureframe.sampling.timeline import Ints
from sureframe.storage.block_cache import BlockCache

Span = tuple[int, int]

MOST_CHILDREN = 65_536
"""Later boxes of one level are not looked at."""
ENCRYPTED_ENTRIES = (b"encv", b"drmi")
_VISUAL_FIELDS = 78
"""The bytes of a visual sample entry before its child boxes."""
_EMPTY_EDIT = -1
_MOST_EDITS = 100_000
_ENTRY_FOR_RECORD = {b"avcC": b"avc1", b"hvcC": b"hvc1", b"av1C": b"av01", b"vpcC": b"vp09", b"vvcC": b"vvc1"}


class Box(NamedTuple):
    kind: bytes
    start: int
    """Where the body starts."""
    end: int
    """Where the box claims to end."""


def boxes(content: BlockCache, at: int, end: int) -> Iterator[Box]:
    while at + 8 <= end:
        header = content.read(at, 16)
        size = int.from_bytes(header[:4])
        body = at + 8
        if size == 1:
            size = int.from_bytes(header[8:])
            body = at + 16
        size = size or end - at
        if at + size < body or not header[4:8].replace(b" ", b"a").isalnum():
            return
        yield Box(header[4:8], body, at + size)
        at += size


def children(content: BlockCache, span: Span) -> Iterator[Box]:
    """The boxes of one level of the header. Levels are only ever entered by name, so nesting costs nothing."""
    return itertools.islice(boxes(content, span[0], min(span[1], content.size)), MOST_CHILDREN)


def find(content: BlockCache, span: Span, *path: bytes) -> Span | None:
    """The body of the first box on that path."""
    for kind in path:
        box = next((box for box in children(content, span) if box.kind == kind), None)
        if box is None:
            return None
        span = box.start, min(box.end, content.size)
    return span


def sample_entry(content: BlockCache, stream: int) -> Box | None:
    """The first sample entry of the stream with that index."""
    stsd = find(content, _track(content, _movie(content), stream), b"mdia", b"minf", b"stbl", b"stsd")
    if stsd is None:
        return None
    return next(boxes(content, stsd[0] + 8, stsd[1]), None)


def entry_child(content: BlockCache, entry: Box, *kinds: bytes) -> Box | None:
    """The first box of those kinds within a visual sample entry."""
    found = children(content, (entry.start + _VISUAL_FIELDS, entry.end))
    return next((box for box in found if box.kind in kinds), None)


def edited_duration(content: BlockCache, stream: int) -> Fraction | None:
    """The seconds of the stream that its edit list shows, if it has one that says (ISO/IEC 14496-12, 8.6.6)."""
    moov = _movie(content)
    elst = find(content, _track(content, moov, stream), b"edts", b"elst")
    mvhd = find(content, moov, b"mvhd")
    # The edit list of a fragmented file may have been written when it had only its first fragment.
    if elst is None or mvhd is None or find(content, moov, b"mvex"):
        return None
    has_wide_times = content.read(mvhd[0], 1) == b"\1"
    timescale_at = 20 if has_wide_times else 12
    ticks_per_second = int.from_bytes(content.read(mvhd[0] + timescale_at, 4))
    if content.read(elst[0], 1) == b"\1":  # Version 1 has 64-bit times.
        row = struct.Struct(">Qq4x")
    else:
        row = struct.Struct(">Ii4x")
    count = (elst[1] - elst[0] - 8) // row.size
    if not ticks_per_second or not 0 < count <= _MOST_EDITS:
        return None
    edits = row.iter_unpack(content.read(elst[0] + 8, count * row.size))
    return Fraction(sum(length for length, start in edits if start != _EMPTY_EDIT), ticks_per_second) or None


def _movie(content: BlockCache) -> Span:
    """The body of the moov box, or an empty span."""
    return find(content, (0, content.size), b"moov") or (0, 0)


def _track(content: BlockCache, moov: Span, stream: int) -> Span:
    """The body of that stream's trak box, or an empty span."""
    tracks = (box for box in children(content, moov) if box.kind == b"trak")
    track = next(itertools.islice(tracks, stream, None), None)
    if track is None:
        return 0, 0
    return track.start, min(track.end, content.size)


def usual_entry_type(content: BlockCache, entry: Box) -> tuple[int, bytes] | None:
    """The offset of the entry's type, and the type that goes with its configuration record."""
    record = entry_child(content, entry, *_ENTRY_FOR_RECORD)
    if record is None:
        return None
    return entry.start - 4, _ENTRY_FOR_RECORD[record.kind]


def clean_aperture(content: BlockCache, entry: Box) -> Cropping | None:
    """The entry's clap box (ISO/IEC 14496-12, 12.1.4). Its offsets are from the centre of the picture."""
    clap = find(content, (entry.start + _VISUAL_FIELDS, entry.end), b"clap")
    if clap is None or clap[1] - clap[0] < 32:
        return None
    values = struct.unpack(">8i", content.read(clap[0], 32))
    if not all(values[1::2]):
        return None
    width, height, across, down = map(Fraction, values[::2], values[1::2])
    whole_width, whole_height = struct.unpack(">2H", content.read(entry.start + 24, 4))
    top = int((whole_height - height) / 2 + down)
    left = int((whole_width - width) / 2 + across)
    return Cropping((whole_height, whole_width), top, left, round(height), round(width))


def fragment_breaks(content: BlockCache, track: int, positions: Ints) -> list[int]:
    """The offsets at which a fragmented file lost samples of the track. ``positions`` are those that were read."""
    breaks = []
    fragment = None
    end = 0
    found = np.sort(positions)
    for box in boxes(content, 0, content.size):
        if box.kind == b"moof":
            fragment = box
        elif box.kind == b"mdat" and box.end > box.start:
            is_unread = found.searchsorted(box.start) == found.searchsorted(box.end)
            if is_unread and end > found[0] and (fragment is None or _may_hold(content, fragment, track)):
                breaks.append(box.start)
            fragment = None
        end = content.size if box.kind == b"mfra" else box.end
    # An mfra box ends the fragments, so what follows it doesn't matter.
    if fragment or end + 8 <= content.size:
        return [*breaks, min(end, content.size)]
    return breaks


def skipped_fragments(content: BlockCache) -> list[int]:
    """The offsets of the fragments whose numbers skip, as where a download of segments left one out."""
    offsets = []
    numbers = []
    for box in boxes(content, 0, content.size):
        header = None
        if box.kind == b"moof":
            header = find(content, box[1:], b"mfhd")
        if header is not None:
            offsets.append(box.start)
            numbers.append(int.from_bytes(content.read(header[0] + 4, 4)))
    steps = np.diff(numbers)
    # The numbers need only rise, so a skip says nothing unless this writer counts by one.
    if not (steps == 1).any():
        return []
    return [offsets[place + 1] for place in np.flatnonzero(steps > 1).tolist()]


def _may_hold(content: BlockCache, fragment: Box, track: int) -> bool:
    """Whether a moof box lists the track, or is too damaged to tell."""
    trafs = [box for box in children(content, fragment[1:]) if box.kind == b"traf"]
    headers = [find(content, traf[1:], b"tfhd") for traf in trafs]
    return not headers or any(
        header is None or int.from_bytes(content.read(header[0] + 4, 4)) == track for header in headers
    )
