"""The revisions of our rules for judging files, and which stored verdicts each revision ends."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sureframe.errors import Reason

Verdict = Mapping[str, Any]
"""The fields of a ledger's line or a scan's row."""

_NOT_MP4 = (".mkv", ".webm", ".avi", ".ts", ".m2ts", ".mpg", ".flv", ".wmv", ".ogv", ".gif", ".webp")
_OWN_SIGNAL = re.compile(r"killed by SIG(?:SEGV|ABRT|ILL|FPE|TRAP)")
_CACHE_LAYER = re.compile(r"cached?(?:://)?::")
_AV1_LARGEST = "16384x8704"
"""The size that an AV1 stream with switch frames may state, whatever its frames' own."""
_ONCE_UNCHECKED = ("asf", "mxf", "ogg", "mpeg", "mpegts", "hevc", "rm", "yuv4mpegpipe", "ivf", "nut")
_DEFAULT_LIMITS = {"max_pixels": 8192 * 8192, "max_frames": 5_000_000}
"""As they were in release 0.2.0."""
_KNOWN_BY_CONTENT = re.compile(
    r"the file is (?:a Git LFS|a git-annex|an HTML|a playlist|a concat|an XML|JSON text|plain text|a run of zeros"
    r"|a ZIP|a gzip|a PDF|macOS metadata)"
)
"""The messages for files that their first bytes give away, whatever FFmpeg makes of them."""


def _may_be_wrong_in_first(verdict: Verdict) -> bool:
    """Whether release 0.1.0 also gave this very verdict to good files."""
    if verdict.get("status") != "quarantined" or verdict.get("salvageable"):
        return False
    source = str(verdict.get("source"))
    message = str(verdict.get("message"))
    match verdict.get("reason"):
        case Reason.DAMAGED:  # FFmpeg's errors when memory ran short.
            return message.startswith("no frame can be decoded")
        case Reason.CRASH:  # A worker that was killed from outside.
            return not _OWN_SIGNAL.search(message)
        case Reason.TIMEOUT:  # A stalled cache or output, or a worker that got no CPU.
            return True
        case Reason.UNSUPPORTED_CODEC:  # An unusual colour tag, or a vendor's sample entry in an MP4.
            return "converted to RGB" in message or not source.lower().endswith(_NOT_MP4)
        case Reason.TOO_LARGE:
            return _AV1_LARGEST in message
        case Reason.NOT_VIDEO:  # A caching layer's unfinished copy.
            return _CACHE_LAYER.search(source) is not None
    return False


def _may_be_wrong_in_second(verdict: Verdict) -> bool:
    """Whether release 0.2.0 also gave this very verdict to files that deserve another."""
    if verdict.get("status") == "ok":
        # It didn't look for lost frames or joined recordings in these containers, or for a cut last picture.
        return verdict.get("container") in _ONCE_UNCHECKED
    if verdict.get("reason") == Reason.TOO_LARGE:
        # A limit below the default is the request's, and says nothing against the file.
        limit = re.search(r"(max_pixels|max_frames)=(\d+)", str(verdict.get("message")))
        return limit is not None and int(limit[2]) < _DEFAULT_LIMITS[limit[1]]
    if verdict.get("reason") == Reason.DAMAGED:
        # Frames over such a limit were called damaged, if they came after smaller ones.
        most_pixels = _DEFAULT_LIMITS["max_pixels"]
        return bool(verdict.get("terms", {}).get("max_pixels", most_pixels) < most_pixels)
    return False


_CHANGED: dict[int, Callable[[Verdict], bool]] = {2: _may_be_wrong_in_first, 3: _may_be_wrong_in_second}
"""For each revision, whether it may judge a file otherwise than the revision before it did.

Add a revision when a change can turn a stored verdict into another. A new version of sureframe is not one.
"""
REVISION = max(_CHANGED)
_PART = re.compile(r"(\w+) ([^,]+)")


class Judge(NamedTuple):
    """What the ``decoder`` field of a verdict says."""

    av: str | None
    ffmpeg: str | None
    revision: int


@functools.lru_cache(maxsize=64)
def judge_in(decoder: str) -> Judge:
    """Release 0.1.0 named neither FFmpeg nor its rules."""
    parts = dict(_PART.findall(decoder))
    revision = parts.get("rules", "1")
    number = 0
    if revision.isdecimal():
        number = int(revision)
    return Judge(parts.get("av"), parts.get("ffmpeg"), number)


def agree(then: Judge, now: Judge, verdict: Verdict) -> bool:
    """Whether both would give that verdict. What a later revision than ``now`` changed is unknown."""
    is_same_decoder = then.av == now.av and then.ffmpeg in (None, now.ffmpeg)
    if not is_same_decoder and _depends_on_decoder(verdict):
        return False
    if not 1 <= then.revision <= now.revision:
        return False
    revisions = range(then.revision + 1, now.revision + 1)
    return not any(_CHANGED[revision](verdict) for revision in revisions)


def _depends_on_decoder(verdict: Verdict) -> bool:
    """Whether another PyAV or FFmpeg might judge the file otherwise."""
    if verdict.get("status") != "quarantined":
        return True
    message = str(verdict.get("message"))
    match verdict.get("reason"):
        case Reason.EMPTY:
            return False
        case Reason.NOT_VIDEO:
            return _KNOWN_BY_CONTENT.match(message) is None
        case Reason.TRUNCATED | Reason.DAMAGED:
            return "before its index (moov)" not in message  # No demuxer can find the frames without it.
    return True
