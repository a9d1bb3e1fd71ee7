"""Cuts a picture's EXIF data down to its orientation.

Editors often leave that data with a bad offset or a stray prefix. FFmpeg then drops all of it, so that the picture
lies on its side, or refuses the picture.
"""

from __future__ import annotations

import struct
import zlib
from typing import Literal

_PREFIX = b"Exif\0\0"
"""JPEG needs this before the data, and some writers put it in other formats too."""
_ORIENTATION = 274
_SHORT = 3
_LONG = 4
_APP1 = b"\xff\xe1"
_SCAN = b"\xff\xda"


def tiff_tag(data: bytes, tag: int) -> int:
    """A tag's single number in the first directory of a TIFF or of EXIF data, or 0 if it isn't stated."""
    order: Literal["little", "big"] = "little" if data.startswith(b"II") else "big"

    def number(at: int, length: int) -> int:
        return int.from_bytes(data[at : at + length], order)

    directory = number(4, 4)
    for at in range(directory + 2, directory + 2 + 12 * number(directory, 2), 12):
        if number(at, 2) == tag:
            return number(at + 8, 4 if number(at + 2, 2) == _LONG else 2)
    return 0


def simplified(format_name: str, data: bytes) -> bytes:
    """The same picture, with EXIF data that holds only its orientation."""
    if format_name == "jpeg":
        return _simple_jpeg(data)
    if format_name == "png":
        return _simple_png(data)
    if format_name == "webp":
        return _simple_webp(data)
    return data


def _only_orientation(exif: bytes) -> bytes:
    orientation = tiff_tag(exif.removeprefix(_PREFIX), _ORIENTATION)
    if not 1 <= orientation <= 8:
        orientation = 1
    return b"II*\0" + struct.pack("<IHHHIII", 8, 1, _ORIENTATION, _SHORT, 1, orientation, 0)


def _simple_jpeg(data: bytes) -> bytes:
    at = 2
    while data.startswith(b"\xff", at) and not data.startswith(_SCAN, at):
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data.startswith(_APP1, at) and data.startswith(_PREFIX, at + 4):
            body = _PREFIX + _only_orientation(data[at + 4 : end])
            return b"".join((data[: at + 2], (2 + len(body)).to_bytes(2), body, data[end:]))
        at = end
    return data


def _simple_png(data: bytes) -> bytes:
    """The ICC profile goes too. It is not applied, and a broken one would stop the decoder."""
    if b"eXIf" not in data and b"iCCP" not in data:
        return data
    chunks = [data[:8]]
    at = 8
    while at < len(data):
        chunk = data[at : at + 12 + int.from_bytes(data[at : at + 4])]
        at += len(chunk)
        if chunk[4:8] == b"eXIf":
            body = b"eXIf" + _only_orientation(chunk[8:-4])
            chunks.append((len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4))
        elif chunk[4:8] != b"iCCP":
            chunks.append(chunk)
    return b"".join(chunks)


def _simple_webp(data: bytes) -> bytes:
    at = 12
    while at < len(data):
        length = int.from_bytes(data[at + 4 : at + 8], "little")
        end = at + 8 + length + length % 2
        if data.startswith(b"EXIF", at):
            exif = _only_orientation(data[at + 8 : end])
            body = b"".join((data[8 : at + 4], len(exif).to_bytes(4, "little"), exif, data[end:]))
            return b"RIFF" + len(body).to_bytes(4, "little") + body
        at = end
    return data
