"""The protocol for a user's own backend."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias, runtime_checkable

if TYPE_CHECKING:
    import av
    import torch

    from sureframe.media.decode.plan import Run
    from sureframe.media.decode.video import Video
    from sureframe.media.index.frame_index import FrameIndex

Picture: TypeAlias = "av.VideoFrame | torch.Tensor"
"""A PyAV frame, or an H x W x 3 uint8 RGB tensor on any device. Either is as stored: not turned or scaled."""


@runtime_checkable
class Backend(Protocol):
    """A decoder of your own, for ``backends=``. The types that its methods receive are provisional.

    A worker must be able to import its class. With ``isolate=True`` each session gets its own copy of the
    object, and with ``isolate=False`` they share it. Several threads call an accelerated backend at once,
    unless ``gpu_sessions`` is 1.

    Attributes:
        name: Shown in ``clip.backend``, ``clip.attempts`` and the statistics.
        accelerated: True if it decodes on a device. It then uses the sessions of the GPU's worker,
            must pass a self-test, is spot-checked against the CPU, and never gets a file blamed.

    Raises:
        BackendError: Any method may raise this. The reason says whether the fault lasts or concerns one video.

    Example:
        >>> class Plain:
        ...     name, accelerated = "plain", False
        ...     def preflight(self): ...
        ...     def check(self, index, runs): ...
        ...     def decode(self, video, runs, gpu):
        ...         yield from video.frames(runs)
        >>> sureframe.sample("video.mp4", 2, backends=[Plain()], isolate=False).backend
        'plain'
    """

    name: str
    accelerated: bool

    def preflight(self) -> None:
        """Raise BackendError if the machine lacks something. Runs once in the caller's process: don't start CUDA."""

    def check(self, index: FrameIndex, runs: Sequence[Run]) -> None:
        """Raise BackendError to pass this video on. Runs in the caller's process.

        Args:
            index: The video's frame index. ``index.info`` is its ``VideoInfo``.
            runs: The spans of packets to decode. Each has ``first``, ``last`` and the wanted ``frames``.
        """

    def decode(self, video: Video, runs: Sequence[Run], gpu: int) -> Iterator[tuple[int, Picture]]:
        """Yield each wanted frame with its number, in order. Runs in a worker.

        Args:
            video: The open video. ``video.frames(runs)`` decodes on the CPU.
            runs: As for ``check``.
            gpu: The number of the GPU to use.
        """
