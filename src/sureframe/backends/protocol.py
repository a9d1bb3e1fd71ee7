"""What a backend provides. Provisional: the types that it is given may change."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias, runtime_checkable

if TYPE_CHECKING:
    import av
    import torch

    from sureframe.decode.plan import Run
    from sureframe.decode.video import Video
    from sureframe.index.frame_index import FrameIndex

Picture: TypeAlias = "av.VideoFrame | torch.Tensor"
"""A PyAV frame, or an H x W x 3 uint8 RGB tensor on any device. Either is as stored: not turned or scaled."""


@runtime_checkable
class Backend(Protocol):
    """A backend raises BackendError, whose reason says whether the fault lasts or concerns one video."""

    name: str
    accelerated: bool
    """It runs in the GPU's worker, must pass a self-test, is spot-checked, and never gets a file blamed."""

    def preflight(self) -> None:
        """Refuse if the machine lacks something. Runs once in the caller's process: don't start CUDA."""

    def check(self, index: FrameIndex, runs: Sequence[Run]) -> None:
        """Refuse what can't be decoded exactly. Runs in the caller's process for each sample."""

    def decode(self, video: Video, runs: Sequence[Run], gpu: int) -> Iterator[tuple[int, Picture]]:
        """Yield each frame of each run with its number, in order. Runs in a worker."""
