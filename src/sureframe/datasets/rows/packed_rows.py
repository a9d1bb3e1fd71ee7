"""Packs a dataset's rows into flat buffers, so that worker processes share them without copying."""

from __future__ import annotations

import array
import contextlib
import copy
import functools
import hashlib
import itertools
import json
import math
import pickle
import re
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from sureframe.datasets.shared_memory import SharedBytes
from sureframe.errors import Reason, StorageError
from sureframe.events import emit
from sureframe.manifests import places, splits
from sureframe.manifests.files import common_folder
from sureframe.manifests.labels import UNLABELLED, Classes, number_labels, number_of
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import Block, FailedRow, Row, find_column
from sureframe.sampling.request import Segment
from sureframe.storage.base import Source
from sureframe.storage.keys.redaction import redact
from sureframe.storage.members.listed import ListedMember
from sureframe.storage.named import Cell, Named
from sureframe.storage.sources import SourceLike, resolve

_BLANKS = {str: "", int: -1, float: math.nan, bool: False, bytes: b"", ListedMember: b"", Cell: b""}


class _Blobs:
    """A list of byte strings in two buffers. Those that were never set are empty, and at the end take no room."""

    def __init__(self) -> None:
        self._data = SharedBytes(bytearray())
        self._ends = SharedBytes(bytearray(8))

    def put(self, row: int, blob: bytes) -> None:
        """Rows must come in order."""
        data = self._data.data
        ends = self._ends.data
        assert isinstance(data, bytearray) and isinstance(ends, bytearray)
        unset = row + 1 - len(ends) // 8
        if unset:
            ends += len(data).to_bytes(8) * unset
        data += blob
        ends += len(data).to_bytes(8)

    def put_all(self, first_row: int, blobs: list[bytes]) -> None:
        self.put(first_row, blobs[0])
        data = self._data.data
        ends = self._ends.data
        assert isinstance(data, bytearray) and isinstance(ends, bytearray)
        later = blobs[1:]
        lengths = np.fromiter(map(len, later), np.int64, len(later))
        ends += (len(data) + np.cumsum(lengths)).astype(">i8").tobytes()
        data += b"".join(later)

    def text(self, row: int) -> str:
        return self[row].decode(errors="surrogatepass")

    def has_same(self, other: _Blobs) -> bool:
        return (self._ends.data[:], self._data.data[:]) == (other._ends.data[:], other._data.data[:])

    def __getitem__(self, row: int) -> bytes:
        bounds = self._ends.data[8 * row : 8 * row + 16]
        if len(bounds) < 16:
            return b""
        return bytes(self._data.data[int.from_bytes(bounds[:8]) : int.from_bytes(bounds[8:])])


class _LacksColumn(StorageError, KeyError):
    """It fails the one sample, unless the user's function handles it as a missing key."""


class RowValues(Mapping[str, Any]):
    """One row's columns. A value that was left in its shard or table is read when it is asked for."""

    def __init__(
        self,
        places: Mapping[str, int],
        values: tuple[Any, ...],
        all_names: Container[str],
        open_source: Callable[[ListedMember | Cell], Source],
    ) -> None:
        self._places = places
        self._values = values
        self._all_names = all_names
        self._open_source = open_source

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> Any:
        if name not in self._places and name in self._all_names:
            raise _LacksColumn(Reason.BAD_ROW, f"the row has no column {name!r}, though other rows do")
        value = self._values[self._places[name]]
        if not isinstance(value, ListedMember | Cell):
            return value
        source = self._open_source(value)
        try:
            return source.fetch(0, source.version().size)
        except StorageError as error:
            raise StorageError(error.reason, error.message, source.display_name) from None

    def stored(self, name: str) -> Any:
        """The value with nothing read, or None if the row lacks it."""
        if name not in self._places:
            return None
        return self._values[self._places[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class _Labels:
    """Collects each row's label as text, until all are known and can be numbered."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._codes = array.array("q")
        self._code_of: dict[str | None, int] = {None: 0}
        self._first_seen: dict[str, str] = {}
        """Where each label is first found in a row that hasn't failed."""

    def add(self, row: Row) -> None:
        self._codes.append(self._code_of.setdefault(row.label, len(self._code_of)))
        if row.label is not None and row.label not in self._first_seen and row.failure is None:
            self._first_seen[row.label] = self._manifest.where(row)

    def add_block(self, block: Block) -> None:
        # Of equal keys the last is kept, so going backwards finds where each label first is.
        first_rows = dict(zip(reversed(block.labels), reversed(block.numbers), strict=True))
        for label in sorted(first_rows.keys() - self._first_seen.keys(), key=first_rows.__getitem__):
            self._code_of.setdefault(label, len(self._code_of))
            if label is not None:
                row = Row("", lines=(first_rows[label], first_rows[label]), file=block.file)
                self._first_seen[label] = self._manifest.where(row)
        self._codes.fromlist(list(map(self._code_of.__getitem__, block.labels)))

    def numbered(self, classes: Classes | None) -> tuple[NDArray[Any], dict[str, int]]:
        """Each row's label, and the id of each class."""
        manifest = self._manifest
        class_names = manifest.class_names()
        labels = dict(self._first_seen)
        if classes is None:
            classes = manifest.saved_classes()
        # Shards are slow to list, and numbers need no list of classes.
        has_ids = manifest.is_sharded and all(map(str.isdecimal, labels))
        if classes is None and not class_names and not has_ids:
            for label in manifest.other_classes():
                labels.setdefault(label, f"another split of {redact(manifest.path)}")
        number = functools.partial(
            number_labels, classes=classes, are_names=manifest.has_class_folders, class_names=class_names
        )
        numbers, class_ids = number(labels)
        of_failed_rows = {label: "" for label in self._code_of if label is not None and label not in labels}
        if class_ids and of_failed_rows:
            # They count as classes, so that a bad row changes no class id. But they must cause no error.
            with contextlib.suppress(ValueError):
                numbers, class_ids = number(labels | of_failed_rows)
                labels |= of_failed_rows
        known = dict(zip(labels, numbers, strict=True))
        by_code = []
        for row_label in self._code_of:
            if row_label in known:
                by_code.append(known[row_label])
            else:
                by_code.append(number_of(row_label, class_ids, class_names))
        has_floats = any(isinstance(number, float) for number in numbers)
        has_floats |= not class_ids and manifest.has_saved_float_labels()
        kind = np.float32 if has_floats else np.int64
        return np.array(by_code, kind)[np.array(self._codes, np.int64)], class_ids


class PackedRows:
    """The source, label, segment and columns of each row of a manifest."""

    def __init__(self, manifest: Manifest, classes: Classes | None) -> None:
        self._root = manifest.root
        self._retries = manifest.retry_policy
        self._wanted = dict.fromkeys(manifest.wanted.names, 0)
        self._digest: str | None = None
        self._paths = _Blobs()
        self._places = _Blobs()
        """For a row that is more than a path, its place in a shard or a table, or why it failed."""
        self._objects: dict[int, SourceLike] = {}
        self._values = _Blobs()
        """A pickle of the number of the row's shape, and its values."""
        self._shapes: list[dict[str, int]] = []
        """For each tuple of column names that a row has, the place of each name."""
        self.column_names: dict[str, None] = {}
        self.blanks: dict[str, Any] = {}
        """For each column, what stands for a null where default collation needs a value."""
        labels = _Labels(manifest)
        segments = array.array("d")
        failed = array.array("q")
        shapes: dict[tuple[str, ...], int] = {}
        split_names: set[str | None] = set()
        number = 0
        for row in manifest.rows_and_blocks():
            if isinstance(row, Block):
                labels.add_block(row)
                split_names.update(row.splits)
                self._put_block(number, row, shapes)
                _extend_segments(segments, number, row.segments)
                number += len(row.paths)
                continue
            labels.add(row)
            split_names.add(row.split)
            self._put_source(number, row)
            if row.values:
                self._put_values(number, row.values, shapes)
            if row.source is not None and row.failure is not None:
                failed.append(number)
            if row.segment is not None:
                start, end, includes_end = row.segment
                if len(segments) < 3 * number:
                    segments.extend([math.nan] * (3 * number - len(segments)))
                stored_end = math.nan if end is None else end
                segments.fromlist([start, stored_end, includes_end])
            number += 1
        self.skipped = dict(manifest.tally.skipped)
        """How many things in the input were no rows, by cause."""
        self._count = manifest.tally.rows
        if not self._count:
            raise manifest.no_videos()
        _require_one_split(manifest, split_names)
        numbers, self.class_ids = labels.numbered(classes)
        self._label_type = numbers.dtype
        self._labels = SharedBytes(numbers.tobytes())
        self._segments = SharedBytes(segments.tobytes())
        self._failed = SharedBytes(failed.tobytes())
        self._warn_of_missing_labels(manifest)

    def __len__(self) -> int:
        return self._count

    @property
    def labels(self) -> NDArray[Any]:
        return np.frombuffer(self._labels.data, self._label_type)

    @property
    def failed(self) -> NDArray[np.int64]:
        """The rows that were found bad while they were listed."""
        return np.frombuffer(self._failed.data, np.int64)

    def failure(self, row: int) -> FailedRow | None:
        if not places.is_failure(self._places.text(row)):
            return None
        return cast(FailedRow, self.source(row))

    def source(self, row: int) -> SourceLike:
        if row in self._objects:
            return self._objects[row]
        found: SourceLike = places.source_of(self._root, self._paths.text(row), self._places.text(row))
        return found

    def shown_source(self, row: int) -> Any:
        """The source as its user knows it: what was given, or the name of a member, a cell or a failed row."""
        source = self.source(row)
        if isinstance(source, ListedMember):
            return source.url
        if isinstance(source, Cell | Named):
            return source.name
        if isinstance(source, FailedRow):
            return source.key
        return source

    def values(self, row: int, storage_options: Mapping[str, Any]) -> RowValues:
        """A failed row has None in each column that was asked for."""
        open_source = functools.partial(resolve, retry_policy=self._retries, storage_options=storage_options)
        blob = self._values[row]
        if not blob:
            return RowValues(self._wanted, (None,), self.column_names, open_source)
        shape, values = pickle.loads(blob)
        # The last value stands for a column that was asked for later, and that this row lacks.
        return RowValues(self._shapes[shape], (*values, None), self.column_names, open_source)

    def with_names(self, names: Collection[str]) -> PackedRows:
        """The same rows, each of which has those columns. A name may be another spelling of a column's."""
        other = copy.copy(self)
        other._wanted = dict.fromkeys(names, 0)
        other._shapes = [shape | _places_of(names, shape) for shape in self._shapes]
        other.blanks = dict(self.blanks)
        for name in names:
            column = find_column(name, self.column_names)
            if column in self.blanks:
                other.blanks[name] = self.blanks[column]
        return other

    def has_rows_of(self, other: PackedRows) -> bool:
        """Whether both have the same videos, labels and spans in the same order, and agree in the other's columns."""
        return (
            self._paths.has_same(other._paths)
            and np.array_equal(self.labels, other.labels)
            and self.class_ids == other.class_ids
            and self._segments.data[:] == other._segments.data[:]
            and (not other._wanted or all(self._has_values_of(other, row) for row in range(self._count)))
        )

    def _has_values_of(self, other: PackedRows, row: int) -> bool:
        """Only text and numbers are compared, since other values may have no plain equality."""
        own = self.values(row, {})
        earlier = other.values(row, {})
        return all(
            repr(own.stored(name)) == repr(earlier.stored(name))
            for name in other._wanted
            if isinstance(earlier.stored(name), str | int | float)
        )

    def segment(self, row: int) -> Segment | None:
        if len(self._segments.data) <= 24 * row:
            return None
        start, end, includes_end = np.frombuffer(self._segments.data, np.float64, 3, 24 * row).tolist()
        if math.isnan(start):
            return None
        if math.isnan(end):
            return Segment(start, None, bool(includes_end))
        return Segment(start, end, bool(includes_end))

    def digest(self) -> str:
        """A hash of the rows in their order. It leaves out what may differ by machine: the root, and signatures."""
        if self._digest is not None:
            return self._digest
        names = [self._comparable_name(row) for row in range(self._count)]
        root = common_folder([file for file, _ in names if file])
        digest = hashlib.sha256(self._labels.data)
        digest.update(self._segments.data)
        for file, name in names:
            digest.update(f"{file.removeprefix(root)}\0{name}\0".encode(errors="surrogatepass"))
        for row in range(self._count):
            digest.update(ascii(self._comparable_values(row)).encode())
        self._digest = digest.hexdigest()
        return self._digest

    def _comparable_values(self, row: int) -> list[float | str]:
        """Rows of one video may differ only in a column. Text with a slash may be a path, which varies by machine."""
        blob = self._values[row]
        if not blob:
            return []
        values = pickle.loads(blob)[1]
        return [
            one for one in values if isinstance(one, int | float) or (isinstance(one, str) and "/" not in one)
        ]

    def _comparable_name(self, row: int) -> tuple[str, str]:
        """The row's file, and what else tells it from other rows."""
        source = self._objects.get(row)
        if isinstance(source, Named):
            return "", source.name
        if isinstance(source, bytes):
            return "", f"{len(source)} {hashlib.sha256(source[-4096:]).hexdigest()}"
        path = self._paths.text(row)
        place = self._places.text(row)
        part = ""
        if places.is_failure(place):
            return "", ""
        if places.is_member(place):
            part, path = places.split_member(path)
        elif place:
            part = str(json.loads(place)[:3])
        if re.search("[?@]", path):
            path = redact(path)
        return path, part

    def _put_source(self, number: int, row: Row) -> None:
        path = row.path
        if row.source is not None:
            texts = places.texts_of(row.source)
            if texts is None:
                self._objects[number] = row.source
            else:
                path = texts[0]
                self._places.put(number, texts[1].encode())
        self._paths.put(number, path.encode("utf-8", "surrogatepass"))

    def _put_block(self, number: int, block: Block, shapes: dict[tuple[str, ...], int]) -> None:
        self._paths.put_all(number, [path.encode("utf-8", "surrogatepass") for path in block.paths])
        if block.places is not None:
            self._places.put_all(number, [(place or "").encode() for place in block.places])
        if not block.values:
            return
        shape = self._shape_of(block.values, shapes)
        records = zip(itertools.repeat(shape), zip(*block.values.values(), strict=True))
        self._values.put_all(number, list(map(pickle.dumps, records, itertools.repeat(3))))
        for name, column in block.values.items():
            for value in itertools.islice((one for one in column if one is not None), 1):
                self.blanks.setdefault(name, _BLANKS.get(type(value)))

    def _shape_of(self, names: Iterable[str], shapes: dict[tuple[str, ...], int]) -> int:
        shape = shapes.setdefault(tuple(names), len(shapes))
        if shape == len(self._shapes):
            self._shapes.append({name: place for place, name in enumerate(names)})
            self.column_names |= dict.fromkeys(names)
        return shape

    def _put_values(self, number: int, values: Mapping[str, Any], shapes: dict[tuple[str, ...], int]) -> None:
        shape = self._shape_of(values, shapes)
        self._values.put(number, pickle.dumps((shape, tuple(values.values())), 3))
        if len(self.blanks) < len(self.column_names):
            for name, value in values.items():
                if value is not None:
                    self.blanks.setdefault(name, _BLANKS.get(type(value)))

    def _warn_of_missing_labels(self, manifest: Manifest) -> None:
        is_missing = self.labels == UNLABELLED
        is_missing[self.failed] = False
        count = int(is_missing.sum())
        if 0 < count < self._count - len(self.failed) and self._label_type == np.int64:
            message = f"{count} of {self._count} rows have the label -1, which marks a row with none"
            emit("warning", "rows_unlabelled", source=redact(manifest.path), count=count, message=message)


def _extend_segments(segments: array.array[float], number: int, found: NDArray[np.float64] | None) -> None:
    """As with single rows, those after the last one that has a span take no room."""
    if found is None:
        return
    with_span = np.flatnonzero(~np.isnan(found[:, 0]))
    if len(with_span):
        segments.extend([math.nan] * (3 * number - len(segments)))
        segments.frombytes(found[: with_span[-1] + 1].tobytes())


def _require_one_split(manifest: Manifest, names: set[str | None]) -> None:
    """Training on all of a table's splits would train on its test set. Whoever reads the column knows of them."""
    if manifest.options.split is None and find_column("split", manifest.wanted.names) is None:
        known = [name for name in names if name and splits.is_split_name(name)]
        splits.require_choice(redact(manifest.path), known)


def _places_of(names: Collection[str], shape: Mapping[str, int]) -> dict[str, int]:
    """Where each of the names is among a row's values, or -1."""
    return {name: shape.get(find_column(name, shape) or name, -1) for name in names}
