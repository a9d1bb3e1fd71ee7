"""Opens Parquet files, and reads a video that one holds, named ``parquet://column/row::file``."""

from __future__ import annotations

import bisect
import contextlib
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sureframe.errors import BackendError, Reason, StorageError
from sureframe.forks import Locked

CELL_URL = re.compile(r"parquet://(.+?)/(\d+)::(.+)", re.DOTALL)
_KEPT_FOOTER_BYTES = 32 << 20
"""As they are stored. Parsed, they take several times as much."""
_KEPT_ROW_GROUPS = 2
_KEPT_OPEN = 16
_CHUNK = 1 << 20


class ListedVersion(NamedTuple):
    """The version of a file from which rows took their labels and columns."""

    stamp: tuple[int, ...]
    unread: tuple[str, ...]
    """The columns of bytes, which were left in the file."""
    digest: str
    """Of the other columns. If the stamp changes, it shows whether the rows still hold, as they do after a copy."""


@dataclass(frozen=True)
class ParquetCell:
    """Calling it reads the cell."""

    column: str
    row: int
    path: str
    listed: ListedVersion | None = None

    @property
    def url(self) -> str:
        return f"parquet://{self.column}/{self.row}::{self.path}"

    def __call__(self) -> bytes:
        return read_cell(self.column, self.row, self.path, self.listed)


@dataclass
class _Footer:
    metadata: Any
    ends: list[int]
    """For each row group, the number of the row after its last."""
    digests: dict[tuple[str, ...], str] = field(default_factory=dict)


class ParquetTable:
    """One version of a Parquet file, open for reading."""

    def __init__(self, path: str, handle: Any) -> None:
        self.path = path
        self._handle = handle
        self.stamp = _stamp(os.fstat(self._handle.fileno()))
        footer = _footers.get((path, self.stamp))
        if footer is not None:
            self.file = _parsed(path, handle, footer.metadata)
        else:
            self.file = _parsed(path, handle, None)
            metadata = self.file.metadata
            counts = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
            footer = _Footer(metadata, list(itertools.accumulate(counts)))
            _footers.put((path, self.stamp), footer)
        self._footer: _Footer = footer

    def listing_version(self, unread: tuple[str, ...]) -> ListedVersion:
        digests = self._footer.digests
        if unread not in digests:
            digests[unread] = self._digest(unread)
        return ListedVersion(self.stamp, unread, digests[unread])

    def cell(self, column: str, row: int) -> bytes:
        """Parquet is read a row group at a time, so small row groups make shuffled reading cheap."""
        ends = self._footer.ends
        group = bisect.bisect_right(ends, row)
        if group == len(ends):
            raise StorageError(Reason.MISSING, "the table has no such row")
        key = (self.path, self.stamp, group, column)
        values = _row_groups.get(key)
        if values is None:
            values = self.file.read_row_group(group, [column], use_threads=False)[column]
            if _stamp(os.fstat(self._handle.fileno())) != self.stamp:
                raise StorageError(Reason.UNREACHABLE, "the file changed while it was being read")
            _row_groups.put(key, values)
        first = 0
        if group:
            first = ends[group - 1]
        return cell_bytes(values[row - first].as_py())

    def _digest(self, unread: tuple[str, ...]) -> str:
        metadata = self._footer.metadata
        size = self.stamp[1]
        spans = [(size - 8 - metadata.serialized_size, size)]
        skipped = {*unread, *(f"{name}.bytes" for name in unread)}
        plain = [leaf for name, leaf in leaves(metadata).items() if name not in skipped]
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for chunk in map(group.column, plain):
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                spans.append((start, start + chunk.total_compressed_size))
        digest = hashlib.sha256()
        for start, end in spans:
            for at in range(max(0, start), min(end, size), _CHUNK):
                digest.update(os.pread(self._handle.fileno(), min(_CHUNK, end - at), at))
        return digest.hexdigest()[:32]


class _Cache(Locked):
    """An LRU cache that threads may share. cachetools is imported on first use, which keeps workers quick to start."""

    def __init__(self, most: int, weigh: Callable[[Any], int] = lambda value: 1) -> None:
        super().__init__()
        self._most = most
        self._weigh = weigh

    @functools.cached_property
    def _items(self) -> Any:
        import cachetools

        return cachetools.LRUCache(self._most, lambda value: min(self._weigh(value), self._most))

    def get(self, key: object) -> Any:
        with self._lock:
            return self._items.get(key)

    def take(self, key: object) -> Any:
        with self._lock:
            return self._items.pop(key, None)

    def put(self, key: object, value: object) -> None:
        with self._lock:
            self._items[key] = value


# Parsing a footer takes time for each row group, and opening a file for each column.
_footers = _Cache(_KEPT_FOOTER_BYTES, lambda footer: footer.metadata.serialized_size)
_idle_tables = _Cache(_KEPT_OPEN)
_row_groups = _Cache(_KEPT_ROW_GROUPS)


def open_parquet(path: str) -> Any:
    return _parsed(path, path, None)


@contextlib.contextmanager
def opened(path: str) -> Iterator[ParquetTable]:
    with _pyarrow().OSFile(os.fsencode(path)) as handle:
        yield ParquetTable(path, handle)


def read_cell(column: str, row: int, path: str, listed: ListedVersion | None = None) -> bytes:
    table: ParquetTable | None = _idle_tables.take(path)  # A reader serves one thread at a time.
    if table is None or table.stamp != _stamp(os.stat(path)):
        table = ParquetTable(path, _pyarrow().OSFile(os.fsencode(path)))
    try:
        is_touched = listed is not None and listed.stamp != table.stamp
        if listed and is_touched and listed.digest != table.listing_version(listed.unread).digest:
            raise StorageError(Reason.MISSING, "the table has been rewritten since its rows were listed")
        return table.cell(column, row)
    except _pyarrow().ArrowException as error:
        if isinstance(error, MemoryError):
            raise
        raise StorageError(Reason.UNREACHABLE, f"its row group can't be read: {error}") from None
    finally:
        _idle_tables.put(path, table)


def _stamp(found: os.stat_result) -> tuple[int, ...]:
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def leaves(metadata: Any) -> dict[str, int]:
    """The place of each stored column, by a name such as ``video.bytes``."""
    return {metadata.schema.column(leaf).path: leaf for leaf in range(metadata.num_columns)}


def cell_bytes(value: Any) -> bytes:
    """The bytes of a binary cell, or of Hugging Face's ``{"bytes", "path"}``."""
    data = value
    if isinstance(value, dict):
        data = value.get("bytes")
    if not isinstance(data, bytes | None):
        raise StorageError(Reason.MISSING, f"the cell holds a {type(data).__name__}, and not a video")
    return data or b""


def _parsed(path: str, source: Any, metadata: Any) -> Any:
    pyarrow = _pyarrow()
    try:
        return pyarrow.parquet.ParquetFile(source, metadata=metadata)
    except (pyarrow.ArrowException, ValueError, OSError) as error:
        if getattr(error, "errno", None) is not None:
            raise
        raise ValueError(f"{path}: it is not a whole Parquet file ({error})") from None


def _pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        message = f"pyarrow can't be imported ({error}); sureframe's 'parquet' extra adds it"
        raise BackendError(Reason.NOT_INSTALLED, message) from None
    return pyarrow
