"""Reads a table's plain rows a column at a time, which is several times as quick as a row at a time.

A row is plain if its cells need no tidying and hold no fault. Every other row is left to the row's own reader, so this
module gives no verdict, and the rows are the same with it and without it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sureframe.manifests.readers.columns import PlainColumns
from sureframe.manifests.readers.records import cell_text
from sureframe.manifests.readers.spans import to_segment
from sureframe.manifests.rows import (
    LONGEST_PATH,
    PICTURE_SUFFIX,
    VIDEO_SUFFIX,
    BadLine,
    Block,
    Wanted,
    has_stray_bytes,
)
from sureframe.sampling.timeline import Bools

TextRecord = tuple[tuple[int, int], list[str] | BadLine]
"""Its first and last line, and its cells."""

_USUAL_SUFFIXES = (".mp4", ".avi", ".webm", ".mkv", ".mov", ".jpg", ".png")
_LONGEST_RUN = 512
"""Of text. With more lists alive at once, the garbage collector would take the time that is saved."""
_NO_SEGMENT = (np.nan, np.nan, np.nan)
_SHORTEST_RUN = 16
"""Fewer rows than this are as quick to read one by one."""
_SUFFIX = f"{VIDEO_SUFFIX}|{PICTURE_SUFFIX}".replace(r"\S", "[!-~]")
_PLAIN_PATH = rf"^[!-~\pL][^\x00\x{{ffff}}]*(?:{_SUFFIX})$"
"""In Arrow's syntax. With such an extension, the row is no line of totals either."""


class CellBlocks:
    """Of delimited text, whose header's names are distinct."""

    def __init__(self, header: list[str], roles: PlainColumns, wanted: Wanted) -> None:
        self._header = header
        self._roles = roles
        self._wanted = wanted

    def among(self, records: Iterable[TextRecord]) -> Iterator[TextRecord | Block]:
        width = len(self._header)
        path = self._header.index(self._roles.path)
        run: list[TextRecord] = []
        for record in records:
            cells = record[1]
            is_plain = type(cells) is list and len(cells) == width and cells[path].endswith(_USUAL_SUFFIXES)
            if is_plain:
                run.append(record)
            if not is_plain or len(run) == _LONGEST_RUN:
                yield from self._joined(run)
                run = []
            if not is_plain:
                yield record
        yield from self._joined(run)

    def _joined(self, run: list[Any]) -> Iterable[TextRecord | Block]:
        """One block, unless any of the records needs a closer look."""
        if len(run) < _SHORTEST_RUN:
            return run
        lines, records = zip(*run, strict=True)
        columns = dict(zip(self._header, map(list, zip(*records, strict=True)), strict=True))
        paths = list(map(str.strip, columns[self._roles.path]))
        text = "".join(map("".join, columns.values()))
        may_be_no_row = "# " in "".join(columns[self._header[0]]) or self._roles.path in paths
        if may_be_no_row or "\0" in text or has_stray_bytes(text) or max(map(len, paths)) > LONGEST_PATH:
            return run

        def texts(name: str | None) -> list[str | None]:
            if name is None:
                return [None] * len(run)
            return [cell.strip() or None for cell in columns[name]]

        segments = None
        if self._roles.start or self._roles.end:
            try:
                segments = np.array(
                    list(map(self._segment, texts(self._roles.start), texts(self._roles.end)))
                )
            except (ValueError, OverflowError):
                return run
        numbers = [first for first, _ in lines]
        values = self._wanted.among(columns, 0) or {}
        return [Block(numbers, paths, texts(self._roles.label), texts(self._roles.split), segments, values)]

    def _segment(self, start: str | None, end: str | None) -> tuple[float, float, float]:
        segment = to_segment(start or "", end or "", per_second=self._roles.per_second)
        if segment is None:
            return _NO_SEGMENT
        return segment.start, np.nan if segment.end is None else segment.end, 0.0


class ArrowBlocks:
    """Of one Arrow batch. ``columns`` has its arrays by name, and ``placed`` marks the rows that have a saved place."""

    def __init__(self, columns: Mapping[str, Any], roles: PlainColumns, placed: Bools | None = None) -> None:
        self._columns = columns
        self._roles = roles
        paths = columns[roles.path]
        self._is_plain = _has_plain_path(paths)
        if placed is not None:
            self._is_plain |= placed & paths.is_valid().to_numpy(zero_copy_only=False)
        self._segments = None
        if roles.start or roles.end:
            self._segments = self._read_segments()
        for name in filter(None, (roles.label, roles.split)):
            if not _is_scalar(columns[name].type):
                self._is_plain[:] = False

    def runs(self, first: int) -> list[range]:
        """The stretches of plain rows, from that row on."""
        edges = np.flatnonzero(np.diff(self._is_plain[first:], prepend=False, append=False)) + first
        found = map(range, edges[::2].tolist(), edges[1::2].tolist())
        return [run for run in found if len(run) >= _SHORTEST_RUN]

    def block(self, run: range, number: int) -> Block:
        """``number`` is the first row's in its table. The block has no ``values`` yet."""
        segments = None
        if self._segments is not None:
            segments = self._segments[run.start : run.stop]
        return Block(
            numbers=range(number, number + len(run)),
            paths=as_list(self._columns[self._roles.path][run.start : run.stop]),
            labels=self._texts(self._roles.label, run),
            splits=self._texts(self._roles.split, run),
            segments=segments,
        )

    def _texts(self, name: str | None, run: range) -> list[str | None]:
        if name is None:
            return [None] * len(run)
        return _mapped(
            self._columns[name][run.start : run.stop], lambda value: cell_text(value).strip() or None
        )

    def _read_segments(self) -> NDArray[np.float64]:
        start = self._numbers(self._roles.start)
        end = self._numbers(self._roles.end)
        start = np.where(np.isnan(start), 0.0, start) / self._roles.per_second[0]
        end = np.where(end == -1, np.nan, end) / self._roles.per_second[1]
        self._is_plain &= np.isfinite(start) & ~np.signbit(start)
        self._is_plain &= np.isnan(end) | (np.isfinite(end) & (end > start))
        segments = np.stack([start, np.where(np.isnan(end), np.nan, end), np.zeros_like(start)], axis=1)
        segments[(start == 0) & np.isnan(end)] = np.nan
        return segments

    def _numbers(self, name: str | None) -> NDArray[np.float64]:
        """NaN stands for a null."""
        import pyarrow

        blank = np.full(len(self._is_plain), np.nan)
        if name is None:
            return blank
        column = self._columns[name]
        if pyarrow.types.is_integer(column.type) or pyarrow.types.is_floating(column.type):
            return np.asarray(column.to_numpy(zero_copy_only=False), np.float64)
        self._is_plain &= column.is_null().to_numpy(zero_copy_only=False)
        return blank


def _has_plain_path(paths: Any) -> Bools:
    import pyarrow.compute

    if not _is_text(paths.type):
        return np.zeros(len(paths), bool)
    is_short = pyarrow.compute.less_equal(pyarrow.compute.binary_length(paths), LONGEST_PATH)
    is_plain = pyarrow.compute.and_(is_short, pyarrow.compute.match_substring_regex(paths, _PLAIN_PATH))
    return np.array(is_plain.fill_null(False))


def _is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string")


def _is_scalar(kind: Any) -> bool:
    import pyarrow

    if pyarrow.types.is_dictionary(kind):
        kind = kind.value_type
    return (
        _is_text(kind) or pyarrow.types.is_integer(kind) or str(kind) in ("null", "bool", "float", "double")
    )


def as_list(texts: Any) -> list[Any]:
    """NumPy makes the strings quicker than Arrow's own ``to_pylist``."""
    found: list[Any] = texts.to_numpy(zero_copy_only=False).tolist()
    return found


def _mapped(column: Any, change: Callable[[Any], Any]) -> list[Any]:
    """The change is made once for each distinct value."""
    import pyarrow

    if pyarrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.null_count == len(column):
        return [change(None)] * len(column)
    encoded = column.dictionary_encode(null_encoding="encode")
    changed = np.array([change(value) for value in encoded.dictionary.to_pylist()], object)
    found: list[Any] = changed[encoded.indices.to_numpy()].tolist()
    return found
