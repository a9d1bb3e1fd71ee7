"""Where the blocks of a stream of windows lie, and how long they are."""

from __future__ import annotations

import contextlib
import math

import numpy as np

from sureframe.engine.engine import Engine
from sureframe.errors import Reason, UnsatisfiableRequest
from sureframe.info import VideoInfo
from sureframe.ipc.ring import Ring, RingOffset
from sureframe.picture.convert import Pixels

_BLOCK_BYTES = 24 << 20
_MOST_NEW_FRAMES = 64
# New shared memory costs as much as several copies, so a ring is for large frames, and many of them.
_LEAST_RING_BYTES = 32 << 20
_LEAST_LAPS = 4


class WindowBuffer:
    """``is_copied`` says that the caller will copy each block, to another dtype or device."""

    def __init__(
        self, engine: Engine, info: VideoInfo, length: int, step: int, group: int, is_copied: bool
    ) -> None:
        self._output_spec, self._size = (
            engine.settings.output_spec,
            engine.settings.output_spec.resize.output(info),
        )
        pitch, frame_bytes = min(step, length), 3 * math.prod(self._size) * engine.settings.item_size
        overlap, usual = length - pitch, min(_MOST_NEW_FRAMES, _BLOCK_BYTES // frame_bytes)
        room = (engine.room(info) - overlap) // (pitch * group)
        if room < 1:
            raise UnsatisfiableRequest(
                Reason.TOO_LARGE, "the windows are over max_output_bytes; ask for fewer frames"
            )
        # Outside a ring the overlap is copied from block to block, so a block is long enough for that to be little.
        self._in_ring, self._apart = (
            group * max(1, min(room, new // (pitch * group))) for new in (usual, max(usual, 3 * overlap))
        )
        # The caller holds one block while the next is made.
        frames = overlap + 2 * self._in_ring * pitch
        is_worthwhile = (
            frames * frame_bytes >= _LEAST_RING_BYTES
            and info.num_frames * pitch >= _LEAST_LAPS * frames * step
        )
        self._ring: Ring | None = None
        if is_worthwhile and not is_copied and self._output_spec.memory != "CTHW":
            with contextlib.suppress(OSError):
                self._ring = Ring(self._output_spec.shape((1,), self._size)[1:], frames)
        self._pitch, self._filled = pitch, 0
        self._previous: Pixels | None = None

    def windows(self) -> int:
        """How many the next block may hold. A caller that keeps its windows gets no more from the ring."""
        if self._ring is not None and not self._ring.may_fill(self._filled + self._in_ring * self._pitch):
            self.close()
        return self._apart if self._ring is None else self._in_ring

    def block(self, kept: int, new: int) -> tuple[Pixels, RingOffset | None]:
        """It starts with the last ``kept`` frames of the one before. The berth is that of the rest."""
        if self._ring is not None:
            return self._ring.lend(self._filled - kept, kept + new), self._ring.ring_offset(self._filled)
        block = np.empty(self._output_spec.shape((kept + new,), self._size), np.uint8)
        if kept and self._previous is not None:
            self._output_spec.view(block)[:kept] = self._output_spec.view(self._previous)[-kept:]
        return block, None

    def filled(self, block: Pixels, new: int) -> None:
        self._previous, self._filled = block, self._filled + new

    def close(self) -> None:
        ring, self._ring = self._ring, None
        if ring is not None:
            ring.close()
