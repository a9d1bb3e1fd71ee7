"""decord's arrays, and the devices that they are on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray as NumpyArray

_CPU = 1
_GPU = 2


@dataclass(frozen=True, repr=False)
class DECORDContext:
    device_type: int
    device_id: int

    @property
    def device(self) -> torch.device:
        if self.device_type == _GPU:
            return torch.device("cuda", self.device_id)
        return torch.device("cpu")

    def __repr__(self) -> str:
        kind = "gpu" if self.device_type == _GPU else "cpu"
        return f"{kind}({self.device_id})"


def cpu(dev_id: int = 0) -> DECORDContext:
    return DECORDContext(_CPU, dev_id)


def gpu(dev_id: int = 0) -> DECORDContext:
    return DECORDContext(_GPU, dev_id)


class NDArray:
    """Frames, as the ``"native"`` bridge gives them."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape)

    @property
    def dtype(self) -> str:
        return str(self._tensor.dtype).removeprefix("torch.")

    @property
    def ctx(self) -> DECORDContext:
        return cpu() if self._tensor.is_cpu else gpu(self._tensor.device.index)

    context = ctx

    def __len__(self) -> int:
        """As in decord, this counts all the values."""
        return self._tensor.numel()

    def asnumpy(self) -> NumpyArray[Any]:
        """A new array each time."""
        if self._tensor.is_cpu:
            return self._tensor.numpy().copy()
        return self._tensor.cpu().numpy()

    def to_dlpack(self) -> Any:
        return self._tensor.__dlpack__()

    def __repr__(self) -> str:
        return f"<decord.NDArray shape={self.shape}, {self.ctx}>\n{self.asnumpy()!r}"
