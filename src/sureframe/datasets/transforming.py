"""Runs the user's transform under random states that depend on the clip's seeds alone, and stands in for its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from sureframe.sampling.global_generators import seeded

Transform: TypeAlias = Callable[[torch.Tensor], Any]


def transformed(transform: Transform | None, frames: torch.Tensor, salt: tuple[int, ...]) -> Any:
    if transform is None:
        return frames
    gpu = frames.device.index if frames.device.type == "cuda" else None
    with seeded(salt, gpu):
        return transform(frames)


def blank_like(value: Any, blank: Callable[[torch.Tensor], torch.Tensor] = torch.zeros_like) -> Any:
    """What stands for a transform's result in a failed row. Its parts keep their kinds, so that both collate."""
    if isinstance(value, torch.Tensor):
        return blank(value)
    if isinstance(value, np.ndarray):
        return blank(torch.from_numpy(value.copy())).numpy()
    if isinstance(value, Mapping):
        return {key: blank_like(item, blank) for key, item in value.items()}
    if isinstance(value, list | tuple):
        parts = [blank_like(item, blank) for item in value]
        is_named_tuple = hasattr(value, "_fields")
        if is_named_tuple:
            return type(value)(*parts)
        return type(value)(parts)
    if isinstance(value, str | bytes | int | float | np.generic):
        return type(value)()
    return None
