"""What ties a reader's reads to the video that it opened."""

from __future__ import annotations

from dataclasses import dataclass

from sureframe.media.index.frame_index import FrameIndex
from sureframe.storage.local_file import FileIdentity, FileVersion


@dataclass(frozen=True)
class HeldVideo:
    version: FileIdentity | FileVersion
    """A read of any other version fails."""
    index: FrameIndex | None = None
    """It is given if a worker might not find it in the index cache."""
    onward: int | None = None
    """With a token, the worker's decoder stays where the read ends, for the next read with that token."""
