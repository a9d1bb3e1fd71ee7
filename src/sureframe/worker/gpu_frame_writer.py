"""Converts frames on a GPU in batches, and leaves them in the caller's GPU buffer or copies them to the host."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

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
        converted: list[torch.Tensor] = []
        last = None
        done = 0
        for _, last in found:
            placement = self._placement(last)
            length = shares.batch_length(math.prod(last.size), math.prod(placement.scaled))
            batch = [last, *(picture for _, picture in itertools.islice(found, length - 1))]
            with self._gpu.converting:
                converted.append(tensors.to_rgb(batch, placement, self._resize.antialias))
            last = batch.pop()
            count = sum(map(len, converted))
            batch.clear()  # The next batch may now reuse their memory.
            is_full = sum(part.nbytes for part in converted) > shares.pending_results
            if self._is_on_gpu or is_full or done + count == len(numbers):
                self._deliver(converted, numbers[done : done + count], placement)
                converted = []
                done = done + count
        return last

    def _deliver(self, converted: list[torch.Tensor], numbers: Sequence[int], placement: Placement) -> None:
        joined = converted[0] if len(converted) == 1 else torch.cat(converted)
        for number, frame in zip(
            numbers, joined if self._is_on_gpu else self._gpu.download(joined), strict=True
        ):
            for slot in self._slots[number]:
                if placement.padded:
                    self._out[slot] = 0
                self._out[slot][:, *placement.target] = frame
