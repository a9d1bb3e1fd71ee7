"""The revisions of our rules for judging files, and which stored verdicts each revision ends."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from sureframe.errors import Reason

_CHANGED: dict[int, frozenset[tuple[str, str | None]]] = {
    # Revision 1, which is release 0.1.0, blamed files for lack of memory, for killed workers and for stalled
    # storage. It refused some vendors' MP4s and some AV1 streams, and took a pixel budget for a limit.
    2: frozenset(
        ("quarantined", reason)
        for reason in (
            Reason.DAMAGED,
            Reason.CRASH,
            Reason.TIMEOUT,
            Reason.UNSUPPORTED_CODEC,
            Reason.TOO_LARGE,
        )
    ),
}
"""For each revision, the status and reason of the verdicts that it may judge otherwise than the one before.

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
    return Judge(parts.get("av"), parts.get("ffmpeg"), int(revision) if revision.isdecimal() else 0)


def agree(then: Judge, now: Judge, status: str, reason: str | None) -> bool:
    """Whether both would give that verdict. What a later revision than ``now`` changed is unknown."""
    if then.av != now.av or then.ffmpeg not in (None, now.ffmpeg) or not 1 <= then.revision <= now.revision:
        return False
    revisions = range(then.revision + 1, now.revision + 1)
    return not any((status, reason) in _CHANGED.get(revision, ()) for revision in revisions)
