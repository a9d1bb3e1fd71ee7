"""The frame index: which packet holds each frame, and where decoding may start to reach it."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any, Final, NamedTuple, SupportsIndex

import numpy as np

from sureframe.info import VideoInfo
from sureframe.media.bitstream.base import RANDOM_ACCESS
from sureframe.media.container.decoder_setup import DecoderSetup
from sureframe.media.container.formats.joins import Join
from sureframe.media.container.packets import Packets
from sureframe.media.index.differences import CHUNK, Pickled
from sureframe.media.picture.cropping import Cropping
from sureframe.media.picture.geometry import displayed
from sureframe.sampling.timeline import Ints, Timeline

# The state of a frame, as far as decoding has revealed it.
INTACT: Final = 0
CONCEALED: Final = 1
"""The frame decodes, but it or a frame that it may depend on is damaged."""
LOST: Final = 2
"""The frame is in the file but gives no picture."""

_WITHOUT_BASE_LAYER = ("5", "10", "20")
"""These Dolby Vision profiles store IPT, which a decoder takes for YUV. Profile 10.1 and the like do store YUV."""


class DamagedGops(NamedTuple):
    """Neighbouring GOPs that were decoded in full, to find their damage. Each field is an ordinal."""

    start: int
    """Where decoding started: at ``first``, or a GOP earlier if that one is open."""
    first: int
    end: int
    """Their frames' random access points are from ``first`` up to ``end``."""
    last: int
    """The last packet that was decoded."""


@dataclass(frozen=True, eq=False)
class FrameIndex:
    """A video's frames and packets. This is plain data: it pickles, and holds nothing open."""

    info: VideoInfo
    timeline: Timeline
    coded_size: tuple[int, int]
    """Height and width of the first frame as stored."""
    packets: Packets
    packet_of: Ints
    """For each frame, the ordinal of its packet; -1 if the decoder didn't say."""
    entry_of: Ints
    """For each frame, the ordinal of the random access point at which to start decoding."""
    state: Ints
    """For each frame: INTACT, CONCEALED or LOST."""
    checksums: Ints
    """For each frame of a counted video, its packed tags above a 32-bit hash of its pixels. Otherwise empty."""
    reorder_depth: int = 0
    """The most frames that are decoded before another but shown after it."""
    audited: bool = False
    """Every frame has been decoded, so all damage that can be noticed is known."""
    count_reason: str = ""
    """Why the frames had to be counted."""
    cropping: Cropping | None = None
    """What the container crops from the decoded frames."""
    damage_cause: str = ""
    """What is known of the damage, besides the frames that it touches."""
    setup: DecoderSetup | None = None
    """How to decode without opening the container, if its packets are plain byte ranges."""
    joins: tuple[Join, ...] = ()
    """Where a transport stream's video changes its PID or codec."""
    damaged_gops: tuple[DamagedGops, ...] = ()
    """Where damage was found without counting the frames, in the order in which it was."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """A long video's index is pickled in a small form, since sending it takes several copies of the pickle."""
        if len(self.packets) <= CHUNK:
            return super().__reduce_ex__(protocol)
        return _with_small_arrays(self).__reduce__()

    @property
    def counted(self) -> bool:
        """Whether the frames were numbered by a full sequential decode."""
        return self.info.numbering == "count"

    def geometry(self, *, square_pixels: bool) -> VideoInfo:
        """The info, with the size that frames have before any scaling."""
        if square_pixels or self.info.pixel_aspect == 1:
            return self.info
        if self.cropping:
            stored = (self.cropping.height, self.cropping.width)
        else:
            stored = self.coded_size
        height, width = displayed(stored, 1, self.info.rotation)
        return replace(self.info, height=height, width=width, pixel_aspect=1.0)

    @property
    def colour_warning(self) -> str:
        """Why the frames' colours will be wrong; empty if there is no known reason."""
        if self.info.dolby_vision not in _WITHOUT_BASE_LAYER:
            return ""
        return (
            f"the colours are wrong: Dolby Vision profile {self.info.dolby_vision} has no picture in ordinary "
            "colours, so convert it first, as FFmpeg's libplacebo filter does"
        )

    @property
    def damage(self) -> str:
        """What is known to be wrong with the file; empty if nothing is."""
        info = self.info
        parts = []
        if info.truncated:
            claimed = info.header_num_frames or 0
            of = ""
            if claimed > info.num_frames:
                of = f" of {claimed}"
            parts.append(f"the file is cut off: {info.num_frames}{of} frames remain")
        if info.damaged_frames:
            first = int(np.flatnonzero(self.state)[0])
            parts.append(f"{info.damaged_frames} of {info.num_frames} frames are damaged, from frame {first}")
        return "; ".join(filter(None, [*parts, self.damage_cause]))


class _Call:
    """Unpickles as the result of calling a class."""

    def __init__(self, kind: type, *arguments: object) -> None:
        self._call = kind, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _with_small_arrays(value: FrameIndex | Timeline | Packets) -> _Call:
    def small(part: object) -> object:
        if isinstance(part, Timeline | Packets):
            return _with_small_arrays(part)
        if isinstance(part, np.ndarray):
            return Pickled(part)
        return part

    return _Call(type(value), *(small(getattr(value, item.name)) for item in fields(value)))


def random_access_points_for(packet_of: Ints, flags: Ints, shown_at: Ints) -> Ints:
    """For each packet in ``packet_of``, the ordinal of the random access point to decode it from.

    That is the last one that neither follows the packet nor is shown after it, so a leading picture (such as
    a RASL picture after a CRA) starts from the previous GOP. ``shown_at`` holds a display position for every
    packet. The first packet always counts as a random access point.
    """
    is_start = flags & RANDOM_ACCESS > 0
    is_start[:1] = True
    starts = np.flatnonzero(is_start)
    points = np.empty(len(packet_of), np.int64)
    for at in range(0, len(packet_of), CHUNK):
        ordinals = packet_of[at : at + CHUNK]
        place = np.maximum(0, np.searchsorted(starts, ordinals, side="right") - 1)
        while True:
            is_leading = (place > 0) & (shown_at[starts[place]] > shown_at[ordinals])
            if not is_leading.any():
                break
            place[is_leading] -= 1
        points[at : at + CHUNK] = starts[place]
    return points
