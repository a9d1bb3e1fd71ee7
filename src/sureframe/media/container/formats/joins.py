"""Follows the video of a transport stream from one PID to another, as where recordings were joined.

FFmpeg takes each PID for a stream of its own. So it is shown bytes in which all the video has the first PID, and is
then like any other joined file.
"""

from __future__ import annotations

import bisect
from typing import NamedTuple

import numpy as np

from sureframe.media.container.formats import programs, transport
from sureframe.media.container.formats.programs import Listed, Part, ProgramMap
from sureframe.media.container.packets import Packets
from sureframe.storage.block_cache import BlockCache

_NULL_PID = 0x1FFF
_CODECS = {
    0x01: "mpeg2video",
    0x02: "mpeg2video",
    0x10: "mpeg4",
    0x1B: "h264",
    0x24: "hevc",
    0x33: "vvc",
    0x42: "cavs",
    0xD1: "dirac",
    0xEA: "vc1",
}
"""By stream_type."""
_PACKETS_TO_FIND_STEP = 3


class Join(NamedTuple):
    """From the packet at ``start`` on, the video has this PID."""

    start: int
    stride: int
    pid: int
    is_readable: bool = True
    """False if its codec is not the first recording's."""


def find_joins(content: BlockCache, pid: int) -> tuple[Join, ...]:
    """The first recording's video and each change, or nothing if there is none. ``pid`` is FFmpeg's choice."""
    maps = _changed_maps(content)
    first = _first_video(maps, pid)
    if first is None:
        return ()
    place, video = first
    first_codec = _CODECS[video.kind]
    number = maps[place].number
    joins = [Join(0, maps[place].stride, video.pid)]
    for table in maps[place + 1 :]:
        is_another_program = table.number != number and number in table.programs
        videos = _videos(table)
        if is_another_program or not videos:
            continue
        number = table.number
        video = next((one for one in videos if one.pid == joins[-1].pid), videos[0])
        join = Join(table.start, table.stride, video.pid, _CODECS[video.kind] == first_codec)
        if (join.pid, join.is_readable) != (joins[-1].pid, joins[-1].is_readable):
            joins.append(join)
    if len(joins) == 1:
        return ()
    return tuple(joins)


def may_be_joined(content: BlockCache, pid: int, packets: Packets) -> bool:
    """A quick test, given all the packets of that PID. Another recording lies before, after or between them."""
    starts = packets.position[packets.position >= 0]
    if not len(starts):
        return True
    holes = [Part(0, starts.item(0)), Part(starts.item(-1), content.size)]
    if len(starts) > 1:
        # Each 184 bytes of a picture take a packet of 188, or more with a time code.
        unexplained = np.diff(starts) - 1.1 * packets.size[packets.position >= 0][:-1]
        widest = int(unexplained.argmax())
        holes.append(Part(starts.item(widest), starts.item(widest + 1)))
    tables = (table for hole in holes for table in programs.program_maps(programs.content_of(content, hole)))
    return any(video.pid != pid for table in tables for video in _videos(table))


def video_ids(joins: tuple[Join, ...], pid: int) -> list[tuple[int, int]]:
    """What ``programs.parts`` takes. ``pid`` is the video's if there are no joins."""
    return [(join.start, join.pid) for join in joins] or [(0, pid)]


def with_one_pid(content: BlockCache, joins: tuple[Join, ...]) -> BlockCache:
    """The file, but wherever the video has another PID, it gets the first, and all other packets are null ones."""
    if not joins:
        return content
    starts = [join.start for join in joins]
    ends = [*starts[1:], content.size]

    def fetch(at: int, count: int) -> bytes:
        data = bytearray(content.read(at, count))
        # A packet's PID follows its first byte, so a packet that starts just before may have it here.
        first = max(0, bisect.bisect_right(starts, at - 2) - 1)
        for number in range(first, bisect.bisect_left(starts, at + count)):
            join = joins[number]
            if join.pid != joins[0].pid or not join.is_readable:
                _renumber(data, at, content, join, ends[number], joins[0].pid)
        return bytes(data)

    return BlockCache(fetch, content.size, content.heartbeat, remote=False)


def _renumber(data: bytearray, at: int, content: BlockCache, join: Join, end: int, new_pid: int) -> None:
    """Change the PIDs of one recording's packets in ``data``, which holds the file's bytes from ``at``."""
    end = min(end, at + len(data))
    skipped = max(0, (at - join.start) // join.stride - _PACKETS_TO_FIND_STEP)
    for run_start, stride, packets in transport.runs(content, join.start + skipped * join.stride):
        if run_start >= end:
            return
        headers = packets[:, 1:3].tolist()
        for start, (high, low) in zip(range(run_start, end, stride), headers, strict=False):
            pid = _NULL_PID
            if join.is_readable and (high & 31) << 8 | low == join.pid:
                pid = new_pid
            for offset, value in ((start + 1 - at, high & 0xE0 | pid >> 8), (start + 2 - at, pid & 255)):
                if 0 <= offset < len(data):
                    data[offset] = value


def _changed_maps(content: BlockCache) -> list[ProgramMap]:
    """The program maps, without those that only repeat their program's last one."""
    maps: list[ProgramMap] = []
    latest: dict[int, ProgramMap] = {}
    for table in programs.program_maps(content):
        if maps and table.programs != maps[-1].programs:
            latest.clear()
        known = latest.get(table.number)
        if table.streams and (known is None or known.streams != table.streams):
            latest[table.number] = table
            maps.append(table)
        if len(maps) == programs.MOST_PARTS:
            break
    return maps


def _first_video(maps: list[ProgramMap], pid: int) -> tuple[int, Listed] | None:
    """The stream with that PID if the first recording has it, or else its first video. Also gives its map's place."""
    if not any(video.pid == pid for table in maps for video in _videos(table)):
        return None
    found: list[tuple[int, Listed]] = []
    for place, table in enumerate(maps):
        if found:
            earlier = maps[found[0][0] : place]
            if table.programs != earlier[0].programs or any(one.number == table.number for one in earlier):
                break
        found += [(place, video) for video in _videos(table)]
    return next((one for one in found if one[1].pid == pid), found[0])


def _videos(table: ProgramMap) -> list[Listed]:
    return [stream for stream in table.streams if stream.kind in _CODECS]
