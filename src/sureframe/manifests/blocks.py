"""Reads a table's plain rows a column at a time, which is several times as quick as a row at a time.

A row is plain if its cells need no tidying and hold no fault. Every other row is left to ``records``, so this module
gives no verdict, and the rows are the same with it and without it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sureframe.manifests.columns import PlainColumns
from sureframe.manifests.records import cell_text
from sureframe.manifests.rows import LONGEST_PATH, PICTURE_SUFFIX, VIDEO_SUFFIX, Block
from sureframe.sampling.timeline import Bools

_SHORTEST_RUN = 16
"""Fewer rows than this are as quick to read one by one."""
_SUFFIX = f"{VIDEO_SUFFIX}|{PICTURE_SUFFIX}".replace(r"\S", "[!-~]")
_PLAIN_PATH = rf"^[!-~\pL][^\x00\x{{ffff}}]*(?:{_SUFFIX})$"
"""In Arrow's syntax. With such an extension, the row is no line of totals either."""


class Blocks:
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
            paths=_listed(self._columns[self._roles.path][run.start : run.stop]),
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


def _listed(texts: Any) -> list[Any]:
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
