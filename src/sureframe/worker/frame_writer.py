"""The output buffer: its shape, and painting decoded frames into their slots."""

from __future__ import annotations

import numpy as np

from sureframe.backends.pictures import stored_size, to_rgb
from sureframe.backends.protocol import Picture
from sureframe.info import VideoInfo
from sureframe.picture.convert import Pixels
from sureframe.picture.geometry import Placement, Size, place
from sureframe.picture.output import OutputSpec
from sureframe.sampling.timeline import Ints


class FrameWriter:
    """Threads may put different frames at once."""

    def __init__(self, buffer: Pixels, output_spec: OutputSpec, info: VideoInfo, indices: Ints) -> None:
        self._view, self._resize, self._info = output_spec.view(buffer), output_spec.resize, info
        self._placements: dict[Size, Placement] = {}
        self._slots: dict[int, list[tuple[int, ...]]] = {}
        for slot, frame in zip(np.ndindex(indices.shape), indices.ravel().tolist(), strict=True):
            self._slots.setdefault(frame, []).append(slot)
        for slot in self._slots.pop(-1, []):
            self._view[slot] = 0

    def put(self, number: int, picture: Picture) -> None:
        size = stored_size(picture)
        if size not in self._placements:
            self._placements[size] = place(size, self._info, self._resize)
        first, *repeats = self._slots[number]
        to_rgb(picture, self._placements[size], self._resize.antialias, self._view[first])
        for slot in repeats:
            self._view[slot] = self._view[first]
