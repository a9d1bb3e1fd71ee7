"""What a video holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from sureframe.errors import Reason

Numbering = Literal["table", "scan", "count"]


@dataclass(frozen=True, kw_only=True)
class VideoInfo:
    """Facts read from a video's content. The ``header_`` fields alone repeat what its header claims."""

    num_frames: int
    fps: float
    """The mean rate, when it varies."""
    duration: float
    """Seconds from the start of the first frame to the end of the last."""
    width: int
    """Of the first frame as displayed: after pixel aspect and rotation."""
    height: int
    codec: str
    profile: str | None
    pixel_format: str
    container: str
    stream: int
    rotation: int
    """Degrees counter-clockwise by which the stored picture is turned for display: 0, 90, 180 or 270."""
    mirrored: bool
    """Whether the picture is flipped left to right after that turn."""
    pixel_aspect: float
    color_matrix: str | None
    """None when untagged, which is converted as BT.601."""
    full_range: bool
    hdr: bool
    """PQ or HLG. Such frames are not tone-mapped."""
    variable_rate: bool
    variable_size: bool
    longest_gop: int
    """The most packets that must be read to reach one frame."""
    has_audio: bool
    truncated: bool
    damaged_frames: int
    """How many are known to be damaged. Damage in frames that nothing has decoded yet is not known."""
    numbering: Numbering
    """How the frames were numbered: from the MP4 sample table, by a packet scan, or by decoding all."""
    header_num_frames: int | None
    header_fps: float | None
    header_duration: float | None

    @property
    def damage(self) -> Reason | None:
        """``truncated`` or ``damaged``, if the file is known to be either."""
        if self.truncated:
            return Reason.TRUNCATED
        return Reason.DAMAGED if self.damaged_frames else None
