"""What is found about a dataset's rows: which repeat each other, and which ask for a span that isn't there."""

from __future__ import annotations

import itertools
import marshal
import math
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from sureframe.audit.scan.row import ScanRow, VideoFacts
from sureframe.audit.store import as_blob, as_text

_ROUNDING = 0.05
"""Seconds by which a span may end after its video, and not be counted as too long."""
_INSERTED_AT_ONCE = 1000


class ListedClip(NamedTuple):
    """One row of a manifest, with the key of its file."""

    source: str
    label: str | None
    start: float
    end: float | None


def clips_of(file: ScanRow) -> list[ListedClip]:
    """The rows that list a scanned file."""
    return [ListedClip(file.source, *row) for row in file.listed]


def is_out_of_range(clip: ListedClip, file: ScanRow) -> bool:
    """Whether the span starts after the video has ended, so that sampling the row would fail."""
    return clip.start > 0 and clip.start >= _latest_start(file)


def is_cut_short(clip: ListedClip, video: VideoFacts) -> bool:
    """Whether the span ends after the video has. Sampling takes the part that exists."""
    return clip.end is not None and clip.end > video.duration + max(_ROUNDING, 1 / video.fps)


def span_of(clip: ListedClip, file: ScanRow) -> tuple[float, float | None] | None:
    """The row's start and its end, which is None if it is the video's. None if the row takes the whole video."""
    end = clip.end
    if end is not None and end >= _latest_start(file):
        end = None
    if not clip.start and end is None:
        return None
    return clip.start, end


def seconds_in(clip: ListedClip, video: VideoFacts) -> float:
    """How much of the video the row takes."""
    end = video.duration
    if clip.end is not None:
        end = min(end, clip.end)
    return end - clip.start


def identity(clip: ListedClip, file: ScanRow) -> str:
    """Text that two rows share only if they show the same frames."""
    stream = file.stream_digest or clip.source
    span = span_of(clip, file)
    if file.video is None or span is None:
        return stream
    # A stream may have been given another frame rate, and a span then holds other frames.
    return f"{stream} {span[0]} {span[1]} {file.video.fps:.2g}"


def _latest_start(file: ScanRow) -> float:
    if file.video is None:
        return math.inf
    return file.latest_start or file.video.duration


class Grouper:
    """Groups clips by sorting their identities on disk, so no pairs are compared and little memory is needed."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("create table clips (identity blob, clip blob)")
        self._waiting: list[tuple[bytes, bytes]] = []

    def add(self, identity: str, clip: ListedClip) -> None:
        self._waiting.append((as_blob(identity), marshal.dumps(tuple(clip))))
        if len(self._waiting) == _INSERTED_AT_ONCE:
            self._insert_waiting()

    def groups(self) -> Iterator[tuple[str, list[ListedClip]]]:
        """Each identity that several clips have, with those clips."""
        self._insert_waiting()
        repeated = self._db.execute(
            "select identity, clip from clips where identity in "
            "(select identity from clips group by identity having count(*) > 1) order by identity, rowid"
        )
        for key, rows in itertools.groupby(repeated, lambda row: row[0]):
            yield as_text(key), [ListedClip(*marshal.loads(clip)) for _, clip in rows]

    def close(self) -> None:
        self._db.close()

    def _insert_waiting(self) -> None:
        self._db.executemany("insert into clips values (?, ?)", self._waiting)
        self._waiting.clear()


def labels_disagree(group: list[ListedClip]) -> bool:
    """A row without a label disagrees with none."""
    return len({clip.label for clip in group} - {None}) > 1
