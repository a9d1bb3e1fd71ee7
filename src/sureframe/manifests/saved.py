"""Writes and reads what a saved manifest has beyond any other Parquet manifest.

Its first columns are ``path``, ``label``, ``start`` and ``end``. Beside a column of paths, another holds the
``places``. The file's metadata has the version, the classes, the videos of a row, and the columns that are JSON.
"""

from __future__ import annotations

import base64
import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sureframe.manifests import places, writing
from sureframe.manifests.rows import BadLine, FailedRow, Listed, ManifestOptions, Row, VideoColumns
from sureframe.sampling.request import Segment
from sureframe.storage.frame_folder import FOLDER_URL
from sureframe.storage.keys.redaction import HIDDEN, redact
from sureframe.storage.members.listed import ListedMember
from sureframe.storage.named import Cell
from sureframe.storage.sources import is_url

FORMAT_VERSION = 1
INCLUDES_END = "sureframe:includes_end"
_KEY = b"sureframe"
_PLACE = "sureframe:place:"
_BYTES = "sureframe:bytes"
_ARRAY = "sureframe:array"
_ROW_GROUP = 1 << 16


class SavedVideo(NamedTuple):
    """Each row's source and span, for one of its videos. The only video has no name."""

    name: str
    sources: Sequence[Any]
    segments: Sequence[Segment | None]


@dataclass(frozen=True)
class Saved:
    """For any other Parquet file it is empty, and changes nothing."""

    class_ids: Mapping[str, int] = field(default_factory=dict)
    videos: tuple[VideoColumns, ...] = ()
    json_columns: Sequence[str] = ()
    has_float_labels: bool = False
    is_saved: bool = False

    @classmethod
    def of(cls, schema: Any) -> Saved:
        """Raises BadLine."""
        text = (schema.metadata or {}).get(_KEY)
        if text is None:
            return cls()
        try:
            stored = json.loads(text)
            version = stored["version"]
            if version == FORMAT_VERSION:
                videos = tuple(map(_columns_of, stored["videos"]))
                has_floats = "label" in schema.names and str(schema.field("label").type) == "double"
                return cls(
                    dict(stored["classes"]), videos, list(stored["json_columns"]), has_floats, is_saved=True
                )
        except (ValueError, TypeError, KeyError, RecursionError):
            raise BadLine(0, "its metadata is damaged: save the dataset again") from None
        raise BadLine(0, f"it was saved in version {version!r} of the format: upgrade sureframe")

    def value(self, name: str, stored: Any, root: str) -> Any:
        """Raises ValueError if the cell has been spoilt."""
        if name not in self.json_columns or not isinstance(stored, str):
            return stored
        return json.loads(stored, object_hook=functools.partial(_untagged, root))

    def values(self, record: Mapping[str, Any], root: str) -> dict[str, Any]:
        return {name: self.value(name, stored, root) for name, stored in record.items() if not is_own(name)}


def is_own(column: str) -> bool:
    """Whether the column belongs to the format, and is none of a row's."""
    return column.startswith(_PLACE) or column == INCLUDES_END


def place_column(path_column: str) -> str:
    return _PLACE + path_column


def with_roles(options: ManifestOptions, names: Sequence[str]) -> ManifestOptions:
    """Name a saved manifest's own columns for the roles that are left open, since others may have like names."""
    path = options.path or "path"
    if place_column(path) not in names:
        return options
    _, start, end = role_names(path.partition(".")[2])
    own = {"path": path, "label": "label", "start": start, "end": end}
    roles: dict[str, Any] = {
        role: name for role, name in own.items() if name in names and getattr(options, role) is None
    }
    return replace(options, **roles)


def placed(row: Listed, record: Mapping[str, Any], path_column: str, root: str) -> Listed:
    """The row with its saved place, so that its shard need not be listed."""
    if not isinstance(row, Row):
        return row
    if row.segment is not None and record.get(INCLUDES_END):
        row = row._replace(segment=row.segment._replace(includes_end=True))
    place = record.get(place_column(path_column))
    if not place or (row.failure is not None and not places.is_failure(place)):
        return row
    source = places.source_of(root, row.path, place)
    if isinstance(source, FailedRow):
        source.message = f"{source.key}: {source.message}"  # The row gets a new name.
    elif isinstance(source, ListedMember):
        row = row._replace(path=source.url)
    else:
        row = row._replace(path="")
    return row._replace(source=source)


def write(
    path: str,
    videos: Sequence[SavedVideo],
    labels: Sequence[Any],
    class_ids: Mapping[str, int],
    columns: Mapping[str, Sequence[Any]],
) -> None:
    """``columns`` must have none of ``role_names``. Raises ValueError for a source that no text could lead to."""
    import pyarrow

    classes = {name.strip(): number for name, number in class_ids.items()}
    if len(classes) < len(class_ids):
        raise ValueError(
            "classes whose names differ only in the spaces around them can't be saved: rename them"
        )
    folder = os.path.join(os.path.dirname(os.path.abspath(path)), "")
    arrays = {}
    own = {}
    for video in videos:
        path_name, start_name, end_name = role_names(video.name)
        texts = [_texts_of(source, folder) for source in video.sources]
        arrays[path_name] = _text_array([text or None for text, _ in texts])
        arrays.setdefault("label", pyarrow.array(labels))
        arrays[start_name] = pyarrow.array([one and one.start for one in video.segments], pyarrow.float64())
        arrays[end_name] = pyarrow.array([one and one.end for one in video.segments], pyarrow.float64())
        own[place_column(path_name)] = _text_array([place or None for _, place in texts])
    includes_end = [one is not None and one.includes_end for one in videos[0].segments]
    if any(includes_end):
        own[INCLUDES_END] = pyarrow.array(includes_end)

    json_columns = []
    for name, values in columns.items():
        arrays[name] = _typed_array(values)
        if arrays[name] is None:
            json_columns.append(name)
            arrays[name] = _text_array([_as_json(value, folder) for value in values])
    description = {
        "version": FORMAT_VERSION,
        "classes": classes,
        "videos": [video.name for video in videos if video.name],
        "json_columns": json_columns,
    }
    table = pyarrow.table(arrays | own, metadata={_KEY: json.dumps(description)})
    groups = (table.slice(at, _ROW_GROUP) for at in range(0, len(table), _ROW_GROUP))
    writing.write_parquet(path, table.schema, groups)


def role_names(video: str) -> list[str]:
    """The columns of that video's path, start and end."""
    if not video:
        return ["path", "start", "end"]
    # A column's last word gives its unit, and a video may be called "us" or "frame".
    return [f"path.{video}", f"start.{video}.seconds", f"end.{video}.seconds"]


def _columns_of(video: str) -> VideoColumns:
    return VideoColumns(video, *role_names(video))


def _texts_of(source: Any, folder: str) -> tuple[str, str]:
    texts = places.texts_of(source)
    if texts is None:
        raise ValueError("a dataset whose videos are in memory can't be saved: write them to files first")
    path, place = texts
    if is_url(path) and HIDDEN in redact(path):
        raise ValueError(
            f"{redact(path)} can't be saved, since it holds a credential: give that in storage_options="
        )
    before = ""
    if places.is_member(place) or FOLDER_URL.match(path):
        before, path = places.split_member(path)
    if path and not is_url(path):
        # Files beside the manifest can then move with it.
        path = os.path.join(os.getcwd(), path).removeprefix(folder)
        if path[:1].isspace():  # The reader would strip it.
            path = f"./{path}"
    return before + path, place


def _text_array(texts: list[str | None]) -> Any:
    import pyarrow

    try:
        return pyarrow.array(texts, pyarrow.large_string())
    except UnicodeError as error:
        name = getattr(error, "object", "")
        raise ValueError(
            f"{name!a} can't be saved, since Parquet holds only UTF-8: rename the file"
        ) from None


def _typed_array(values: Sequence[Any]) -> Any:
    """None if Arrow would change a value, as it does where it gives each dict the keys of all the others."""
    import pyarrow

    kinds = {type(value) for value in values if value is not None}
    if len(kinds) > 1 or np.ndarray in kinds:
        return None
    try:
        array = pyarrow.array(values)
    except (pyarrow.ArrowException, ValueError, TypeError, OverflowError):
        return None
    if "struct<" in str(array.type):
        return None
    return array


def _as_json(value: Any, folder: str) -> str | None:
    if value is None:
        return None
    return json.dumps(value, default=functools.partial(_tagged, folder))


def _tagged(folder: str, value: Any) -> Any:
    """For a value that JSON has no form for."""
    if isinstance(value, ListedMember | Cell):
        return {_PLACE: _texts_of(value, folder)}
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_ARRAY: [value.dtype.name, value.shape, value.ravel().tolist()]}
    return writing.plain_value(value)


def _untagged(root: str, stored: dict[str, Any]) -> Any:
    keys = list(stored)
    if keys == [_PLACE]:
        return places.source_of(root, *stored[_PLACE])
    if keys == [_BYTES]:
        return base64.b64decode(stored[_BYTES])
    if keys == [_ARRAY]:
        kind, shape, numbers = stored[_ARRAY]
        return np.array(numbers, kind).reshape(shape)
    return stored
