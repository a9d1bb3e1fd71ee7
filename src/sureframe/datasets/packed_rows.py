"""Packs a dataset's rows into flat buffers, so that worker processes share them without copying."""

from __future__ import annotations

import array
import math
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sureframe.datasets.shared_memory import SharedBytes
from sureframe.errors import StorageError
from sureframe.manifests.folders import empty_classes
from sureframe.manifests.labels import UNLABELLED, Classes, number_labels
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import locate
from sureframe.sampling.request import Segment
from sureframe.storage.members import ListedMember, Member
from sureframe.storage.named import Cell, Named
from sureframe.storage.parquet import CELL_URL
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import SourceLike, resolve

_BLANKS = {str: "", int: -1, float: math.nan, bool: False, bytes: b"", ListedMember: b"", Cell: b""}


class _Blobs:
    """A list of byte strings in two buffers."""

    def __init__(self) -> None:
        self._data, self._ends = SharedBytes(bytearray()), SharedBytes(bytearray(8))

    def append(self, blob: bytes) -> None:
        assert isinstance(self._data.data, bytearray) and isinstance(self._ends.data, bytearray)
        self._data.data += blob
        self._ends.data += len(self._data.data).to_bytes(8)

    def __getitem__(self, row: int) -> bytes:
        start, end = (int.from_bytes(self._ends.data[8 * at : 8 * at + 8]) for at in (row, row + 1))
        return bytes(self._data.data[start:end])


class RowValues(Mapping[str, Any]):
    """One row's columns. A value that was left in its shard or table is read when it is asked for."""

    def __init__(self, values: dict[str, Any], storage_options: Mapping[str, Any]) -> None:
        self._values, self._storage_options = values, storage_options

    def __getitem__(self, name: str) -> Any:
        if not isinstance(value := self._values[name], ListedMember | Cell):
            return value
        source = resolve(value, RetryPolicy(), self._storage_options)
        try:
            return source.fetch(0, source.version().size)
        except StorageError as error:
            raise StorageError(error.reason, error.message, source.display_name) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class PackedRows:
    """The source, label, segment and columns of each row of a manifest."""

    def __init__(self, manifest: Manifest, classes: Classes | None) -> None:
        self._root = manifest.root
        self._objects: dict[int, SourceLike] = {}
        self._paths = _Blobs()
        self._extras: _Blobs | None = None
        """For each row, a pickle of its place in a shard, the number of its tuple of column names, and its values."""
        self._names: list[tuple[str, ...]] = []
        self.blanks: dict[str, Any] = {}
        """For each column, what stands for a null where default collation needs a value."""
        codes, segments = array.array("q"), array.array("d")
        code_of: dict[str | None, int] = {None: -1}
        first_seen: dict[str, str] = {}
        shapes: dict[tuple[str, ...], int] = {}
        for row in manifest:
            if row.label is not None and row.label not in code_of:
                code_of[row.label], first_seen[row.label] = len(first_seen), manifest.where(row)
            if row.segment is not None:
                start, end, includes_end = row.segment
                segments.extend([math.nan] * (3 * len(codes) - len(segments)))
                segments.extend((start, math.nan if end is None else end, includes_end))
            path, member = row.path, None
            if isinstance(row.source, ListedMember):
                member = tuple(row.source.member)
            elif isinstance(row.source, Cell) and CELL_URL.fullmatch(row.source.name):
                path = row.source.name
            elif row.source is not None:
                self._objects[len(codes)] = row.source
            if self._extras is None and (member or row.values is not None):
                self._extras = _Blobs()
                for _ in codes:
                    self._extras.append(b"")
            if self._extras is not None:
                values = row.values or {}
                if len(self.blanks) < len(values):
                    self.blanks = {
                        name: _BLANKS.get(type(one)) for name, one in values.items() if one is not None
                    } | self.blanks
                shape = shapes.setdefault(tuple(values), len(shapes))
                self._extras.append(pickle.dumps((member, shape, *values.values()), 3))
            self._paths.append(path.encode(errors="surrogatepass"))
            codes.append(code_of[row.label])
        if not codes:
            raise ValueError(f"{manifest.path} has no videos")
        if segments:
            segments.extend([math.nan] * (3 * len(codes) - len(segments)))
        are_names = manifest.has_class_folders
        empty_folders = empty_classes(manifest.path) if are_names and classes is None else []
        numbers, self.class_ids = number_labels(
            first_seen | dict.fromkeys(empty_folders, ""), classes, are_names=are_names
        )
        if (
            classes is None and not self.class_ids
        ):  # The numbers are the ids of these names, even if those are digits.
            self.class_ids = {name: number for number, name in enumerate(manifest.class_names() or ())}
        self._label_type = np.float32 if any(isinstance(value, float) for value in numbers) else np.int64
        labels = np.array([*numbers, UNLABELLED], self._label_type)[np.array(codes, np.int64)]
        self._count, self._names = len(codes), list(shapes)
        self._labels, self._segments = SharedBytes(labels.tobytes()), SharedBytes(segments.tobytes())

    def __len__(self) -> int:
        return self._count

    @property
    def labels(self) -> NDArray[Any]:
        return np.frombuffer(self._labels.data, self._label_type)

    def source(self, row: int) -> SourceLike:
        if row in self._objects:
            return self._objects[row]
        path, member = self._paths[row].decode(errors="surrogatepass"), self._extra(row)[0]
        if member is not None:
            return ListedMember(path, Member(*member))
        return locate(self._root, path) if self._root else path

    def shown_source(self, row: int) -> Any:
        """The source as its user knows it: what was given, or the name of a member or a cell."""
        source = self.source(row)
        return (
            source.url
            if isinstance(source, ListedMember)
            else source.name
            if isinstance(source, Cell | Named)
            else source
        )

    def values(self, row: int, storage_options: Mapping[str, Any]) -> RowValues:
        _, shape, *values = self._extra(row)
        return RowValues(
            dict(zip(self._names[shape], values, strict=True)) if values else {}, storage_options
        )

    def segment(self, row: int) -> Segment | None:
        if not len(self._segments.data):
            return None
        start, end, includes_end = np.frombuffer(self._segments.data, np.float64, 3, 24 * row).tolist()
        return (
            None
            if math.isnan(start)
            else Segment(start, None if math.isnan(end) else end, bool(includes_end))
        )

    def _extra(self, row: int) -> tuple[Any, ...]:
        blob = b"" if self._extras is None else self._extras[row]
        found: tuple[Any, ...] = pickle.loads(blob) if blob else (None, 0)
        return found
