"""FFmpeg's software decoders: the backend that takes every video, and that the others are compared with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sureframe.backends.protocol import Picture
from sureframe.decode.plan import Run
from sureframe.decode.video import Video
from sureframe.index.frame_index import FrameIndex


class PyAV:
    name = "pyav"
    accelerated = False

    def preflight(self) -> None:
        """PyAV is a dependency, and its wheel holds FFmpeg."""

    def check(self, index: FrameIndex, runs: Sequence[Run]) -> None:
        """The same decoder made the index, so it can decode any plan."""

    def decode(self, video: Video, runs: Sequence[Run], gpu: int) -> Iterator[tuple[int, Picture]]:
        return video.frames(runs)
