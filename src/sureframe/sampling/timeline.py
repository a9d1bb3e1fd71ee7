"""When each frame is on screen, in integer ticks."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

_FLOAT_ERROR = Fraction(1, 10**6)
_FEW_FRAMES = 32
"""For so few, a loop is quicker than NumPy."""


@dataclass(frozen=True, eq=False)
class Timeline:
    """Frame ``i`` appears at ``ticks[i] * time_base`` seconds. Ticks start at zero and rise strictly."""

    ticks: Ints
    time_base: Fraction
    duration: Fraction

    def __len__(self) -> int:
        return len(self.ticks)

    @cached_property
    def slack(self) -> Fraction:
        """How far a time may miss a frame boundary and still mean it.

        Floats miss by a little. So does a container that rounds, as Matroska does to milliseconds.
        """
        gaps = np.diff(self.ticks)
        rounded = len(gaps) > 0 and gaps.min() >= 4 and gaps.min() != gaps.max()
        if rounded:
            return max(_FLOAT_ERROR, self.time_base)
        return _FLOAT_ERROR

    def time_of(self, frame: int) -> Fraction:
        return int(self.ticks[frame]) * self.time_base

    def end_of(self, frame: int) -> Fraction:
        if frame + 1 < len(self):
            return self.time_of(frame + 1)
        return self.duration

    def seconds(self, frames: Ints) -> NDArray[np.float64]:
        """Each frame's timestamp in seconds, or -1 for a frame number of -1."""
        numerator = float(self.time_base.numerator)
        denominator = float(self.time_base.denominator)
        if frames.ndim == 1 and len(frames) <= _FEW_FRAMES:
            numbers = frames.tolist()
            if min(numbers, default=-1) >= 0:
                return np.array([self.ticks.item(frame) * numerator / denominator for frame in numbers])
        times = self.ticks[frames] * numerator / denominator
        return np.where(frames < 0, -1.0, times)

    def on_screen(self, times: Iterable[Fraction]) -> Ints:
        """The frame showing at each time. The last one stays up after the end."""
        return self._at(math.floor((time + self.slack) / self.time_base) for time in times)

    def on_grid(self, steps: Iterable[int], fps: Fraction) -> Ints:
        """The frame showing at each ``step / fps`` seconds, without a Fraction for every step."""
        stride = 1 / (fps * self.time_base)
        lead = self.slack / self.time_base
        scale = stride.numerator * lead.denominator
        offset = lead.numerator * stride.denominator
        divisor = stride.denominator * lead.denominator
        return self._at((step * scale + offset) // divisor for step in steps)

    def grid_length(self, fps: Fraction) -> int:
        """How many of the times 0, 1/fps, 2/fps... fall within the video."""
        return max(1, math.ceil((self.duration - self.slack) * fps))

    def has_ended(self, time: Fraction) -> bool:
        return time > 0 and time + self.slack >= self.duration

    def between(self, start: Fraction, end: Fraction | None) -> range:
        """The frames on screen at some moment from ``start`` up to, but not at, ``end``."""
        if self.has_ended(start):
            return range(0)
        first = int(self.on_screen([start])[0])
        if end is None:
            return range(first, len(self))
        last = int(self._at([math.ceil((end - self.slack) / self.time_base) - 1])[0])
        return range(first, max(first, last) + 1)

    def section(self, frames: range) -> Timeline:
        """The timeline of a range of frames, as if they were a video of their own."""
        end = self.end_of(frames.stop - 1)
        ticks = self.ticks[frames.start : frames.stop]
        return Timeline(ticks - ticks[0], self.time_base, end - self.time_of(frames.start))

    def _at(self, ticks: Iterable[int]) -> Ints:
        last = int(self.ticks[-1])
        held = np.fromiter((min(tick, last) for tick in ticks), np.int64)
        return np.searchsorted(self.ticks, held, side="right").astype(np.int64) - 1
