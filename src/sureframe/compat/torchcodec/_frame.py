"""Frames with their times. Times are in seconds, on the container's own clock."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch


def _described(frames: Frame | FrameBatch) -> str:
    return (
        f"{type(frames).__name__}:\n  data (shape): {frames.data.shape}\n  pts_seconds: {frames.pts_seconds}\n"
        f"  duration_seconds: {frames.duration_seconds}\n"
    )


@dataclass(repr=False)
class Frame:
    """One frame. It unpacks into its three fields."""

    data: torch.Tensor
    pts_seconds: float
    duration_seconds: float

    def __post_init__(self) -> None:
        if self.data.ndim != 3:
            raise ValueError(f"data must be 3-dimensional, and its shape is {tuple(self.data.shape)}")
        self.pts_seconds = float(self.pts_seconds)
        self.duration_seconds = float(self.duration_seconds)

    def __iter__(self) -> Iterator[torch.Tensor | float]:
        return iter((self.data, self.pts_seconds, self.duration_seconds))

    def __repr__(self) -> str:
        return _described(self)


@dataclass(repr=False)
class FrameBatch:
    """Frames along any leading axes. Indexing and iterating give a ``FrameBatch``, even of a single frame."""

    data: torch.Tensor
    pts_seconds: torch.Tensor
    duration_seconds: torch.Tensor

    def __post_init__(self) -> None:
        if self.data.ndim < 3:
            raise ValueError(
                f"data must be at least 3-dimensional, and its shape is {tuple(self.data.shape)}"
            )
        leading = self.data.shape[:-3]
        if self.pts_seconds.shape != leading or self.duration_seconds.shape != leading:
            raise ValueError(
                f"pts_seconds and duration_seconds must have data's leading dimensions, {tuple(leading)}"
            )

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, key: Any) -> FrameBatch:
        return FrameBatch(self.data[key], self.pts_seconds[key], self.duration_seconds[key])

    def __iter__(self) -> Iterator[FrameBatch]:
        return (self[row] for row in range(len(self.pts_seconds)))

    def __repr__(self) -> str:
        return _described(self)
