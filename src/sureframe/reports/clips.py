"""What is found about a dataset's rows: which repeat each other, and which ask for a span that isn't there."""

from __future__ import annotations

import itertools
import marshal
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from sureframe.jobs.scan_rows import listed_rows
from sureframe.jobs.store import Record

_ROUNDING = 0.05
"""Seconds by which a span may end after its video, and not be counted as too long."""


class Clip(NamedTuple):
    """One row of a manifest."""

    source: str
    label: str | None
    start: float
    end: float | None


def clips_of(file: Record) -> list[Clip]:
    """The rows that list a scanned file."""
    return [Clip(file["source"], *row) for row in listed_rows(file)]


def is_out_of_range(clip: Clip, file: Record) -> bool:
    """Whether the span starts after the video has ended, so that sampling the row would fail."""
    return "duration" in file and 0 < clip.start >= _latest_start(file)


def is_cut_short(clip: Clip, file: Record) -> bool:
    """Whether the span ends after the video has. Sampling takes the part that exists."""
    return clip.end is not None and bool(clip.end > file["duration"] + max(_ROUNDING, 1 / file["fps"]))


def identity(clip: Clip, file: Record) -> str:
    """Text that two rows share only if they show the same frames."""
    video: str = file.get("stream_digest") or clip.source
    end = None if clip.end is None or clip.end >= _latest_start(file) else clip.end
    # A stream may have been given another frame rate, and a span then holds other frames.
    return video if not clip.start and end is None else f"{video} {clip.start} {end} {file['fps']:.2g}"


def _latest_start(file: Record) -> float:
    return float(file.get("latest_start") or file["duration"])


class Grouper:
    """Groups clips by sorting their identities on disk, so no pairs are compared and little memory is needed."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("create table clips (identity blob, clip blob)")

    def add(self, identity: str, clip: Clip) -> None:
        row = identity.encode(errors="surrogatepass"), marshal.dumps(tuple(clip))
        self._db.execute("insert into clips values (?, ?)", row)

    def groups(self) -> Iterator[tuple[str, list[Clip]]]:
        """Each identity that several clips have, with those clips."""
        repeated = self._db.execute(
            "select identity, clip from clips where identity in "
            "(select identity from clips group by identity having count(*) > 1) order by identity, rowid"
        )
        for key, rows in itertools.groupby(repeated, lambda row: row[0]):
            yield key.decode(errors="surrogatepass"), [Clip(*marshal.loads(clip)) for _, clip in rows]

    def close(self) -> None:
        self._db.close()


def labels_disagree(group: list[Clip]) -> bool:
    """A row without a label disagrees with none."""
    return len({clip.label for clip in group} - {None}) > 1
