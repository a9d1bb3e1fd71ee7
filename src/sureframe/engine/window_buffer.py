"""The memory for a stream of sliding windows: a ring shared with the worker, or else one array for each block."""

from __future__ import annotations

import contextlib
import math

import numpy as np

from sureframe.engine.engine import Engine
from sureframe.engine.selection import most_slots
from sureframe.errors import Reason, UnsatisfiableRequest
from sureframe.info import VideoInfo
from sureframe.ipc.frame_buffer import Destination
from sureframe.ipc.ring import Ring
from sureframe.picture.convert import Pixels
from sureframe.picture.output import ArraySpec, OutputSpec

_BLOCK_BYTES = 24 << 20
_MOST_NEW_FRAMES = 64
# New shared memory costs as much as several copies, so a ring is for large frames, and many of them.
_LEAST_RING_BYTES = 32 << 20
_LEAST_LAPS = 4


class WindowBuffer:
    """A FrameBuffer for each block in turn. ``is_copied`` says that the caller converts or moves each block."""

    def __init__(
        self,
        engine: Engine,
        output: OutputSpec,
        info: VideoInfo,
        length: int,
        step: int,
        group: int,
        is_copied: bool,
    ) -> None:
        self._output, self._size = output, output.resize.output(info)
        pitch, frame_bytes = min(step, length), 3 * math.prod(self._size) * engine.settings.item_size
        overlap, usual = length - pitch, min(_MOST_NEW_FRAMES, _BLOCK_BYTES // frame_bytes)
        most_groups = (most_slots(engine.settings, info, output) - overlap) // (pitch * group)
        if most_groups < 1:
            raise UnsatisfiableRequest(
                Reason.TOO_LARGE, "the windows are over max_output_bytes; ask for fewer frames"
            )
        # Without a ring the overlap is copied from block to block, so blocks are several times as long as it.
        self._windows_in_ring, self._windows_in_array = (
            group * max(1, min(most_groups, new // (pitch * group)))
            for new in (usual, max(usual, 3 * overlap))
        )
        # The ring has room for two blocks, since the caller holds one while the next is decoded.
        frames = overlap + 2 * self._windows_in_ring * pitch
        is_worthwhile = (
            frames * frame_bytes >= _LEAST_RING_BYTES
            and info.num_frames * pitch >= _LEAST_LAPS * frames * step
        )
        self._ring: Ring | None = None
        if is_worthwhile and not is_copied and self._output.memory != "CTHW":
            with contextlib.suppress(OSError):
                self._ring = Ring(self._output.array((1,), self._size), frames)
        self._pitch, self._filled = pitch, 0
        self._previous: Pixels | None = None
        self._destination: Destination | None = None

    def most_windows(self) -> int:
        """How many windows the next block may hold. If the caller keeps its windows, the ring is given up."""
        if self._ring is not None and not self._ring.may_fill(
            self._filled + self._windows_in_ring * self._pitch
        ):
            self.close()
        return self._windows_in_array if self._ring is None else self._windows_in_ring

    def start_block(self, kept: int, new: int) -> Pixels:
        """A block that starts with the last ``kept`` frames of the block before, and has room for ``new`` more."""
        if self._ring is not None:
            block = self._ring.lend(self._filled - kept, kept + new)
            self._destination = Destination(block[kept:], self._ring.offset_of(self._filled))
            return block
        block = np.empty(self._output.array((kept + new,), self._size).shape, self._output.dtype)
        if kept and self._previous is not None:
            self._output.view(block)[:kept] = self._output.view(self._previous)[-kept:]
        self._destination = Destination(block[:, kept:] if self._output.memory == "CTHW" else block[kept:])
        return block

    def allocate(self, spec: ArraySpec) -> Destination:
        """The part of the present block that takes the new frames."""
        assert self._destination is not None
        return self._destination

    def finish_block(self, block: Pixels, new: int) -> None:
        self._previous, self._filled = block, self._filled + new

    def close(self) -> None:
        ring, self._ring = self._ring, None
        if ring is not None:
            ring.close()
