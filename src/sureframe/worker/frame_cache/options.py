"""The ``frame_cache`` option."""

from __future__ import annotations

import os
from dataclasses import dataclass

from sureframe import arguments


@dataclass(frozen=True)
class FrameCache:
    """A folder that keeps results which will be asked for again, such as a validation set's.

    It gives back the same bytes. Random draws and damaged files are not kept. Processes may share the folder.

    Args:
        folder: A local or mounted folder. It is made when first needed.
        max_bytes: The most that its entries may take.

    Raises:
        ValueError: ``folder`` is not a path, or ``max_bytes`` is not a positive number.

    Example:
        >>> decoder = sureframe.Decoder(size=64, frame_cache=sureframe.FrameCache("frames/", max_bytes=10**9))
        >>> decoder.sample("video.mp4", 4).frames.equal(decoder.sample("video.mp4", 4).frames)
        True
        >>> decoder.stats.samples["frame_cache"]
        1
    """

    folder: str | os.PathLike[str]
    max_bytes: int = 16 << 30

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder", arguments.folder("frame_cache", self.folder))
        object.__setattr__(
            self, "max_bytes", int(arguments.number("max_bytes", self.max_bytes, above_zero=True))
        )
