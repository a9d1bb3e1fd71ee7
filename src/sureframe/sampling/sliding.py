"""Sliding windows along a timeline.

A stream has a *place* for each frame of its span, or for each step of its rate. Windows count places.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, get_args

import numpy as np

from sureframe import arguments
from sureframe.sampling.slots import Span
from sureframe.sampling.timeline import Ints, Timeline
from sureframe.sampling.uniform import Uniform

Tail = Literal["drop", "pad"]

_MOST_PLACES = 1 << 61
"""No stream gets so far, and sums of places then fit in 64 bits."""


@dataclass(frozen=True)
class Sliding:
    """The arguments of ``Decoder.windows``."""

    length: int
    step: int
    fps: float | Fraction | None = None
    start: float | Fraction | None = None
    end: float | Fraction | None = None
    tail: Tail = "drop"

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", arguments.integer("length", self.length, 1))
        object.__setattr__(self, "step", min(arguments.integer("step", self.step, 1), _MOST_PLACES))
        if self.fps is not None:
            arguments.number("fps", self.fps, above_zero=True)
        Uniform(1, start=self.start, end=self.end)  # It checks the bounds.
        arguments.one_of("tail", self.tail, get_args(Tail))

    @property
    def pitch(self) -> int:
        """How far apart the windows start, once the places between them are left out."""
        return min(self.step, self.length)


class Places:
    """Where the windows lie on one timeline. Its memory grows with the span's frames, whatever the rate."""

    def __init__(self, sliding: Sliding, timeline: Timeline) -> None:
        self.sliding = sliding
        self._timeline = timeline
        self._start = arguments.exact(sliding.start or 0)
        self._end = timeline.duration
        if sliding.end is not None:
            self._end = min(self._end, arguments.exact(sliding.end))
        self._fps = None if sliding.fps is None else arguments.exact(sliding.fps)
        self._frames = timeline.between(self._start, None if sliding.end is None else self._end)

        self.count = len(self._frames)
        # The place at which each frame of the span is first on screen. If the next has the same, it is never seen.
        self._firsts = np.arange(self.count)
        if self._fps is not None and self._frames:
            steps = math.ceil((self._end - self._start - timeline.slack) * self._fps)
            self.count = min(max(1, steps), _MOST_PLACES)
            self._firsts = self._first_steps(self._fps)

    @property
    def windows(self) -> int:
        """Places too few for one window still give one."""
        length = self.sliding.length
        step = self.sliding.step
        if self.count <= length:
            return 1
        whole = (self.count - length) // step + 1
        first_unseen = (whole - 1) * step + max(length, step)
        if self.sliding.tail == "pad" and first_unseen < self.count:
            return whole + 1
        return whole

    @property
    def seconds_each(self) -> Fraction:
        """The mean time from one place to the next."""
        return (self._end - self._start) / self.count

    def of_windows(self, windows: range) -> Ints:
        """The places that those windows hold, each once and in order. The last window's may pass ``count``."""
        pitch = self.sliding.pitch
        slots = np.arange((len(windows) - 1) * pitch + self.sliding.length)
        return (windows.start + slots // pitch) * self.sliding.step + slots % pitch

    def frames_at(self, places: Ints) -> Ints:
        """Past the end, the last place's frame stays. If there is no place, it is the video's last frame."""
        if not self.count:
            return np.full(len(places), len(self._timeline) - 1)
        within = np.minimum(places, self.count - 1)
        return self._frames.start + np.searchsorted(self._firsts, within, side="right") - 1

    def frames_shown(self) -> Ints:
        """Every frame that some window holds, in order."""
        length = self.sliding.length
        step = self.sliding.step
        end = min(self.count, (self.windows - 1) * step + length)
        stops = np.minimum(np.append(self._firsts[1:], end), end)
        # Each frame's first place that is not in a gap between windows.
        past_start = self._firsts % step
        held = np.where(past_start < length, self._firsts, self._firsts - past_start + step)
        return self._frames.start + np.flatnonzero(held < stops)

    def span_of(self, window: int) -> Span:
        """The seconds that a window covers, so that windows which meet have spans that meet."""
        if not self.count:
            return self._end, self._end
        first = window * self.sliding.step
        stop = min(first + self.sliding.length, self.count)
        if self._fps is None:
            return self._timeline.time_of(self._frames[first]), self._timeline.end_of(self._frames[stop - 1])
        return self._start + first / self._fps, min(self._end, self._start + stop / self._fps)

    def _first_steps(self, fps: Fraction) -> Ints:
        """The inverse of ``Timeline.on_screen`` for the times ``start + step / fps``, in whole numbers."""
        timeline = self._timeline
        per_tick = timeline.time_base * fps
        lead = (self._start + timeline.slack) * fps
        scale = per_tick.numerator * lead.denominator
        offset = lead.numerator * per_tick.denominator
        divisor = per_tick.denominator * lead.denominator
        ticks = timeline.ticks[self._frames.start : self._frames.stop].tolist()
        steps = (-((offset - tick * scale) // divisor) for tick in ticks)
        return np.fromiter((min(max(0, step), self.count) for step in steps), np.int64)
