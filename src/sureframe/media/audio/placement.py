"""Says where on the video's clock each packet's audio belongs. Nothing here reads a file.

Audio follows on from the packet before, whatever its timestamp says, until the timestamps differ from the count of
samples by much and for long. Only then was there a real gap, or a join.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sureframe.media.audio.packets import SHORTEST_LOSS, SUSPECT, AudioPackets
from sureframe.media.container.packets import UNSET
from sureframe.media.index.describe import SPLICED
from sureframe.media.index.frame_index import FrameIndex
from sureframe.sampling.timeline import Bools, Ints

Seconds = NDArray[np.float64]

_LASTING = 32
"""A change in the timestamps that is taken back within this many packets is wobble. It is a power of two."""
_SHORTEST_GAP = 0.04
_MOST_DRIFT = 0.1
"""Audio that has drifted this far from its timestamps is put back on them, before viewers would notice."""
_STEADY = 0.002
"""Timestamps that are only rounded stay this close to the count of samples."""
_STEADY_PACKETS = 8
_JUMP = 0.5
"""A step that is no wobble, if it is in a broadcast stream, or takes the pictures' timestamps back."""
_SPLICE = 0.1
_LONGEST_REORDER = 3
"""In frames, with room for rounding."""
_SEARCHED = 4096
_WRAP = 2**33 / 90_000
"""A broadcast stream's clock starts again after this many seconds."""


class Stretch(NamedTuple):
    """Packets of one rate whose audio is unbroken."""

    first: int
    stop: int
    start: float
    """The first sample's time on the video's clock."""
    heard_from: float
    heard_until: float
    """The run is heard only between these times, since other recordings have the rest of the video."""


class Recording(NamedTuple):
    """Frames whose timestamps don't jump."""

    start: float
    end: float
    """Both are on the video's clock."""
    shift: float
    """What to add to those times to get the container's."""
    first_byte: int
    end_byte: int


def place(
    packets: AudioPackets, part_starts: list[int], index: FrameIndex, time_base: Fraction
) -> list[Stretch]:
    """``part_starts`` has the first packet of each part of the file. ``time_base`` is the video stream's."""
    with_samples = np.flatnonzero(packets.samples)
    if not len(with_samples):
        return []
    is_spliced = index.info.container in SPLICED
    lengths = packets.samples[with_samples] / packets.rate[with_samples]
    counted = np.cumsum(lengths) - lengths
    offsets = _offsets(packets.nanoseconds[with_samples], counted, index.info.start_time)
    if index.info.container == "avi" and len(offsets) > 1:
        # FFmpeg delays an AVI's audio by the pictures' reordering, with empty chunks after the first. It can't
        # delay the pictures to match.
        delay = offsets[1] - offsets[0]
        if 0 < delay < _LONGEST_REORDER / index.info.fps:
            offsets[1:] -= delay
    is_start = _steps(offsets, _is_near_damage(packets, with_samples), is_spliced=is_spliced)
    firsts_of_parts = with_samples.searchsorted(part_starts)
    is_start[firsts_of_parts[firsts_of_parts < len(with_samples)]] = True
    recordings = _recordings(index, time_base)
    positions = np.maximum.accumulate(packets.position)[with_samples]
    rate_changes = np.flatnonzero(np.diff(packets.rate[with_samples])) + 1
    runs = []
    for first, stop in _unbroken(offsets, is_start):
        changes = rate_changes[rate_changes.searchsorted(first, "right") : rate_changes.searchsorted(stop)]
        for recording in recordings.holding(positions[first:stop]):
            shift = offsets[first] - recording.shift
            if is_spliced:
                shift -= _WRAP * round((shift + counted[first] - recording.start) / _WRAP)
            for begins, ends in itertools.pairwise([first, *changes.tolist(), stop]):
                start = float(counted[begins] + shift)
                packet_range = int(with_samples[begins]), int(with_samples[ends - 1]) + 1
                runs.append(Stretch(*packet_range, start, recording.start, recording.end))
    return runs


def _offsets(nanoseconds: Ints, counted: Seconds, default: float) -> Seconds:
    """Each packet's time less the length of the audio before it. It stays the same while the audio is unbroken."""
    timed = np.flatnonzero(nanoseconds != UNSET)
    if not len(timed):
        return np.full(len(counted), default)
    # A timestamp that repeats the one before says nothing. Some muxers give every packet the same.
    timed = timed[np.append(True, np.diff(nanoseconds[timed]) != 0)]
    latest_timed = timed[np.maximum(0, timed.searchsorted(np.arange(len(counted)), "right") - 1)]
    offsets: Seconds = nanoseconds[latest_timed] / 1e9 - counted[latest_timed]
    return offsets


def _is_near_damage(packets: AudioPackets, with_samples: Ints) -> Bools:
    """For each packet that has audio, whether it or any since the last such packet is suspect."""
    suspects = np.cumsum(packets.flags & SUSPECT)[with_samples]
    is_near: Bools = np.diff(suspects, prepend=0) > 0
    return is_near


def _steps(offsets: Seconds, is_near_damage: Bools, *, is_spliced: bool) -> Bools:
    """Whether the offsets from each packet on lie clear of all those before it."""
    least_before, most_before = (bound[::-1][:-1] for bound in _bounds_ahead(offsets[::-1]))
    least_after, most_after = (bound[1:] for bound in _bounds_ahead(offsets))
    shortest_gap = np.where(is_near_damage[1:] | is_spliced, SHORTEST_LOSS, _SHORTEST_GAP)
    is_step = (least_after - most_before > shortest_gap) | (least_before - most_after > _SHORTEST_GAP)
    if is_spliced:
        is_step |= np.abs(np.diff(offsets)) > _JUMP
    return np.append(True, is_step)


def _seams(offsets: Seconds) -> Bools:
    """Whether each packet follows a step between steady timestamps, as a lost packet or a join of clips leaves."""
    least, most = _bounds_ahead(offsets, _STEADY_PACKETS)
    starts_steady = most - least <= _STEADY
    # Timestamps may not go back, so a muxer spreads an overlap over two packets. The one between is not judged.
    lead = _STEADY_PACKETS + 1
    follows_steady = np.zeros(len(offsets), bool)
    follows_steady[lead:] = starts_steady[:-lead]
    has_moved = np.abs(np.diff(offsets, prepend=offsets[0])) > _STEADY
    is_seam: Bools = follows_steady & has_moved & starts_steady
    return is_seam


def _bounds_ahead(values: Seconds, count: int = _LASTING) -> tuple[Seconds, Seconds]:
    """The least and the most of the ``count`` values from each one on. The count is a power of two."""
    least = values.copy()
    most = values.copy()
    reach = 1
    while reach < count:
        least[:-reach] = np.minimum(least[:-reach], least[reach:])
        most[:-reach] = np.maximum(most[:-reach], most[reach:])
        reach *= 2
    return least, most


def _unbroken(offsets: Seconds, is_start: Bools) -> Iterator[tuple[int, int]]:
    """The stretches between steps, divided again wherever the audio has drifted too far."""
    least, most = _bounds_ahead(offsets)
    # The audio is broken at a seam in any case, so it is put back on its timestamps there at no cost.
    allowed = np.where(_seams(offsets), SHORTEST_LOSS, _MOST_DRIFT)
    # The last few packets are too few to tell drift from wobble.
    judged = len(offsets) - _LASTING
    for first, stop in itertools.pairwise([*np.flatnonzero(is_start).tolist(), len(offsets)]):
        start = first
        at = first + 1
        while at < min(stop, judged):
            ahead = slice(at, min(at + _SEARCHED, stop, judged))
            drift = np.maximum(least[ahead] - offsets[start], offsets[start] - most[ahead])
            drifted = np.flatnonzero(drift > allowed[ahead])
            if len(drifted):
                yield start, at + int(drifted[0])
                start = at + int(drifted[0])
                at = start + 1
            else:
                at = ahead.stop
        yield start, stop


class _Recordings:
    """Recordings in order. Each has the bytes up to the next one's first picture."""

    def __init__(self, recordings: list[Recording]) -> None:
        self._recordings = recordings
        self._first_bytes = np.array([one.first_byte for one in recordings])
        self._middles = np.array([(one.first_byte + one.end_byte) // 2 for one in recordings])

    def holding(self, positions: Ints) -> list[Recording]:
        """Those whose audio these packets are.

        Timestamps may repeat, so bytes decide. The ends of a run may lie among the pictures of its neighbours.
        """
        home = max(0, int(self._first_bytes.searchsorted(positions[len(positions) // 2], "right")) - 1)
        covered = range(*self._middles.searchsorted([positions[0], positions[-1]]).tolist())
        return [self._recordings[number] for number in sorted({home, *covered})]


def _recordings(index: FrameIndex, time_base: Fraction) -> _Recordings:
    """Joined files have timestamps that jump, where the timeline runs on."""
    timeline = index.timeline
    positions = np.maximum.accumulate(index.packets.position)
    last_byte = int(positions[-1] + index.packets.size[-1])
    whole = Recording(0.0, float(timeline.duration), index.info.start_time, 0, last_byte)
    if not index.counted:
        return _Recordings([whole])
    pts = np.where(index.packet_of < 0, UNSET, index.packets.pts[index.packet_of])
    timed = np.flatnonzero(pts != UNSET)
    shifts = pts[timed] * float(time_base) - timeline.seconds(timed)
    steps = np.diff(shifts)
    if index.info.container in SPLICED:
        is_jump = np.abs(steps) > _SPLICE
    else:
        is_jump = steps < -_JUMP
    recordings = [whole]
    for place in (np.flatnonzero(is_jump) + 1).tolist():
        start = float(timeline.time_of(timed[place]))
        byte = max(recordings[-1].first_byte, int(positions[index.packet_of[timed[place]]]))
        recordings[-1] = recordings[-1]._replace(end=start, end_byte=byte)
        recordings.append(Recording(start, whole.end, float(shifts[place]), byte, last_byte))
    return _Recordings(recordings)
