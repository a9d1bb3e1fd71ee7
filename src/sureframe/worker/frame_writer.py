"""Converts decoded frames and writes each to the slots that asked for it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from sureframe.backends.pictures import stored_size, to_rgb
from sureframe.backends.protocol import Picture
from sureframe.errors import BackendError, Reason
from sureframe.info import VideoInfo
from sureframe.picture.convert import Pixels
from sureframe.picture.geometry import Placement, Size, place
from sureframe.picture.output import OutputSpec
from sureframe.sampling.timeline import Ints
from sureframe.storage.heartbeat import Heartbeat


class FrameWriter:
    """Several threads may write different frames at once. Slots with an index of -1 are zeroed."""

    def __init__(
        self, out: Pixels, output: OutputSpec, info: VideoInfo, indices: Ints, heartbeat: Heartbeat
    ) -> None:
        self._view, self._resize, self._info, self._heartbeat = (
            output.view(out),
            output.resize,
            info,
            heartbeat,
        )
        self._placements: dict[Size, Placement] = {}
        self._slots: dict[int, list[tuple[int, ...]]] = {}
        for slot, frame in zip(np.ndindex(indices.shape), indices.ravel().tolist(), strict=True):
            self._slots.setdefault(frame, []).append(slot)
        for slot in self._slots.pop(-1, []):
            self._view[slot] = 0

    def write(self, pictures: Iterable[tuple[int, Picture]], numbers: Sequence[int]) -> Picture | None:
        """Write a backend's pictures, which must be just those of ``numbers``. Returns the last one."""
        last = None
        for number, found in itertools.zip_longest(numbers, pictures):
            if found is None or found[0] != number:
                raise BackendError(Reason.DECODE_FAILED, "it returned other frames than it was asked for")
            self._write_one(*found)
            self._heartbeat.beat()
            last = found[1]
        return last

    def _write_one(self, number: int, picture: Picture) -> None:
        size = stored_size(picture)
        if size not in self._placements:
            self._placements[size] = place(size, self._info, self._resize)
        first, *repeats = self._slots[number]
        to_rgb(picture, self._placements[size], self._resize.antialias, self._view[first])
        for slot in repeats:
            self._view[slot] = self._view[first]
