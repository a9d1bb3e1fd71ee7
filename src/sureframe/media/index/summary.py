"""What the caller needs to know of a video in order to record its verdict. Unlike the index, it is quick to send."""

from __future__ import annotations

from dataclasses import dataclass

from sureframe.info import VideoInfo
from sureframe.media.index.frame_index import FrameIndex


@dataclass(frozen=True)
class IndexSummary:
    """Each field is the ``FrameIndex``'s of that name."""

    info: VideoInfo
    coded_size: tuple[int, int]
    audited: bool
    damage: str
    colour_warning: str

    @classmethod
    def of(cls, index: FrameIndex) -> IndexSummary:
        return cls(index.info, index.coded_size, index.audited, index.damage, index.colour_warning)
