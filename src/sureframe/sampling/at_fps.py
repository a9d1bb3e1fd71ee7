"""Frames at a fixed rate through a video, or through a part of it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from sureframe import arguments
from sureframe.sampling.slots import Sampler, SamplingContext, Slots, Span
from sureframe.sampling.timeline import Ints, Timeline
from sureframe.sampling.uniform import Uniform


@dataclass(frozen=True)
class AtFps(Sampler):
    """The frames on screen at 0, 1/fps, 2/fps... seconds, whatever the source's rate.

    With ``min_frames`` or ``multiple``, frames are counted as Qwen-VL counts them: rounded down, and never more than
    the video has.

    Args:
        fps: Frames to take for each second. Above the source's rate, frames repeat.
        max_frames: Take no more than that many. With None, the count depends on the video.
        pad: Whether a shorter result is padded at the end to ``max_frames``, as the ``short`` option says.
        overflow: Where there would be more than ``max_frames``, ``"cut"`` takes the first ones, and ``"spread"``
            spreads them evenly over the whole video.
        min_frames: Where there would be fewer, take this many, evenly spread.
        multiple: The count is a multiple of this, as a model that merges frames needs.
        start: The seconds at which to begin.
        end: The seconds at which to stop.

    Raises:
        ValueError: If ``fps`` is not above 0, the counts contradict each other, ``end`` is not after ``start``, or an
            argument has the wrong type.
        IndexError: When sampling, if ``start`` is past the end of a video that is not truncated.

    Example:
        >>> clip = sureframe.sample("video.mp4", sureframe.AtFps(2, max_frames=5))
        >>> clip.indices.tolist(), clip.mask.tolist()
        ([0, 12, 25, 37, 37], [True, True, True, True, False])
        >>> sureframe.sample("video.mp4", sureframe.AtFps(10, max_frames=4, overflow="spread")).indices.tolist()
        [0, 13, 26, 39]
    """

    fps: float | Fraction
    max_frames: int | None = None
    pad: bool = True
    overflow: Literal["cut", "spread"] = "cut"
    min_frames: int | None = None
    multiple: int = 1
    start: float | Fraction | None = None
    end: float | Fraction | None = None

    def __post_init__(self) -> None:
        arguments.number("fps", self.fps, above_zero=True)
        arguments.one_of("pad", self.pad, (True, False))
        arguments.one_of("overflow", self.overflow, ("cut", "spread"))
        multiple = arguments.integer("multiple", self.multiple, 1)
        least = 1
        if self.min_frames is not None:
            least = arguments.integer("min_frames", self.min_frames, 1)
        if self.max_frames is not None:
            object.__setattr__(self, "max_frames", arguments.integer("max_frames", self.max_frames, 1))
            if self.max_frames < max(least, multiple):
                raise ValueError(
                    f"max_frames={self.max_frames} is not allowed: it is below min_frames or multiple"
                )
        Uniform(1, start=self.start, end=self.end)  # It checks the bounds.

    @property
    def shape(self) -> tuple[int, ...] | None:
        if self._most and self.pad:
            return (self._most,)
        return None

    @property
    def _most(self) -> int | None:
        if self.max_frames is None:
            return None
        return self.max_frames // self.multiple * self.multiple

    def pick(self, context: SamplingContext) -> Slots:
        timeline = context.timeline
        fps = arguments.exact(self.fps)
        start = arguments.exact(self.start or 0)
        if timeline.has_ended(start):
            slots = self.multiple
            if self.shape:
                slots = self.shape[0]
            return Uniform(slots, by="time", start=start).pick(context)
        if self.end is None:
            end = timeline.duration
        else:
            end = min(timeline.duration, arguments.exact(self.end))
        on_grid = max(1, math.ceil((end - start - timeline.slack) * fps))
        wanted = on_grid
        spreads = False
        if self.min_frames is not None or self.multiple > 1:
            wanted, spreads = self._count_as_qwen(timeline, start, end)
            if wanted > on_grid:
                spreads = True
        count = min(wanted, self._most or wanted)
        context.allow(count)
        if count < wanted:
            spreads = self.overflow == "spread" or count > on_grid
        if spreads:
            frames = self._spread(context, count, start)
        elif start:
            frames = timeline.on_screen(start + step / fps for step in range(count))
        else:
            frames = timeline.on_grid(range(count), fps)
        if self.shape:
            return context.pad(frames, self.shape[0])
        return context.pad(frames, max(count, self.multiple))

    def span(self, timeline: Timeline) -> Span | None:
        span = Uniform(1, by="time", start=self.start, end=self.end).span(timeline)
        if span is None or self.end is not None or self._most is None or self.overflow == "spread":
            return span
        # With no end, max_frames says where the part stops.
        start, end = span
        return start, min(end, start + self._most / arguments.exact(self.fps))

    def _count_as_qwen(self, timeline: Timeline, start: Fraction, end: Fraction) -> tuple[int, bool]:
        """The count before ``max_frames``, and whether a bound raised or lowered it."""
        first, last = (time / timeline.time_base for time in (start - timeline.slack, end + timeline.slack))
        bounds = np.searchsorted(timeline.ticks, [math.ceil(first), math.floor(last) + 1])
        total = max(1, int(bounds[1] - bounds[0]))
        step = self.multiple
        # The order of these float operations is Qwen's, since it decides which way a whole number rounds.
        natural = total / float(len(timeline) / timeline.duration) * float(self.fps)
        count = min(max(natural, -(-(self.min_frames or 1) // step) * step), total)
        return int(count // step * step) or total, count != natural

    def _spread(self, context: SamplingContext, count: int, start: Fraction) -> Ints:
        end = None
        if self.end is not None:
            end = arguments.exact(self.end)
        frames = context.timeline.between(start, end)
        by_time = Uniform(min(count, len(frames)), "round", "time", start, self.end).pick(context).indices
        if len(np.unique(by_time)) == count:
            return by_time
        # Where the rate varies, even times may fall on one frame twice.
        return frames.start + np.rint(np.linspace(0, len(frames) - 1, count)).astype(np.int64)
