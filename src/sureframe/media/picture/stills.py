"""Tells a still picture from a video, and decodes one."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import av

from sureframe import memory
from sureframe.errors import Reason, VideoError
from sureframe.media.picture import exif

STILL_IMAGE = "the file is a still image"
"""How every release starts the verdict on a picture that was read without ``images=True``."""

HEAD_BYTES = 16 << 10
"""So many bytes tell a picture's format, and whether it has tiles."""
_PNG = b"\x89PNG\r\n\x1a\n"
_JPEG = b"\xff\xd8\xff"
_SIGNATURES = {
    "jpeg": re.compile(re.escape(_JPEG)),
    "png": re.compile(re.escape(_PNG)),
    "webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "tiff": re.compile(rb"II\*\0|MM\0\*"),
    "bmp": re.compile(rb"BM.{8}..\0\0[\x0c\x28\x34\x38\x40\x6c\x7c]\0", re.DOTALL),
}
_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd7\xff])")
"""A JPEG marker that starts a segment, or that starts or ends a picture."""
_UNDECODED = {"skip_frame": "all"}
_START = 0xD8
_END = 0xD9
_FRAME_HEADERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_ARITHMETIC = range(0xC9, 0xD0)
_METADATA = 0xE1
_MULTI_PICTURE = 0xE2
_SAMSUNG_TRAILER = b"SEFT"
_BITS_TAG = 258
_COMPRESSION_TAG = 259
_JPEG_IN_TIFF = (6, 7)
_HEIF_BRANDS = (b"avif", b"heic", b"heix", b"mif1")
_GRID_ITEM = re.compile(rb"infe(?:\x02.{7}|\x03.{9})grid", re.DOTALL)


class _Jpeg(NamedTuple):
    size: bytes
    """The height and width, as its header has them."""
    coding: int
    """That header's marker."""
    end: int
    is_whole: bool
    has_metadata: bool
    """It has EXIF or XMP data, as a camera's photos do."""
    has_attachments: bool
    """It lists further pictures, such as a preview, a depth map or a gain map."""


def format_of(head: bytes) -> str | None:
    """FFmpeg's name for the format, if it is one of the usual ones."""
    return next((name for name, signature in _SIGNATURES.items() if signature.match(head)), None)


def codec_of(format_name: str) -> str:
    return "mjpeg" if format_name == "jpeg" else format_name


def is_one_picture(format_name: str, data: bytes) -> bool:
    """False for an animation, and for pictures that follow one another as the frames of a video."""
    if format_name == "jpeg":
        return not _is_jpeg_stream(data)
    if format_name == "png":
        return b"\0\0\0\x08acTL" not in data and b"IEND\xaeB`\x82" + _PNG not in data
    if format_name == "webp":
        is_animated = data[12:16] == b"VP8X" and int.from_bytes(data[20:21]) & 2
        return not is_animated and not data.startswith(b"RIFF", 8 + int.from_bytes(data[4:8], "little"))
    if format_name == "bmp":
        return not data.startswith(data[:6], max(6, int.from_bytes(data[2:6], "little")))
    return True


def _is_jpeg_stream(data: bytes) -> bool:
    """Whether more pictures of the first one's size follow it than a phone appends to a photo."""
    first = _jpeg_at(data, 0)
    if first.has_attachments or data.endswith(_SAMSUNG_TRAILER):
        return False
    last = first
    # A portrait keeps its unblurred original, at the same size.
    for _ in range(2 if first.has_metadata else 1):
        start = data.find(_JPEG, last.end)
        if start < 0:
            return False
        last = _jpeg_at(data, start)
        if last.size != first.size:
            return False
    return True


def _jpeg_at(data: bytes, start: int) -> _Jpeg:
    size = b""
    coding = 0
    has_metadata = False
    has_attachments = False
    at = start + 2
    while True:
        found = _MARKER.search(data, at)
        if found is None:
            return _Jpeg(size, coding, len(data), False, has_metadata, has_attachments)
        marker = found[1][0]
        at = found.end()
        if marker == _START:
            return _Jpeg(size, coding, found.start(), False, has_metadata, has_attachments)
        if marker == _END:
            return _Jpeg(size, coding, at, True, has_metadata, has_attachments)
        if marker in _FRAME_HEADERS:
            size = data[at + 3 : at + 7]
            coding = marker
        if marker == _METADATA:
            has_metadata = True
        if marker == _MULTI_PICTURE and data.startswith(b"MPF\0", at + 2):
            has_attachments = True
        at += int.from_bytes(data[at : at + 2])


def decode(
    format_name: str, data: bytes, options: Mapping[str, str], allow_size: Callable[[int, int], None]
) -> av.VideoFrame:
    """Raises VideoError unless the whole picture decodes. ``options`` are the decoder's. ``allow_size`` may raise."""
    # A decoder may give a picture of what is there, as after the first scans of a progressive JPEG.
    if _is_cut_short(format_name, data):
        raise VideoError(Reason.TRUNCATED, f"the {format_name} picture is cut off")
    if format_name == "tiff" and exif.tiff_tag(data, _COMPRESSION_TAG) in _JPEG_IN_TIFF:
        raise VideoError(Reason.UNSUPPORTED_CODEC, "the TIFF holds JPEG data, which FFmpeg decodes wrongly")
    decoder = av.CodecContext.create(codec_of(format_name), "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.thread_count = 1
    decoder.options = dict(options)
    if format_name == "jpeg":
        # Without this, the decoder gives what it has of a broken picture, and says nothing.
        decoder.options["err_detect"] = "explode"
    data = exif.simplified(format_name, data)
    # FFmpeg allocates the packet, since decoders read into its padding.
    packet = av.Packet(len(data))
    packet.update(data)
    said = "it holds no picture"
    try:
        for frame in [*decoder.decode(packet), *decoder.decode(None)]:
            if not frame.is_corrupt:
                allow_size(frame.width, frame.height)
                return frame
    except av.FFmpegError as error:
        said = str(error.strerror)
    allow_size(*_stated_size(format_name, data))
    if _is_unsupported(format_name, data):
        message = f"the {format_name} picture's coding is one that FFmpeg lacks: convert it to PNG"
        raise VideoError(Reason.UNSUPPORTED_CODEC, message)
    memory.require(decoder.width * decoder.height or memory.UNKNOWN_PIXELS)
    raise VideoError(Reason.DAMAGED, f"the {format_name} picture can't be decoded: {said}")


def refuse_tiles(head: bytes) -> None:
    """Raise VideoError for a HEIC or AVIF picture that is a grid. FFmpeg would give one tile as if it were all."""
    if head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS and _GRID_ITEM.search(head):
        raise VideoError(
            Reason.UNSUPPORTED_CODEC, "the picture is stored as tiles: convert it to JPEG or PNG"
        )


def _is_unsupported(format_name: str, data: bytes) -> bool:
    """Whether a picture that didn't decode is of a kind that FFmpeg lacks."""
    if format_name == "jpeg":
        return _jpeg_at(data, 0).coding in _ARITHMETIC
    return format_name == "tiff" and exif.tiff_tag(data, _BITS_TAG) in (32, 64)


def _stated_size(format_name: str, data: bytes) -> tuple[int, int]:
    """The width and height, or zeros. A decoder that refuses a picture as too large doesn't give them."""
    if format_name == "jpeg":
        size = _jpeg_at(data, 0).size
        return int.from_bytes(size[2:]), int.from_bytes(size[:2])
    if format_name == "png":
        return int.from_bytes(data[16:20]), int.from_bytes(data[20:24])
    with (
        suppress(av.FFmpegError),
        av.open(io.BytesIO(data), "r", f"{format_name}_pipe", _UNDECODED) as container,
    ):
        decoder = container.streams.video[0].codec_context
        return decoder.width, decoder.height
    return 0, 0


def _is_cut_short(format_name: str, data: bytes) -> bool:
    if format_name == "jpeg":
        return not _jpeg_at(data, 0).is_whole
    if format_name == "webp":
        return 8 + int.from_bytes(data[4:8], "little") > len(data)
    return format_name == "png" and b"IEND" not in data
