"""Finds the size and length of each row's video: in the manifest's columns, in a scan's rows, or by probing."""

from __future__ import annotations

import contextlib
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from sureframe.datasets.dataset import VideoDataset
from sureframe.datasets.ranks import Ranks
from sureframe.errors import SureframeError
from sureframe.faults import fails_one_sample
from sureframe.info import VideoInfo
from sureframe.ledger.journal import Journal
from sureframe.manifests.rows import column_key, looks_like_picture
from sureframe.reading.context import CallOptions
from sureframe.runtime.scheduler import Stages
from sureframe.storage.sources import key_of

Floats = NDArray[np.float64]

_FIELDS = ("height", "width", "num_frames", "duration")
"""As ``VideoInfo`` and a scan's rows name them."""
_COLUMNS = {
    "height": "height videoheight jsonheight",
    "width": "width videowidth jsonwidth",
    "num_frames": "numframes frames nframes nbframes framecount totalframes jsonnumframes",
    "duration": "duration durations durationsec durationseconds jsonduration",
    "fps": "fps framerate jsonfps",
}
_SCAN_VERSION = 1
_ROUNDING = 1e-6


@dataclass
class Measures:
    """Of each row, or of its span if it has one. NaN is unknown."""

    height: Floats
    width: Floats
    num_frames: Floats
    duration: Floats
    first_error: SureframeError | None = None

    def put(self, row: int, values: list[float]) -> None:
        for name, value in zip(_FIELDS, values, strict=True):
            getattr(self, name)[row] = value


def measured(dataset: VideoDataset, rows: list[int], *, by_time: bool) -> Measures:
    """Those rows' measures, among all of the dataset's. ``by_time`` is whether their length counts in seconds."""
    found = _from_columns(dataset)
    spans = {row: dataset._packed_rows.segment(row) for row in rows}
    for row, span in spans.items():
        if span is not None:
            # Beside a span, a column of durations may be the span's own, and so says nothing of where the file ends.
            _narrow(found, row, span.start, span.end or found.duration[row])
    length = found.duration if by_time else found.num_frames
    is_known = np.isfinite(found.height + found.width) & (np.isfinite(length) | (found.num_frames == 1))
    lacking = [row for row in rows if not is_known[row]]
    rows_of: dict[str, list[int]] = {}
    for row in lacking:
        found.put(row, [math.nan] * len(_FIELDS))
        rows_of.setdefault(key_of(dataset._packed_rows.source(row)), []).append(row)
    scanned = _from_scan(dataset, rows_of)
    _probe(dataset, [same for key, same in rows_of.items() if key not in scanned], found)
    for key, values in scanned.items():
        for row in rows_of[key]:
            found.put(row, values)
    for row in lacking:
        span = spans[row]
        if span is not None:
            _narrow(found, row, span.start, min(found.duration[row], span.end or math.inf))
    return found


def _narrow(found: Measures, row: int, start: float, end: float) -> None:
    rate = found.num_frames[row] / found.duration[row]
    found.duration[row] = np.maximum(0, end - start)
    found.num_frames[row] = np.floor(found.duration[row] * rate + _ROUNDING)


def _from_columns(dataset: VideoDataset) -> Measures:
    name_of = {column_key(name): name for name in dataset._column_names()}

    def column(field: str) -> Floats:
        for key in _COLUMNS[field].split():
            if key in name_of:
                return np.array(list(map(_number, dataset.column(name_of[key]))))
        return np.full(len(dataset), math.nan)

    height, width, num_frames, duration, fps = map(column, _COLUMNS)
    # A table of videos and pictures often has some duration and rate in every row.
    may_be_still = np.isfinite(height) & np.isnan(num_frames) & dataset._settings.images
    for row in np.flatnonzero(may_be_still).tolist():
        name = dataset._packed_rows.shown_source(row)
        if isinstance(name, str) and looks_like_picture(name.partition("::")[0]):
            num_frames[row] = 1
    num_frames = np.where(np.isnan(num_frames), np.floor(duration * fps + _ROUNDING), num_frames)
    duration = np.where(np.isnan(duration), num_frames / fps, duration)
    return Measures(height, width, num_frames, duration)


def _number(value: Any) -> float:
    """Anything but a number above zero is unknown."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if 0 < float(value) < math.inf:
            return float(value)
    return math.nan


def _from_scan(dataset: VideoDataset, rows_of: dict[str, list[int]]) -> dict[str, list[float]]:
    """What the latest scan of each file found, if that was a usable video."""
    folder = dataset._settings.ledger_folder
    if folder is None or not rows_of:
        return {}
    latest: dict[str, tuple[float, list[float]]] = {}
    for record, _ in Journal(os.path.join(folder, "scan"), "rows", _SCAN_VERSION).new_records():
        key = record.get("source")
        if not isinstance(key, str) or key not in rows_of or record.get("status") == "gone":
            continue
        time = _number(record.get("time"))
        if key not in latest or time >= latest[key][0]:
            latest[key] = time, [_number(record.get(name)) for name in _FIELDS]
    return {key: values for key, (_, values) in latest.items() if math.isfinite(sum(values))}


def _probe(dataset: VideoDataset, files: list[list[int]], found: Measures) -> None:
    """``files`` has the rows of each file."""
    if not files:
        return
    engine = dataset._items.reader.engine

    def probed(rows: list[int], options: CallOptions) -> Stages[tuple[list[int], VideoInfo | SureframeError]]:
        try:
            index = yield from engine.index(dataset._packed_rows.source(rows[0]), options)
        except SureframeError as error:
            if not fails_one_sample(error):
                raise
            return rows, error
        return rows, index.info

    # Each rank starts at another place, so that those which share an index cache share the work.
    ranks = Ranks.current()
    first = len(files) * ranks.rank // ranks.count
    with contextlib.closing(engine.map(probed, files[first:] + files[:first])) as results:
        console = Console(stderr=True)
        is_hidden = ranks.rank > 0 or not (console.is_terminal or console.is_jupyter)
        for rows, info in track(results, "Measuring videos", len(files), console=console, disable=is_hidden):
            if isinstance(info, SureframeError):
                found.first_error = found.first_error or info
                continue
            for row in rows:
                found.put(row, [getattr(info, name) for name in _FIELDS])
