"""Converts frames on a GPU in batches, and leaves them in the caller's GPU buffer or copies them to the host."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from sureframe.backends.cuda.context import Gpu
from sureframe.backends.cuda.memory import DeviceArray
from sureframe.backends.pictures import Picture
from sureframe.info import VideoInfo
from sureframe.media.picture import tensors
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.geometry import Placement, ResizeSpec
from sureframe.sampling.timeline import Ints
from sureframe.storage.heartbeat import Heartbeat
from sureframe.worker.frame_writer import FrameWriter


class _Converted(NamedTuple):
    frames: torch.Tensor
    slots: list[list[tuple[int, ...]]]
    """Where each frame goes."""
    placement: Placement


class GpuFrameWriter(FrameWriter):
    """All pictures must be of one size. With a ``pointer``, they go there in the layout of ``out``, and not to it."""

    def __init__(
        self,
        out: Pixels,
        resize: ResizeSpec,
        info: VideoInfo,
        indices: Ints,
        heartbeat: Heartbeat,
        gpu: Gpu,
        pointer: int | None,
    ) -> None:
        self._gpu = gpu
        self._is_on_gpu = pointer is not None
        target: Any = out
        if pointer is not None:
            target = gpu.tensor(DeviceArray(pointer, out.shape, out.strides, out.dtype.str))
        super().__init__(target, resize, info, indices, heartbeat)

    def write(self, pictures: Iterable[tuple[int, Picture]], numbers: Sequence[int]) -> Picture | None:
        found = self._checked(pictures, numbers)
        shares = self._gpu.shares
        pending: list[_Converted] = []
        last = None
        done = 0
        for number, last in found:
            length = shares.batch_length(math.prod(last.size), math.prod(self._placement(last, 0).scaled))
            batch = {number: last} | dict(itertools.islice(found, length - 1))
            pending += self._convert(batch)
            done += len(batch)
            _, last = batch.popitem()
            batch.clear()  # The next batch may now reuse their memory.
            is_full = sum(part.frames.nbytes for part in pending) > shares.pending_results
            if self._is_on_gpu or is_full or done == len(numbers):
                self._deliver(pending)
                pending = []
        return last

    def _convert(self, batch: dict[int, Any]) -> list[_Converted]:
        converted = []
        for view in sorted({view for number in batch for view in self._slots[number]}):
            numbers = [number for number in batch if view in self._slots[number]]
            placement = self._placement(batch[numbers[0]], view)
            with self._gpu.converting:
                frames = tensors.to_rgb([batch[one] for one in numbers], placement, self._resize.antialias)
            converted.append(_Converted(frames, [self._slots[one][view] for one in numbers], placement))
        return converted

    def _deliver(self, pending: list[_Converted]) -> None:
        joined = pending[0].frames if len(pending) == 1 else torch.cat([part.frames for part in pending])
        frames = iter(joined if self._is_on_gpu else self._gpu.download(joined))
        for part in pending:
            for slots, frame in zip(part.slots, frames, strict=False):
                for slot in slots:
                    if part.placement.padded:
                        self._out[slot] = 0
                    self._out[slot][:, *part.placement.target] = frame
