"""What a decoder returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from sureframe.engine.breaker import Attempt
from sureframe.errors import SureframeError
from sureframe.info import VideoInfo


@dataclass(frozen=True, eq=False, repr=False)
class Clip:
    """Frames from one video. ``indices``, ``timestamps`` and ``mask`` have a value a slot, on the CPU."""

    frames: torch.Tensor
    indices: torch.Tensor
    """The source frame really shown; -1 for none."""
    timestamps: torch.Tensor
    """Seconds from the first frame, as float64; -1 where the index is."""
    mask: torch.Tensor
    """False for a repeat made for lack of frames, padding, a damaged frame or a substitute."""
    info: VideoInfo
    backend: str
    attempts: tuple[Attempt, ...]
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        return (
            f"Clip(frames={_brief(self.frames)}, valid={int(self.mask.sum())}/{self.mask.numel()}, "
            f"backend={self.backend!r}, warnings={self.warnings!r})"
        )


# Not frozen: Lightning and DistributedDataParallel walk a batch's fields and refuse frozen dataclasses.
@dataclass(eq=False, repr=False)
class Batch:
    """Clips stacked along a first axis. A failed row has ``ok=False``, zero frames, and indices of -1."""

    frames: torch.Tensor
    indices: torch.Tensor
    timestamps: torch.Tensor
    mask: torch.Tensor
    ok: torch.Tensor
    labels: torch.Tensor | None
    """None unless the batch comes from a dataset."""
    ids: torch.Tensor
    """The dataset row that each clip is from, or its place in the call; -1 for padding."""
    sources: list[Any]
    backends: list[str | None]
    errors: list[SureframeError | None]
    """Why the row failed or, if it is ``ok``, why the sample that it replaces did."""
    replaced: torch.Tensor
    """The dataset row that this one stands in for; -1 for none."""

    def __len__(self) -> int:
        return len(self.ok)

    def __repr__(self) -> str:
        return f"Batch(frames={_brief(self.frames)}, ok={int(self.ok.sum())}/{len(self)})"

    def to(self, *args: Any, **kwargs: Any) -> Batch:
        """As ``Tensor.to``. Every tensor moves, but only ``frames`` changes dtype."""
        device = torch.empty(0, device=self.ok.device).to(*args, **kwargs).device
        non_blocking = bool(kwargs.get("non_blocking", False))
        frames = each_tensor(self.frames, lambda tensor: tensor.to(*args, **kwargs))
        return self._mapped(frames, lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Batch:
        """Page-lock what is on the CPU. With no GPU there is nothing to pin for, and nothing changes."""

        def pin(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.pin_memory() if tensor.is_cpu and torch.cuda.is_available() else tensor

        return self._mapped(each_tensor(self.frames, pin), pin)

    def _mapped(self, frames: torch.Tensor, move: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        moved: dict[str, Any] = {name: move(tensor) for name, tensor in tensors.items() if name != "frames"}
        return replace(self, frames=frames, **moved)


def each_tensor(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A dataset's transform may return several tensors, as SlowFast's two pathways are."""
    if isinstance(value, dict):
        return {key: each_tensor(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [each_tensor(item, change) for item in value]
    return change(torch.as_tensor(value))


def _brief(tensor: object) -> str:
    if not isinstance(tensor, torch.Tensor):
        return f"<{type(tensor).__name__}>"
    return (
        f"<{'x'.join(map(str, tensor.shape))} {str(tensor.dtype).removeprefix('torch.')} on {tensor.device}>"
    )
