"""The audio of a stream of sliding windows: what to read with each block, and which part of it is each window's."""

from __future__ import annotations

import itertools
import sys
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from sureframe.media.audio.options import AudioSpan
from sureframe.media.audio.span import WantedSamples
from sureframe.reading.sample import Sample
from sureframe.sampling.sliding import Places
from sureframe.worker.protocol.messages import Plan, ResultOptions

# Each read of audio opens the container again, which is slow in a long file. So one read serves several blocks.
_SECONDS_AT_ONCE = Fraction(60)
_BYTES_AT_ONCE = 16 << 20
_LONGEST_GAP = 2
"""Past so many seconds between windows, reading each by itself is quicker than reading through."""
_USUAL_RATE = 48000
_USUAL_CHANNELS = 2


class _Held(NamedTuple):
    span: WantedSamples
    audio: AudioSpan


class WindowAudio:
    """For each block, call ``add_to`` with its plan, and then ``divide`` with what that gave."""

    def __init__(self, options: ResultOptions, *, has_track: bool) -> None:
        wanted = options.audio
        self._is_read = wanted is not None and has_track
        self._seconds_at_once = _SECONDS_AT_ONCE
        if wanted is not None:
            bytes_a_second = 4 * (wanted.rate or _USUAL_RATE) * (wanted.channels or _USUAL_CHANNELS)
            budget = min(_BYTES_AT_ONCE, options.max_output_bytes // 2)
            self._seconds_at_once = min(_SECONDS_AT_ONCE, Fraction(budget, bytes_a_second))
        self._held: _Held | None = None

    def most_windows(self, places: Places, group: int) -> int:
        """At a low rate a few frames span much audio, which then bounds the block. It is a multiple of ``group``."""
        if not self._is_read or not places.count:
            return sys.maxsize
        sliding = places.sliding
        seconds = min(sliding.step * places.seconds_each, sliding.length * places.seconds_each + _LONGEST_GAP)
        return group * max(1, self._seconds_at_once // (seconds * group))

    def add_to(self, plan: Plan, places: Places, windows: range) -> Plan:
        if not self._is_read:
            return plan
        spans = _spans(places, windows)
        if any(later.start - earlier.end > _LONGEST_GAP for earlier, later in itertools.pairwise(spans)):
            return plan._replace(view_audio=spans)
        start = spans[0].start
        end = spans[-1].end
        if self._held is not None and self._held.span.start <= start and end <= self._held.span.end:
            return plan
        blocks = max(1, self._seconds_at_once // (end - start or 1))
        _, end = places.span_of(min(places.windows, windows.start + blocks * len(windows)) - 1)
        return plan._replace(audio_samples=WantedSamples(start, end, rounds_length=False))

    def divide(self, block: Sample, plan: Plan, places: Places, windows: range) -> Sample:
        """The block with the audio of its windows, and their ``window_samples``."""
        if block.audio is None:
            return block
        if not self._is_read:
            return replace(block, window_samples=(slice(0),) * len(windows))
        if plan.view_audio:
            width = block.audio.shape[-1]
            lengths = enumerate(block.view_audio_lengths)
            parts = tuple(slice(row * width, row * width + length) for row, length in lengths)
            return replace(block, audio=np.hstack(list(block.audio)), window_samples=parts)

        if plan.audio_samples is not None:
            audio = AudioSpan(block.audio, block.audio_warning, rate=block.audio_rate)
            self._held = _Held(plan.audio_samples, audio)
        assert self._held is not None
        span, audio = self._held
        rate = audio.rate or 0  # Without a rate there are no samples.
        each = [window.at(rate) for window in _spans(places, windows)]
        first = each[0].start
        zero = span.at(rate).start
        warnings = block.warnings
        if audio.warning and audio.warning not in warnings:
            warnings += (audio.warning,)
        return replace(
            block,
            # With a copy, a window that is kept or written to has no hold on the later blocks' audio.
            audio=audio.samples[:, first - zero : each[-1].stop - zero].copy(),
            audio_rate=audio.rate,
            warnings=warnings,
            window_samples=tuple(slice(one.start - first, one.stop - first) for one in each),
        )


def _spans(places: Places, windows: range) -> tuple[WantedSamples, ...]:
    return tuple(WantedSamples(*places.span_of(window), rounds_length=False) for window in windows)
