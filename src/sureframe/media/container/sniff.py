"""What a file's first bytes say: why it won't open, and whether its end is missing."""

from __future__ import annotations

import re

from sureframe.errors import Reason, VideoError
from sureframe.media.container.formats import mxf
from sureframe.media.container.formats.mp4 import boxes
from sureframe.storage.block_cache import BlockCache

_HEAD = 4096
_MATROSKA = b"\x1aE\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_FIRST_BOXES = (b"ftyp", b"styp", b"moov", b"mdat", b"wide", b"free", b"skip")
_CONTAINERS = (_MATROSKA, b"FLV\1", b"OggS", b"GIF8", b"DKIF", b"\x30\x26\xb2\x75", b"\0\0\1\xba", b".RMF")
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]")
_TEXTS = (
    (rb"version https://git-lfs", "a Git LFS pointer; fetch the video with `git lfs pull`"),
    (rb"/annex/objects/|\.\./.*\.git/annex/", "a git-annex pointer; fetch the video with `git annex get`"),
    (
        rb"(?is)(<.*)?<(!doctype html|html|head|body|script|title)",
        "an HTML page, as a failed download leaves",
    ),
    (rb"#EXTM3U|(?i:\[playlist\])|(?s:<.*<MPD)", "a playlist, which only points at other files"),
    (rb"ffconcat|file ['/\w]", "a concat script, which only points at other files"),
    (rb"<", "an XML document, such as a storage service's error reply"),
    (rb"[\[{]", "JSON text, such as a service's error reply"),
    (rb"", "plain text"),
)
_OTHERS = (
    (b"PK\3\4", "a ZIP archive"),
    (b"\x1f\x8b", "a gzip archive"),
    (b"%PDF", "a PDF document"),
    (b"\0\5\x16\7", "macOS metadata (an AppleDouble file)"),
)


def is_mp4(head: bytes) -> bool:
    return head[4:8] in _FIRST_BOXES


def _is_avi(head: bytes) -> bool:
    return head[:4] == b"RIFF" and head[8:12] == b"AVI "


def lists_its_streams(content: BlockCache) -> bool:
    """Whether the header describes every stream, so that no picture need be decoded to open the file."""
    head = content.read(0, 8)
    return is_mp4(head) or head.startswith(_MATROSKA)


def demuxer_for(content: BlockCache) -> str | None:
    """FFmpeg's name for the format, if the first bytes identify it. FFmpeg then need not probe every format."""
    head = content.read(0, 12)
    if head[4:8] == b"ftyp":
        return "mov"
    if _is_avi(head):
        return "avi"
    if head.startswith(_MATROSKA):
        return "matroska"
    return None


def refuse_text(content: BlockCache) -> None:
    """Raise VideoError for an empty file or for text, before FFmpeg can guess a format for it."""
    if not content.size:
        raise VideoError(Reason.EMPTY, "the file is empty (0 bytes)")
    head = content.read(0, _HEAD)
    if head.startswith((b"\xff\xfe<\0", b"\xfe\xff\0<")):
        head = head.decode("utf-16", "ignore").encode()
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if _CONTROL.search(text) or text.startswith((b"YUV4MPEG", b"GIF8", b"--")):
        return
    if not text or re.match(rb"[\x20-\x7e\s]{8}|[\x20-\x7e\s]*$", text):
        what = next(what for pattern, what in _TEXTS if re.match(pattern, text))
        raise VideoError(Reason.NOT_VIDEO, f"the file is {what}")


def why_unreadable(content: BlockCache, detail: str) -> VideoError:
    """The error to raise for a file in which FFmpeg finds nothing to decode."""
    head = content.read(0, _HEAD)
    if not head.strip(b"\0"):
        return VideoError(Reason.NOT_VIDEO, "the file is a run of zeros, as an unfinished download leaves")
    if head[:4] == b"RIFF" and head[8:16] == b"WEBPVP8X" and int.from_bytes(head[20:21]) & 2:
        return VideoError(Reason.UNSUPPORTED_CODEC, "the file is an animated WebP, which FFmpeg can't decode")
    if is_mp4(head):
        found = {kind: end for kind, _, end in boxes(content, 0, content.size)}
        if found.get(b"moov", content.size + 1) > content.size:
            if max(found.values(), default=content.size) < content.size - 8:
                return VideoError(Reason.DAMAGED, "the MP4's structure breaks off before its index (moov)")
            return VideoError(
                Reason.TRUNCATED, "the MP4 ends before its index (moov), so no frame can be found"
            )
        if max(found.values()) > content.size:
            return VideoError(Reason.TRUNCATED, "the MP4 ends before its first whole frame")
    elif is_cut_short(content):
        return VideoError(Reason.TRUNCATED, "the file ends before its first whole frame")
    if is_mp4(head) or head.startswith(_CONTAINERS) or head[8:12] == b"AVI " or transport_stride(head):
        return VideoError(Reason.DAMAGED, f"no frame can be decoded: {detail}")
    what = next((what for magic, what in _OTHERS if head.startswith(magic)), "in no known video format")
    return VideoError(Reason.NOT_VIDEO, f"the file is {what} (it starts with {head[:8].hex(' ')})")


def is_cut_short(content: BlockCache) -> bool:
    """Whether a Matroska, AVI, ASF, FLV, MXF, RealMedia or MPEG stream file is shorter than its structure says."""
    head = content.read(0, _HEAD)
    if head.startswith(_MATROSKA):
        at = head.find(_SEGMENT, 0, 256) + 4
        if at < 4 or at >= len(head):
            return content.size < 256
        width = 9 - head[at].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(head[at : at + width]) & unknown
        return size != unknown and at + width + size > content.size
    if _is_avi(head):
        at = 0
        while True:
            chunk = content.read(at, 8)
            if chunk[:4] != b"RIFF" or chunk[4:] == b"\xff" * 4:
                break
            size = int.from_bytes(chunk[4:], "little")
            at += 8 + size + size % 2
        return at > content.size + 16  # Some writers count the chunk's own header.
    if head.startswith(b"\x30\x26\xb2\x75"):
        at = head.find(b"\xa1\xdc\xab\x8c")  # ASF's File Properties Object
        if at > 0:
            is_broadcast = int.from_bytes(head[at + 88 : at + 89]) & 1
            return not is_broadcast and int.from_bytes(head[at + 40 : at + 48], "little") > content.size
    if head.startswith(b"FLV\1") and content.size > 24:
        last = int.from_bytes(content.read(content.size - 4, 4))
        tag = b""
        if 11 <= last < content.size - 4:
            tag = content.read(content.size - 4 - last, 4)
        return last != 0 and int.from_bytes(tag[1:]) != last - 11
    if head.startswith(b"\0\0\1\xba"):
        tail = content.read(max(0, content.size - 2**16 - 6), 2**16 + 6)
        starts = [found.end() for found in re.finditer(rb"\x00\x00\x01[\xbb-\xef]", tail)]
        ends = [start + 2 + int.from_bytes(tail[start : start + 2]) for start in starts]
        return bool(ends) and ends[-1] > len(tail) and not {len(tail), len(tail) - 4} & set(ends)
    if head.startswith(b".RMF"):
        at = head.find(b"DATA")
        if at > 0:
            end = at + int.from_bytes(head[at + 4 : at + 8])
            return end > content.size + 32  # Some writers count a little more.
    if head.startswith(mxf.HEADER):
        return mxf.is_cut_short(content)
    stride = transport_stride(head)
    return bool(stride) and content.size % stride != 0


def transport_stride(head: bytes) -> int:
    """The packet size if this is an MPEG transport stream, or else 0."""
    for stride, first in ((188, 0), (192, 4), (204, 0)):
        if head[first::stride][:3] == b"GGG":
            return stride
    return 0


def lacks_index(content: BlockCache) -> bool:
    """Whether this is an MP4 without a whole moov box."""
    return is_mp4(content.read(0, 8)) and not any(
        kind == b"moov" and end <= content.size for kind, _, end in boxes(content, 0, content.size)
    )
