"""Counts a dataset's files by codec, resolution, frame rate and duration, for the report's bar charts."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterable

from sureframe.audit.scan.row import ScanRow
from sureframe.audit.store import Record

_MAX_BARS = 10
_RARE_SHARE = 0.05
_DURATION_EDGES = (1, 2, 5, 10, 30, 60, 300, 1800)
_DURATION_NAMES = (
    "under 1 s",
    "1 to 2 s",
    "2 to 5 s",
    "5 to 10 s",
    "10 to 30 s",
    "30 to 60 s",
    "1 to 5 min",
    "5 to 30 min",
    "over 30 min",
)


def charts(rows: Iterable[ScanRow]) -> list[Record]:
    """Return each chart's ``title`` and ``bars``. A bar has an example file, and is marked if it is rare."""
    counts: dict[str, Counter[str]] = {
        title: Counter() for title in ("Codec", "Resolution", "FPS", "Duration")
    }
    examples: dict[tuple[str, str], str] = {}
    for row in rows:
        video = row.video
        if video is None:
            continue
        rate = "variable"
        if not video.variable_rate:
            rate = f"{round(video.fps, 2):g}"
        values = (
            video.codec,
            f"{video.width}x{video.height}",
            rate,
            _DURATION_NAMES[bisect.bisect_right(_DURATION_EDGES, video.duration)],
        )
        for title, value in zip(counts, values, strict=True):
            counts[title][value] += 1
            examples.setdefault((title, value), row.source)
    return [_chart(title, count, examples) for title, count in counts.items() if count]


def _chart(title: str, count: Counter[str], examples: dict[tuple[str, str], str]) -> Record:
    shown = count.most_common(_MAX_BARS)
    if title == "Duration":
        shown = [(name, count[name]) for name in _DURATION_NAMES if count[name]]
    bars: list[Record] = [
        {
            "name": name,
            "files": files,
            "rare": files < _RARE_SHARE * count.total(),
            "example": examples[title, name],
        }
        for name, files in shown
    ]
    rest = count.most_common()[len(shown) :]
    if rest:
        files = sum(files for _, files in rest)
        rarest = examples[title, rest[-1][0]]
        bars.append({"name": f"{len(rest)} others", "files": files, "rare": True, "example": rarest})
    return {"title": title, "bars": bars, "most": max(bar["files"] for bar in bars)}
