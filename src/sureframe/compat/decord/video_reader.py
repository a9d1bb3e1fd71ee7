"""decord's ``VideoReader``."""

from __future__ import annotations

import bisect
import io
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray as NumpyArray

from sureframe.api.video_reader import change_options, index_of, unmasked_count
from sureframe.compat.decord.base import DECORDError, DECORDLimitReachedError
from sureframe.compat.decord.bridge import bridged
from sureframe.compat.decord.ndarray import DECORDContext, NDArray, cpu
from sureframe.compat.frames import NO_STREAM, Frames
from sureframe.errors import Reason, SureframeError

_CPU = cpu()


class VideoReader:
    """Reads frames as H x W x 3 RGB, with decord's arguments, types and errors.

    Args:
        uri: A path, a URL, or a binary file object, which is read from its position.
        ctx: ``cpu()``, or ``gpu(n)`` for frames on that GPU.
        width, height: The size to stretch frames to. Each stays the video's own if it is below 1.
        num_threads: It changes nothing, since a read takes the CPUs that are idle.
        fault_tol: The most damaged frames to hand out, or that share of the video if it is below 1. Below 0, there
            is no limit.

    Raises:
        RuntimeError: The file can't be opened.
        DECORDError: It has no video to decode, the GPU is missing, or a read fails.
        DECORDLimitReachedError: A read goes past ``fault_tol``.

    Example:
        >>> from sureframe.compat import decord
        >>> decord.VideoReader("video.mp4").get_batch([0, 20]).asnumpy().shape
        (2, 144, 256, 3)
    """

    def __init__(
        self,
        uri: Any,
        ctx: DECORDContext = _CPU,
        width: int = -1,
        height: int = -1,
        num_threads: int = 0,
        fault_tol: float = -1,
    ) -> None:
        if not isinstance(ctx, DECORDContext):
            raise AssertionError(f"ctx={ctx!r} is not allowed: give cpu() or gpu()")
        try:
            self._frames = Frames("decord", _source(uri), DECORDError, ctx.device, layout="THWC")
        except SureframeError as error:
            if error.reason in NO_STREAM or error.reason is Reason.NO_GPU:
                raise DECORDError(str(error)) from error
            raise RuntimeError(f"Error reading {error}") from error
        self._reader = self._frames.reader
        if width > 0 or height > 0:
            own = index_of(self._reader).geometry(square_pixels=False)
            size = (height if height > 0 else own.height, width if width > 0 else own.width)
            change_options(self._reader, {"size": size}, imitates="decord")
        self._fault_tol = float(fault_tol)
        self._position = 0
        """The frame that ``next`` gives."""
        self._seek_error = 0
        """How far the latest ``seek`` landed past the frame that it was given."""

    def __len__(self) -> int:
        return len(self._reader)

    @property
    def _num_frame(self) -> int:
        """Programs read this, though it is private."""
        return len(self)

    def __getitem__(self, idx: int | slice) -> NDArray | torch.Tensor:
        if isinstance(idx, slice):
            return self.get_batch(range(*idx.indices(len(self))))
        frame = self._frames.one(idx)
        self._move_to(int(idx) % len(self) + 1)
        return self._handed_out(frame)

    def next(self) -> NDArray | torch.Tensor:
        """The frame after the last that was read, or the one that a seek led to. At the end it raises StopIteration."""
        if self._position >= len(self):
            raise StopIteration
        frame = self._frames.one(self._position)
        self._position += 1
        return self._handed_out(frame)

    def get_batch(self, indices: Any) -> NDArray | torch.Tensor:
        """Those frames, as N x H x W x 3. They may be in any order, repeat, or count from the end."""
        numbers = self._numbers(indices).ravel().tolist()
        frames = self._frames.several(numbers)
        if numbers:
            self._move_to(numbers[-1] + 1)
        return self._handed_out(frames)

    def get_frame_timestamp(self, idx: Any) -> NumpyArray[np.float32]:
        """Each frame's start and end along a last axis, in seconds from the first frame."""
        if isinstance(idx, slice):
            idx = range(*idx.indices(len(self)))
        numbers = self._numbers(idx)
        timeline = index_of(self._reader).timeline
        following = np.minimum(numbers + 1, len(self) - 1)
        ends = np.where(following > numbers, timeline.seconds(following), float(timeline.duration))
        return np.stack([timeline.seconds(numbers), ends], axis=-1).astype(np.float32)

    def get_key_indices(self) -> list[int]:
        return self._reader.keyframes.tolist()

    def get_avg_fps(self) -> float:
        info = self._reader.info
        return info.header_fps or info.fps

    def seek(self, pos: int) -> None:
        """Go to a keyframe as decord does: the next one when going forward, and the one before when going back."""
        self._require_frame(pos)
        supposed = self._position - self._seek_error
        if pos == supposed:
            return
        keyframes = self.get_key_indices()
        if supposed < pos <= keyframes[-1]:
            self._position = keyframes[bisect.bisect_left(keyframes, pos)]
        else:
            self._position = keyframes[bisect.bisect_right(keyframes, pos) - 1]
        self._seek_error = self._position - int(pos)

    def seek_accurate(self, pos: int) -> None:
        self._require_frame(pos)
        self._move_to(int(pos))

    def skip_frames(self, num: int = 1) -> None:
        if num <= 0:
            raise AssertionError(f"num={num} is not allowed: skip at least one frame")
        self._position = min(len(self), self._position + int(num))

    def _move_to(self, position: int) -> None:
        self._position = position
        self._seek_error = 0

    def _require_frame(self, pos: int) -> None:
        if not 0 <= pos < len(self):
            raise AssertionError(f"pos={pos} is out of range: the video has {len(self)} frames")

    def _numbers(self, indices: Any) -> NumpyArray[np.int64]:
        if isinstance(indices, torch.Tensor):
            indices = indices.tolist()
        numbers = np.array(indices, np.int64)
        count = len(self)
        outside = numbers[(numbers < -count) | (numbers >= count)]
        if outside.size:
            raise IndexError(f"Out of bound indices: {outside}: the video has {count} frames")
        return np.where(numbers < 0, numbers + count, numbers)

    def _handed_out(self, frames: torch.Tensor) -> NDArray | torch.Tensor:
        most = self._fault_tol
        if 0 < most < 1:
            most *= len(self)
        damaged = unmasked_count(self._reader)
        if 0 <= most < damaged:
            raise DECORDLimitReachedError(
                f"{damaged} damaged frames have been read, which is over fault_tol={self._fault_tol:g}"
            )
        return bridged(frames)


def _source(uri: Any) -> Any:
    """decord reads a file object at once, so programs close it. A plain file is passed on, since it has a path."""
    if not hasattr(uri, "read"):
        return uri
    if isinstance(uri, io.BufferedReader | io.FileIO) and uri.seekable() and uri.tell() == 0:
        return uri
    return uri.read()
