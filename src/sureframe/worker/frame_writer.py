"""Converts decoded frames and writes each to the slots that asked for it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sureframe.backends.pictures import Picture, stored_size, to_rgb
from sureframe.errors import BackendError, Reason
from sureframe.info import VideoInfo
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.geometry import Placement, ResizeSpec, Size, place
from sureframe.sampling.timeline import Ints
from sureframe.storage.heartbeat import Heartbeat

_place = functools.lru_cache(maxsize=64)(place)
"""Small reads of a kept file ask for the same placement again and again."""


class FrameWriter:
    """Several threads may write different frames at once. Slots with an index of -1 are zeroed.

    ``out`` has the axes of ``indices``, and then channels, rows and columns.
    """

    def __init__(
        self, out: Pixels, resize: ResizeSpec, info: VideoInfo, indices: Ints, heartbeat: Heartbeat
    ) -> None:
        self._out: Any = out
        self._resize = resize
        self._info = info
        self._heartbeat = heartbeat
        self._placements: dict[tuple[Size, int], Placement] = {}
        self._slots: dict[int, dict[int, list[tuple[int, ...]]]] = {}
        """For each frame, the slots of each view that has a crop of its own. Any other view counts as the first."""
        has_own_crops = bool(resize.views) and resize.region is not None
        for slot, frame in zip(
            itertools.product(*map(range, indices.shape)), indices.ravel().tolist(), strict=True
        ):
            if frame < 0:
                self._out[slot] = 0
            else:
                view = slot[0] if has_own_crops else 0
                self._slots.setdefault(frame, {}).setdefault(view, []).append(slot)

    def write(self, pictures: Iterable[tuple[int, Picture]], numbers: Sequence[int]) -> Picture | None:
        """Write a backend's pictures, which must be just those of ``numbers``. Returns the last one."""
        picture = None
        for number, picture in self._checked(pictures, numbers):
            for view, (first, *repeats) in self._slots[number].items():
                to_rgb(picture, self._placement(picture, view), self._resize.antialias, self._out[first])
                for slot in repeats:
                    self._out[slot] = self._out[first]
        return picture

    def _checked(
        self, pictures: Iterable[tuple[int, Any]], numbers: Sequence[int]
    ) -> Iterator[tuple[int, Any]]:
        for number, found in itertools.zip_longest(numbers, pictures):
            if found is None or found[0] != number:
                raise BackendError(Reason.DECODE_FAILED, "it returned other frames than it was asked for")
            yield found
            self._heartbeat.beat()

    def _placement(self, picture: Picture, view: int) -> Placement:
        size = stored_size(picture)
        placement = self._placements.get((size, view))
        if placement is None:
            resize = self._resize.views[view] if view else self._resize
            placement = _place(size, self._info, resize)
            self._placements[size, view] = placement
        return placement
