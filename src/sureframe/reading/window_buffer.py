"""The memory for a stream of sliding windows: a ring shared with the worker, or else one array for each block."""

from __future__ import annotations

import contextlib
import math

import numpy as np

from sureframe.errors import Reason, UnsatisfiableRequest
from sureframe.info import VideoInfo
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.output import ArraySpec, OutputSpec
from sureframe.sampling.sliding import Places
from sureframe.worker.protocol.frame_buffer import FrameBuffer, SharedPlace
from sureframe.worker.protocol.ring import Ring

_BLOCK_BYTES = 24 << 20
_MOST_NEW_FRAMES = 64
# A device starts each block at a keyframe, so its blocks are long enough for a usual GOP.
_BLOCK_BYTES_ON_DEVICE = 256 << 20
_MOST_FRAMES_ON_DEVICE = 512
# New shared memory costs as much as several copies, so a ring is for large frames, and many of them.
_LEAST_RING_BYTES = 32 << 20
_LEAST_LAPS = 4


class WindowBuffer:
    """A FrameBuffer for each block in turn.

    With ``new_frames_only``, each block's new frames go there, and the caller joins them to the overlap on its GPU.
    """

    def __init__(
        self,
        output: OutputSpec,
        info: VideoInfo,
        places: Places,
        group: int,
        *,
        most_frames: int,
        item_size: int,
        new_frames_only: FrameBuffer | None,
    ) -> None:
        self._output = output
        self._size = output.resize.output(info)
        self._new_frames_only = new_frames_only
        pitch = places.sliding.pitch
        overlap = places.sliding.length - pitch
        frame_bytes = output.channels * math.prod(self._size) * item_size
        most_groups = (most_frames - overlap) // (pitch * group)
        if most_groups < 1:
            raise UnsatisfiableRequest(
                Reason.TOO_LARGE, "the windows are over max_output_bytes; ask for fewer frames"
            )

        def windows_in(new_frames: int) -> int:
            return group * max(1, min(most_groups, new_frames // (pitch * group)))

        usual = min(_MOST_NEW_FRAMES, _BLOCK_BYTES // frame_bytes)
        self._windows_in_ring = windows_in(usual)
        # Without a ring the overlap is copied from block to block, so blocks are several times as long as it.
        self._windows_in_array = windows_in(max(usual, 3 * overlap))
        on_device = min(_MOST_FRAMES_ON_DEVICE, _BLOCK_BYTES_ON_DEVICE // frame_bytes)
        self._windows_on_device = max(self._windows_in_array, windows_in(on_device))
        # The ring has room for two blocks, since the caller holds one while the next is decoded.
        frames = overlap + 2 * self._windows_in_ring * pitch
        is_worthwhile = (
            frames * frame_bytes >= _LEAST_RING_BYTES and places.windows * pitch >= _LEAST_LAPS * frames
        )
        self._ring: Ring | None = None
        is_copied = new_frames_only is not None or item_size > 1
        if is_worthwhile and not is_copied and self._output.memory != "CTHW":
            with contextlib.suppress(OSError):
                self._ring = Ring(self._output.array((1,), self._size), frames)
        self._pitch = pitch
        self._filled = 0
        self._previous: Pixels | None = None
        self._block: Pixels | None = None
        self._kept = 0

    def most_windows(self) -> int:
        """How many windows the next block may hold. If the caller keeps its windows, the ring is given up."""
        if self._ring is not None and not self._ring.may_fill(
            self._filled + self._windows_in_ring * self._pitch
        ):
            self.close()
        return self._windows_in_array if self._ring is None else self._windows_in_ring

    def most_windows_on_device(self) -> int:
        """Such blocks are too long for the ring, which is given up."""
        self.close()
        return self._windows_on_device

    def start_block(self, kept: int, new: int) -> ArraySpec:
        """Start a block with the last ``kept`` frames of the block before. Returns the array of its new frames."""
        self._kept = kept
        if self._ring is not None:
            self._block = self._ring.lend(self._filled - kept, kept + new)
        elif self._new_frames_only is None:
            self._block = np.empty(self._output.array((kept + new,), self._size).shape, self._output.dtype)
            if kept and self._previous is not None:
                self._output.view(self._block)[:kept] = self._output.view(self._previous)[-kept:]
        return self._output.array((new,), self._size)

    def allocate(self, spec: ArraySpec) -> Pixels:
        """The part of the present block that takes the new frames."""
        if self._new_frames_only is not None:
            return self._new_frames_only.allocate(spec)
        assert self._block is not None
        if self._output.memory == "CTHW":
            return self._block[:, self._kept :]
        return self._block[self._kept :]

    def shared(self) -> SharedPlace | None:
        return None if self._ring is None else self._ring.offset_of(self._filled)

    def finish_block(self, decoded: Pixels, new: int) -> Pixels:
        """The block's pixels, given those that ``allocate`` gave."""
        self._filled += new
        self._previous = self._block
        return decoded if self._block is None else self._block

    def close(self) -> None:
        ring = self._ring
        self._ring = None
        if ring is not None:
            ring.close()
