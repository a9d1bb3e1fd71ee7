"""Chooses a dataset's rows by number, by their columns or at random. Nothing here opens a video."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from sureframe import arguments
from sureframe.datasets.rows.dataset_rows import DatasetRows
from sureframe.datasets.rows.file_keys import FileKeys
from sureframe.manifests.labels import UNLABELLED
from sureframe.manifests.rows import EVERY_COLUMN, Wanted, find_column, listing
from sureframe.sampling.timeline import Ints

_IMPLIED = ("path", "label")
"""Every dataset has these columns, even a folder or a list that names none."""


def row_numbers(ids: Any, count: int) -> Ints:
    """Of a dataset with ``count`` rows."""
    if isinstance(ids, slice):
        return np.arange(count)[ids]
    if isinstance(ids, Iterable) and not hasattr(ids, "__array__"):
        ids = list(ids)
    found = np.asarray(ids)
    if found.ndim == 1 and not found.size:
        return np.zeros(0, np.int64)
    if found.dtype == bool and found.shape == (count,):
        return np.flatnonzero(found)
    if found.ndim != 1 or found.dtype.kind not in "iu":
        raise ValueError(f"ids is not allowed: give row numbers, a slice, or a mask of {count} booleans")
    outside = found[(found < -count) | (found >= count)]
    if outside.size:
        raise IndexError(f"row {outside[0]} is out of range: the dataset has {count} rows")
    return found.astype(np.int64) % count


def matching(rows: DatasetRows, function: Callable[[Mapping[str, Any]], object]) -> Ints:
    if not callable(function):
        raise ValueError(f"function={function!r} is not allowed: give a function of a row's columns")
    table = _Table(rows.wanting(EVERY_COLUMN))
    usable = np.setdiff1d(np.arange(len(rows)), rows.failed).tolist()
    return np.array([row for row in usable if function(_Row(table, row))], np.int64)


def column_names(rows: DatasetRows) -> list[str]:
    return _Table(rows.wanting(EVERY_COLUMN)).names


def column(rows: DatasetRows, name: str) -> list[Any]:
    if not isinstance(name, str):
        raise ValueError(f"name={name!r} is not allowed: give a column's name")
    if name not in rows.column_names:
        rows = rows.wanting(EVERY_COLUMN)
    table = _Table(rows)
    found = find_column(name, table.names)
    if found is None:
        raise KeyError(f"there is no column {name!r}, only {listing(table.names)}")
    if found in table.implied:
        return [table.implied_value(row, found) for row in range(len(rows))]
    rows = rows.wanting(Wanted([found]))
    return [rows.values(row)[found] for row in range(len(rows))]


def split_by_file(rows: DatasetRows, test_size: float, seed: int) -> tuple[Ints, Ints]:
    """The rows of the training set and of the test set. No file has rows in both."""
    wanted = _test_rows(test_size, len(rows))
    random = np.random.default_rng(arguments.integer("seed", seed, 0))
    group_of_row = _groups(rows)
    sizes = np.bincount(group_of_row)
    if len(sizes) < 2:
        raise ValueError(
            f"the {len(rows)} rows can't be split, since they are all of one file, or of files that share rows: "
            "choose each side's rows with select() or filter()"
        )
    order = random.permutation(len(sizes))
    # The test set is the first few groups, and neither side may be empty.
    totals = np.cumsum(sizes[order])[:-1]
    taken = int(np.abs(totals - wanted).argmin()) + 1
    is_test = np.isin(group_of_row, order[:taken])
    return np.flatnonzero(~is_test), np.flatnonzero(is_test)


def _test_rows(test_size: float, count: int) -> float:
    if arguments.is_integer(test_size):
        if 0 < test_size < count:
            return test_size
    elif isinstance(test_size, numbers.Real) and 0 < test_size < 1:
        return float(test_size) * count
    raise ValueError(
        f"test_size={test_size!r} is not allowed: give a share between 0 and 1, or a count of rows below {count}"
    )


def _groups(rows: DatasetRows) -> Ints:
    """A number for each row. Rows have the same one if they share a file, or a chain of such rows joins them."""
    keys = FileKeys()
    first_row_of: dict[object, int] = {}
    parents = list(range(len(rows)))

    def root_of(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for row in range(len(rows)):
        for file in map(keys.of, rows.each_source(row)):
            other = first_row_of.setdefault(file, row)
            if other != row:
                earlier, later = sorted((root_of(other), root_of(row)))
                parents[later] = earlier
    roots = np.array([root_of(row) for row in range(len(rows))], np.int64)
    return np.unique(roots, return_inverse=True)[1]


class _Table:
    """A dataset's columns, with the implied ones."""

    def __init__(self, rows: DatasetRows) -> None:
        self.rows = rows
        self.implied = [name for name in _IMPLIED if name not in rows.column_names]
        self.names = [*rows.column_names, *self.implied]
        self._class_of = {number: name for name, number in rows.class_ids.items()}

    def implied_value(self, row: int, name: str) -> Any:
        if name == "path":
            return self.rows.shown_sources(row)
        label = self.rows.labels[row].item()
        if isinstance(label, int) and label == UNLABELLED:
            return None
        return self._class_of.get(label, label)


class _Row(Mapping[str, Any]):
    def __init__(self, table: _Table, row: int) -> None:
        self._table = table
        self._row = row
        self._values = table.rows.values(row)

    def __getitem__(self, name: str) -> Any:
        if name in self._table.implied:
            return self._table.implied_value(self._row, name)
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values or name in self._table.implied

    def __iter__(self) -> Iterator[str]:
        return iter([*self._values, *self._table.implied])

    def __len__(self) -> int:
        return len(self._values) + len(self._table.implied)
