"""Turns a source's frames into the pictures that ``prepare`` encodes. It runs in a worker."""

from __future__ import annotations

import math
from dataclasses import replace
from fractions import Fraction

import av
import av.filter
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from numpy.typing import DTypeLike

from sureframe.errors import Reason, UnsatisfiableRequest
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.picture import convert
from sureframe.media.picture.colour import FULL_RANGE, HLG, PQ
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.geometry import Placement, ResizeSpec, Size, place

# NVDEC takes sizes between these.
_LEAST_SIZE = (16, 48)
LONGEST_SIDE = 4096
_MOST_PIXELS_BEFORE_CROP = 1 << 26
_BT709 = 1
_UNSPECIFIED = 2
_BT601_MATRICES = (_UNSPECIFIED, 5, 6)
_ACCURATE_SCALING = Interpolation.BILINEAR | Interpolation.ACCURATE_RND


class OutputPictures:
    """The pictures of one output. An ``interlaced`` one keeps the two fields of each flagged frame apart."""

    def __init__(self, resize: ResizeSpec, index: FrameIndex, *, interlaced: bool) -> None:
        self.interlaced = interlaced
        self._resize = resize
        self._source_aspect = index.info.pixel_aspect
        self._info = index.geometry(square_pixels=resize.square_pixels)
        self._first_size: Size | None = None
        self._to_yuv = VideoReformatter()
        self.size = self._output_size()

    @property
    def pixel_aspect(self) -> Fraction:
        """Pixels that were not made square keep their tag, so that the output still shows the right shape."""
        if self._resize.square_pixels:
            return Fraction(1)
        aspect = Fraction(self._source_aspect).limit_denominator(1000)
        if self._info.rotation % 180:
            return 1 / aspect
        return aspect

    def primaries_and_transfer(self, frame: av.VideoFrame) -> tuple[int, int]:
        """The tags that are true of that frame once it is converted."""
        if self._resize.tonemap and frame.color_trc in (PQ, HLG):
            return _BT709, _BT709
        return frame.color_primaries or _UNSPECIFIED, frame.color_trc or _UNSPECIFIED

    def convert(self, frame: av.VideoFrame) -> av.VideoFrame:
        """The frame as limited-range BT.601, in yuv420p."""
        placement = self._place((frame.height, frame.width))
        if frame.interlaced_frame:
            rgb = self._field_by_field(frame, placement)
        elif self._is_finished(frame, placement):
            # A new frame has none of the source's picture type and side data, which the encoder would obey.
            return av.VideoFrame.from_ndarray(frame.to_ndarray(), "yuv420p")
        elif placement.scaled == (frame.height, frame.width) and frame.color_trc not in (PQ, HLG):
            # The 8-bit converter for unscaled frames is a level too dark, and reading the output would add another.
            deep = self._to_rgb(frame, placement, self.size, np.uint16).astype(np.uint32)
            rgb = _as_frame(((deep + 128) // 257).astype(np.uint8))
        else:
            rgb = _as_frame(self._to_rgb(frame, placement, self.size))
        return self._to_yuv.reformat(
            rgb,
            format="yuv420p",
            dst_colorspace=Colorspace.ITU601,
            dst_color_range="MPEG",
            interpolation=_ACCURATE_SCALING,
            threads=1,
        )

    def _is_finished(self, frame: av.VideoFrame, placement: Placement) -> bool:
        """Whether the frame is already what the output wants, so that converting it could only lose."""
        stored = (frame.height, frame.width)
        if placement.scaled != stored or self.size != stored or placement.turns or placement.mirrored:
            return False
        if frame.color_range == FULL_RANGE or frame.color_trc in (PQ, HLG):
            return False
        return frame.format.name == "yuv420p" and frame.colorspace in _BT601_MATRICES

    def _output_size(self) -> Size:
        """In yuv420p a picture has even sides, and so has each field."""
        row_multiple = 4 if self.interlaced else 2
        box = self._resize.box(self._info)
        exact = self._resize.fixed_size
        if exact is None:
            scale = min(1.0, LONGEST_SIDE / max(box))
            height = int(box[0] * scale) // row_multiple * row_multiple
            width = int(box[1] * scale) // 2 * 2
            return max(height, _LEAST_SIZE[0]), max(width, _LEAST_SIZE[1])
        if math.prod(box) > _MOST_PIXELS_BEFORE_CROP:
            message = f"before the crop it would have more than {_MOST_PIXELS_BEFORE_CROP} pixels"
            raise UnsatisfiableRequest(Reason.TOO_LARGE, message)
        if exact[0] % row_multiple:
            raise _cannot_keep_fields(f"the height {exact[0]} is not a multiple of 4")
        return exact

    def _place(self, stored: Size) -> Placement:
        if self._resize.fixed_size is not None:
            return place(stored, self._info, self._resize)
        if self._first_size is None:
            self._first_size = stored
        resize = replace(self._resize, size=self.size)
        if stored == self._first_size:
            # The output has this frame's shape but for rounding, which must not cost an edge or add a border.
            resize = replace(resize, fit="stretch")
        return place(stored, self._info, resize)

    def _to_rgb(
        self, frame: av.VideoFrame, placement: Placement, size: Size, dtype: DTypeLike = np.uint8
    ) -> Pixels:
        planes = np.empty((3, *size), dtype)
        convert.to_rgb(frame, placement, self._resize.antialias, planes)
        return planes

    def _field_by_field(self, frame: av.VideoFrame, placement: Placement) -> av.VideoFrame:
        """Scaling the whole frame would blend its two moments, and no deinterlacer could part them again."""
        if placement.turns % 2:
            raise _cannot_keep_fields("turning it upright would make its fields columns")
        if frame.height % 2:
            raise _cannot_keep_fields("its height is odd")
        first, second = _filtered(frame, "separatefields", "")
        # The filter copies nothing, and gives the earlier field first. PyAV has no other way to tell the order.
        is_top_first = first.planes[0].buffer_ptr == frame.planes[0].buffer_ptr
        height, width = placement.scaled
        field_size = (math.ceil(height / 2), width)
        whole = (slice(0, field_size[0]), slice(0, width))
        only_scaled = replace(
            placement, scaled=field_size, turns=0, mirrored=False, source=whole, target=whole, padded=False
        )
        woven = np.empty((3, 2 * field_size[0], width), np.uint8)
        first_row = 0 if is_top_first else 1
        woven[:, first_row::2] = self._to_rgb(first, only_scaled, field_size)
        woven[:, 1 - first_row :: 2] = self._to_rgb(second, only_scaled, field_size)
        placed = self._to_rgb(_as_frame(woven[:, :height]), placement, self.size)

        # A crop or a half turn may bring a row of the other field to the top.
        top_row = placement.source[0].start - placement.target[0].start
        if placement.turns:
            top_row = height - 1 - top_row
        is_first_on_top = top_row % 2 == first_row
        order = "tff" if is_first_on_top else "bff"
        (flagged,) = _filtered(_as_frame(placed), "setfield", order)
        return flagged


def _cannot_keep_fields(cause: str) -> UnsatisfiableRequest:
    message = f"it is interlaced, and can't stay so, since {cause}: use deinterlace=True"
    return UnsatisfiableRequest(Reason.UNSUPPORTED_FORMAT, message)


def _as_frame(planes: Pixels) -> av.VideoFrame:
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(planes.transpose(1, 2, 0)), "rgb24")


def _filtered(frame: av.VideoFrame, name: str, arguments: str) -> list[av.VideoFrame]:
    """All that one of FFmpeg's filters makes of a single frame."""
    graph = av.filter.Graph()
    graph.threads = 1
    form = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1000"
    source = graph.add("buffer", f"{form}:colorspace={frame.colorspace}:range={frame.color_range}")
    graph.link_nodes(source, graph.add(name, arguments or None), graph.add("buffersink")).configure()
    frame.pts = 0
    graph.push(frame)
    graph.push(None)
    found: list[av.VideoFrame] = []
    while True:
        try:
            result = graph.pull()
        except av.EOFError:
            return found
        assert isinstance(result, av.VideoFrame)
        found.append(result)
