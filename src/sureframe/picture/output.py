"""The shape and memory layout of a sample's frames."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from sureframe.picture.convert import Pixels
from sureframe.picture.geometry import ResizeSpec, Size

Layout = Literal["TCHW", "CTHW", "THWC"]


def axes(source: Layout, target: Layout, dimensions: int) -> tuple[int, ...]:
    """The permutation from one layout to another. Leading axes (batch, view) stay."""
    lead = dimensions - 4
    return (*range(lead), *(lead + source.index(axis) for axis in target))


@dataclass(frozen=True)
class OutputSpec:
    """How the pixels look, and how they lie in memory."""

    resize: ResizeSpec
    memory: Layout

    def shape(self, slots: tuple[int, ...], size: Size) -> tuple[int, ...]:
        lengths = {"T": slots[-1], "C": 3, "H": size[0], "W": size[1]}
        return (*slots[:-1], *(lengths[axis] for axis in self.memory))

    def view(self, buffer: Pixels, layout: Layout = "TCHW") -> Pixels:
        return buffer.transpose(axes(self.memory, layout, buffer.ndim))
