"""Turns records, which map column names to values of any type, into rows."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sureframe.errors import Reason
from sureframe.manifests.labels import label_text
from sureframe.manifests.readers.columns import (
    Columns,
    PlainColumns,
    is_known_name,
    parent_folder,
    picture_columns,
)
from sureframe.manifests.rows import (
    BadLine,
    Listed,
    ManifestOptions,
    Row,
    Wanted,
    column_key,
    listing,
    looks_like_video,
    require_path,
)
from sureframe.storage.sources import is_bytes_or_path, is_in_memory

Record = tuple[int, Mapping[str, Any] | BadLine]
"""With its number. A record that couldn't be read is its error."""

_VIDEO_NAMES = ("video", "clip", "source", "file", "bytes")
"""A column of bytes under one of these names holds the video, whatever other columns there are."""
_NO_VIDEO = re.compile(
    r"thumb|image|poster|preview|cover|audio|embed|feature|hash|\b(?:img|jpe?g|png|wav|mp3|npy)\b"
)
_STAND_IN = "\uffff.mp4"
"""After a column's number, it stands in the place of a value that isn't text."""
_PLAIN_TYPES = (str, int, float, bool, list, type(None))


def record_rows(
    records: Iterable[Record], options: ManifestOptions, root: str, wanted: Wanted
) -> Iterator[Listed]:
    readers = Readers(options, root, wanted)
    for number, record in records:
        if isinstance(record, BadLine):
            yield record.row()
        else:
            yield readers.row(record, number)


def item_rows(items: Sequence[Any], options: ManifestOptions, wanted: Wanted) -> Iterator[Listed]:
    """The rows of a list of sources, of (source, label) pairs or of dicts."""
    if items and not any(map(_is_record, items)):
        options.refuse("a list that has no dicts", "path", "start", "end")
        if options.label != "{folder}":
            options.refuse("a list that has no dicts", "label")
    readers = Readers(options, options.root or "", wanted)
    for number, item in enumerate(items):
        if _is_record(item):
            yield readers.row(item, number)
            continue
        try:
            row = _item_row(item, number, options, wanted)
        except BadLine as error:
            row = error.row()
        yield row


def _is_record(item: object) -> bool:
    return isinstance(item, Mapping) and not is_bytes_or_path(item)


def _item_row(item: Any, number: int, options: ManifestOptions, wanted: Wanted) -> Row:
    source = item
    label = None
    if isinstance(item, tuple | list) and len(item) == 2:
        source, label = item
    source = _unwrapped(source)
    path = ""
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        require_path(path, number)
        source = None
    elif source is None:
        raise BadLine(number, "it is null, so the row has no video", Reason.MISSING)
    elif not is_in_memory(source):
        cause = f"a {type(source).__name__} is no video: give a source, a (source, label) pair or a dict"
        raise BadLine(number, cause)
    if options.label == "{folder}":
        label = parent_folder(path) or None
    try:
        text = label_text(label)
    except ValueError as error:
        raise BadLine(number, str(error)) from None
    values = None
    if wanted:
        values = wanted.among({"label": label}, number)
    return Row(path, text, None, (number, number), values, source)


def video_column(
    names: Sequence[str], media: Sequence[str], options: ManifestOptions, line: int
) -> str | None:
    """Which of the columns of bytes, ``media``, holds the video. None if a column of paths is to be used."""
    if options.path is not None or not media:
        return None
    possible = [name for name in media if not _NO_VIDEO.search(name.casefold().replace("_", " "))]
    usual = [name for name in possible if column_key(name) in _VIDEO_NAMES or looks_like_video(f".{name}")]
    others = [name for name in names if name not in media]
    # A column such as "mp4" that is null here still rules out the other bytes.
    if not usual and any(
        is_known_name(name, options, "path") or looks_like_video(f".{name}") for name in others
    ):
        return None
    if not usual and picture_columns(names, options):
        return None  # The columns' names decide.
    by_name = [name for name in possible if column_key(name) == "video"]
    by_part = [name for name in possible if "video" in name.casefold()]
    found = by_name or usual or by_part or possible
    if len(found) != 1:
        raise BadLine(
            line, f"it isn't clear which of {listing(found or media)} is the video: name it with path="
        )
    return found[0]


def may_be_media(name: str, options: ManifestOptions) -> bool:
    """Bytes under the name of a label or a time are text, as Spark and TensorFlow store it."""
    return is_known_name(name, options, "path") or not is_known_name(name, options)


class Readers:
    """Keeps one reader for each shape of record."""

    def __init__(self, options: ManifestOptions, root: str, wanted: Wanted) -> None:
        self._options = options
        self._root = root
        self._wanted = wanted
        self._readers: dict[object, _Reader] = {}
        self._errors: dict[object, BadLine] = {}

    def plain_columns(self) -> PlainColumns | None:
        """Known once a record has been read, if all so far have had one shape."""
        if self._errors or len(self._readers) != 1:
            return None
        return next(iter(self._readers.values())).columns.plain()

    def row(self, record: Mapping[str, Any], number: int) -> Listed:
        media = tuple(
            str(name)
            for name, value in record.items()
            if type(value) not in _PLAIN_TYPES
            and (_is_struct(value) or is_in_memory(value))
            and may_be_media(str(name), self._options)
        )
        shape = (tuple(record), media)
        if shape not in self._readers:
            # Which of two columns is the path may be in doubt only in a record that names no video.
            names_video = any(isinstance(value, str) and looks_like_video(value) for value in record.values())
            attempt = (shape, names_video)
            if attempt not in self._errors:
                try:
                    self._readers[shape] = _Reader(
                        record, media, self._options, self._root, self._wanted, number
                    )
                except BadLine as error:
                    self._errors[attempt] = error
            if attempt in self._errors:
                return self._errors[attempt].row((number, number))
        return self._readers[shape].row(record, number, self._wanted)


class _Reader:
    """For records with the same column names, and bytes in the same columns."""

    def __init__(
        self,
        first: Mapping[str, Any],
        media: Sequence[str],
        options: ManifestOptions,
        root: str,
        wanted: Wanted,
        number: int,
    ) -> None:
        names = list(map(str, first))
        options = replace(options, path=video_column(names, media, options, number) or options.path)
        self._used = [
            (column, key, is_known_name(str(key), options, "path"))
            for column, (key, value) in enumerate(first.items())
            if _is_used(str(key), value, options)
        ]
        """The place and name of each column that a role may take, and whether that role may be the path."""
        self._width = len(names)
        self.columns = Columns(names, self._cells(first)[0], options, root, number)
        self.columns.require_spans_used(wanted)

    def row(self, record: Mapping[str, Any], number: int, wanted: Wanted) -> Listed:
        cells, stand_ins = self._cells(record)
        row = self.columns.row(cells, (number, number))
        if not isinstance(row, Row) or row.source is not None:
            return row
        try:
            if _STAND_IN in row.path:
                name = next(name for cell, name in stand_ins.items() if cell in row.path)
                row = row._replace(path="", source=_video_in(record, name, number))
                record = {key: value for key, value in record.items() if key != name}
            if wanted:
                row = row._replace(values=wanted.among(record, number))
            return row
        except BadLine as error:
            return error.row(label=row.label)._replace(path=row.path, split=row.split)

    def _cells(self, record: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
        """Each value as the text that a CSV file would hold, and the column that each stand-in stands for."""
        cells = [""] * self._width
        stand_ins = {}
        for column, name, may_be_path in self._used:
            value = record[name]
            if may_be_path and type(value) is not str:
                value = _unwrapped(value)
            if isinstance(value, str):
                cells[column] = value.replace("\uffff", "")
            elif may_be_path and not _is_printable(value):
                cells[column] = f"\uffff{column}{_STAND_IN}"
                stand_ins[cells[column]] = name
            else:
                cells[column] = cell_text(value)
        return cells, stand_ins


def _is_used(name: str, value: object, options: ManifestOptions) -> bool:
    if name in ("action", "target") and isinstance(value, list | np.ndarray) and options.label is None:
        return False  # A robot's "action" is a vector, and not a class.
    return is_known_name(name, options) or column_key(name) == "split"


def _is_printable(value: object) -> bool:
    """Whether its text can be part of a path, as that of a number or a Path can."""
    if isinstance(value, np.generic):
        return True
    is_array = getattr(value, "ndim", 0) > 0
    if isinstance(value, list | tuple | set | Mapping) or is_array or is_in_memory(value):
        return False
    return not str(value).startswith("<")


def _video_in(record: Mapping[str, Any], name: str, number: int) -> Any:
    value = _unwrapped(record[name])
    if not is_in_memory(value):
        raise BadLine(number, f"{name!r} holds a {type(value).__name__}, and not one video's path or bytes")
    return value


def _is_struct(value: object) -> bool:
    """Whether it is a video as Hugging Face's datasets hold one, with or without further fields."""
    return isinstance(value, Mapping) and "bytes" in value


def _unwrapped(value: Any) -> Any:
    if not isinstance(value, Mapping) or not ("bytes" in value or "path" in value):
        return value
    stored = value.get("bytes")
    if stored is not None and is_in_memory(stored):
        return stored
    return value.get("path")


def cell_text(value: Any) -> str:
    """As a CSV file would hold the value."""
    if isinstance(value, str):
        return value.replace("\uffff", "")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, bool):
        value = int(value)
    return str(value)
