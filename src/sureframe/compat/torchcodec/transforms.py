"""The transforms that a ``VideoDecoder`` applies to each frame. Each takes a ``(height, width)``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

Size = tuple[int, int]
Step = Callable[[torch.Tensor], torch.Tensor]
"""A function of N x 3 x H x W frames."""


class DecoderTransform:
    def __init__(self, size: Sequence[int]) -> None:
        if len(size) != 2:
            raise ValueError(
                f"{type(self).__name__} takes a (height, width) pair for the size, and not {size}"
            )
        self.size = size[0], size[1]

    def step_for(self, before: Size) -> Step:
        raise NotImplementedError(f"{type(self).__name__} is not a Resize, a CenterCrop or a RandomCrop")

    def _room_in(self, before: Size) -> Size:
        room = before[0] - self.size[0], before[1] - self.size[1]
        if min(room) < 0:
            raise ValueError(f"frames of size {before} are smaller than the crop size {self.size}")
        return room


class Resize(DecoderTransform):
    def step_for(self, before: Size) -> Step:
        return functools.partial(_resized, self.size)


class CenterCrop(DecoderTransform):
    def step_for(self, before: Size) -> Step:
        rows, columns = self._room_in(before)
        return functools.partial(_cropped, rows // 2, columns // 2, self.size)


class RandomCrop(DecoderTransform):
    """The place is drawn from torch's generator, once for the decoder."""

    def step_for(self, before: Size) -> Step:
        top, left = (int(torch.randint(room + 1, ())) for room in self._room_in(before))
        return functools.partial(_cropped, top, left, self.size)


def _resized(size: Size, frames: torch.Tensor) -> torch.Tensor:
    if frames.is_cpu or frames.is_floating_point():
        return torch.nn.functional.interpolate(frames, size, mode="bilinear", antialias=True)
    return _resized(size, frames.float()).round_().to(frames.dtype)  # A GPU scales only floats.


def _cropped(top: int, left: int, size: Size, frames: torch.Tensor) -> torch.Tensor:
    return frames[..., top : top + size[0], left : left + size[1]]


def steps_for(transforms: Sequence[Any], size: Size) -> list[Step]:
    """The transforms' steps, for frames that start at that size."""
    steps = []
    for given in transforms:
        transform = given if isinstance(given, DecoderTransform) else _from_torchvision(given)
        steps.append(transform.step_for(size))
        size = transform.size
    return steps


def _from_torchvision(transform: Any) -> DecoderTransform:
    if type(transform).__module__.startswith("torchvision.transforms.v2"):
        name = type(transform).__name__
        if name == "CenterCrop":
            return CenterCrop(transform.size)
        if name == "RandomCrop" and transform.padding is None and not transform.pad_if_needed:
            return RandomCrop(transform.size)
        if name == "Resize" and transform.antialias is not False:
            interpolation = getattr(transform.interpolation, "value", transform.interpolation)
            if interpolation == "bilinear":
                return Resize(transform.size or ())
    raise ValueError(
        f"Unsupported transform: {transform}. Give a Resize that is bilinear and antialiased, a CenterCrop, or a "
        "RandomCrop with no padding, from torchcodec or from torchvision's v2"
    )
