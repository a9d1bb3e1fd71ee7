"""Several clips of one video, from one pass over it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from sureframe import arguments
from sureframe.sampling.slots import Sampler, SamplingContext, Slots, Span
from sureframe.sampling.timeline import Timeline
from sureframe.sampling.uniform import Uniform
from sureframe.sampling.window import Window


@dataclass(frozen=True)
class Views(Sampler):
    """Several clips of one video. Results gain a leading dimension of size ``k``.

    Args:
        sampler: The sampler to repeat. The views of a ``Window`` are placed evenly from the start of the video to its
            end, whatever its ``at`` and ``seed``. Those of ``Uniform(rule="random")`` are independent draws. Those
            of any other ``Uniform`` take their frames at evenly spaced places within its segments.
        k: How many views. A single window is centred.

    Raises:
        ValueError: If the sampler is not a ``Window`` or a ``Uniform``, or ``k`` is not an integer of at least 1.

    Example:
        >>> sureframe.sample("video.mp4", sureframe.Views(sureframe.Window(2), 3)).indices.tolist()
        [[0, 1], [19, 20], [38, 39]]
        >>> sureframe.sample("video.mp4", sureframe.Views(sureframe.Uniform(2), 2)).indices.tolist()
        [[5, 25], [15, 35]]
    """

    sampler: Window | Uniform
    k: int

    def __post_init__(self) -> None:
        if not isinstance(self.sampler, Window | Uniform):
            raise ValueError(f"sampler={self.sampler!r} is not allowed: give a Window or a Uniform")
        object.__setattr__(self, "k", arguments.integer("k", self.k, 1))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.k, self.sampler.n)

    def pick(self, context: SamplingContext) -> Slots:
        views = [self._view(context, view) for view in range(self.k)]
        return Slots(np.stack([view.indices for view in views]), np.stack([view.mask for view in views]))

    def span(self, timeline: Timeline) -> Span | None:
        return self.sampler.span(timeline)

    def _view(self, context: SamplingContext, view: int) -> Slots:
        if isinstance(self.sampler, Window):
            position = Fraction(1, 2)
            if self.k > 1:
                position = Fraction(view, self.k - 1)
            return self.sampler.place(context, position)
        if self.sampler.rule == "random" or self.k == 1:
            if view:
                context = replace(context, salt=(*context.salt, 0, view))
            return self.sampler.pick(context)
        return self.sampler.pick_at(context, Fraction(2 * view + 1, 2 * self.k))
