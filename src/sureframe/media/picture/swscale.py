"""Converts 8-bit 4:2:0 frames to RGB at their own size, straight into the caller's memory.

PyAV always converts a whole frame into a new one. This calls the libswscale that PyAV has loaded, for just the
part that is wanted. It is used only where a self-test shows that both give the same bytes.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import threading
import weakref
from ctypes import c_char_p, c_int, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

import av
import av.video.reformatter
import numpy as np

from sureframe.media.picture.colour import FULL_RANGE

if TYPE_CHECKING:
    from sureframe.media.picture.convert import Pixels

_FORMATS = frozenset({"yuv420p", "yuvj420p"})
_STEP = 16
"""swscale's vector code converts this many columns at a time, and overruns a row of any other width."""
_BILINEAR = 2
_ONE = 1 << 16
_MOST_CONTEXTS = 16
_Pointers = c_void_p * 4
_Strides = c_int * 4
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "av_get_pix_fmt": (c_int, c_char_p),
    "sws_freeContext": (None, c_void_p),
    "sws_getCoefficients": (c_void_p, c_int),
    "sws_getContext": (c_void_p, *[c_int] * 7, *[c_void_p] * 3),
    "sws_scale": (c_int, *[c_void_p] * 3, c_int, c_int, c_void_p, c_void_p),
    "sws_setColorspaceDetails": (c_int, c_void_p, c_void_p, c_int, c_void_p, *[c_int] * 4),
}
_local = threading.local()


class _Colours(NamedTuple):
    format: str
    matrix: int
    range: int


def convert(frame: av.VideoFrame, rows: slice, columns: slice, out: Pixels) -> bool:
    """Write that part of the frame to ``out``, 3 x H x W with any strides. False if the frame is unsupported."""
    colours = _Colours(frame.format.name, frame.colorspace, frame.color_range)
    if colours.format not in _FORMATS or frame.interlaced_frame or (frame.height | frame.width) & 1:
        return False
    # Each chroma sample covers two rows and two columns.
    top = rows.start & ~1
    left = columns.start & ~1
    height = rows.stop + (rows.stop & 1) - top
    width = columns.stop + (columns.stop & 1) - left
    is_packed = out.strides[0] == 1 and out.strides[2] == 3
    if width < _STEP or not height or not _passes_self_test(colours, is_packed):
        return False
    if out.shape[1:] == (height, width) and (is_packed or out.strides[2] == 1) and out.strides[1] >= width:
        _write(frame, colours, top, left, out, is_packed)
    else:
        whole = _write(frame, colours, top, left, _empty_rgb(height, width, is_packed), is_packed)
        out[:] = whole[:, rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
    return True


def _empty_rgb(height: int, width: int, is_packed: bool) -> Pixels:
    if is_packed:
        return np.empty((height, width, 3), np.uint8).transpose(2, 0, 1)
    return np.empty((3, height, width), np.uint8)


def _write(
    frame: av.VideoFrame, colours: _Colours, top: int, left: int, out: Pixels, is_packed: bool
) -> Pixels:
    _, height, width = out.shape
    channel, row, pixel = out.strides
    luma, blue_chroma, red_chroma = frame.planes
    start = out.__array_interface__["data"][0]
    line_sizes = _Strides(luma.line_size, blue_chroma.line_size, red_chroma.line_size)
    y = luma.buffer_ptr + top * luma.line_size + left
    u = blue_chroma.buffer_ptr + top // 2 * blue_chroma.line_size + left // 2
    v = red_chroma.buffer_ptr + top // 2 * red_chroma.line_size + left // 2
    spans = [(0, width - width % _STEP)]
    if width % _STEP:
        # The columns left over are converted as one whole step, which overlaps the first span.
        spans.append((width - _STEP, _STEP))
    for at, length in spans:
        red = start + at * pixel
        if is_packed:
            target = _Pointers(red)
        else:
            target = _Pointers(red + channel, red + 2 * channel, red)
        source = _Pointers(y + at, u + at // 2, v + at // 2)
        context = _context(colours, height, length, is_packed)
        if (
            _library().sws_scale(
                context.address, source, line_sizes, 0, height, target, _Strides(row, row, row)
            )
            != height
        ):
            raise RuntimeError("swscale refused a frame")
    return out


class _Context:
    def __init__(self, colours: _Colours, height: int, width: int, is_packed: bool) -> None:
        library = _library()
        layout = b"rgb24" if is_packed else b"gbrp"
        source = library.av_get_pix_fmt(b"yuv420p")
        target = library.av_get_pix_fmt(layout)
        self.address = library.sws_getContext(
            width, height, source, width, height, target, _BILINEAR, None, None, None
        )
        if not self.address:
            raise MemoryError("swscale has no memory for a converter")
        weakref.finalize(self, library.sws_freeContext, self.address).atexit = False
        is_full = colours.range == FULL_RANGE or colours.format == "yuvj420p"
        matrix = library.sws_getCoefficients(colours.matrix)
        library.sws_setColorspaceDetails(self.address, matrix, is_full, matrix, True, 0, _ONE, _ONE)


def _context(colours: _Colours, height: int, width: int, is_packed: bool) -> _Context:
    """A cached SwsContext. Each thread has its own cache."""
    if not hasattr(_local, "contexts"):
        _local.contexts = functools.lru_cache(_MOST_CONTEXTS)(_Context)
    context: _Context = _local.contexts(colours, height, width, is_packed)
    return context


@functools.cache
def _library() -> ctypes.CDLL:
    # Symbol lookup also searches the libraries that PyAV's module links to, such as libswscale.
    library = ctypes.CDLL(av.video.reformatter.__file__)
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype = result
        function.argtypes = parameters
    return library


@functools.cache
def _passes_self_test(colours: _Colours, is_packed: bool) -> bool:
    """Whether a frame of noise converts as PyAV converts it, with no write outside the target."""
    for width in (4 * _STEP, 4 * _STEP + 6):
        frame = av.VideoFrame(width, 8, colours.format)
        frame.colorspace = colours.matrix
        frame.color_range = colours.range
        for number, plane in enumerate(frame.planes):
            plane.update(hashlib.shake_128(bytes([number])).digest(plane.buffer_size))
        found = _empty_rgb(16, 2 * width, is_packed)
        found[:] = 0
        expected = found.copy()
        try:
            expected[:, 1:9, 1 : width + 1] = frame.to_ndarray(format="rgb24", threads=1).transpose(2, 0, 1)
            _write(frame, colours, 0, 0, found[:, 1:9, 1 : width + 1], is_packed)
        except (OSError, AttributeError, RuntimeError, av.FFmpegError):
            return False
        if not np.array_equal(found, expected):
            return False
    return True
