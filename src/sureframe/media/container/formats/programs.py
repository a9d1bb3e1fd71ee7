"""Divides an MPEG transport or program stream where its list of streams changes, as it may where files were joined.

FFmpeg settles each stream's codec when it opens a file, and PyAV shows no stream that appears later. So each part
is opened as a file of its own. The tables are in H.222.0, 2.4.4 and 2.5.3.
"""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sureframe.media.container.formats import transport
from sureframe.media.container.formats.checksums import crc32_msb
from sureframe.storage.block_cache import BlockCache

MOST_PARTS = 10_000
"""The rest of a file belongs to the last of these."""
_PROGRAM_MAP = 2
_CHUNK = 1 << 20
_HEAD = 1 << 18
# A pack header of MPEG-1 or MPEG-2, and the system header that follows it.
_SYSTEM_HEADER = re.compile(rb"\x00\x00\x01\xba(?:.{8}|.{10}\xff{0,7})\x00\x00\x01\xbb(..)", re.DOTALL)
_LONGEST_SYSTEM_HEADER = 256


class Part(NamedTuple):
    start: int
    end: int
    ids: tuple[int, ...] = ()
    """In a transport stream, the PIDs of the video's program."""


class Listed(NamedTuple):
    """A stream, as a transport stream's program map lists it."""

    pid: int
    kind: int
    descriptors: bytes


class ProgramMap(NamedTuple):
    start: int
    """The offset of its packet, or of the association table's if that comes right before."""
    stride: int
    part_start: int
    """Where a file that began with the latest association table would start."""
    number: int
    streams: list[Listed]
    programs: tuple[int, ...]
    """The numbers of all the programs in the latest association table."""


def parts(content: BlockCache, container: str, video_ids: Sequence[tuple[int, int]]) -> list[Part]:
    """The file's parts, in order. A file of any other container is one part.

    ``video_ids`` has each PID of the video, after the offset from which it holds. The first offset is 0.
    """
    found = [Part(0, content.size)]
    previous = None
    for at, ids, kinds in _stream_lists(content, container, video_ids):
        if previous is None:
            found = [Part(0, content.size, ids)]
        elif (ids, kinds) != previous and at > found[-1].start:
            found[-1] = found[-1]._replace(end=at)
            found.append(Part(at, content.size, ids))
        if len(found) == MOST_PARTS:
            break
        previous = ids, kinds
    return found


def content_of(content: BlockCache, part: Part) -> BlockCache:
    if (part.start, part.end) == (0, content.size):
        return content

    def fetch(at: int, count: int) -> bytes:
        return content.read(part.start + at, count)

    return BlockCache(fetch, part.end - part.start, content.heartbeat, remote=False)


def descriptor(content: BlockCache, pid: int, tag: int) -> bytes:
    """The body of a stream's descriptor with that tag, if a program map near the start gives it one."""
    maps = program_maps(content_of(content, Part(0, min(content.size, _HEAD))))
    descriptors = next((one.descriptors for table in maps for one in table.streams if one.pid == pid), b"")
    while len(descriptors) >= 2:
        end = 2 + descriptors[1]
        if descriptors[0] == tag:
            return descriptors[2:end]
        descriptors = descriptors[end:]
    return b""


def program_maps(content: BlockCache) -> Iterator[ProgramMap]:
    association = 0
    part_start = 0
    numbers: tuple[int, ...] = ()
    parse_association = functools.lru_cache(maxsize=4)(_programs_in)
    parse_map = functools.lru_cache(maxsize=64)(_listed_in)
    for at, stride, packets in transport.runs(content, 0):
        starts = np.flatnonzero(packets[:, 1] & 64)
        has_adaptation = packets[starts, 3] & 32 > 0
        payloads = np.minimum(186, 4 + np.where(has_adaptation, 1 + packets[starts, 4].astype(int), 0))
        is_association = (packets[starts, 1] & 31 == 0) & (packets[starts, 2] == 0)
        is_map = (packets[starts, payloads] == 0) & (packets[starts, payloads + 1] == _PROGRAM_MAP)
        for place in np.flatnonzero(is_association | is_map).tolist():
            row = int(starts[place])
            offset = at + stride * row
            section = packets[row, payloads[place] + 1 :].tobytes()
            if is_association[place]:
                association = offset
                # Blu-ray's packets have a time code before the sync byte.
                time_code = 4 if stride == 192 else 0
                part_start = max(0, offset - time_code)
                numbers = parse_association(section) or numbers
                continue
            if offset - association <= stride * len(numbers):
                offset = association
            number = int.from_bytes(section[3:5])
            yield ProgramMap(offset, stride, part_start, number, parse_map(section), numbers)


def _section_length(section: bytes) -> int:
    """0 if the section is damaged. One that runs on into the next packet can't be checked."""
    length = 3 + (int.from_bytes(section[1:3]) & 0xFFF)
    if length <= len(section) and crc32_msb(section[:length], 0xFFFFFFFF):
        return 0
    return length


def _programs_in(section: bytes) -> tuple[int, ...]:
    """The numbers of the programs that an association table lists."""
    end = min(len(section), _section_length(section) - 4)
    return tuple(int.from_bytes(section[at : at + 2]) for at in range(8, end - 3, 4))


def _listed_in(section: bytes) -> list[Listed]:
    """Nothing if the section is damaged. One that runs on into the next packet is read as far as this one goes."""
    length = _section_length(section)
    streams = []
    at = 12 + (int.from_bytes(section[10:12]) & 0xFFF)
    while at + 5 <= min(len(section), length - 4):
        end = at + 5 + (int.from_bytes(section[at + 3 : at + 5]) & 0xFFF)
        pid = int.from_bytes(section[at + 1 : at + 3]) & 0x1FFF
        streams.append(Listed(pid, section[at], section[at + 5 : end]))
        at = end
    return streams


def _stream_lists(
    content: BlockCache, container: str, video_ids: Sequence[tuple[int, int]]
) -> Iterator[tuple[int, tuple[int, ...], bytes]]:
    """Each list of streams: its offset, the PIDs in it, and bytes that differ if the kinds of stream do."""
    if container == "mpegts":
        offsets = [offset for offset, _ in video_ids]
        for table in program_maps(content):
            ids = tuple(stream.pid for stream in table.streams)
            _, video_id = video_ids[bisect.bisect_right(offsets, table.start) - 1]
            if video_id in ids:
                yield table.part_start, ids, bytes(stream.kind for stream in table.streams)
    elif container == "mpeg":
        for start in range(0, content.size, _CHUNK):
            data = content.read(start, _CHUNK + _LONGEST_SYSTEM_HEADER)
            for header in _SYSTEM_HEADER.finditer(data):
                body = data[header.end() : header.end() + int.from_bytes(header[1])]
                stream_ids = body[6::3]
                # A Video CD lists its video and its audio in separate headers.
                if header.start() < _CHUNK and len(stream_ids) > 1:
                    yield start + header.start(), (), stream_ids
