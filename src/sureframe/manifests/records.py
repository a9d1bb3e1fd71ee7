"""Turns records, which map column names to values of any type, into rows."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sureframe.manifests.columns import Columns, is_known_name
from sureframe.manifests.labels import label_text
from sureframe.manifests.rows import BadLine, ManifestOptions, Row, Wanted
from sureframe.storage.sources import is_bytes_or_path, is_in_memory

_VIDEO_NAMES = ("video", "clip", "source", "file", "bytes", "mp4")
"""A column of bytes under one of these names holds the video, whatever other columns there are."""
_IN_MEMORY = "\0.mp4"


def record_rows(
    records: Iterable[tuple[int, Mapping[str, Any]]], options: ManifestOptions, root: str, wanted: Wanted
) -> Iterator[Row]:
    """``records`` come with their numbers."""
    readers: dict[tuple[str, ...], _Reader] = {}
    for number, record in records:
        if (names := tuple(record)) not in readers:
            readers[names] = _Reader(record, options, root, number)
        yield readers[names].row(record, number, wanted)


def item_rows(items: Iterable[Any], options: ManifestOptions, wanted: Wanted) -> Iterator[Row]:
    """The rows of a list of sources, of (source, label) pairs or of dicts."""
    readers: dict[tuple[str, ...], _Reader] = {}
    for number, item in enumerate(items):
        if isinstance(item, Mapping) and not is_bytes_or_path(item):
            if (names := tuple(item)) not in readers:
                readers[names] = _Reader(item, options, options.root or "", number)
            yield readers[names].row(item, number, wanted)
            continue
        source, label = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
        source = _unwrapped(source)
        values = wanted.among({"label": label}, number) if wanted else None
        if isinstance(source, str | os.PathLike):
            yield Row(os.fsdecode(source), label_text(label), None, (number, number), values)
        elif is_in_memory(source):
            yield Row("", label_text(label), None, (number, number), values, source)
        else:
            raise BadLine(number, f"{item!r} is no video: give a source, a (source, label) pair or a dict")


class _Reader:
    """For records with the same column names."""

    def __init__(self, first: Mapping[str, Any], options: ManifestOptions, root: str, number: int) -> None:
        names = list(map(str, first))
        media = [name for name, value in first.items() if is_bytes_or_path(value) or is_in_memory(value)]
        if options.path is None and media:
            has_path = any(is_known_name(name, options, "path") for name in names if name not in media)
            usual = [name for name in media if name.casefold() in _VIDEO_NAMES]
            options = replace(options, path=usual[0] if usual else None if has_path else media[0])
        self._used = [is_known_name(name, options) or name.casefold() == "split" for name in names]
        for column, (name, value) in enumerate(zip(names, first.values(), strict=True)):
            # A robot's "action" is a vector, and not a class.
            if (
                isinstance(value, list | np.ndarray)
                and name in ("action", "target")
                and options.label is None
            ):
                self._used[column] = False
        self._columns = Columns(names, self._cells(first)[0], options, root, number)

    def row(self, record: Mapping[str, Any], number: int, wanted: Wanted) -> Row:
        cells, media = self._cells(record)
        row = self._columns.row(cells, (number, number))
        if row.path in media:
            name = media[row.path]
            row = row._replace(path="", source=_unwrapped(record[name]))
            record = {key: value for key, value in record.items() if key != name}
        return row._replace(values=wanted.among(record, number)) if wanted else row

    def _cells(self, record: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
        """Each value as the text that a CSV file would hold, and the columns that the stand-ins for bytes stand for."""
        cells, media = [], {}
        for is_used, (name, value) in zip(self._used, record.items(), strict=True):
            if not is_used or type(value) is str:
                cells.append(value if is_used else "")
            elif type(value) not in (int, float) and is_in_memory(value := _unwrapped(value)):
                cells.append(f"{name}{_IN_MEMORY}")
                media[cells[-1]] = name
            else:
                cells.append(_text(value))
        return cells, media


def _unwrapped(value: Any) -> Any:
    if not is_bytes_or_path(value):
        return value
    return value.get("path") if value["bytes"] is None else value["bytes"]


def _text(value: Any) -> str:
    plain = value.tolist() if hasattr(value, "tolist") else value
    if plain is None or (isinstance(plain, float) and plain != plain):
        return ""
    return str(int(plain) if isinstance(plain, bool) else plain)
