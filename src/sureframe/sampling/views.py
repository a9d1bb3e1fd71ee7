"""Several clips of one video, from one pass over it."""

from __future__ import annotations

from collections.abc import Sequence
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
            end, whatever its ``at`` and ``seed``. Those of ``Uniform(rule="random")`` are separate draws. Those
            of any other ``Uniform`` take their frames at evenly spaced places within its segments.
        k: How many views. A single window is centred.
        independent: True takes any sampler as it is, and draws each view's frames, random crop and flip by itself.
            Each view then has its own ``box``, ``flipped`` and ``audio``.

    Raises:
        ValueError: If ``k`` is not an integer of at least 1, or views that aren't independent are given a sampler
            other than a ``Window`` or a ``Uniform``, or ``sampler`` is itself independent views.

    Example:
        >>> sureframe.sample("video.mp4", sureframe.Views(sureframe.Window(2), 3)).indices.tolist()
        [[0, 1], [19, 20], [38, 39]]
        >>> sureframe.sample("video.mp4", sureframe.Views(sureframe.Uniform(2), 2)).indices.tolist()
        [[5, 25], [15, 35]]
        >>> views = sureframe.Views(sureframe.Window(4), 2, independent=True)
        >>> clip = sureframe.sample("video.mp4", views, crop=sureframe.RandomResizedCrop(64))
        >>> clip.frames.shape, len(clip.box)
        (torch.Size([2, 4, 3, 64, 64]), 2)
    """

    sampler: Sampler
    k: int
    independent: bool = False

    def __post_init__(self) -> None:
        arguments.one_of("independent", self.independent, (True, False))
        if not self.independent and not isinstance(self.sampler, Window | Uniform):
            raise ValueError(f"sampler={self.sampler!r} is not allowed: give a Window or a Uniform")
        if not isinstance(self.sampler, Sampler):
            raise ValueError(f"sampler={self.sampler!r} is not allowed: give a sampler, such as a Window")
        if self.sampler.draws:
            raise ValueError("independent views of independent views are not allowed: multiply their k")
        object.__setattr__(self, "k", arguments.integer("k", self.k, 1))

    @property
    def shape(self) -> tuple[int, ...] | None:
        if self.sampler.shape is None:
            return None
        return (self.k, *self.sampler.shape)

    @property
    def draws(self) -> tuple[Sampler, ...]:
        return (self.sampler,) * self.k if self.independent else ()

    def pick(self, context: SamplingContext) -> Slots:
        return stacked([self._view(context, view) for view in range(self.k)])

    def span(self, timeline: Timeline) -> Span | None:
        return self.sampler.span(timeline)

    def _view(self, context: SamplingContext, view: int) -> Slots:
        if isinstance(self.sampler, Window):
            position = Fraction(1, 2)
            if self.k > 1:
                position = Fraction(view, self.k - 1)
            return self.sampler.place(context, position)
        assert isinstance(self.sampler, Uniform)
        if self.sampler.rule == "random" or self.k == 1:
            if view:
                context = replace(context, salt=(*context.salt, 0, view))
            return self.sampler.pick(context)
        return self.sampler.pick_at(context, Fraction(2 * view + 1, 2 * self.k))


@dataclass(frozen=True)
class Draws(Sampler):
    """Independent views for which a function chose the samplers."""

    samplers: tuple[Sampler, ...]

    @property
    def shape(self) -> tuple[int, ...] | None:
        first = self.samplers[0].shape
        return None if first is None else (len(self.samplers), *first)

    @property
    def draws(self) -> tuple[Sampler, ...]:
        return self.samplers

    def pick(self, context: SamplingContext) -> Slots:
        raise TypeError("each of the draws picks its own frames")


def view_seeds(seeds: Sequence[int], view: int) -> tuple[int, ...]:
    """The seeds of an independent view. The first has the read's own, so it equals a read with no views."""
    if view == 0:
        return tuple(seeds)
    return (*seeds, 1, view)


def stacked(views: Sequence[Slots]) -> Slots:
    shapes = {view.indices.shape for view in views}
    if len(shapes) > 1:
        raise ValueError(
            f"the views of one video need the same number of slots, but the function chose {sorted(shapes)}"
        )
    return Slots(np.stack([view.indices for view in views]), np.stack([view.mask for view in views]))
