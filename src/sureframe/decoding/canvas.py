"""The output buffer: its shape, and painting decoded frames into their slots."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import av
import numpy as np

from sureframe.backends.protocol import Picture
from sureframe.info import VideoInfo
from sureframe.media import picture as frames
from sureframe.media.geometry import Look, Placement, Size, place
from sureframe.media.picture import Pixels
from sureframe.sampling.timeline import Ints

Layout = Literal["TCHW", "CTHW", "THWC"]


def axes(source: Layout, target: Layout, dimensions: int) -> tuple[int, ...]:
    """The permutation from one layout to another. Leading axes (batch, view) stay."""
    lead = dimensions - 4
    return (*range(lead), *(lead + source.index(axis) for axis in target))


@dataclass(frozen=True)
class Form:
    """How the pixels look, and how they lie in memory."""

    look: Look
    memory: Layout

    def shape(self, slots: tuple[int, ...], size: Size) -> tuple[int, ...]:
        lengths = {"T": slots[-1], "C": 3, "H": size[0], "W": size[1]}
        return (*slots[:-1], *(lengths[axis] for axis in self.memory))

    def view(self, buffer: Pixels, layout: Layout = "TCHW") -> Pixels:
        return buffer.transpose(axes(self.memory, layout, buffer.ndim))


def paint(picture: Picture, placement: Placement, antialias: bool, out: Pixels) -> None:
    if isinstance(picture, av.VideoFrame):
        frames.paint(picture, placement, antialias, out)
    else:
        from sureframe.backends import tensors

        tensors.paint(picture, placement, antialias, out)


def stored_size(picture: Picture) -> Size:
    if isinstance(picture, av.VideoFrame):
        return picture.height, picture.width
    return picture.shape[0], picture.shape[1]


class Canvas:
    """Threads may put different frames at once."""

    def __init__(self, buffer: Pixels, form: Form, info: VideoInfo, indices: Ints) -> None:
        self._view, self._look, self._info = form.view(buffer), form.look, info
        self._placements: dict[Size, Placement] = {}
        self._slots: dict[int, list[tuple[int, ...]]] = {}
        for slot, frame in zip(np.ndindex(indices.shape), indices.ravel().tolist(), strict=True):
            self._slots.setdefault(frame, []).append(slot)
        for slot in self._slots.pop(-1, []):
            self._view[slot] = 0

    def put(self, number: int, picture: Picture) -> None:
        size = stored_size(picture)
        if size not in self._placements:
            self._placements[size] = place(size, self._info, self._look)
        first, *repeats = self._slots[number]
        paint(picture, self._placements[size], self._look.antialias, self._view[first])
        for slot in repeats:
            self._view[slot] = self._view[first]
