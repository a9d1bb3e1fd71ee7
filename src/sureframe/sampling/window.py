"""A dense clip: frames at a fixed stride, somewhere in the video."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from sureframe import arguments
from sureframe.sampling.slots import Sampler, SamplingContext, Slots


@dataclass(frozen=True)
class Window(Sampler):
    """A dense clip: ``n`` frames, ``stride`` apart.

    Args:
        n: How many frames. If the video is too short, the ``short`` option fills the rest.
        stride: The step from one frame to the next.
        fps: If given, the stride counts frames of this rate, so the clip spans the same time in every video.
        at: Where the clip lies: ``"random"``, ``"center"``, or a number from 0 (the earliest place) to 1
            (the latest that fits).
        seed: The seed for ``at="random"``. With None each call differs, except in a ``VideoDataset``,
            where the place follows the dataset's seed, the epoch and the row.

    Raises:
        ValueError: If ``n`` or ``stride`` is below 1, ``fps`` is not above 0, ``at`` is none of the above,
            ``seed`` is negative, or an argument has the wrong type.

    Example:
        >>> sureframe.sample("video.mp4", sureframe.Window(4, stride=2, at="center")).indices.tolist()
        [16, 18, 20, 22]
    """

    n: int
    stride: int = 1
    fps: float | Fraction | None = None
    at: Literal["random", "center"] | float = "random"
    _: KW_ONLY
    seed: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", arguments.integer("n", self.n, 1))
        object.__setattr__(self, "stride", arguments.integer("stride", self.stride, 1))
        if self.fps is not None:
            arguments.number("fps", self.fps, above_zero=True)
        if not isinstance(self.at, str):
            arguments.number("at", self.at, most=1)
        elif self.at not in ("random", "center"):
            raise ValueError(
                f"at={self.at!r} is not allowed: give 'random', 'center' or a number from 0 to 1"
            )
        if self.seed is not None:
            arguments.integer("seed", self.seed, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n,)

    def pick(self, context: SamplingContext) -> Slots:
        if self.at == "random":
            position = Fraction(
                int(context.random(self.seed).integers(self._latest_start(context) + 1)),
                self._latest_start(context) or 1,
            )
        else:
            if self.at == "center":
                position = Fraction(1, 2)
            else:
                position = arguments.exact(self.at)
        return self.place(context, position)

    def _length(self, context: SamplingContext) -> int:
        """The video's length in the frames that the stride counts."""
        if self.fps is None:
            return len(context.timeline)
        return context.timeline.grid_length(arguments.exact(self.fps))

    def _latest_start(self, context: SamplingContext) -> int:
        return max(0, self._length(context) - (self.n - 1) * self.stride - 1)

    def place(self, context: SamplingContext, position: Fraction) -> Slots:
        steps = range(math.floor(position * self._latest_start(context)), self._length(context), self.stride)[
            : self.n
        ]
        if self.fps is None:
            return context.pad(np.array(steps, np.int64), self.n)
        return context.pad(context.timeline.on_grid(steps, arguments.exact(self.fps)), self.n)
