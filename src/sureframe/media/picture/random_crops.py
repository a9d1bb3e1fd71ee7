"""Crops that are drawn at random, once for each clip, and applied while its frames are converted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from sureframe import arguments

if TYPE_CHECKING:
    import numpy as np

_TRIES = 10


class CropBox(NamedTuple):
    """A region of the frame as it is displayed, in pixels."""

    top: int
    left: int
    height: int
    width: int


@dataclass(frozen=True)
class RandomCrop:
    """A crop at a random place, as ``crop=``. It equals scaling the frame and then cropping it, to a pixel.

    Args:
        size: The output's side, or ``(height, width)``. A frame that is smaller is scaled up until it fits.
        short_side: Scale the short side to this length first, or to one drawn from ``(least, most)``, as SlowFast
            does. None leaves that to the ``size`` option.
        flip: The chance of a left-right flip.

    Raises:
        ValueError: An argument is not allowed.

    Example:
        >>> clip = sureframe.sample("video.mp4", 2, crop=sureframe.RandomCrop(56, short_side=72, flip=1))
        >>> clip.frames.shape, clip.box.height, clip.flipped
        (torch.Size([2, 3, 56, 56]), 112, True)
    """

    size: int | Sequence[int]
    short_side: int | Sequence[int] | None = None
    flip: float = 0.0

    def __post_init__(self) -> None:
        arguments.sides("size", self.size)
        arguments.number("flip", self.flip, most=1)
        if self.short_side is not None:
            least, most = arguments.sides("short_side", self.short_side)
            if least > most:
                raise ValueError(
                    f"short_side={self.short_side!r} is not allowed: give the least length first"
                )

    def draw(self, height: int, width: int, short_side: int | None, random: np.random.Generator) -> CropBox:
        if self.short_side is not None:
            short_side = int(random.integers(*arguments.sides("short_side", self.short_side), endpoint=True))
        rows, columns = arguments.sides("size", self.size)
        scale: float = 1
        if short_side:
            scale = min(height, width) / short_side
        scale = min(scale, height / rows, width / columns)
        if scale == 1:
            return _placed(height, width, rows, columns, 1, random)
        return _placed(height, width, _even(rows * scale, height), _even(columns * scale, width), 2, random)


@dataclass(frozen=True)
class RandomResizedCrop:
    """A region of random area and shape, scaled to one size, as ``crop=``. It is torchvision's, on even pixels.

    Args:
        size: The output's side, or ``(height, width)``.
        scale: The least and the most of the frame's area to keep.
        ratio: The least and the most of the region's width over its height.
        flip: The chance of a left-right flip.

    Raises:
        ValueError: An argument is not allowed.

    Example:
        >>> clip = sureframe.sample("video.mp4", 2, crop=sureframe.RandomResizedCrop(64, flip=0.5))
        >>> clip.frames.shape, clip.box.top + clip.box.height <= clip.info.height
        (torch.Size([2, 3, 64, 64]), True)
    """

    size: int | Sequence[int]
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    flip: float = 0.0

    def __post_init__(self) -> None:
        arguments.sides("size", self.size)
        arguments.number("flip", self.flip, most=1)
        _require_range("scale", self.scale, 1)
        _require_range("ratio", self.ratio, math.inf)

    def draw(self, height: int, width: int, short_side: int | None, random: np.random.Generator) -> CropBox:
        least, most = self.ratio
        for _ in range(_TRIES):
            area = height * width * random.uniform(self.scale[0], self.scale[1])
            ratio = math.exp(random.uniform(math.log(least), math.log(most)))
            rows = math.sqrt(area / ratio)
            columns = math.sqrt(area * ratio)
            if 0 < round(rows) <= height and 0 < round(columns) <= width:
                return _placed(height, width, _even(rows, height), _even(columns, width), 2, random)
        rows = _even(width / least, height)
        columns = _even(height * most, width)
        return CropBox((height - rows) // 4 * 2, (width - columns) // 4 * 2, rows, columns)


def _even(length: float, side: int) -> int:
    """The nearest even length, or the whole side. A box on even pixels holds whole chroma samples."""
    if round(length) >= side:
        return side
    return min(side, 2 * max(1, round(length / 2)))


def _placed(
    height: int, width: int, rows: int, columns: int, step: int, random: np.random.Generator
) -> CropBox:
    top, left = random.integers(((height - rows) // step + 1, (width - columns) // step + 1)).tolist()
    return CropBox(step * top, step * left, rows, columns)


def _require_range(name: str, value: Any, most: float) -> None:
    is_pair = isinstance(value, Sequence) and len(value) == 2
    if not is_pair or arguments.number(name, value[0], above_zero=True) > arguments.number(
        name, value[1], most=most
    ):
        raise ValueError(f"{name}={value!r} is not allowed: give (least, most)")
