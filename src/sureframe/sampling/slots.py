"""What a sampler is given and what it returns, and what fills a slot that has no frame."""

from __future__ import annotations

import sys
from abc import abstractmethod
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal

import numpy as np

from sureframe.errors import Reason, UnsatisfiableRequest
from sureframe.sampling.timeline import Bools, Ints, Timeline

Short = Literal["repeat", "edge", "loop", "zeros", "error", "skip"]
Span = tuple[Fraction, Fraction]
"""A start and an end, in seconds."""


@dataclass(frozen=True, eq=False)
class Slots:
    """A frame number for each slot (-1 for none), and whether it is what was asked for."""

    indices: Ints
    mask: Bools
    span: Span | None = None
    """The part of the video that the sampler or the row named, if either did. The audio covers it."""
    bounds: range | None = None
    """The frames of the row's span. No other may stand in for a slot's own, since it belongs to another row."""
    is_pinned: bool = False
    """The frames match those of another video, so ``tolerance`` may not move them."""


@dataclass(frozen=True)
class SamplingContext:
    """Everything that a sampler's choice depends on."""

    timeline: Timeline
    short: Short = "repeat"
    salt: tuple[int, ...] = ()
    """Mixed into every seed. A dataset puts its seed, epoch and row here."""
    entropy: int = 0
    """Stands in for the seed of a sampler that has none."""
    cut_off: bool = False
    """The file is truncated, so an index beyond the last frame is not the caller's mistake."""
    most_slots: int = sys.maxsize
    seeds_used: list[int | None] = field(default_factory=list, compare=False)
    """Grows at each draw, which shows that the sampler is a random one."""

    def random(self, seed: int | None) -> np.random.Generator:
        self.seeds_used.append(seed)
        if seed is None:
            seed = self.entropy
        return np.random.default_rng([seed, len(self.timeline), *self.salt])

    def allow(self, count: int) -> None:
        """Refuse a count of slots before any memory is taken for it."""
        if count > self.most_slots:
            raise UnsatisfiableRequest(
                Reason.TOO_LARGE,
                f"{count} frames are over max_output_bytes, which allows {self.most_slots} at this size; "
                "ask for fewer or smaller frames, or raise the limit",
            )

    def fill(self, indices: Ints, present: Bools, edge: int) -> Slots:
        """Fill the slots that aren't ``present`` as ``short`` says. ``edge`` is the frame to repeat."""
        lacking = present.size - np.count_nonzero(present)
        if not lacking:
            return Slots(indices.copy(), present)
        if self.short == "error":
            raise ValueError(
                f"the video has frames for {len(present) - lacking} of {len(present)} slots, and short='error'"
            )
        if self.short == "skip":
            message = (
                f"the video has frames for {len(present) - lacking} of {len(present)} slots, and short='skip'"
            )
            raise UnsatisfiableRequest(Reason.TOO_SHORT, message)
        filled = indices.copy()
        if self.short == "loop" and present.any():
            filled[~present] = np.resize(indices[present], lacking)
        else:
            filled[~present] = -1 if self.short == "zeros" else edge
        return Slots(filled, present)

    def pad(self, indices: Ints, count: int) -> Slots:
        """Lengthen ``indices`` to ``count`` slots."""
        return self.fill(np.resize(indices, count), np.arange(count) < len(indices), int(indices[-1]))


class Sampler:
    """Chooses frames from a video's timeline."""

    # It is no ABC, since that makes isinstance slow, and each read asks several times.

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...] | None:
        """The shape of the slots, or None when it depends on the video."""

    @abstractmethod
    def pick(self, context: SamplingContext) -> Slots:
        """Choose the frames. Equal contexts give equal slots."""

    def span(self, timeline: Timeline) -> Span | None:
        """The part of the video that the sampler's ``start`` and ``end`` name, if it has either."""
        return None

    @property
    def draws(self) -> tuple[Sampler, ...]:
        """For independent views, the sampler of each. It is then those that pick."""
        return ()
