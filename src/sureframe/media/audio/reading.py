"""Reads a range of samples from the file that the worker has open: the same that the whole track has there."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from sureframe.errors import Reason, VideoError
from sureframe.media.audio import decoding
from sureframe.media.audio.index import AudioIndex, build, index_of
from sureframe.media.audio.mixing import Mixer, Resampler, Samples
from sureframe.media.audio.options import Audio, AudioSpan
from sureframe.media.audio.packets import SUSPECT
from sureframe.media.audio.placement import Stretch
from sureframe.media.audio.span import WantedSamples, require_room, silence
from sureframe.media.bitstream.base import IndexUnreliable
from sureframe.media.decode.video import Video

_FILTER_REACH = 64
"""The resampler's filter reaches less than this many samples each way, at the lower of the two rates."""
_RAGGED_EDGE = 0.1
"""Tracks are coded in blocks, so most start or end up to this many seconds off their pictures."""
_ROUNDING = 0.002
"""Runs that follow on may still miss each other by this many seconds."""
_MOST_JOINED = 256
"""Decoding this many unwanted packets costs less than opening the file again."""
_RATES = range(1000, 768_001)

_UNDECODABLE = "the sound can't be decoded: this FFmpeg build gets no samples from it"


def read_span(wanted: Audio, samples: WantedSamples, video: Video, most_bytes: int) -> AudioSpan:
    """A clip's audio. Raises VideoError if the audio can't be read at all."""
    index = index_of(video, wanted.track)
    missing = _why_missing(index)
    if missing:
        return AudioSpan(wanted.no_sound(), missing, "audio_missing", rate=wanted.rate)
    form = format_for(wanted, index)
    if form is None:
        return silence(wanted, samples, most_bytes, _UNDECODABLE)
    numbers = samples.at(form.rate)
    require_room(numbers, form.rate, form.channels, most_bytes)
    return _read(form, numbers, video, index)


def read_audio(wanted: Audio, samples: range, video: Video) -> AudioSpan:
    """``samples`` are numbered from the video's first frame. Raises VideoError if the audio can't be read at all."""
    index = index_of(video, wanted.track)
    form = format_for(wanted, index)
    if form is None:
        zeros = np.zeros((wanted.channels or 1, len(samples)), np.float32)
        return AudioSpan(zeros, _why_missing(index) or _UNDECODABLE)
    return _read(form, samples, video, index)


def _why_missing(index: AudioIndex) -> str:
    if index.track is None or index.track < index.track_count:
        return ""
    return f"there is no audio track {index.track}: the file has {index.track_count}, counted from 0"


class AudioFormat(NamedTuple):
    rate: int
    channels: int


def format_for(wanted: Audio, index: AudioIndex) -> AudioFormat | None:
    """What is left open is as the track's first sound has it, so that all its clips are alike. None if it has none."""
    rates = (index.packets.rate.item(run.first) for run in index.runs)
    own_rate = next((rate for rate in rates if rate in _RATES), None)
    if own_rate is None:
        return None
    return AudioFormat(wanted.rate or own_rate, wanted.channels or index.channels)


def _read(wanted: AudioFormat, samples: range, video: Video, index: AudioIndex) -> AudioSpan:
    """Where the track has no samples, there is silence and a warning."""
    with suppress(IndexUnreliable):
        return _Reading(wanted, samples, video, index).read(may_seek=True)
    if not index.is_counted:
        index = build(video, index.track, decodes_all=True)
    try:
        return _Reading(wanted, samples, video, index).read(may_seek=False)
    except IndexUnreliable as error:
        raise VideoError(Reason.DAMAGED, str(error)) from None


class _Piece(NamedTuple):
    """What is wanted of a run."""

    run: Stretch
    packets: range
    samples: range
    """Those of the result that it fills, numbered as the result's are."""
    zero: int
    """The number of the run's first sample."""


class _Reading:
    def __init__(self, wanted: AudioFormat, samples: range, video: Video, index: AudioIndex) -> None:
        self._wanted = wanted
        self._samples = samples
        self._video = video
        self._index = index
        self._mixer = Mixer(wanted.channels)
        self._out = np.zeros((wanted.channels, len(samples)), np.float32)
        self._is_filled = np.zeros(len(samples), bool)
        self._damaged_from = math.inf

    def read(self, *, may_seek: bool) -> AudioSpan:
        pieces = [piece for piece in map(self._piece_of, self._index.runs) if piece is not None]
        for group in self._groups(pieces):
            packets = range(group[0].packets.start, group[-1].packets.stop)
            decoded = decoding.decode(self._video, self._index, packets, may_seek=may_seek)
            for piece in group:
                self._write(piece, decoded, is_checked=may_seek)
            decoded.close()
        self._video.content.check()
        is_finite = np.isfinite(self._out)
        if not is_finite.all():
            self._note_damage(self._samples.start + int(is_finite.all(axis=0).argmin()))
            self._out[~is_finite] = 0
        return self._result()

    def _piece_of(self, run: Stretch) -> _Piece | None:
        new_rate = self._wanted.rate
        before = self._index.samples_before
        rate = self._index.packets.rate.item(run.first)
        if rate not in _RATES:
            return None
        zero = round(run.start * new_rate)
        length = -(-(before.item(run.stop) - before.item(run.first)) * new_rate // rate)
        start = max(self._samples.start, zero, round(run.heard_from * new_rate))
        stop = min(self._samples.stop, zero + length)
        if run.heard_until < self._video.index.info.duration:
            stop = min(stop, round(run.heard_until * new_rate))
        if start >= stop:
            return None
        reach = _FILTER_REACH * max(1, rate / new_rate)
        first_sample = before[run.first] + (start - zero) * rate / new_rate - reach
        last_sample = before[run.first] + (stop - zero) * rate / new_rate + reach
        first = max(run.first, int(before.searchsorted(int(first_sample), "right")) - 1)
        last = min(run.stop, int(before.searchsorted(int(last_sample), "right")))
        return _Piece(run, range(first, last), range(start, stop), zero)

    def _groups(self, pieces: list[_Piece]) -> list[list[_Piece]]:
        """Pieces that one decoder can give in turn."""
        starts = self._index.part_starts
        groups: list[list[_Piece]] = []
        for piece in pieces:
            first = piece.packets.start
            previous = None
            if groups:
                previous = groups[-1][-1].packets
            follows = (
                previous is not None
                and 0 <= first - previous.stop <= _MOST_JOINED
                and bisect.bisect_right(starts, first) == bisect.bisect_right(starts, previous.start)
            )
            if follows:
                groups[-1].append(piece)
            else:
                groups.append([piece])
        return groups

    def _write(
        self, piece: _Piece, decoded: Iterator[tuple[int, list[av.AudioFrame] | None]], *, is_checked: bool
    ) -> None:
        """With ``is_checked``, raises IndexUnreliable if a packet decodes to another length than the index has."""
        before = self._index.samples_before
        rate = self._index.packets.rate.item(piece.run.first)
        first = before.item(piece.packets.start) - before.item(piece.run.first)
        resampler = Resampler(rate, self._wanted.rate, self._wanted.channels, first)
        for number, frames in decoded:
            if number < piece.packets.start:
                continue
            resampler.add(self._samples_of(piece, number, frames, is_checked=is_checked))
            is_last = number == piece.packets[-1]
            if resampler.is_full or is_last:
                for at, samples in resampler.take(is_last=is_last):
                    self._fill(piece, piece.zero + at, samples)
            if is_last:
                return

    def _samples_of(
        self, piece: _Piece, number: int, frames: list[av.AudioFrame] | None, *, is_checked: bool
    ) -> Samples:
        """Just as many samples as the index has for the packet, so that later ones keep their places."""
        packets = self._index.packets
        length = packets.samples.item(number)
        rate = packets.rate.item(piece.run.first)
        samples = self._mixer.mix([frame for frame in frames or () if frame.sample_rate == rate])
        if samples.shape[1] == length:
            return samples
        # An MP4's table doesn't say how much padding ends the last packet.
        is_padded = bool(frames) and number == len(packets) - 1 and 0 < samples.shape[1] < length
        if frames is not None and is_checked and not is_padded:
            raise IndexUnreliable("a packet's length differs from the index")
        if not is_padded:
            before = self._index.samples_before
            first = (
                piece.zero + (before.item(number) - before.item(piece.run.first)) * self._wanted.rate // rate
            )
            if first < piece.samples.stop and first + length * self._wanted.rate / rate > piece.samples.start:
                self._note_damage(max(first, piece.samples.start))
        return np.pad(samples[:, :length], ((0, 0), (0, max(0, length - samples.shape[1]))))

    def _fill(self, piece: _Piece, at: int, samples: Samples) -> None:
        """Where runs overlap, the one that comes first in the file is heard."""
        start = max(at, piece.samples.start)
        stop = min(at + samples.shape[1], piece.samples.stop)
        if start < stop:
            place = slice(start - self._samples.start, stop - self._samples.start)
            np.copyto(self._out[:, place], samples[:, start - at : stop - at], where=~self._is_filled[place])
            self._is_filled[place] = True

    def _note_damage(self, sample: int) -> None:
        self._damaged_from = min(self._damaged_from, sample / self._wanted.rate)

    def _result(self) -> AudioSpan:
        """The result, with a warning for any silence in it that is not the track's own."""
        gaps = []
        for start, end in self._gaps():
            if self._is_lost(start, end):
                self._damaged_from = min(self._damaged_from, start)
            else:
                gaps.append((start, end))
        warnings = {}
        if self._damaged_from < math.inf:
            warnings["audio_damaged"] = (
                f"the sound is damaged from {self._damaged_from:.2f} s, and is silent there"
            )
        if self._mixer.has_cancelled:
            warnings["audio_cancelled"] = (
                "the sound's channels are in opposite phase, so their mean is nearly silent; "
                "ask for Audio(channels=2), and take one of them"
            )
        if gaps:
            others = ""
            if len(gaps) > 1:
                others = f", nor in {len(gaps) - 1} later gaps"
            warnings["audio_filled"] = (
                f"the track has no sound from {gaps[0][0]:.2f} s to {gaps[0][1]:.2f} s{others}, so that is silence"
            )
        if not warnings:
            return AudioSpan(self._out, rate=self._wanted.rate)
        return AudioSpan(
            self._out, "; ".join(warnings.values()), next(iter(warnings)), rate=self._wanted.rate
        )

    def _gaps(self) -> Iterator[tuple[float, float]]:
        """The seconds between which nothing was written."""
        rate = self._wanted.rate
        edges = np.flatnonzero(np.diff(self._is_filled, prepend=True, append=True)) + self._samples.start
        joins = sorted({time for run in self._index.runs for time in (run.heard_from, run.heard_until)})
        is_all_silent = not self._is_filled.any()
        for start, end in (edges / rate).reshape(-1, 2).tolist():
            # The video's start and end count as joins.
            is_ragged_edge = bisect.bisect(joins, end - _RAGGED_EDGE) < bisect.bisect(
                joins, start + _RAGGED_EDGE
            )
            if is_all_silent or not (is_ragged_edge or end - start <= _ROUNDING):
                yield start, end

    def _is_lost(self, start: float, end: float) -> bool:
        """Whether there are signs of damage between the runs on each side of a gap."""
        runs = self._index.runs
        following = int(self._run_starts.searchsorted((start + end) / 2))
        first = 0
        if following:
            first = runs[following - 1].stop
        if following < len(runs):
            stop = runs[following].first
        else:
            stop = len(self._index.packets)
        return bool((self._index.packets.flags[max(0, first - 2) : stop + 1] & SUSPECT).any())

    @cached_property
    def _run_starts(self) -> NDArray[np.float64]:
        return np.maximum.accumulate([max(run.start, run.heard_from) for run in self._index.runs])
