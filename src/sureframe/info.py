"""What a video holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from sureframe.errors import Reason

Numbering = Literal["table", "scan", "count"]


@dataclass(frozen=True, kw_only=True)
class VideoInfo:
    """Facts about a video, as ``probe`` returns them.

    They are read from the video's content. Only the ``header_`` fields repeat what its header claims.

    Attributes:
        num_frames: How many frames the video has.
        fps: Frames a second. This is the mean when the rate varies.
        duration: Seconds from the start of the first frame to the end of the last.
        width: The first frame's width as displayed, after pixel aspect and rotation.
        height: The first frame's height as displayed.
        codec: FFmpeg's name for the codec, such as ``"h264"``.
        profile: FFmpeg's name for the codec's profile, or None.
        pixel_format: FFmpeg's name for the first frame's pixel format, such as ``"yuv420p"``.
        container: FFmpeg's name for the container, such as ``"mov"`` for an MP4.
        stream: The video stream's index in the file.
        rotation: Degrees counter-clockwise that the stored picture is rotated for display: 0, 90, 180 or 270.
        mirrored: Whether the picture is flipped left to right after the rotation.
        pixel_aspect: A stored pixel's width over its height (the sample aspect ratio).
        color_matrix: The YUV matrix, such as ``"bt709"``. None when untagged, which is converted as BT.601.
        full_range: Whether the video is tagged as full range rather than limited range.
        hdr: Whether any frame's transfer function is PQ or HLG.
        variable_rate: Whether no constant frame rate explains the timestamps.
        variable_size: Whether the frame size is known to change within the video.
        longest_gop: The most packets that must be read to reach one frame.
        has_audio: Whether the file has an audio stream.
        truncated: Whether the end of the file is missing.
        damaged_frames: How many frames are known to be damaged. Frames not yet decoded may hide more damage.
        numbering: How the frames were numbered: ``"table"`` from the MP4 sample table, ``"scan"`` from every
            packet's headers, or ``"count"`` by decoding them all.
        header_num_frames: The frame count that the header claims, or None.
        header_fps: The mean frame rate that the header claims, or None.
        header_duration: The seconds that the header claims, or None.
        transfer: FFmpeg's name for the transfer function, such as ``"bt709"``, ``"smpte2084"`` (PQ) or
            ``"arib-std-b67"`` (HLG). None when untagged.
        bit_depth: The bits in each sample of the first frame.
        interlaced: Whether the first frame is flagged as interlaced.
        start_time: The first frame's time on the container's own clock, in seconds. Other times count from it.
        dolby_vision: The Dolby Vision profile that the container states, such as ``"5"`` or ``"8.4"``, or None.

    Example:
        >>> info = sureframe.probe("video.mp4")
        >>> info.num_frames, info.fps, info.width, info.height
        (40, 25.0, 256, 144)
    """

    num_frames: int
    fps: float
    duration: float
    width: int
    height: int
    codec: str
    profile: str | None
    pixel_format: str
    container: str
    stream: int
    rotation: int
    mirrored: bool
    pixel_aspect: float
    color_matrix: str | None
    full_range: bool
    hdr: bool
    variable_rate: bool
    variable_size: bool
    longest_gop: int
    has_audio: bool
    truncated: bool
    damaged_frames: int
    numbering: Numbering
    header_num_frames: int | None
    header_fps: float | None
    header_duration: float | None
    transfer: str | None = None
    bit_depth: int = 8
    interlaced: bool = False
    start_time: float = 0.0
    dolby_vision: str | None = None

    @property
    def damage(self) -> Reason | None:
        """``truncated`` or ``damaged``, if the file is known to be either."""
        if self.truncated:
            return Reason.TRUNCATED
        return Reason.DAMAGED if self.damaged_frames else None
