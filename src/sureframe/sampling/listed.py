"""Frames that the caller lists: by number, by relative position or by time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from sureframe import arguments
from sureframe.sampling.slots import Sampler, SamplingContext, Slots


def _listed(name: str, values: Any) -> tuple[Any, ...]:
    items = values.tolist() if hasattr(values, "tolist") else values
    found = tuple(items) if isinstance(items, Iterable) and not isinstance(items, str | bytes) else ()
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
            if not arguments.is_integer(index):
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
        indices = np.array([min(index, count) for index in self.indices], np.int64)
        return context.fill(indices % count, indices < count, count - 1)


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
    """The frame on screen at each of a list of times.

    Args:
        seconds: Times from the first frame, in any order and with repeats. A time past the end is
            padding: its slot is filled as the ``short`` option says, and its ``mask`` is False.

    Raises:
        ValueError: If there is no time, or one is negative or not a finite number.

    Example:
        >>> clip = sureframe.sample("video.mp4", sureframe.Timestamps([0, 1.5, 60]))
        >>> clip.indices.tolist(), clip.mask.tolist()
        ([0, 37, 39], [True, True, False])
    """

    seconds: Sequence[float | Fraction]

    def __post_init__(self) -> None:
        object.__setattr__(self, "seconds", _listed("seconds", self.seconds))
        for time in self.seconds:
            arguments.number("timestamp", time)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.seconds),)

    def pick(self, context: SamplingContext) -> Slots:
        timeline = context.timeline
        times = [arguments.exact(time) for time in self.seconds]
        present = np.array([not timeline.has_ended(time) for time in times])
        return context.fill(timeline.on_screen(times), present, len(timeline) - 1)
