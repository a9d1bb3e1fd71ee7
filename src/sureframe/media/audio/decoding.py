"""Decodes audio packets by their numbers. A seek is only a hint: each packet is checked against the index."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import av
import numpy as np

from sureframe.media.audio.index import AudioIndex
from sureframe.media.audio.packets import DRAIN, NEW_SETUP
from sureframe.media.audio.track import Track
from sureframe.media.bitstream.base import RANDOM_ACCESS, IndexUnreliable
from sureframe.media.container.packets import UNSET
from sureframe.media.decode.video import Video
from sureframe.media.index.describe import SPLICED

_PRE_ROLL = 1.0
"""Seconds decoded before the wanted packets, since a decoder's first output after a seek is wrong."""
_PRE_ROLL_PACKETS = 4
_NEAR_START = 10.0
"""Packets within this many seconds of the start are decoded from there, so that even noise that the codec makes up
is the same as in the whole."""
_LEAD_PACKETS = 16
"""A seek aims this far before its packet, since the first ones after it may be partial or untimed."""


def decode(
    video: Video, index: AudioIndex, wanted: range, *, may_seek: bool
) -> Generator[tuple[int, list[av.AudioFrame] | None], None, None]:
    """Each packet's number and frames, which are None if it is damaged. The packets must be of one part.

    Raises IndexUnreliable if the packets are not those of the index.
    """
    part = bisect.bisect_right(index.part_starts, wanted.start) - 1
    first_of_part = index.part_starts[part]
    first = _with_pre_roll(index, first_of_part, wanted.start)
    flags = index.packets.flags
    found = None
    if may_seek and first - first_of_part > _LEAD_PACKETS and not (flags[:first] & NEW_SETUP).any():
        with closing(Track(video, index.parts[part], index.track)) as track:
            found = _seek(track, video, index, first_of_part, first)
            if found is not None:
                yield from _decode_from(track, index, *found, first, wanted)
    if found is None:
        with closing(Track(video, index.parts[part], index.track)) as track:
            yield from _decode_from(track, index, first_of_part, track.packets(), first, wanted)


def _with_pre_roll(index: AudioIndex, first_of_part: int, first: int) -> int:
    before = index.samples_before
    rate = int(index.packets.rate[first])
    if before[first] - before[first_of_part] <= _NEAR_START * rate:
        return first_of_part
    by_time = int(before.searchsorted(before[first] - _PRE_ROLL * rate, "right")) - 1
    return max(first_of_part, min(by_time, first - _PRE_ROLL_PACKETS))


def _decode_from(
    track: Track, index: AudioIndex, at: int, packets: Iterator[Any], first_decoded: int, wanted: range
) -> Iterator[tuple[int, list[av.AudioFrame] | None]]:
    """``at`` is the number of the next of ``packets``."""
    sizes = index.packets.size
    flags = index.packets.flags
    for number in range(at, wanted.stop):
        packet = None
        if not flags.item(number) & DRAIN:
            packet = next(packets, None)
            if packet is None or packet.size != sizes.item(number):
                raise IndexUnreliable("the track's packets differ from its index")
        if number in wanted:
            yield number, track.decode(packet)
        elif number >= first_decoded or flags.item(number) & NEW_SETUP:
            track.decode(packet)


def _seek(
    track: Track, video: Video, index: AudioIndex, first_of_part: int, target: int
) -> tuple[int, Iterator[Any]] | None:
    """Land at or before the target. Returns the number of the next packet, and the packets from there on."""
    positions = np.maximum.accumulate(index.packets.position[first_of_part : target + 1])
    # Several packets may share a position, so only the first of them can be recognised.
    landmarks = first_of_part + 1 + np.flatnonzero(np.diff(positions) > 0)
    if len(landmarks) < 2:
        return None
    aim = max(first_of_part, min(int(landmarks[-2]), target - _LEAD_PACKETS))
    landmark_positions = index.packets.position[landmarks]
    for has_moved in _seeks(track, video, index, aim, int(positions[aim - first_of_part])):
        if not has_moved:
            continue
        packets = track.packets()
        previous = None
        for packet in packets:
            position = track.position_of(packet)
            if position > landmark_positions[-1]:
                break
            number = int(landmarks[landmark_positions.searchsorted(position)])
            if previous is not None and position != previous and _is_packet(index, number, position, packet):
                return number, itertools.chain([packet], packets)
            previous = position
    return None


def _is_packet(index: AudioIndex, number: int, position: int, packet: Any) -> bool:
    listed = index.packets
    pts = UNSET if packet.pts is None else packet.pts
    found = position, packet.size, pts
    return found == (listed.position.item(number), listed.size.item(number), listed.pts.item(number))


def _seeks(track: Track, video: Video, index: AudioIndex, aim: int, position: int) -> Iterator[bool]:
    """Make one seek after another, each of which may land just before that packet. Yields whether each worked."""
    if track.format in SPLICED:  # Timestamps may repeat, so only bytes say where a packet is.
        yield track.seek_to_byte(position - (1 << 16))
        return
    pts = index.packets.pts.item(aim)
    if track.format in ("mov", "avi", "ogg") and pts != UNSET:
        yield track.seek(pts, track.stream)
    # Other containers index only their keyframes. Audio may be stored well before or after its pictures, so the
    # keyframe must be the earlier both in the file and in time.
    pictures = video.index.packets
    times = np.where(pictures.pts == UNSET, pictures.dts, pictures.pts)
    is_usable = (pictures.flags & RANDOM_ACCESS > 0) & (times != UNSET) & (pictures.position <= position)
    if index.packets.nanoseconds[aim] != UNSET:
        is_usable &= times * float(index.video_time_base) <= index.packets.nanoseconds[aim] / 1e9
    keyframes = times[is_usable][::-1]
    if video.index.info.stream < len(track.container.streams):
        for step in (0, 1, 3, 15):
            if step < len(keyframes):
                yield track.seek(int(keyframes[step]), track.container.streams[video.index.info.stream])
