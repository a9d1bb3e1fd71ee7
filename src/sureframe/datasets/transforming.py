"""Runs the user's transform under random states that depend on the clip's seeds alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from sureframe.sampling.global_generators import seeded

Transform: TypeAlias = Callable[[torch.Tensor], Any]


def transformed(transform: Transform | None, frames: torch.Tensor, salt: tuple[int, ...]) -> Any:
    if transform is None:
        return frames
    gpu = frames.device.index if frames.device.type == "cuda" else None
    with seeded(salt, gpu):
        return transform(frames)
