"""Finds a row's span in a video, and takes from one camera the moments that were drawn in another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from sureframe.errors import Reason, SureframeError
from sureframe.sampling.slots import Sampler, SamplingContext, Slots, Span
from sureframe.sampling.timeline import Bools, Timeline

_ROUNDING = 0.001
"""Seconds. Times are often written to three decimals."""
_FLOAT32_ERROR = 2**-23


def frames_between(start: float, end: float | None, timeline: Timeline) -> range:
    """The frames of a span. An edge that misses a frame's start by no more than rounding does means that start.

    Episodes lie end to end in one file, so the frame on the other side of an edge belongs to another row.
    """
    # Floats are exact enough beside such a margin, and several times as quick as fractions.
    margin = _margin(end or start, timeline)
    if end is not None:
        margin = min(margin, (end - start) / 4)
    margin += float(timeline.slack)
    duration = float(timeline.duration)
    if start > 0 and start + margin >= duration:
        message = f"the segment starts at {start:g} s, but the video ends at {duration:g} s"
        raise SureframeError(Reason.OUT_OF_RANGE, message)
    tick = float(timeline.time_base)
    first = int(timeline.ticks.searchsorted(math.floor((start + margin) / tick), "right")) - 1
    if end is None or end - margin >= duration:
        return range(first, len(timeline))
    stop = int(timeline.ticks.searchsorted(math.ceil((end - margin) / tick)))
    return range(first, max(first + 1, stop))


def _margin(seconds: float, timeline: Timeline) -> float:
    quarter_frame = float(timeline.duration) / len(timeline) / 4
    return min(max(_ROUNDING, seconds * _FLOAT32_ERROR), quarter_frame)


@dataclass(frozen=True, eq=False)
class Following(Sampler):
    """The frames that start nearest to some times, among those of a span. It is given the whole video."""

    times: NDArray[np.float64]
    """In this video's seconds, or NaN for a slot that shows no frame."""
    mask: Bools
    start: float
    end: float | None
    leader_frames: int
    """A random crop is drawn from this, among other seeds, so that all of a row's videos get the same one."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.times.shape

    def pick(self, context: SamplingContext) -> Slots:
        timeline = context.timeline
        frames = frames_between(self.start, self.end, timeline)
        is_empty = np.isnan(self.times.ravel())
        times = np.where(is_empty, self.start, self.times.ravel())

        ticks = timeline.ticks[frames.start : frames.stop]
        wanted = times / float(timeline.time_base)
        # Integers, since NumPy would otherwise convert all of a long video's ticks.
        later = np.minimum(np.searchsorted(ticks, np.ceil(wanted).astype(np.int64)), len(ticks) - 1)
        earlier = np.maximum(later - 1, 0)
        nearest = np.where(ticks[later] - wanted < wanted - ticks[earlier], later, earlier) + frames.start

        end = float(timeline.end_of(frames[-1]))
        has_ended = times >= end - _margin(end, timeline)
        slots = context.fill(nearest, ~(has_ended & self.mask.ravel()), frames[-1])
        indices = np.where(is_empty, -1, slots.indices)
        mask = slots.mask.reshape(self.shape) & self.mask
        return Slots(indices.reshape(self.shape), mask, bounds=frames, is_pinned=True)

    def span(self, timeline: Timeline) -> Span:
        """It is empty, since a row's sound is the leading video's."""
        return Fraction(0), Fraction(0)
