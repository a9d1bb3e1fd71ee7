"""The output buffer: its shape, and painting decoded frames into their slots."""

from __future__ import annotations

import numpy as np

from sureframe.backends.pictures import paint, stored_size
from sureframe.backends.protocol import Picture
from sureframe.info import VideoInfo
from sureframe.picture.convert import Pixels
from sureframe.picture.geometry import Placement, Size, place
from sureframe.picture.output import Form
from sureframe.sampling.timeline import Ints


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
