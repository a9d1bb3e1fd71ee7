"""Reads any form of dataset as a stream of rows."""

from __future__ import annotations

import copy
import errno
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import Any, get_args

from sureframe import arguments
from sureframe.errors import BackendError
from sureframe.manifests import arrow, folders, text
from sureframe.manifests.records import item_rows, record_rows
from sureframe.manifests.rows import (
    BadLine,
    ListFormat,
    ManifestOptions,
    Row,
    Wanted,
    locate,
    looks_like_video,
)
from sureframe.manifests.shards import shard_rows
from sureframe.storage.redaction import redact
from sureframe.storage.sources import SourceLike, is_url

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_SHARD = re.compile(r"\.tar(?:\?\S*)?$")
_NO_COLUMNS = Wanted()


class Form(Enum):
    FOLDER = auto()
    VIDEO = auto()
    FILES = auto()
    """Text or Parquet manifests, or tar shards."""
    OBJECT = auto()
    """A list, a DataFrame or a Hugging Face dataset."""


class Manifest:
    """A dataset's rows. Each iteration rereads the source, and a bad row raises ValueError."""

    def __init__(
        self,
        source: object,
        options: ManifestOptions,
        wanted: Wanted = _NO_COLUMNS,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if options.format is not None:
            arguments.one_of("format", options.format, get_args(ListFormat))
        self.options, self._wanted, self._storage_options = options, wanted, storage_options or {}
        self.files: list[str] = []
        """The manifests or shards."""
        self.root = options.root or ""
        """What paths are relative to. If empty, the working folder."""
        self.has_class_folders = False
        """Whether labels are the names of folders. It is known once the rows have been read."""
        self._object: Any = None
        if isinstance(source, str | os.PathLike):
            self._locate_files(os.fsdecode(source))
        else:
            self._take_object(source)

    def __iter__(self) -> Iterator[Row]:
        if self.form is Form.VIDEO:
            return iter([Row(self.path, values=self._wanted.among({}, 1))])
        if self.form is Form.FOLDER:
            return self._with_place(self.path, self._folder_rows())
        if self.form is Form.OBJECT:
            return self._with_place(self.path, self._object_rows())
        return itertools.chain.from_iterable(
            self._with_place(file, self._file_rows(file)) for file in self.files
        )

    @property
    def is_sharded(self) -> bool:
        return any(map(_SHARD.search, self.files))

    def wanting(self, wanted: Wanted) -> Manifest:
        """The same rows, with those columns."""
        other = copy.copy(self)
        other._wanted = wanted
        return other

    def locate(self, row: Row) -> str:
        """The path or URL of a row whose video isn't in memory."""
        return locate(self.root, row.path) if self.root else row.path

    def source(self, row: Row) -> SourceLike:
        found: SourceLike = self.locate(row) if row.source is None else row.source
        return found

    def where(self, row: Row) -> str:
        """The row's place, for an error message."""
        if self.form in (Form.FOLDER, Form.VIDEO):
            return f"{self.path}/{row.path}"
        return self._place(row.file or next(iter(self.files), self.path), row.lines[0])

    def class_names(self) -> list[str] | None:
        """The names that a Hugging Face dataset has for its numeric labels."""
        if self.files and self.files[0].endswith(".parquet"):
            return arrow.class_names(self.files[0], self.options)
        return arrow.class_names(self._object, self.options) if arrow.is_hugging_face(self._object) else None

    def _locate_files(self, name: str) -> None:
        self.path = name if is_url(name) else os.path.abspath(os.path.expanduser(name))
        self.form, folder = Form.FILES, os.path.dirname(self.path)
        if os.path.isdir(self.path):
            self.files, folder = self._files_in_folder(), self.path
            self.form = Form.FILES if self.files else Form.FOLDER
        elif looks_like_video(name):
            self.form = Form.VIDEO
            _require(self.path)
        else:
            self.files = _expanded(self.path)
            folder = os.path.dirname(self.files[0])
        own = self.options.root if self.form is Form.FILES else None
        self.root = (
            folder if own is None else own if is_url(own) else os.path.abspath(os.path.expanduser(own))
        )

    def _files_in_folder(self) -> list[str]:
        """A folder of videos is read by its metadata only if columns are asked for. Otherwise it is walked."""
        options = self.options
        has_videos = next(folders.folder_rows(self.path), None) is not None
        if not has_videos:
            return folders.files_under(self.path, ".tar") or folders.files_under(self.path, ".parquet")
        asks = self._wanted or options.label or options.start or options.end
        return folders.metadata_files(self.path) if asks else []

    def _take_object(self, source: object) -> None:
        self.form, self.path = Form.OBJECT, f"the {type(source).__name__} of rows"
        if arrow.is_hugging_face(source) or arrow.is_table(source):
            self._object = source
        elif isinstance(source, Iterable) and not isinstance(source, bytes | Mapping):
            self._object = items = source if isinstance(source, list | tuple) else list(source)
            self.path = "the list of sources"
            if items and all(
                isinstance(item, str | os.PathLike) and _is_container(os.fsdecode(item)) for item in items
            ):
                names = (locate(self.root, os.fsdecode(item)) for item in items)
                self.files = [
                    file
                    for name in names
                    for file in _expanded(name if is_url(name) else os.path.abspath(name))
                ]
                self.form, self.root = Form.FILES, self.root or os.path.dirname(self.files[0])
        else:
            hint = "; choose a split, such as ['train']" if isinstance(source, Mapping) else ""
            raise ValueError(
                f"a {type(source).__name__} is not a dataset: give a folder, a manifest, tar shards, a table, "
                f"or a list of sources, of (source, label) pairs or of dicts{hint}"
            )

    def _folder_rows(self) -> Iterator[Row]:
        """If no video is in a class folder, they take their labels from the folder's metadata, if it has any."""
        labels = self._metadata_labels()
        if labels and any(row.label for row in folders.folder_rows(self.path)):
            labels = {}
        self.has_class_folders = not any(labels.values())
        for row in folders.folder_rows(self.path):
            if labels:
                row = row._replace(label=labels.get(row.path))
            yield row._replace(values=self._wanted.among({"label": row.label}, 0)) if self._wanted else row

    def _metadata_labels(self) -> dict[str, str | None]:
        files = [file for file in folders.metadata_files(self.path) if os.path.dirname(file) == self.path]
        try:
            return {os.path.normpath(row.path): row.label for file in files for row in self._file_rows(file)}
        except (ValueError, BackendError):  # The file is about something else, and nothing was asked of it.
            return {}

    def _object_rows(self) -> Iterator[Row]:
        source, options, wanted = self._object, self.options, self._wanted
        if arrow.is_hugging_face(source):
            yield from record_rows(
                arrow.hugging_face_records(source, options, wanted), options, self.root, wanted
            )
        elif arrow.is_table(source):
            yield from record_rows(arrow.table_records(source), options, self.root, wanted)
        else:
            yield from item_rows(source, options, wanted)

    def _file_rows(self, file: str) -> Iterator[Row]:
        options, wanted = self.options, self._wanted
        if _SHARD.search(file):
            rows = shard_rows(file, options, wanted, self._storage_options)
        elif file.endswith(".parquet"):
            rows = record_rows(arrow.parquet_records(file, options, wanted), options, self.root, wanted)
        else:
            rows = text.text_rows(file, options, self.root, wanted)
        if (
            self.form is Form.FILES
            and self.files == [file]
            and os.path.dirname(file) == self.path
            and not _is_container(file)
        ):
            rows = self._with_folder_labels(rows)
        if len(self.files) < 2 and (not self.files or options.root or os.path.dirname(file) == self.root):
            return rows
        folder = "" if options.root else os.path.dirname(file)
        return (
            row._replace(file=file, path=locate(folder, row.path) if folder and row.path else row.path)
            for row in rows
        )

    def _with_folder_labels(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Where a folder's metadata gives no label, a video keeps that of its class folder."""
        has_labels = False
        for row in rows:
            folder, slash, _ = os.path.normpath(row.path).partition("/")
            has_labels |= row.label is not None
            if not has_labels and slash and folder:
                self.has_class_folders, row = True, row._replace(label=folder)
            yield row

    def _with_place(self, file: str, rows: Iterator[Row]) -> Iterator[Row]:
        try:
            yield from rows
        except BadLine as error:
            place = file if self.form is Form.FOLDER else self._place(file, error.line)
            raise ValueError(f"{place}: {error.cause}") from None
        except UnicodeError as error:
            raise ValueError(f"{file}: the text is cut short or damaged ({error})") from None

    def _place(self, file: str, number: int) -> str:
        if isinstance(self._object, list | tuple) and self.form is Form.OBJECT:
            return f"item {number}"
        has_lines = self.form is Form.FILES and not _is_container(file) and not text.is_json_array(file)
        return f"{redact(file)}, {'line' if has_lines else 'row'} {number}"


def _is_container(name: str) -> bool:
    """Whether it names tar shards or Parquet files."""
    return name.endswith(".parquet") or _SHARD.search(name) is not None


def _expanded(pattern: str) -> list[str]:
    """The files that a name stands for. Braces, as in ``s-{000..009}.tar``, and a local ``*`` stand for several."""
    if is_url(pattern) and not _SHARD.search(pattern):
        raise ValueError(
            f"{redact(pattern)!r} is not local: download the manifest, and give the URL as root="
        )
    if not os.path.exists(pattern) and (found := _BRACES.search(pattern)):
        first, last, words = found.groups()
        parts = (
            words.split(",")
            if words
            else [str(n).zfill(len(first)) for n in range(int(first), int(last) + 1)]
        )
        names = [
            name
            for part in parts
            for name in _expanded(pattern[: found.start()] + part + pattern[found.end() :])
        ]
        if names:
            return names
    if not is_url(pattern) and not os.path.exists(pattern) and (matches := sorted(glob.glob(pattern))):
        return matches
    _require(pattern)
    return [pattern]


def _require(path: str) -> None:
    if not is_url(path) and not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, "there is no such folder or manifest", path)
