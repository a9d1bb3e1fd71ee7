"""Reads the Dolby Vision configuration record, which MP4, Matroska and transport streams each keep in their header."""

from __future__ import annotations

from sureframe.media.container.demuxer import Demuxer
from sureframe.media.container.formats import matroska, mp4, programs

_CODECS = frozenset({"h264", "hevc", "av1"})
_RECORDS = b"dvcC", b"dvvC", b"dvwC"
_DESCRIPTOR = 0xB0
_WITH_VARIANTS = 8, 10, 20
"""These profiles are named with the kind of ordinary picture that they also hold, if they do."""


def profile(demuxer: Demuxer) -> str | None:
    """Such as ``"5"`` or ``"8.4"``."""
    record = b""
    if demuxer.codec in _CODECS:
        record = _record(demuxer)
    if len(record) < 4:
        return None
    number = record[2] >> 1
    compatibility = int.from_bytes(record[4:5]) >> 4
    if number in _WITH_VARIANTS and compatibility:
        return f"{number}.{compatibility}"
    return str(number)


def _record(demuxer: Demuxer) -> bytes:
    content = demuxer.content
    if demuxer.format == "matroska":
        return matroska.block_addition_setup(content, demuxer.video_track, _RECORDS)
    if demuxer.format == "mpegts":
        return programs.descriptor(content, demuxer.stream.id, _DESCRIPTOR)
    entry = demuxer.sample_entry
    if entry is None:
        return b""
    box = mp4.entry_child(content, entry, *_RECORDS)
    if not box:
        return b""
    return content.read(box.start, min(8, box.end - box.start))
