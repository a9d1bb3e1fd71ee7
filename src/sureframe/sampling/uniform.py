"""Evenly spread frames, by each of the formulas in common use."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import Literal, get_args

import numpy as np

from sureframe import arguments
from sureframe.sampling.slots import Sampler, SamplingContext, Slots, Span
from sureframe.sampling.timeline import Ints, Timeline

Rule = Literal["linspace", "round", "start", "center", "random"]


@dataclass(frozen=True)
class Uniform(Sampler):
    """``n`` frames spread evenly over the video, or over a part of it.

    Args:
        n: How many frames. If the video has fewer, the ``short`` option fills the rest.
        rule: The formula, for N frames. ``"linspace"`` equals ``np.linspace(0, N - 1, n, dtype=int)``, and
            ``"round"`` rounds the same points. ``"start"``, ``"center"`` and ``"random"`` take one frame
            from each of ``n`` equal segments.
        by: ``"index"`` spreads the frames by number. ``"time"`` spreads them in seconds, which suits
            a variable frame rate.
        start: Where the part begins. The bounds are frame numbers when ``by="index"`` and they are ints.
            Otherwise they are seconds.
        end: Where the part ends. It is not included.
        seed: The seed for ``rule="random"``. With None each call differs, except in a ``VideoDataset``,
            where the frames follow the dataset's seed, the epoch and the row.

    Raises:
        ValueError: If ``n`` is below 1, ``rule`` or ``by`` is unknown, ``start`` or ``seed`` is negative,
            ``end`` is not after ``start``, or an argument has the wrong type.
        IndexError: When sampling, if ``start`` is past the end of a video that is not truncated.

    Example:
        >>> sureframe.sample("video.mp4", sureframe.Uniform(4)).indices.tolist()
        [0, 13, 26, 39]
        >>> sureframe.sample("video.mp4", sureframe.Uniform(4, "center", end=20)).indices.tolist()
        [2, 7, 12, 17]
    """

    n: int
    rule: Rule = "linspace"
    by: Literal["index", "time"] = "index"
    start: float | Fraction | None = None
    end: float | Fraction | None = None
    _: KW_ONLY
    seed: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", arguments.integer("n", self.n, 1))
        arguments.one_of("rule", self.rule, get_args(Rule))
        arguments.one_of("by", self.by, ("index", "time"))
        if self.start is not None:
            arguments.number("start", self.start)
        if self.end is not None and arguments.number("end", self.end) <= (self.start or 0):
            raise ValueError(f"end={self.end!r} is not allowed: it must be after start={self.start or 0!r}")
        if self.seed is not None:
            arguments.integer("seed", self.seed, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n,)

    def pick(self, context: SamplingContext) -> Slots:
        return self.pick_at(context, None)

    def pick_at(self, context: SamplingContext, phase: Fraction | None) -> Slots:
        """For ``Views``: a ``phase`` from 0 to 1 takes the frame at that place in each segment, whatever the rule."""
        frames = self._range(context.timeline)
        if not frames:
            if context.cut_off:
                return context.fill(
                    np.zeros(self.n, np.int64), np.zeros(self.n, bool), len(context.timeline) - 1
                )
            raise IndexError(
                f"start={self.start!r} is past the end of the video, which has {len(context.timeline)} frames "
                f"in {float(context.timeline.duration):g} s"
            )
        too_few = len(frames) < self.n
        if too_few and context.short != "repeat":
            return context.pad(np.array(frames, np.int64), self.n)
        if self.by == "time":
            indices = self._by_time(context, frames, phase)
        else:
            indices = self._by_index(context, frames, phase)
        if too_few:
            return Slots(indices, np.diff(indices, prepend=-1) > 0)
        return Slots(indices, np.ones(self.n, bool))

    def span(self, timeline: Timeline) -> Span | None:
        frames = self._range(timeline)
        if not frames or (self.start is None and self.end is None):
            return None
        if self._counts_frames:
            return timeline.time_of(frames[0]), timeline.end_of(frames[-1])
        if self.end is None:
            end = timeline.duration
        else:
            end = arguments.exact(self.end)
        return arguments.exact(self.start or 0), min(end, timeline.duration)

    @property
    def _counts_frames(self) -> bool:
        """Whether the bounds are frame numbers."""
        bounds = [bound for bound in (self.start, self.end) if bound is not None]
        return self.by == "index" and all(map(arguments.is_integer, bounds))

    def _range(self, timeline: Timeline) -> range:
        if self._counts_frames:
            stop = None
            if self.end is not None:
                stop = int(self.end)
            return range(len(timeline))[int(self.start or 0) : stop]
        end = None
        if self.end is not None:
            end = arguments.exact(self.end)
        return timeline.between(arguments.exact(self.start or 0), end)

    def _by_index(self, context: SamplingContext, frames: range, phase: Fraction | None) -> Ints:
        if phase is not None:
            places = np.arange(self.n, dtype=np.int64) * phase.denominator + phase.numerator
            return frames.start + places * len(frames) // (self.n * phase.denominator)
        return frames.start + self._offsets(context, len(frames))

    def _offsets(self, context: SamplingContext, count: int) -> Ints:
        n = self.n
        slot = np.arange(self.n, dtype=np.int64)
        if self.rule == "linspace":
            return np.linspace(0, count - 1, n, dtype=np.int64)
        if self.rule == "round":
            return (2 * slot * (count - 1) + n - 1) // max(1, 2 * (n - 1))
        if self.rule == "center":
            return (2 * slot + 1) * count // (2 * n)
        first = slot * count // n
        if self.rule == "start":
            return first
        return context.random(self.seed).integers(first, np.maximum(first + 1, (slot + 1) * count // n))

    def _by_time(self, context: SamplingContext, frames: range, phase: Fraction | None) -> Ints:
        timeline = context.timeline
        n = self.n
        start = arguments.exact(self.start or 0)
        if phase is None and self.rule in ("linspace", "round"):
            span = max(Fraction(0), timeline.time_of(frames[-1]) - start)
            times = [start + span * slot / max(1, n - 1) for slot in range(n)]
        else:
            end = timeline.duration
            if self.end:
                end = min(end, arguments.exact(self.end))
            span = end - start
            usual_phase = 0.5 if self.rule == "center" else 0
            within = np.full(n, float(phase or usual_phase))
            if self.rule == "random":
                within = context.random(self.seed).random(n)
            times = [start + span * (slot + Fraction(within[slot])) / n for slot in range(n)]
        indices = np.clip(timeline.on_screen(times), frames[0], frames[-1])
        if phase is None and self.rule == "round":
            for slot, (time, frame) in enumerate(zip(times, indices.tolist(), strict=True)):
                if frame < frames[-1] and 2 * time >= timeline.time_of(frame) + timeline.time_of(frame + 1):
                    indices[slot] += 1
        return indices
