"""FFmpeg's software decoders: the backend that takes every video, and that the others are compared with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sureframe.backends.cuda.context import Gpu
from sureframe.backends.pictures import Pictures
from sureframe.backends.protocol import Picture
from sureframe.backends.spec import BackendSpec, Device
from sureframe.media.decode.plan import Run
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import FrameIndex


@dataclass(frozen=True)
class PyAVSpec(BackendSpec):
    name = "pyav"
    accelerated = False
    uses_threads = True

    def open(self, number: int, gpu: Gpu | None) -> Device:
        return _Cpu()


class _Cpu(Device):
    def decode(self, video: Video, runs: Sequence[Run], threads: int = 1) -> Pictures:
        if threads == 1:
            yield from video.frames(runs)
        else:
            yield from video.frames_by_threads(runs, threads)


class PyAV:
    """The ``pyav`` backend in the form of the ``Backend`` protocol, as a base for a backend of your own.

    It takes no arguments and refuses no video.

    Example:
        >>> from sureframe.backends import PyAV
        >>> class Renamed(PyAV):
        ...     name = "mine"
        >>> sureframe.sample("video.mp4", 2, backends=[Renamed()], isolate=False).backend
        'mine'
    """

    name = "pyav"
    accelerated = False

    def preflight(self) -> None:
        """Nothing can be missing: PyAV is a dependency, and its wheel holds FFmpeg."""

    def check(self, index: FrameIndex, runs: Sequence[Run]) -> None:
        """Every plan is accepted, since the same decoder made the index."""

    def decode(self, video: Video, runs: Sequence[Run], gpu: int) -> Iterator[tuple[int, Picture]]:
        """Yield each frame of each run with its number, in order."""
        return video.frames(runs)
