"""Reads the sound under a range of frames, from the file that the worker has open, on the video's clock."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
from av.stream import Discard, Disposition
from numpy.typing import NDArray

from sureframe.audio.losses import LossFinder
from sureframe.audio.mixing import Mixer
from sureframe.audio.options import Audio, Sound
from sureframe.container.demuxer import open_for_audio
from sureframe.container.packets import UNSET
from sureframe.decode.video import Video
from sureframe.index.describe import SPLICED
from sureframe.index.frame_index import FrameIndex

_PRE_ROLL = 0.25
"""Seconds decoded before the span, since a decoder's first output after a seek is wrong."""
_POST_ROLL = 0.05
_INTERLEAVING = 2.0
"""The most seconds by which a broadcast stream's sound comes before or after its pictures in the file."""
_SPLICE = 0.1
_MOST_ERRORS_IN_A_ROW = 64


class _Part(NamedTuple):
    """Frames whose timestamps don't jump."""

    frames: range
    clock: float
    """The first one's time on the container's clock."""


def silence(wanted: Audio, index: FrameIndex, frames: range) -> NDArray[np.float32]:
    seconds = index.timeline.end_of(frames[-1]) - index.timeline.time_of(frames[0])
    return np.zeros((wanted.channels, round(seconds * wanted.rate)), np.float32)


def read_audio(wanted: Audio, samples: range, video: Video) -> Sound:
    timeline = video.index.timeline
    first, last = timeline.on_screen(Fraction(at, wanted.rate) for at in (samples.start - 1, samples.stop))
    first = max(0, int(first))
    sound = _read(wanted, range(first, int(last) + 1), video)
    skipped = max(0, samples.start - round(timeline.time_of(first) * wanted.rate))
    out = np.zeros((wanted.channels, len(samples)), np.float32)
    kept = sound.samples[:, skipped : skipped + len(samples)]
    out[:, : kept.shape[1]] = kept
    return Sound(out, sound.warning)


def read_sound(wanted: Audio, frames: range, video: Video) -> Sound:
    return _read(wanted, frames, video)


def _read(wanted: Audio, frames: range, video: Video) -> Sound:
    index, timeline = video.index, video.index.timeline
    out, start, damaged = silence(wanted, index, frames), timeline.time_of(frames[0]), list[float]()
    with open_for_audio(video.content) as container:
        decodable = [track for track in container.streams.audio if track.codec_context is not None]
        flagged = [track for track in decodable if track.disposition & Disposition.default]
        stream: Any = next(iter(flagged or decodable), None)
        if stream is None:
            return Sound(out, "the sound can't be decoded: this FFmpeg build has no decoder for it")
        stream.codec_context.thread_count = 1
        for part in _parts(index, frames):
            begins, ends = timeline.time_of(part.frames[0]), timeline.end_of(part.frames[-1])
            span = slice(round((begins - start) * wanted.rate), round((ends - start) * wanted.rate))
            mixer, end = Mixer(out[:, span], part.clock, wanted), part.clock + float(ends - begins)
            for time in _decode(container, stream, video, part, end, mixer):
                if part.clock - _POST_ROLL <= time < end:
                    damaged.append(max(0.0, time - part.clock) + float(begins))
    video.content.check()
    if not np.isfinite(out).all():
        damaged.append(float(start) + int(np.isfinite(out).all(0).argmin()) / wanted.rate)
        out[~np.isfinite(out)] = 0
    return Sound(
        out, f"the sound is damaged from {min(damaged):.2f} s, and is silent there" if damaged else ""
    )


def _parts(index: FrameIndex, frames: range) -> Iterator[_Part]:
    """Joined broadcast streams have timestamps that jump, where the timeline runs on."""
    times = index.timeline.seconds(np.arange(frames.start, frames.stop))
    shifts = np.full(len(times), index.info.start_time)
    if index.info.container in SPLICED and index.counted:
        pts = np.where(index.packet_of < 0, UNSET, index.packets.pts[index.packet_of])
        if len(timed := np.flatnonzero(pts != UNSET)):
            # A frame with no timestamp belongs with the last that had one.
            known = timed[
                np.maximum(0, timed.searchsorted(np.arange(frames.start, frames.stop), "right") - 1)
            ]
            shifts = pts[known] / 90_000 - index.timeline.seconds(known)
    bounds = [0, *(np.flatnonzero(np.abs(np.diff(shifts)) > _SPLICE) + 1).tolist(), len(times)]
    for first, last in itertools.pairwise(bounds):
        yield _Part(frames[first:last], float(times[first] + shifts[first]))


def _decode(
    container: Any, stream: Any, video: Video, part: _Part, end: float, mixer: Mixer
) -> Iterator[float]:
    """Give the mixer the part's sound, and yield the time of each packet that is damaged."""
    position, losses = -1, LossFinder(video, stream, part.clock)
    time_base, time = stream.time_base.numerator / stream.time_base.denominator, None
    first_byte, last_byte = _seek(container, stream, video.index, part)
    for packet in _packets(container, stream):
        video.content.heartbeat.beat()
        if packet is None:
            yield part.clock if time is None else time
            continue
        stamp = None if packet.pts is None else packet.pts * time_base
        time, position = time if stamp is None else stamp, position if packet.pos is None else packet.pos
        if (lost := losses.before(packet, stamp, end)) is not None:
            yield lost
        is_late = time is not None and time > end + _POST_ROLL
        # Late sound that comes before the part's pictures belongs to the recording before.
        if position > last_byte >= 0 or (is_late and position >= first_byte):
            break
        if time is None or is_late or time + (packet.duration or 0) * time_base < part.clock - _PRE_ROLL:
            continue
        try:
            frames = (
                [] if packet.is_corrupt and video.index.info.container not in SPLICED else packet.decode()
            )
        except av.FFmpegError:
            frames = []
            yield time
        else:
            yield from [time] * (packet.is_corrupt and not frames)
        for frame in frames:
            mixer.add(frame, None if frame.pts is None else frame.pts * time_base)
    mixer.flush()


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    """None stands for data that the demuxer rejects."""
    failures = 0
    while failures < _MOST_ERRORS_IN_A_ROW:
        try:
            for packet in container.demux(stream):
                if packet.size:
                    failures = 0
                    yield packet
            return
        except IndexError:  # PyAV can't flush a stream that appeared after the file was opened.
            return
        except av.FFmpegError:
            failures += 1
            yield None


def _seek(container: Any, stream: Any, index: FrameIndex, part: _Part) -> tuple[int, int]:
    """Go to before the part's sound. For a broadcast stream, also returns the bytes between which its pictures lie."""
    timeline, begins = index.timeline, float(index.timeline.time_of(part.frames[0]))
    if index.info.container in SPLICED:
        # Timestamps may repeat, so the place is found by the pictures' bytes.
        positions = np.maximum.accumulate(index.packets.position)
        ends = float(timeline.end_of(part.frames[-1]))
        ticks = np.array([begins - _INTERLEAVING, begins, ends + _INTERLEAVING]) / float(timeline.time_base)
        before, first, after = np.minimum(timeline.ticks.searchsorted(ticks), len(timeline) - 1).tolist()
        container.seek(
            max(0, int(positions[index.packet_of[before]])) * bool(before), unsupported_byte_offset=True
        )
        last_byte = int(positions[index.packet_of[after]]) if after < len(timeline) - 1 else -1
        return int(positions[index.packet_of[first]]), last_byte
    # Only an MP4 indexes its sound. Other containers are searched by their keyframes.
    guide = stream if index.info.container == "mov" else container.streams[index.info.stream]
    if guide is stream:
        for other in container.streams:
            other.discard = Discard.default if other is stream else Discard.all
    margin = _PRE_ROLL if guide is stream else _INTERLEAVING
    if begins > margin:
        ticks_per_second = guide.time_base.denominator / guide.time_base.numerator
        with contextlib.suppress(av.FFmpegError):  # The sound is then read from the start.
            container.seek(int((part.clock - margin) * ticks_per_second), stream=guide)
    return -1, -1
