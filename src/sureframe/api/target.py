"""Where the caller wants its frames: in host memory, or on a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sureframe.backends.cuda import torch_cuda
from sureframe.backends.cuda.memory import DeviceArray
from sureframe.backends.cuda.result_buffer import Reservation
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.output import ArraySpec

OnGpu = Mapping[int | None, Reservation]
"""The rows of an array that are on the GPU already. The key None stands for the whole array."""


def full_scale(frames: torch.Tensor) -> torch.Tensor:
    """uint8 as uint16. torch has no arithmetic for that type."""
    return frames.to(torch.int32).mul_(257).to(torch.uint16)


@dataclass(frozen=True)
class Target:
    """It is also the FrameBuffer of a sample that stands alone."""

    device: torch.device
    gpu: int | None = None

    def allocate(self, spec: ArraySpec) -> Pixels:
        """Host memory, which is pinned if it will be copied to a GPU."""
        if self.gpu is None:
            return np.empty(spec.shape, spec.dtype)
        return torch_cuda.pinned(spec.shape, getattr(torch, spec.dtype), self.device).numpy()

    def shared(self) -> None:
        return None

    def tensor(self, pixels: Pixels, on_gpu: OnGpu, axes: tuple[int, ...]) -> torch.Tensor:
        """The pixels on the device, with their axes in that order.

        Copies are queued on the current stream, so call this in the user's thread.
        """
        if self.gpu is None:
            # torch's permute gives up the GIL, which the user's thread may then keep for milliseconds.
            return torch.from_numpy(pixels.transpose(axes))
        # torch keeps pinned memory until a copy from it has ended, but only if it is given its own tensor.
        owner: Any = pixels.base
        is_pinned = isinstance(owner, torch.Tensor) and owner.shape == pixels.shape
        host = owner if is_pinned else torch.from_numpy(pixels)
        frames = torch.empty_like(host, device=self.device)
        rows = [None] if not on_gpu or None in on_gpu else range(len(pixels))
        for row in rows:
            at: Any = ... if row is None else row
            if (
                row in on_gpu and pixels.itemsize > 1
            ):  # A GPU backend's rows have 8 bits, whatever the others have.
                frames[at].copy_(full_scale(self._reserved(on_gpu[row], np.empty_like(pixels[at], np.uint8))))
            elif row in on_gpu:
                frames[at].copy_(self._reserved(on_gpu[row], pixels[at]))
            else:
                frames[at].copy_(host[at], non_blocking=is_pinned)
        if on_gpu:
            copied = torch_cuda.event(self.device)
            for reservation in on_gpu.values():
                reservation.busy_until(copied.query)
        return frames.permute(axes)

    def _reserved(self, reservation: Reservation, like: Pixels) -> torch.Tensor:
        pointer = reservation.address.pointer + reservation.address.offset
        return torch_cuda.as_tensor(
            DeviceArray(pointer, like.shape, like.strides, like.dtype.str), self.device
        )
