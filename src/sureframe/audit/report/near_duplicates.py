"""Groups the rows that show one video in different encodings, and says which copy is best."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sureframe.audit.copies.likeness import SAME_LENGTH
from sureframe.audit.copies.thumbnails import share_inside_bars
from sureframe.audit.report.clips import ListedClip, clips_of, is_out_of_range, span_of
from sureframe.audit.scan.row import ScanRow

_SAME_AREA = 0.85
"""Bars are measured on small frames, and so only roughly."""


class Copy(NamedTuple):
    """One row of a manifest, with what makes its file better or worse than another."""

    clip: ListedClip
    span: tuple[float, float | None] | None
    stream: str
    is_intact: bool
    duration: float
    width: int
    height: int
    fps: float
    share_inside_bars: float
    size: int

    @property
    def area(self) -> float:
        return self.width * self.height * self.share_inside_bars


def copies_in(file: ScanRow) -> list[Copy]:
    video = file.video
    if video is None or file.version is None:
        return []
    return [
        Copy(
            clip=clip,
            span=span_of(clip, file),
            stream=file.stream_digest or file.source,
            is_intact=file.status == "ok",
            duration=video.duration,
            width=video.width,
            height=video.height,
            fps=video.fps,
            share_inside_bars=share_inside_bars(file.signature),
            size=file.version.size,
        )
        for clip in clips_of(file)
        if not is_out_of_range(clip, file)
    ]


def groups_in(family: Sequence[Copy], shortened: Collection[str]) -> list[list[Copy]]:
    """The rows of a family's files that are near duplicates. A group of exact duplicates alone is not one.

    A trim moves a video's times by an amount that is known only roughly. So rows that take a span are grouped only
    if it is the same span, of files that were not shortened.
    """
    by_span: defaultdict[object, list[Copy]] = defaultdict(list)
    for copy in family:
        if copy.span is None or copy.clip.source not in shortened:
            by_span[copy.span].append(copy)
    return [group for group in by_span.values() if len({copy.stream for copy in group}) > 1]


def best_of(copies: Sequence[Copy]) -> Copy:
    """The one that still exists, is intact, is longest, and has the largest picture, in that order.

    Of those that are about level, it is the one with the least of bars, then the most frames, then the most bytes.
    """
    copies = [copy for copy in copies if not is_gone(copy.clip)] or copies
    copies = [copy for copy in copies if copy.is_intact] or copies
    longest = max(copy.duration for copy in copies)
    copies = [copy for copy in copies if copy.duration >= longest - SAME_LENGTH]
    largest = max(copy.area for copy in copies)
    copies = [copy for copy in copies if copy.area >= _SAME_AREA * largest]
    fullest = max(copy.share_inside_bars for copy in copies)
    copies = [copy for copy in copies if copy.share_inside_bars >= fullest - 0.05]
    return max(copies, key=lambda copy: (round(copy.fps), copy.size))


def is_gone(clip: ListedClip) -> bool:
    return os.path.isabs(clip.source) and not os.path.exists(clip.source)
