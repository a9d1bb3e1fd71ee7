"""The parts of a picture's size and crop that are settled for each clip."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from sureframe import arguments
from sureframe.info import VideoInfo
from sureframe.media.picture.budget import PixelBudget
from sureframe.media.picture.geometry import ResizeSpec, Size
from sureframe.media.picture.random_crops import RandomCrop, RandomResizedCrop
from sureframe.sampling.functions import UserFunction

SizeFunction: TypeAlias = Callable[..., int | Sequence[int] | None]
SizeOption: TypeAlias = int | Sequence[int] | PixelBudget | SizeFunction | None
CropOption: TypeAlias = int | Sequence[int] | RandomCrop | RandomResizedCrop | None

_CROP_STREAM = 0x63726F70
_SIZE_STREAM = 0x73697A65
"""These keep a crop's and a size function's random numbers apart from the sampler's."""


@dataclass(frozen=True)
class Framing:
    size: PixelBudget | UserFunction | None = None
    crop: RandomCrop | RandomResizedCrop | None = None

    def settle(self, resize: ResizeSpec, info: VideoInfo, frames: int, seeds: Sequence[int]) -> ResizeSpec:
        """``resize`` with this clip's size under a budget, or its random region."""
        if isinstance(self.size, PixelBudget):
            return replace(resize, size=self.size.size_for(info.height, info.width, frames), fit="stretch")
        if self.crop is None:
            return resize
        random = np.random.default_rng([_CROP_STREAM, *seeds])
        assert not isinstance(resize.size, tuple)
        region = self.crop.draw(info.height, info.width, resize.size, random)
        return replace(
            resize, size=resize.crop, region=region, flipped=bool(random.random() < self.crop.flip)
        )


def call_size(
    function: UserFunction, info: VideoInfo, row: Mapping[str, Any] | None, seeds: Sequence[int]
) -> int | Size | None:
    return plain_size("the size function's result", function(info, row, (_SIZE_STREAM, *seeds)))


def plain_size(name: str, value: object) -> int | Size | None:
    if value is None:
        return None
    sides = arguments.sides(name, value)
    return sides[0] if arguments.is_integer(value) else sides


def split_options(size: SizeOption, crop: CropOption) -> tuple[int | Size | None, Size | None, Framing]:
    """The size and the centre crop that are the same for every clip, and the rest."""
    varying: PixelBudget | UserFunction | None = None
    if isinstance(size, PixelBudget):
        varying = size
    elif callable(size):
        varying = UserFunction(size)
    scale = None if varying else plain_size("size", size)
    if crop is None:
        return scale, None, Framing(varying)
    if not isinstance(crop, RandomCrop | RandomResizedCrop):
        return scale, arguments.sides("crop", crop), Framing(varying)
    if varying or isinstance(scale, tuple) or (scale and isinstance(crop, RandomCrop) and crop.short_side):
        raise ValueError(
            f"size={size!r} is not allowed with crop={crop!r}, which settles the scale: leave size out"
        )
    return scale, arguments.sides("size", crop.size), Framing(None, crop)
