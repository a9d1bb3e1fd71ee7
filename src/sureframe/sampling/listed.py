"""Frames that the caller lists: by number, by relative position or by time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any, Literal

import numpy as np

from sureframe import arguments
from sureframe.sampling.slots import Sampler, SamplingContext, Slots

_ROUNDING = 0.001
"""A time that is less than this before the first frame is a rounded 0."""
_MOST_LISTED = 5_000_000


def _listed(name: str, values: Any) -> tuple[Any, ...]:
    if type(values) is list and 0 < len(values) <= _MOST_LISTED:
        return tuple(values)
    too_many = ValueError(f"{name} is not allowed: a sampler lists at most {_MOST_LISTED:,} frames")
    if arguments.stated_length(values) > _MOST_LISTED:
        raise too_many
    if hasattr(values, "tolist"):
        items = values.tolist()
    else:
        items = values
    found: tuple[Any, ...] = ()
    if isinstance(items, Iterable) and not isinstance(items, str | bytes):
        found = tuple(itertools.islice(items, _MOST_LISTED + 1))
    if len(found) > _MOST_LISTED:
        raise too_many
    if not found:
        raise ValueError(f"{name}={values!r} is not allowed: give a list of at least one number")
    return found


@dataclass(frozen=True)
class Indices(Sampler):
    """Frames by number, in any order and with repeats. Negative numbers count from the end."""

    indices: Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "indices", _listed("indices", self.indices))
        for index in self.indices:
            if type(index) is not int and not arguments.is_integer(index):
                raise ValueError(
                    f"frame index {index!r} is not allowed: give integers, or use Timestamps or Fractions"
                )

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.indices),)

    def pick(self, context: SamplingContext) -> Slots:
        count = len(context.timeline)
        for index in self.indices:
            if index < -count or (index >= count and not context.cut_off):
                raise IndexError(f"frame index {index} is out of range: the video has {count} frames")
        indices = np.array([min(index, count) % count for index in self.indices], np.int64)
        present = np.array([index < count for index in self.indices], np.bool_)
        return context.fill(indices, present, count - 1)


@dataclass(frozen=True)
class Fractions(Sampler):
    """Frames at relative positions in the video.

    Args:
        positions: Numbers from 0 (the first frame) to 1 (the last), in any order and with repeats.
            Of N frames, each picks frame ``floor(position * (N - 1))``.

    Raises:
        ValueError: If there is no position, or one is not a number from 0 to 1.

    Example:
        >>> sureframe.sample("video.mp4", sureframe.Fractions([0, 0.5, 1])).indices.tolist()
        [0, 19, 39]
    """

    positions: Sequence[float | Fraction]

    def __post_init__(self) -> None:
        object.__setattr__(self, "positions", _listed("positions", self.positions))
        for position in self.positions:
            arguments.number("position", position, most=1)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.positions),)

    def pick(self, context: SamplingContext) -> Slots:
        last = len(context.timeline) - 1
        indices = [math.floor(arguments.exact(position) * last) for position in self.positions]
        return Slots(np.array(indices, np.int64), np.ones(len(indices), bool))


@dataclass(frozen=True)
class Timestamps(Sampler):
    """The frames at a list of times.

    Args:
        times: Seconds from the first frame, in any order and with repeats. A time before or after the video is
            padding: its slot is filled as the ``short`` option says, and its ``mask`` is False.
        match: ``"shown"`` takes the frame that is on screen. ``"nearest"`` takes the frame that starts closest, which
            suits times that were rounded, as by float32.
        within: A slot is masked if its frame starts more than this many seconds from its time.

    Raises:
        ValueError: If there is no time, one is not a finite number, or an argument is not allowed.

    Example:
        >>> clip = sureframe.sample("video.mp4", sureframe.Timestamps([0, 1.5, 60]))
        >>> clip.indices.tolist(), clip.mask.tolist()
        ([0, 37, 39], [True, True, False])
        >>> clip = sureframe.sample("video.mp4", sureframe.Timestamps([-1, 0.399, 0.41], "nearest", within=0.005))
        >>> clip.indices.tolist(), clip.mask.tolist()
        ([0, 10, 10], [False, True, False])
    """

    times: Sequence[float | Fraction]
    match: Literal["shown", "nearest"] = "shown"
    within: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "times", _listed("times", self.times))
        arguments.one_of("match", self.match, ("shown", "nearest"))
        if self.within is not None:
            arguments.number("within", self.within)
        for time in self.times:
            if not isinstance(time, Real) or isinstance(time, bool) or not math.isfinite(time):
                raise ValueError(f"timestamp={time!r} is not allowed: give a finite number")

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.times),)

    def pick(self, context: SamplingContext) -> Slots:
        timeline = context.timeline
        last = len(context.timeline) - 1
        times = [arguments.exact(max(0, time)) for time in self.times]
        floats = np.array(self.times, np.float64)
        frames = timeline.on_screen(times)
        is_early = floats < -_ROUNDING
        if self.match == "nearest":
            following = np.minimum(frames + 1, last)
            frames = np.where(
                timeline.seconds(following) - floats < floats - timeline.seconds(frames), following, frames
            )
        present = np.array([not timeline.has_ended(time) for time in times]) & ~is_early
        slots = context.fill(frames, present, last)
        indices = np.where(is_early & (slots.indices == last), 0, slots.indices)
        if self.within is None:
            return Slots(indices, slots.mask)
        return Slots(
            indices,
            slots.mask & (np.abs(timeline.seconds(frames) - floats) <= self.within + float(timeline.slack)),
        )
