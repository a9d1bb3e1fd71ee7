"""A size for each video that keeps its shape within a number of pixels, as video LLMs want."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from sureframe import arguments


@dataclass(frozen=True)
class PixelBudget:
    """As ``size=``, scales each video to sides that are multiples of a patch, by Qwen-VL's rule.

    Args:
        pixels: The most pixels in a frame.
        multiple: Both sides are multiples of this.
        min_pixels: A smaller video is scaled up to at least this many pixels.
        per: With ``"clip"``, ``pixels`` is shared by all the frames of a clip. A frame still gets a twentieth more
            than ``min_pixels``, and at least one patch.

    Raises:
        ValueError: An argument is not allowed, or ``pixels`` is below one patch or ``min_pixels``.

    Example:
        >>> sureframe.sample("video.mp4", 2, size=sureframe.PixelBudget(16 * 28 * 28)).frames.shape
        torch.Size([2, 3, 84, 140])
    """

    pixels: float
    multiple: int = 28
    min_pixels: int | None = None
    per: Literal["frame", "clip"] = "frame"

    def __post_init__(self) -> None:
        patch = arguments.integer("multiple", self.multiple, 1) ** 2
        arguments.one_of("per", self.per, ("frame", "clip"))
        if arguments.number("pixels", self.pixels) < patch:
            raise ValueError(
                f"pixels={self.pixels!r} is not allowed: one patch of multiple={self.multiple} has {patch}"
            )
        if self.min_pixels is not None and arguments.integer("min_pixels", self.min_pixels, 1) > self.pixels:
            raise ValueError(
                f"min_pixels={self.min_pixels!r} is not allowed: it is above pixels={self.pixels!r}"
            )

    def size_for(self, height: int, width: int, frames: int) -> tuple[int, int]:
        step = self.multiple
        least = self.min_pixels or 0
        most = self.pixels
        if self.per == "clip":
            most = max(most / frames, int(1.05 * least), step * step)
        rows, columns = (max(1, round(side / step)) for side in (height, width))
        if rows * columns * step * step > most:
            shrink = math.sqrt(height * width / most)
            rows, columns = (math.floor(side / shrink / step) for side in (height, width))
            if not rows or not columns:  # A very thin video gets one row or column of patches.
                rows, columns = (max(1, min(count, int(most) // step**2)) for count in (rows, columns))
        elif rows * columns * step * step < least:
            grow = math.sqrt(least / (height * width))
            rows, columns = (math.ceil(side * grow / step) for side in (height, width))
        return rows * step, columns * step
